// The register tile of the integer matmuls: one group of a few tokens, times that group of a few strips.
#pragma once

#include "matmul/codes.h"
#include "matmul/strip_scales.h"

namespace atom {

// A group's integer sums, times the input's scale. RoundedGroup says how.
ATOM_INLINE Vec scaled(Ints sums, const RoundedGroup& x) {
  return fused_multiply_add(Vec(sums), splat(x.scale), splat(x.shift));
}

// A group is one span of columns that share a scale, or two. Every total takes its groups in order, and of each the
// spans and then the offset. So it has the same bits in a tile of any shape.
template <class Codes, int spans, int inputs, int strips>
class ByteTile {
 public:
  ATOM_INLINE ByteTile() {
    each([&](int i, int s) { totals[i][s] = Vec{}; });
  }

  // `x(i)` is an input's group, `codes(s)` a strip's, and `scales` has a vector for each strip.
  template <class Input, class Strip>
  ATOM_INLINE void add_span(Input&& x, Strip&& codes, int span, const Vec* scales) {
    Ints sums[inputs][strips];
    sum_span(sums, x, codes, span);
    each([&](int i, int s) {
      totals[i][s] = multiply_add(scaled(Sums::finish(sums[i][s], start_of(x(i), span)), x(i)), scales[s], totals[i][s]);
    });
  }

  // Each of a group's weights is larger by its strip's offset.
  template <class Input>
  ATOM_INLINE void add_offsets(Input&& x, const Vec* offsets) {
    each([&](int i, int s) { totals[i][s] = multiply_add(splat(x(i).sum), offsets[s], totals[i][s]); });
  }

  template <class Body>
  static ATOM_INLINE void each(Body&& body) {
    ATOM_UNROLL for (int i = 0; i < inputs; i++) {
      ATOM_UNROLL for (int s = 0; s < strips; s++)
        body(i, s);
    }
  }

  Vec totals[inputs][strips];

 private:
  using Sums = typename Codes::Sums;
  static constexpr int kQuadsPerSpan = kQuadsPerGroup / spans;

  static ATOM_INLINE Ints start_of(const RoundedGroup& x, int span) {
    if (spans == 1) return Ints{} + x.start;
    const Ints first = Ints{} + x.half_start;
    return span == 0 ? first : x.start - first + kRounderBits;
  }

  template <class Input, class Strip>
  static ATOM_INLINE void sum_span(Ints (&sums)[inputs][strips], Input&& x, Strip&& codes, int span) {
    const int first_quad = span * kQuadsPerSpan;
    each([&](int i, int s) { sums[i][s] = Sums::begin(start_of(x(i), span)); });
#if defined(__ARM_FEATURE_MATMUL_INT8)
    add_pairs_of_inputs(sums, x, codes, first_quad);
#endif
    ATOM_UNROLL for (int q = first_quad; q < first_quad + kQuadsPerSpan; q += Sums::kQuads) {
      Bits weights[strips][Sums::kQuads];
      ATOM_UNROLL for (int s = 0; s < strips; s++) {
        ATOM_UNROLL for (int j = 0; j < Sums::kQuads; j++)
          weights[s][j] = Codes::quad(codes(s), q + j);
      }
      ATOM_UNROLL for (int i = kPairedInputs; i < inputs; i++) {
        Bits quads[Sums::kQuads];
        ATOM_UNROLL for (int j = 0; j < Sums::kQuads; j++)
          quads[j] = Bits{} + read<uint32_t>(x(i).levels + 4 * (q + j));
        ATOM_UNROLL for (int s = 0; s < strips; s++)
          sums[i][s] = Sums::add(sums[i][s], weights[s], quads);
      }
    }
  }

#if defined(__ARM_FEATURE_MATMUL_INT8)
  static constexpr int kPairedInputs = inputs / 2 * 2;

  // SMMLA multiplies eight columns of two inputs by eight columns of two rows, at twice the rate of SDOT.
  template <class Input, class Strip>
  static ATOM_INLINE void add_pairs_of_inputs(Ints (&sums)[inputs][strips], Input&& x, Strip&& codes, int first_quad) {
    ATOM_UNROLL for (int s = 0; s < strips; s++) {
      ATOM_UNROLL for (int i = 0; i < kPairedInputs; i += 2) {
        int32x4_t first_rows{};
        int32x4_t last_rows{};
        ATOM_UNROLL for (int q = first_quad; q < first_quad + kQuadsPerSpan; q += 2) {
          const uint32x4_t left = uint32x4_t(Codes::quad(codes(s), q));
          const uint32x4_t right = uint32x4_t(Codes::quad(codes(s), q + 1));
          const int8x16_t both = vcombine_s8(vld1_s8(x(i).levels + 4 * q), vld1_s8(x(i + 1).levels + 4 * q));
          first_rows = vmmlaq_s32(first_rows, both, int8x16_t(vzip1q_u32(left, right)));
          last_rows = vmmlaq_s32(last_rows, both, int8x16_t(vzip2q_u32(left, right)));
        }
        sums[i][s] += Ints(vzip1q_s64(int64x2_t(first_rows), int64x2_t(last_rows)));
        sums[i + 1][s] += Ints(vzip2q_s64(int64x2_t(first_rows), int64x2_t(last_rows)));
      }
    }
  }
#else
  static constexpr int kPairedInputs = 0;
#endif
};

// Calls `body` with the codes of these strips, and the count of spans in a group as a constant.
template <class Body>
void with_spans(const Strips& strips, Body&& body) {
  if constexpr (kByteDot != ByteDot::none)
    with_repacked_encoding(strips.encoding_row, [&]<int row>(std::integral_constant<int, row>) {
      constexpr ScaledBy kScaledBy = kEncodings[row].scaled_by;
      if constexpr (kScaledBy != ScaledBy::groups)
        if (kScaledBy == ScaledBy::half_groups || strips.has_half_groups())
          return body(codes_of<row>(), std::integral_constant<int, 2>{});
      if constexpr (kScaledBy != ScaledBy::half_groups) body(codes_of<row>(), std::integral_constant<int, 1>{});
    });
}

}  // namespace atom
