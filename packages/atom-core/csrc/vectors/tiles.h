// The two register tiles that every float matmul here is made of.
#pragma once

#include <type_traits>

#include "vectors/lanes.h"
#include "vectors/words.h"

namespace atom {

// The largest OuterTile that fits the registers is kOuterRows by kPanel. A panel is a [depth][kPanel] operand of it.
constexpr int64_t kPanel = 2 * kLanes;
constexpr int64_t kOuterRows = kRegisters == 32 ? 12 : 6;
// The largest DotTile.
constexpr int64_t kDotRows = 4;
constexpr int64_t kDotInputs = kRegisters == 32 ? 6 : 3;

// One vector more than a row needs, or rows of a power of two would crowd into a few cache sets.
constexpr int64_t padded_stride(int64_t width) { return round_up(width, kLanes) + kLanes; }

// Calls `body` with min(count, limit) as a compile-time constant.
template <int limit, class Body>
ATOM_INLINE void with_count(int64_t count, Body&& body) {
  if constexpr (limit > 1)
    if (count < limit) return with_count<limit - 1>(count, body);
  body(std::integral_constant<int, limit>{});
}

// An operand whose elements are broadcast one by one: element (r, k) is data[r * row_stride + k * step].
struct Scalars {
  const float* data;
  int64_t row_stride;
  int64_t step = 1;
};

// An operand that is loaded in vectors: row k starts at data[k * stride].
struct Vectors {
  const float* data;
  int64_t stride;
};

// C[rows][vectors * kLanes] += A[rows][depth] B[depth][vectors * kLanes], as a sum of outer products.
template <int rows, int vectors>
struct OuterTile {
  Vec acc[rows][vectors];

  ATOM_INLINE void clear() {
    each([&](int r, int v) { acc[r][v] = Vec{}; });
  }
  ATOM_INLINE void load_from(const float* c, int64_t stride) {
    each([&](int r, int v) { acc[r][v] = load(c + r * stride + v * kLanes); });
  }
  ATOM_INLINE void store_to(float* c, int64_t stride) {
    each([&](int r, int v) { store(c + r * stride + v * kLanes, acc[r][v]); });
  }

  template <class Words = Floats>
  ATOM_INLINE void add(Scalars a, Vectors b, int64_t depth) {
    ATOM_UNROLL_4 for (int64_t k = 0; k < depth; k++, a.data += a.step, b.data += b.stride) {
      const auto add_product = [&](int r, int v) {
        const Vec word = broadcast_word(a.data + r * a.row_stride);
        acc[r][v] = Words::add_product(acc[r][v], word, load(b.data + v * kLanes));
      };
      // The inner loop's operands stay in registers, so it is the shorter side.
      if constexpr (vectors <= rows) {
        each(add_product);
      } else {
        ATOM_UNROLL for (int v = 0; v < vectors; v++) {
          ATOM_UNROLL for (int r = 0; r < rows; r++)
            add_product(r, v);
        }
      }
    }
  }

  template <class Body>
  static ATOM_INLINE void each(Body&& body) {
    ATOM_UNROLL for (int r = 0; r < rows; r++) {
      ATOM_UNROLL for (int v = 0; v < vectors; v++)
        body(r, v);
    }
  }
};

// The dot products of a few inputs with a few rows. Each is summed lane by lane, and across lanes only at the end.
template <int inputs, int rows = kDotRows>
struct DotTile {
  Vec acc[inputs][kDotRows];

  ATOM_INLINE DotTile() {
    ATOM_UNROLL for (int i = 0; i < inputs * kDotRows; i++)
      acc[i / kDotRows][i % kDotRows] = Vec{};
  }

  // One vector `input(i)` of each input against the matching vector `row(r)` of each row.
  template <class Words = Floats, class Input, class Row>
  ATOM_INLINE void add(Input&& input, Row&& row) {
    Vec x[inputs];
    ATOM_UNROLL for (int i = 0; i < inputs; i++)
      x[i] = input(i);
    ATOM_UNROLL for (int r = 0; r < rows; r++) {
      const Vec values = row(r);
      ATOM_UNROLL for (int i = 0; i < inputs; i++)
        acc[i][r] = Words::add_product(acc[i][r], values, x[i]);
    }
  }

  // One input's products with each row.
  ATOM_INLINE Quad totals(int i) const { return sums(acc[i][0], acc[i][1], acc[i][2], acc[i][3]); }
};

}  // namespace atom
