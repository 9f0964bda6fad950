// A float32 microkernel for one token at a time and integer weights in groups of 32, which never leave their words.
//
// A lane holds a 32-bit word of several consecutive weights, its fields. Masking field j of every lane gives a vector
// of weights that lie a word apart, too large by 2^(bits * j). So the activations are put in that order and shrunk by
// that factor, once for each block of rows, and a weight then costs a mask, a conversion and a multiply-add.
#include "matmul/microkernels.h"
#include "matmul/spread_rows.h"

namespace atom {
namespace {

constexpr int64_t kChunk = 4096;  // columns whose reordered activations stay in L1

template <int bits>
class WordDot {
 public:
  static constexpr int kFields = 32 / bits;
  static constexpr int64_t kSpan = kLanes * kFields;  // columns in a vector of words

  WordDot(const Matmul& matmul, Scratch& scratch)
      : matmul_(matmul),
        spread_(matmul),
        reordered_(scratch.floats(kChunk / kSpan * kFloatsPerSpan)),
        scales_(scratch.floats(kDotRows * kScaleStride)) {}

  void run() {
    const int64_t num_columns = matmul_.matrix.columns;
    for (int64_t token = 0; token < matmul_.x.num_tokens(); token++)
      for (int64_t begin = 0; begin < num_columns; begin += kChunk)
        add_chunk(token, begin, std::min(begin + kChunk, num_columns));
  }

 private:
  // One vector for each field, and one that takes the codes' offset back out.
  static constexpr int64_t kFloatsPerSpan = (kFields + 1) * kLanes;
  static constexpr int64_t kScaleStride = kChunk / kGroup + 2 * kLanes;
  static constexpr auto kGroupOfLane = [](int lane) { return lane * kFields / int(kGroup); };

  // The first `skipped_lanes` are left out, because the span before has counted them.
  static ATOM_INLINE void reorder_span(const float* x, int64_t skipped_lanes, float* to) {
    Vec fields[kFields];
    ATOM_UNROLL for (int j = 0; j < kFields; j++)
      fields[j] = load(x + j * kLanes);
    ATOM_UNROLL for (int round = 1; round < kFields; round *= 2) {
      Vec next[kFields];
      ATOM_UNROLL for (int j = 0; j < kFields / 2; j++) {
        next[j] = shuffle<kEvens>(fields[2 * j], fields[2 * j + 1]);
        next[j + kFields / 2] = shuffle<kOdds>(fields[2 * j], fields[2 * j + 1]);
      }
      std::copy_n(next, kFields, fields);
    }
    Vec total{};
    ATOM_UNROLL for (int j = 0; j < kFields; j++) {
      const Vec values = lane_numbers() < float(skipped_lanes) ? Vec{} : fields[j];
      store(to + j * kLanes, j + 1 < kFields ? values * (1.0f / (1 << bits * j)) : values);
      total += values;
    }
    store(to + kFields * kLanes, total * -float(1 << (bits - 1)));
  }

  // The top field is shifted down instead, or it would reach the sign bit.
  static ATOM_INLINE Vec field(Bits words, int j) {
    const Bits alone = j + 1 < kFields ? words & ((1u << bits) - 1) << bits * j : words >> (32 - bits);
    return __builtin_convertvector(Ints(alone), Vec);
  }

  void add_chunk(int64_t token, int64_t begin, int64_t end) {
    const Matrix& matrix = matmul_.matrix;
    // The last span starts early so as to end with the row.
    const int64_t last_span = end - kSpan;
    const int64_t first_group = std::min(begin, last_span) / kGroup;
    for (int64_t k = begin; k < end; k += kSpan) {
      const int64_t start = std::min(k, last_span);
      reorder_span(matmul_.x.row(token) + start, (k - start) / kFields,
                   reordered_ + (k - begin) / kSpan * kFloatsPerSpan);
    }

    for (int64_t tile = 0; tile < spread_.num_tiles(); tile++) {
      const char* rows[kDotRows];
      for (int r = 0; r < kDotRows; r++) {
        const int64_t row = spread_.row(tile, r);
        const char* stored_scales = matrix.scales.at(matrix.scale_row(row), first_group);
        rows[r] = matrix.at(row);
        with_float_type(matrix.scales.dtype, [&]<class T>(T) {
          widen(reinterpret_cast<const T*>(stored_scales), end / kGroup - first_group, scales_ + r * kScaleStride);
        });
        prefetch_to_l1(stored_scales, 4 * kCacheLine);
      }
      const int64_t ahead = spread_.bytes_to_next(tile);
      const float* scales = scales_;
      const float* x = reordered_;
      DotTile<1> totals;
      for (int64_t k = begin; k < end; k += kSpan, x += kFloatsPerSpan) {
        const uint64_t start = std::min(k, last_span);
        Bits words[kDotRows];
        Vec sums[kDotRows];
        ATOM_UNROLL for (int r = 0; r < kDotRows; r++) {
          prefetch_to_l1(rows[r], start * bits / 8 + ahead);
          words[r] = read<Bits>(rows[r] + start * bits / 8);
          sums[r] = load(x + kFields * kLanes);
        }
        ATOM_UNROLL for (int j = 0; j < kFields; j++) {
          ATOM_UNROLL for (int r = 0; r < kDotRows; r++)
            sums[r] += field(words[r], j) * load(x + j * kLanes);
        }
        ATOM_UNROLL for (int r = 0; r < kDotRows; r++) {
          const Vec group_scales = load(scales + r * kScaleStride + start / kGroup - first_group);
          totals.acc[0][r] += sums[r] * shuffle<kGroupOfLane>(group_scales, group_scales);
        }
      }
      spread_.add_to_output(totals, tile, token);
    }
  }

  const Matmul& matmul_;
  SpreadRows<kDotRows> spread_;
  float* reordered_;
  float* scales_;  // [kDotRows][kScaleStride]
};

}  // namespace

// A span must hold whole groups, whose offset is all that is taken out, and the last span must fit the row.
bool dot_words_takes(const Matrix& matrix) {
  const bool fills_words = matrix.encoding().is_unsigned() && matrix.encoding().bits == matrix.bits;
  const bool has_float_scales = matrix.scales.item_size > 1 && !matrix.super_scales;
  return fills_words && matrix.is_symmetric() && has_float_scales && matrix.columns_per_scale == kGroup &&
         matrix.columns % kGroup == 0 && matrix.columns >= WordDot<4>::kSpan;
}

void dot_words(const Matmul& matmul) {
  Scratch scratch;
  if (matmul.matrix.bits == 4) WordDot<4>(matmul, scratch).run();
  else WordDot<8>(matmul, scratch).run();
}

}  // namespace atom
