// Products with 4-bit and 8-bit integers that never leave their 32-bit words.
//
// A lane holds a word of several consecutive weights. Masking one field of every lane gives a vector of weights that
// lie a word apart, too large by a power of two. So the activations are dealt out in that order and shrunk, once.
#include "matmul.h"

namespace atom {
namespace {

constexpr int64_t kGroup = 32, kMostTokens = 3;

template <int bits>
struct Words {
  static constexpr int kFields = 32 / bits;
  static constexpr int64_t kSpan = kLanes * kFields;         // columns in a vector of words
  static constexpr int64_t kDealt = (kFields + 1) * kLanes;  // floats for them: one vector a field, and the offset's
  static constexpr int64_t kStretch = 4096;
  static constexpr int64_t kScaleStride = kStretch / kGroup + 2 * kLanes;
  static constexpr auto kGroupOfLane = [](int i) { return i * kFields / int(kGroup); };
  static_assert(kStretch / kSpan * kDealt + kDotRows * kScaleStride <= kLeastScratch);

  // The last vector of a row starts early so as to end with it. Its first `seen` lanes are left out.
  static ATOM_INLINE void deal(const float* x, int64_t seen, float* to) {
    Vec fields[kFields], total{};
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
    ATOM_UNROLL for (int j = 0; j < kFields; j++) {
      const Vec values = lane_numbers() < float(seen) ? Vec{} : fields[j];
      store(to + j * kLanes, j + 1 < kFields ? values * (1.0f / (1 << bits * j)) : values);
      total += values;
    }
    store(to + kFields * kLanes, total * -float(1 << (bits - 1)));
  }

  static ATOM_INLINE Vec field(Bits words, int j) {
    const Bits alone = j + 1 < kFields ? words & ((1u << bits) - 1) << bits * j : words >> (32 - bits);
    return __builtin_convertvector(Ints(alone), Vec);
  }

  static void multiply(const Matrix& matrix, const Streams& streams, const float* x, float* out, float* scratch) {
    float *dealt = scratch, *scales = dealt + kStretch / kSpan * kDealt;
    for (int64_t begin = 0; begin < matrix.columns; begin += kStretch) {
      const int64_t end = std::min(begin + kStretch, matrix.columns), last = end - kSpan;
      const int64_t first_group = std::min(begin, last) / kGroup;
      for (int64_t k = begin; k < end; k += kSpan)
        deal(x + std::min(k, last), (k - std::min(k, last)) / kFields, dealt + (k - begin) / kSpan * kDealt);

      for (int64_t tile = 0; tile < streams.span; tile++) {
        const char* rows[kDotRows];
        for (int r = 0; r < kDotRows; r++) {
          const int64_t row = streams.row(tile, r);
          const char* stored = matrix.scales.at((row + matrix.first_row) / matrix.block_rows, first_group);
          rows[r] = matrix.at(row);
          with_float_type(matrix.scales.dtype, [&]<class T>(T) {
            widen(reinterpret_cast<const T*>(stored), end / kGroup - first_group, scales + r * kScaleStride);
          });
          prefetch<3>(stored, 4 * kCacheLine);
        }
        const int64_t ahead = (tile + 1 < streams.span ? 1 : streams.count - tile) * matrix.row_bytes();
        DotTile<1> totals;
        const float* xs = dealt;
        for (int64_t k = begin; k < end; k += kSpan, xs += kDealt) {
          const uint64_t start = std::min(k, last);
          Bits words[kDotRows];
          Vec sums[kDotRows];
          ATOM_UNROLL for (int r = 0; r < kDotRows; r++) {
            prefetch<3>(rows[r], start * bits / 8 + ahead);
            words[r] = read<Bits>(rows[r] + start * bits / 8);
            sums[r] = load(xs + kFields * kLanes);
          }
          ATOM_UNROLL for (int j = 0; j < kFields; j++) {
            ATOM_UNROLL for (int r = 0; r < kDotRows; r++)
              sums[r] += field(words[r], j) * load(xs + j * kLanes);
          }
          ATOM_UNROLL for (int r = 0; r < kDotRows; r++) {
            const Vec own = load(scales + r * kScaleStride + start / kGroup - first_group);
            totals.partial[0][r] += sums[r] * shuffle<kGroupOfLane>(own, own);
          }
        }
        streams.add_totals(totals, tile, out);
      }
    }
  }
};

}  // namespace

bool multiply_grouped_rows(const Matrix& matrix, int64_t first, int64_t count, const Packed& x, float* out,
                           float* scratch) {
  const bool four = matrix.encoding == Encoding::offset_int4;
  if ((!four && matrix.encoding != Encoding::offset_int8) || x.tokens > kMostTokens || matrix.zeros ||
      matrix.scales.dtype == DType::uint8 || matrix.block_columns != kGroup || x.columns % kGroup ||
      x.columns < Words<4>::kSpan)
    return false;
  for (int64_t token = 0; token < x.tokens; token++)
    (four ? Words<4>::multiply : Words<8>::multiply)(matrix, {first, count, kDotRows}, x.data + token * x.stride,
                                                     out + token * kBlockRows, scratch);
  return true;
}

}  // namespace atom
