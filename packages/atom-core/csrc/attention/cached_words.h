// Reads a block's keys and values, of type T, as the words that attention multiplies.
#pragma once

#include "vectors/lanes.h"
#include "vectors/words.h"

namespace atom {

// Two vectors of elements as one of Pairs, with zeros from `count` on.
template <class T>
ATOM_INLINE Vec load_pairs(const T* from, int64_t count) {
  if constexpr (std::is_same_v<T, bf16>)
    if (count >= 2 * kLanes) return read<Vec>(from);
  return to_pairs(load_up_to(from, count), count > kLanes ? load_up_to(from + kLanes, count - kLanes) : Vec{});
}

// Each word of the result is an element of `a` and the same of `b`, from element `first` on.
template <int first>
ATOM_INLINE Vec interleave(Vec a, Vec b) {
  using Halves = uint16_t __attribute__((vector_size(sizeof(Vec))));
  return [&]<int... i>(std::integer_sequence<int, i...>) __attribute__((always_inline)) {
#if defined(__clang__)
    return Vec(__builtin_shufflevector(Halves(a), Halves(b), (first + i / 2 + i % 2 * 2 * kLanes)...));
#else
    return Vec(__builtin_shuffle(Halves(a), Halves(b), Halves{(first + i / 2 + i % 2 * 2 * kLanes)...}));
#endif
  }(std::make_integer_sequence<int, 2 * kLanes>{});
}

// Channels from `count` on read as zeros.
template <class Words, class T>
struct CachedWords {
  static constexpr bool kInPairs = Words::kColumns == 2;
  // Pairs take half the shuffles to transpose, even if they are split afterwards.
  static constexpr bool kReadsPairs = kInPairs || std::is_same_v<T, bf16>;
  static constexpr int64_t kKeyChannels = kReadsPairs ? 2 * kLanes : kLanes;
  static constexpr int64_t kValueChannels = 2 * kLanes;

  // Calls body(step, words) for kKeyChannels of kLanes keys, with a key in each lane.
  template <class Body>
  static ATOM_INLINE void of_keys(const char* const* keys, int64_t channel, int64_t count, Body&& body) {
    Vec square[kLanes];
    ATOM_UNROLL for (int i = 0; i < kLanes; i++)
      square[i] = kReadsPairs ? load_pairs(at(keys[i], channel), count) : load_up_to(at(keys[i], channel), count);
    transpose(square);
    ATOM_UNROLL for (int i = 0; i < kLanes; i++) {
      if constexpr (kReadsPairs && !kInPairs) {
        body(2 * i, first_of_pairs(Bits(square[i])));
        body(2 * i + 1, second_of_pairs(Bits(square[i])));
      } else {
        body(i, square[i]);
      }
    }
  }

  // Calls body(vector, words) for kValueChannels of as many values as a word holds, with a channel in each lane.
  template <class Body>
  static ATOM_INLINE void of_values(const char* const* values, int64_t channel, int64_t count, Body&& body) {
    if constexpr (kInPairs) {
      const Vec first = load_pairs(at(values[0], channel), count);
      const Vec second = load_pairs(at(values[1], channel), count);
      body(0, interleave<0>(first, second));
      body(1, interleave<kLanes>(first, second));
    } else {
      body(0, load_up_to(at(values[0], channel), count));
      if (count > kLanes) body(1, load_up_to(at(values[0], channel + kLanes), count - kLanes));
    }
  }

 private:
  static ATOM_INLINE const T* at(const char* row, int64_t channel) { return reinterpret_cast<const T*>(row) + channel; }
};

}  // namespace atom
