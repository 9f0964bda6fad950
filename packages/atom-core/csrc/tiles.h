// The two register tiles that every matrix product here is made of.
#pragma once

#include <type_traits>

#include "simd.h"

namespace atom {

constexpr int64_t kPanel = 2 * kLanes;                     // columns of an outer-product tile
constexpr int64_t kOuterRows = kRegisters == 32 ? 12 : 6;  // and its rows
constexpr int64_t kDotRows = 4;                            // long rows of a dot-product tile
constexpr int64_t kDotInputs = kRegisters == 32 ? 6 : 3;   // and the inputs that they meet

// One vector more than a row needs, or rows of a power of two would crowd into a few cache sets.
constexpr int64_t padded_stride(int64_t width) { return round_up(width, kLanes) + kLanes; }

// Calls `body` with min(count, limit) as a compile-time constant.
template <int limit, class Body>
ATOM_INLINE void with_count(int64_t count, Body&& body) {
  if constexpr (limit > 1)
    if (count < limit) return with_count<limit - 1>(count, body);
  body(std::integral_constant<int, limit>{});
}

template <int rows, int vectors>
struct OuterTile {
  Vec sums[rows][vectors];

  ATOM_INLINE void clear() {
    each([&](int r, int v) { sums[r][v] = Vec{}; });
  }
  ATOM_INLINE void load_from(const float* c, int64_t stride) {
    each([&](int r, int v) { sums[r][v] = load(c + r * stride + v * kLanes); });
  }
  ATOM_INLINE void store_to(float* c, int64_t stride) {
    each([&](int r, int v) { store(c + r * stride + v * kLanes, sums[r][v]); });
  }

  // sums[r] += a[r * a_row + k * a_step] * b[k * b_step ...], over k below depth.
  ATOM_INLINE void add(const float* a, int64_t a_row, int64_t a_step, const float* b, int64_t b_step, int64_t depth) {
    ATOM_UNROLL_4 for (int64_t k = 0; k < depth; k++, a += a_step, b += b_step) {
      // The inner loop's operands stay in registers, so it is the shorter side.
      if constexpr (vectors <= rows) {
        each([&](int r, int v) { sums[r][v] += splat(a[r * a_row]) * load(b + v * kLanes); });
      } else {
        ATOM_UNROLL for (int v = 0; v < vectors; v++) {
          ATOM_UNROLL for (int r = 0; r < rows; r++)
            sums[r][v] += splat(a[r * a_row]) * load(b + v * kLanes);
        }
      }
    }
  }

  // The same where each float stands for two bfloat16, and a's step is 1.
  ATOM_INLINE void add_pairs(const float* a, int64_t a_row, const float* b, int64_t b_step, int64_t depth) {
    ATOM_UNROLL_4 for (int64_t k = 0; k < depth; k++, a++, b += b_step)
      each([&](int r, int v) {
        sums[r][v] = add_pair_products(sums[r][v], Bits{} + read<uint32_t>(a + r * a_row), read<Bits>(b + v * kLanes));
      });
  }

  template <class Body>
  static ATOM_INLINE void each(Body&& body) {
    ATOM_UNROLL for (int r = 0; r < rows; r++) {
      ATOM_UNROLL for (int v = 0; v < vectors; v++)
        body(r, v);
    }
  }
};

template <int inputs, int rows = kDotRows>
struct DotTile {
  Vec partial[inputs][kDotRows];

  ATOM_INLINE DotTile() {
    ATOM_UNROLL for (int i = 0; i < inputs * kDotRows; i++)
      partial[i / kDotRows][i % kDotRows] = Vec{};
  }

  // One vector of each input, at x, against the matching vector `row(r)` of each row.
  template <class Row>
  ATOM_INLINE void add(const float* x, int64_t x_stride, Row&& row) {
    Vec xs[inputs];
    ATOM_UNROLL for (int i = 0; i < inputs; i++)
      xs[i] = load(x + i * x_stride);
    ATOM_UNROLL for (int r = 0; r < rows; r++) {
      const Vec values = row(r);
      ATOM_UNROLL for (int i = 0; i < inputs; i++)
        partial[i][r] += values * xs[i];
    }
  }

  // One input's products with each row.
  ATOM_INLINE Quad totals(int i) const { return sums(partial[i][0], partial[i][1], partial[i][2], partial[i][3]); }
};

}  // namespace atom
