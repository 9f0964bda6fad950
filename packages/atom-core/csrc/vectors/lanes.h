// Work across the lanes of a vector: shuffles, sums and transposes.
#pragma once

#include "vectors/vec.h"

namespace atom {

// Lane i of the result is lane `source(i)` of a and b laid end to end.
template <auto source>
ATOM_INLINE Vec shuffle(Vec a, Vec b) {
  return [&]<int... i>(std::integer_sequence<int, i...>) __attribute__((always_inline)) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, source(i)...);
#else
    return __builtin_shuffle(a, b, Ints{source(i)...});
#endif
  }(std::make_integer_sequence<int, kLanes>{});
}

inline constexpr auto kEvens = [](int i) { return 2 * i; };
inline constexpr auto kOdds = [](int i) { return 2 * i + 1; };

// 0, 1, 2 and so on.
ATOM_INLINE Vec lane_numbers() {
  Vec numbers;
  ATOM_UNROLL for (int i = 0; i < kLanes; i++)
    numbers[i] = i;
  return numbers;
}

// Combines lanes that lie `distance` apart, then half as far, and so on down to `nearest`.
template <int nearest = 1, int distance = kLanes / 2, class V, class Combine>
ATOM_INLINE V fold(V x, Combine combine) {
  if constexpr (distance < nearest) {
    return x;
  } else {
    constexpr auto partner = [](int i) { return i ^ distance; };
    return fold<nearest, distance / 2>(combine(x, V(shuffle<partner>(Vec(x), Vec(x)))), combine);
  }
}

// Lane i of the result combines all lanes of vectors[i], for much less than a fold of each. It overwrites them.
template <class V, class Combine>
ATOM_INLINE V fold_each(V (&vectors)[kLanes], Combine combine) {
  ATOM_UNROLL for (int count = kLanes / 2; count > 0; count /= 2) {
    ATOM_UNROLL for (int i = 0; i < count; i++) {
      const Vec a = Vec(vectors[2 * i]);
      const Vec b = Vec(vectors[2 * i + 1]);
      vectors[i] = combine(V(shuffle<kEvens>(a, b)), V(shuffle<kOdds>(a, b)));
    }
  }
  return vectors[0];
}

// The sum of the vector's quarters.
ATOM_INLINE Quad sum_to_quad(Vec x) {
  const Vec folded = fold<4>(x, [](Vec a, Vec b) { return a + b; });
  return read<Quad>(&folded);
}

ATOM_INLINE float sum(Vec x) {
  const Quad quad = sum_to_quad(x);
  return (quad[0] + quad[2]) + (quad[1] + quad[3]);
}

// Reads `count` floats, rounded up to whole vectors.
ATOM_INLINE bool all_finite(const float* from, int64_t count) {
  Vec zeros{};
  for (int64_t i = 0; i < count; i += kLanes) zeros += load(from + i) * 0.0f;
  return sum(zeros) == 0.0f;
}

// The sums of four vectors, for much less than four calls of sum. Lanes are added pairwise, neighbours first.
ATOM_INLINE Quad sums(Vec a, Vec b, Vec c, Vec d) {
  constexpr auto evens = [](int i) { return i / 4 * 4 + i % 2 * 2 + (i & 2 ? int(kLanes) : 0); };
  constexpr auto odds = [](int i) { return i / 4 * 4 + i % 2 * 2 + 1 + (i & 2 ? int(kLanes) : 0); };
  const Vec ab = shuffle<evens>(a, b) + shuffle<odds>(a, b);
  const Vec cd = shuffle<evens>(c, d) + shuffle<odds>(c, d);
  Vec total = shuffle<evens>(ab, cd) + shuffle<odds>(ab, cd);
  if constexpr (kLanes > 4) total += shuffle<[](int i) { return i ^ 4; }>(total, total);
  if constexpr (kLanes > 8) total += shuffle<[](int i) { return i ^ 8; }>(total, total);
  return read<Quad>(&total);
}

// Of Vec or Ints. A NaN may be passed over.
template <class V>
ATOM_INLINE auto max_lane(V x) {
  return fold(x, [](V a, V b) { return max(a, b); })[0];
}

// First each square of four by four is transposed where it lies, and then those squares change places. Every shuffle is
// one cheap instruction.
ATOM_INLINE void transpose(Vec (&rows)[kLanes]) {
  constexpr int kQuads = kLanes / 4;
  constexpr auto low_words = [](int i) { return i / 4 * 4 + i % 4 / 2 + i % 2 * int(kLanes); };
  constexpr auto high_words = [](int i) { return i / 4 * 4 + i % 4 / 2 + i % 2 * int(kLanes) + 2; };
  constexpr auto low_pairs = [](int i) { return i / 4 * 4 + i % 2 + i % 4 / 2 * int(kLanes); };
  constexpr auto high_pairs = [](int i) { return i / 4 * 4 + i % 2 + i % 4 / 2 * int(kLanes) + 2; };
  constexpr auto even_quads = [](int i) { return i / 4 * 8 + i % 4; };
  constexpr auto odd_quads = [](int i) { return i / 4 * 8 + i % 4 + 4; };
  ATOM_UNROLL for (int r = 0; r < kLanes; r += 4) {
    const Vec ab_low = shuffle<low_words>(rows[r], rows[r + 1]);
    const Vec ab_high = shuffle<high_words>(rows[r], rows[r + 1]);
    const Vec cd_low = shuffle<low_words>(rows[r + 2], rows[r + 3]);
    const Vec cd_high = shuffle<high_words>(rows[r + 2], rows[r + 3]);
    rows[r] = shuffle<low_pairs>(ab_low, cd_low);
    rows[r + 1] = shuffle<high_pairs>(ab_low, cd_low);
    rows[r + 2] = shuffle<low_pairs>(ab_high, cd_high);
    rows[r + 3] = shuffle<high_pairs>(ab_high, cd_high);
  }
  ATOM_UNROLL for (int r = 0; r < 4; r++) {
    ATOM_UNROLL for (int round = 1; round < kQuads; round *= 2) {
      Vec next[kQuads];
      ATOM_UNROLL for (int q = 0; q < kQuads / 2; q++) {
        next[q] = shuffle<even_quads>(rows[8 * q + r], rows[8 * q + 4 + r]);
        next[q + kQuads / 2] = shuffle<odd_quads>(rows[8 * q + r], rows[8 * q + 4 + r]);
      }
      ATOM_UNROLL for (int q = 0; q < kQuads; q++)
        rows[4 * q + r] = next[q];
    }
  }
}

// Both sides must have room for `rows` and `columns` rounded up to whole vectors.
inline void transpose(const float* from, int64_t from_stride, int64_t rows, int64_t columns, float* to,
                      int64_t to_stride) {
  for (int64_t r = 0; r < rows; r += kLanes)
    for (int64_t c = 0; c < columns; c += kLanes) {
      Vec square[kLanes];
      ATOM_UNROLL for (int i = 0; i < kLanes; i++)
        square[i] = load(from + (r + i) * from_stride + c);
      transpose(square);
      ATOM_UNROLL for (int i = 0; i < kLanes; i++)
        store(to + (c + i) * to_stride + r, square[i]);
    }
}

}  // namespace atom
