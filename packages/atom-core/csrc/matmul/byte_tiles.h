// The register tile of the integer matmuls: one group of a few tokens, times that group of a strip.
#pragma once

#include "matmul/strip_codes.h"
#include "matmul/strip_scales.h"

namespace atom {

// A group's integer sums, times the input's scale. RoundedGroup says how.
ATOM_INLINE Vec scaled(Ints sums, const RoundedGroup& x) {
  return fused_multiply_add(Vec(sums), splat(x.scale), splat(x.shift));
}

// A group is one span of columns that share a scale, or two. Every total takes its groups in order, and of each the
// spans, each followed by its offset. So it has the same bits in a tile of any shape.
template <class Codes, int spans, int inputs>
class ByteTile {
 public:
  static constexpr int64_t kGroupBytes = kStripVectors * Codes::kBits * kVectorBytes;

  ATOM_INLINE ByteTile() {
    each([&](int i, int v) { totals[i][v] = Vec{}; });
  }

  // `x(i)` is an input's group, and `codes` is the strip's.
  template <class Input>
  ATOM_INLINE void add_span(Input&& x, const char* codes, int span, const StripValues& scales) {
    Ints sums[inputs][kStripVectors];
    sum_span(sums, x, codes, span);
    each([&](int i, int v) {
      totals[i][v] =
          multiply_add(scaled(Sums::finish(sums[i][v], start_of(x(i), span)), x(i)), scales[v], totals[i][v]);
    });
  }

  // Each of a span's weights is larger by its row's offset.
  template <class Input>
  ATOM_INLINE void add_offsets(Input&& x, int span, const StripValues& offsets) {
    each([&](int i, int v) { totals[i][v] = multiply_add(sum_of(x(i), span), offsets[v], totals[i][v]); });
  }

  template <class Body>
  static ATOM_INLINE void each(Body&& body) {
    ATOM_UNROLL for (int i = 0; i < inputs; i++) {
      ATOM_UNROLL for (int v = 0; v < kStripVectors; v++)
        body(i, v);
    }
  }

  Vec totals[inputs][kStripVectors];

 private:
  using Sums = typename Codes::Sums;
  static constexpr int kQuadsPerSpan = kQuadsPerGroup / spans;

  static ATOM_INLINE Bits quad(const char* codes, int v, int q) {
    return Codes::quad(codes + v * Codes::kBits * kVectorBytes, q);
  }

  static ATOM_INLINE Ints start_of(const RoundedGroup& x, int span) {
    if (spans == 1) return Ints{} + x.start;
    const Ints first = Ints{} + x.half_start;
    return span == 0 ? first : x.start - first + kRounderBits;
  }

  static ATOM_INLINE Vec sum_of(const RoundedGroup& x, int span) {
    if (spans == 1) return splat(x.sum);
    return span == 0 ? splat(x.half_sum) : splat(x.sum) - x.half_sum;
  }

  template <class Input>
  static ATOM_INLINE void sum_span(Ints (&sums)[inputs][kStripVectors], Input&& x, const char* codes, int span) {
    const int first_quad = span * kQuadsPerSpan;
    each([&](int i, int v) { sums[i][v] = Sums::begin(start_of(x(i), span)); });
#if defined(__ARM_FEATURE_MATMUL_INT8)
    add_pairs_of_inputs(sums, x, codes, first_quad);
#endif
    ATOM_UNROLL for (int q = first_quad; q < first_quad + kQuadsPerSpan; q += Sums::kQuads) {
      Bits weights[kStripVectors][Sums::kQuads];
      ATOM_UNROLL for (int v = 0; v < kStripVectors; v++) {
        ATOM_UNROLL for (int j = 0; j < Sums::kQuads; j++)
          weights[v][j] = quad(codes, v, q + j);
      }
      ATOM_UNROLL for (int i = kPairedInputs; i < inputs; i++) {
        Bits quads[Sums::kQuads];
        ATOM_UNROLL for (int j = 0; j < Sums::kQuads; j++)
          quads[j] = Bits{} + read<uint32_t>(x(i).levels + 4 * (q + j));
        ATOM_UNROLL for (int v = 0; v < kStripVectors; v++)
          sums[i][v] = Sums::add(sums[i][v], weights[v], quads);
      }
    }
  }

#if defined(__ARM_FEATURE_MATMUL_INT8)
  static constexpr int kPairedInputs = inputs / 2 * 2;

  // SMMLA multiplies eight columns of two inputs by eight columns of two rows, at twice the rate of SDOT.
  template <class Input>
  static ATOM_INLINE void add_pairs_of_inputs(Ints (&sums)[inputs][kStripVectors], Input&& x, const char* codes,
                                              int first_quad) {
    ATOM_UNROLL for (int v = 0; v < kStripVectors; v++) {
      ATOM_UNROLL for (int i = 0; i < kPairedInputs; i += 2) {
        int32x4_t first_rows{};
        int32x4_t last_rows{};
        ATOM_UNROLL for (int q = first_quad; q < first_quad + kQuadsPerSpan; q += 2) {
          const uint32x4_t left = uint32x4_t(quad(codes, v, q));
          const uint32x4_t right = uint32x4_t(quad(codes, v, q + 1));
          const int8x16_t both = vcombine_s8(vld1_s8(x(i).levels + 4 * q), vld1_s8(x(i + 1).levels + 4 * q));
          first_rows = vmmlaq_s32(first_rows, both, int8x16_t(vzip1q_u32(left, right)));
          last_rows = vmmlaq_s32(last_rows, both, int8x16_t(vzip2q_u32(left, right)));
        }
        sums[i][v] += Ints(vzip1q_s64(int64x2_t(first_rows), int64x2_t(last_rows)));
        sums[i + 1][v] += Ints(vzip2q_s64(int64x2_t(first_rows), int64x2_t(last_rows)));
      }
    }
  }
#else
  static constexpr int kPairedInputs = 0;
#endif
};

// Calls `body` with the matrix's codes, and the count of spans in a group as a constant.
template <class Body>
void with_spans(const Matrix& matrix, Body&& body) {
  if constexpr (kByteDot != ByteDot::none)
    with_codes(matrix, [&]<int row>(const auto& codes, std::integral_constant<int, row>) {
      constexpr ScaledBy kScaledBy = kEncodings[row].scaled_by;
      if constexpr (kScaledBy != ScaledBy::groups)
        if (kScaledBy == ScaledBy::half_groups || matrix.strips.has_half_groups())
          return body(codes, std::integral_constant<int, 2>{});
      if constexpr (kScaledBy != ScaledBy::half_groups) body(codes, std::integral_constant<int, 1>{});
    });
}

}  // namespace atom
