// Reads a block's keys and values, of type T, as the words that attention multiplies.
#pragma once

#include "vectors/e4m3.h"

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

// Codes change places while they are bytes, four to a lane, and are decoded only then.
template <class Words>
struct CachedWords<Words, e4m3> {
  static constexpr bool kInPairs = Words::kColumns == 2;
  static constexpr int64_t kKeyChannels = 4 * kLanes;
  static constexpr int64_t kValueChannels = 2 * kLanes;

  // It leaves out the last half if `count` does not reach that.
  template <class Body>
  static ATOM_INLINE void of_keys(const char* const* keys, int64_t channel, int64_t count, Body&& body) {
    constexpr int kSteps = 4 / Words::kColumns;
    Vec square[kLanes];
    ATOM_UNROLL for (int i = 0; i < kLanes; i++)
      square[i] = load_codes<Vec>(keys[i] + channel, count);
    transpose(square);
    ATOM_UNROLL for (int i = 0; i < kLanes; i++) {
      if (i == kLanes / 2 && count <= kKeyChannels / 2) return;
      const auto words = of_lanes(Bits(square[i]));
      ATOM_UNROLL for (int step = 0; step < kSteps; step++)
        body(i * kSteps + step, words[step]);
    }
  }

  template <class Body>
  static ATOM_INLINE void of_values(const char* const* values, int64_t channel, int64_t count, Body&& body) {
    const HalfBits first = load_codes<HalfBits>(values[0] + channel, count);
    if constexpr (kInPairs) {
      constexpr auto kInTurns = [](int i) { return i / 2 + i % 2 * int(kValueChannels); };
      const auto words = e4m3_to_pairs<kInTurns>(joined(first, load_codes<HalfBits>(values[1] + channel, count)));
      body(0, words[0]);
      body(1, words[1]);
    } else {
      const auto words = load_e4m3_pair(&first);
      body(0, words[0] * kE4m3Gain);
      if (count > kLanes) body(1, words[1] * kE4m3Gain);
    }
  }

 private:
  template <class Codes>
  static ATOM_INLINE Codes load_codes(const char* from, int64_t count) {
    if (count >= int64_t(sizeof(Codes))) return read<Codes>(from);
    Codes padded{};
    std::memcpy(&padded, from, count);
    return padded;
  }

  static ATOM_INLINE Bits joined(HalfBits low, HalfBits high) {
#if defined(__AVX512F__)
    return Bits(_mm512_maskz_inserti64x4(0xff, _mm512_castsi256_si512(__m256i(low)), __m256i(high), 1));
#else
    return std::bit_cast<Bits>(std::array{low, high});
#endif
  }

  // The words of each lane's four codes.
  static ATOM_INLINE auto of_lanes(Bits codes) {
    constexpr auto kByPair = [](int i) { return i / 2 % int(kLanes) * 4 + i / int(2 * kLanes) * 2 + i % 2; };
    if constexpr (kInPairs) return e4m3_to_pairs<kByPair>(codes);
    else return e4m3_lanes_to_floats(codes);
  }
};

}  // namespace atom
