// Rounds weights to codes with one scale for each 32. kernels/reference/quantize.py defines it.
#include "matmul/encodings.h"
#include "matmul/rounding.h"
#include "runtime/op.h"
#include "vectors/bytes.h"
#include "vectors/lanes.h"
#include "vectors/math.h"

namespace atom {
namespace {

constexpr int kTrials = 9;
constexpr int kQuads = kGroup / 4;

// Each lane is a group, so that nothing is summed across lanes.
using Groups = std::array<Vec, kGroup>;
using FourLevels = std::array<Vec, 4>;

ATOM_INLINE Vec inverse_or_zero(Vec x) { return x == 0.0f ? Vec{} : 1.0f / x; }

// A set of levels gives the nearest ones to a quad of `ratios`, which are weights over their group's largest, once a
// trial has put that largest at its own place among the levels. It also gives the code of the nearest level to any x.
template <int bits>
class EvenLevels {
 public:
  static constexpr int kBits = bits;

  static const Groups& prepare(const Groups& ratios) { return ratios; }

  static ATOM_INLINE FourLevels nearest(const Groups& ratios, int quad, int trial) {
    const float place = -(kOffset + (trial - kTrials / 2) / 4.0f);
    FourLevels levels;
    ATOM_UNROLL for (int j = 0; j < 4; j++)
      levels[j] = level(ratios[4 * quad + j] * place);
    return levels;
  }

  static ATOM_INLINE Vec code(Vec x) { return level(x) + kOffset; }

 private:
  static constexpr float kOffset = 1 << (bits - 1);

  static ATOM_INLINE Vec level(Vec x) { return min(max(x, splat(-kOffset)), splat(kOffset - 1)) + kRounder - kRounder; }
};

// Trials search the table with their ratios rounded to bytes, four to a lane.
class TableLevels {
 public:
  static constexpr int kBits = 4;
  using RatioBytes = std::array<Bytes, kQuads>;

  explicit TableLevels(const Levels& levels) {
    for (int code = 1; code < 16; code++) midpoints_[code] = (levels[code - 1] + levels[code]) / 2.0f;
    for (int trial = 0; trial < kTrials; trial++) {
      const bool is_low = trial < kLowTrials;
      const float place = (is_low ? levels.front() : levels.back()) * kPlaces[trial];
      for (int byte = 0; byte < 4 * kLanes; byte++) {
        const int rank = byte % 16;
        const float bound = midpoints_[is_low ? (16 - rank) % 16 : rank] / place * kByteOne;
        tables_[trial].levels[byte] = levels[is_low ? 15 - rank : rank];
        tables_[trial].bounds[byte] = std::clamp(std::floor(bound), -128.0f, 127.0f);
      }
    }
  }

  static ATOM_INLINE RatioBytes prepare(const Groups& ratios) {
    RatioBytes bytes;
    for (int quad = 0; quad < kQuads; quad++) {
      Bits word{};
      ATOM_UNROLL for (int j = 0; j < 4; j++)
        word |= (Bits(ratios[4 * quad + j] * kByteOne + kRounder) & 0xff) << 8 * j;
      bytes[quad] = Bytes(word);
    }
    return bytes;
  }

  ATOM_INLINE FourLevels nearest(const RatioBytes& ratios, int quad, int trial) const {
    const Table& table = tables_[trial];
    Bytes rank{};
    ATOM_UNROLL for (int step = 8; step > 0; step /= 2) {
      const Bytes higher = rank + int8_t(step);
      rank = ratios[quad] > Bytes(look_up(table.bounds, Bits(higher))) ? higher : rank;
    }
    const Bits found = look_up(table.levels, Bits(rank));
    FourLevels levels;
    ATOM_UNROLL for (int j = 0; j < 4; j++)
      levels[j] = to_floats(Ints(found << (24 - 8 * j)) >> 24);
    return levels;
  }

  ATOM_INLINE Vec code(Vec x) const {
    Vec found{};
    ATOM_UNROLL for (int code = 1; code < 16; code++)
      found = x > midpoints_[code] ? splat(code) : found;
    return found;
  }

 private:
  static constexpr float kByteOne = 127;
  // The first are shares of the lowest level, and the others of the highest.
  static constexpr float kPlaces[kTrials] = {1.09f, 1.03f, 0.97f, 0.91f, 0.85f, 0.79f, 1.05f, 0.97f, 0.89f};
  static constexpr int kLowTrials = 6;

  // In the order of their ratios: the levels, and the largest ratio that is nearer to the level before.
  struct Table {
    Bytes levels, bounds;
  };

  std::array<Table, kTrials> tables_;
  std::array<float, 16> midpoints_{};  // between each level and the one before
};

// Refits each trial's scale by least squares, and keeps the one that explains the most.
template <class LevelSet>
Vec best_scales(const LevelSet& level_set, const float* weights, const float* column_importance) {
  Vec largest{};
  Vec squares{};
  for (int64_t i = 0; i < kGroup; i++) {
    const Vec weight = load(weights + i * kLanes);
    largest = weight * weight > largest * largest ? weight : largest;
    squares += weight * weight;
  }
  const Vec inverse = inverse_or_zero(largest);
  const Vec mean_square = squares * inverse * inverse * (1.0f / kGroup);
  Groups ratios, importance, weighted_ratios;
  for (int64_t i = 0; i < kGroup; i++) {
    ratios[i] = load(weights + i * kLanes) * inverse;
    importance[i] = load(column_importance + i * kLanes);
    if constexpr (LevelSet::kBits == 4) importance[i] *= ratios[i] * ratios[i] + 8 * mean_square;
    weighted_ratios[i] = importance[i] * ratios[i];
  }
  const auto& prepared = level_set.prepare(ratios);
  Vec best{};
  Vec best_gain{};
  for (int trial = 0; trial < kTrials; trial++) {
    Vec correlations[4] = {};  // several, so that the sums do not wait for each other
    Vec level_squares[4] = {};
    ATOM_UNROLL for (int quad = 0; quad < kQuads; quad++) {
      const FourLevels levels = level_set.nearest(prepared, quad, trial);
      ATOM_UNROLL for (int j = 0; j < 4; j++) {
        correlations[j] += weighted_ratios[4 * quad + j] * levels[j];
        level_squares[j] += importance[4 * quad + j] * levels[j] * levels[j];
      }
    }
    const auto total = [](const Vec* sums) { return (sums[0] + sums[1]) + (sums[2] + sums[3]); };
    const Vec scale = total(correlations) * inverse_or_zero(total(level_squares));
    const Vec gain = scale * total(correlations);
    best = gain > best_gain ? scale : best;
    best_gain = max(gain, best_gain);
  }
  // No trial wins in a group that holds a NaN or an infinity, and a scale of 0 would pass it off as zeros.
  return squares < kInfinity ? best * largest : splat(kNaN);
}

// Writes the codes of two vectors of weights.
template <class LevelSet>
ATOM_INLINE void write_codes(const LevelSet& level_set, const float* weights, Vec inverse_scale, char* to) {
  const Vec low = level_set.code(load(weights) * inverse_scale);
  const Vec high = level_set.code(load(weights + kLanes) * inverse_scale);
  if constexpr (LevelSet::kBits == 4) {
    store_low_bytes(to, to_ints(shuffle<kEvens>(low, high) + 16 * shuffle<kOdds>(low, high)));
  } else {
    store_low_bytes(to, to_ints(low));
    store_low_bytes(to + kLanes, to_ints(high));
  }
}

// Each column's sum of squares, or 0 if that is not finite. The order of the sums does not depend on the threads.
void sum_column_squares(Team& team, const Tensor& weight, float* to) {
  constexpr int64_t kBands = 8;
  constexpr int64_t kTileColumns = 1024;
  const int64_t stride = round_up(weight.width(), kTileColumns);
  Scratch scratch;
  float* band_sums = scratch.floats(kBands * stride);
  team.for_each(kBands * stride / kTileColumns, [&](int64_t item) {
    const int64_t band = item * kTileColumns / stride;
    const int64_t first_column = item * kTileColumns % stride;
    const int64_t count = std::min(kTileColumns, weight.width() - first_column);
    float* sums = band_sums + item * kTileColumns;
    std::fill_n(sums, kTileColumns, 0.0f);
    with_float_type(weight.dtype, [&]<class T>(T) {
      for (int64_t row = weight.shape[0] * band / kBands; row < weight.shape[0] * (band + 1) / kBands; row++) {
        const T* from = reinterpret_cast<const T*>(weight.at(row, first_column));
        for (int64_t k = 0; k < count; k += kLanes) {
          prefetch_to_l2(from + k, 2 * weight.stride[0] * weight.item_size);
          const Vec x = load_up_to(from + k, count - k);
          store(sums + k, load(sums + k) + x * x);
        }
      }
    });
  });
  for (int64_t k = 0; k < weight.width(); k += kLanes) {
    Vec total{};
    for (int64_t band = 0; band < kBands; band++) total += load(band_sums + band * stride + k);
    store(to + k, total < kInfinity ? total : Vec{});
  }
}

void guess_importance(Team& team, const Tensor& weight, float* to) {
  constexpr float kPriorRows = 32;
  constexpr float kMostImportance = 32;
  const int64_t columns = weight.width();
  sum_column_squares(team, weight, to);
  Scratch scratch;
  float* sorted = scratch.floats(columns);
  std::copy_n(to, columns, sorted);
  std::nth_element(sorted, sorted + (columns - 1) / 2, sorted + columns);
  const float median = sorted[(columns - 1) / 2];
  const float rows = weight.shape[0];
  for (int64_t k = 0; k < columns; k += kLanes) {
    const Vec ratio = (load(to + k) / median * rows + kPriorRows) / (rows + kPriorRows);
    const Vec square = ratio * ratio;
    store(to + k, min(max(square, 1.0f / (square * square)), splat(kMostImportance)));
  }
}

class Quantize final : public Op {
 public:
  Quantize(const Tensor& values, const Tensor& scales, const Tensor& weight, const AtomEncoding& encoding,
           const Tensor& importance)
      : values_(values),
        scales_(scales),
        weight_(weight),
        importance_(importance),
        encoding_(kEncodings[find_encoding(encoding)]) {
    const int bits = encoding_.bits;
    const bool is_even = encoding_.is_unsigned() && (bits == 4 || bits == 8) && encoding.offset == 1 << (bits - 1);
    const bool is_table = encoding_.number_format == ATOM_NUMBER_NONLINEAR && !encoding_.codebook.columns;
    require(is_even || is_table, "weights are quantized to OFFSET_INT4, NONLINEAR4 or OFFSET_INT8");
    weight.expect_floats("weight", {kAny, kAny});
    scales.expect_floats("scales", {weight.shape[0], ceil_div(weight.width(), kGroup)});
    values.expect_shape("values", {weight.shape[0], scales.width() * kGroup * bits / 8});
    require(values.dtype == ATOM_UINT8 && values.stride[1] == 1, "values must be consecutive bytes");
    if (importance) importance.expect_floats("importance", {weight.width()});
  }

  void run(Team& team) const override {
    if (!weight_.shape[0] || !weight_.width()) return;
    if (!encoding_.is_unsigned()) quantize(team, TableLevels(encoding_.levels));
    else if (encoding_.bits == 4) quantize(team, EvenLevels<4>{});
    else quantize(team, EvenLevels<8>{});
  }

 private:
  int64_t padded_columns() const { return round_up(scales_.width(), kLanes) * kGroup; }

  template <class LevelSet>
  void quantize(Team& team, const LevelSet& level_set) const {
    const int64_t columns = weight_.width();
    Scratch scratch;
    float* importance = scratch.floats(padded_columns());
    float* transposed = scratch.floats(padded_columns());
    if (importance_) widen(importance_.dtype, importance_.data, columns, importance);
    else if (LevelSet::kBits == 4) guess_importance(team, weight_, importance);
    else std::fill_n(importance, columns, 1.0f);
    std::fill(importance + columns, importance + padded_columns(), 0.0f);
    for (int64_t k = 0; k < padded_columns(); k += kLanes * kGroup)
      transpose(importance + k, kGroup, kLanes, kGroup, transposed + k, kLanes);
    team.for_rows(weight_.shape[0], columns,
                  [&](int64_t first, int64_t end) { quantize_rows(level_set, transposed, first, end); });
  }

  template <class LevelSet>
  void quantize_rows(const LevelSet& level_set, const float* importance, int64_t first, int64_t end) const {
    const int64_t num_groups = scales_.width();
    Scratch scratch;
    float* weights = scratch.floats(padded_columns());
    float* transposed = scratch.floats(kGroup * kLanes);
    float* scales = scratch.floats(padded_columns() / kGroup);
    std::fill_n(weights, padded_columns(), 0.0f);
    for (int64_t row = first; row < end; row++) {
      widen(weight_.dtype, weight_.at(row), weight_.width(), weights);
      for (int64_t group = 0; group < num_groups; group += kLanes) {
        for (int64_t byte = 0; byte < kLanes * kGroup * weight_.item_size; byte += kCacheLine)
          prefetch_to_l2(weight_.at(row), (weight_.stride[0] + group * kGroup) * weight_.item_size + byte);
        transpose(weights + group * kGroup, kGroup, kLanes, kGroup, transposed, kLanes);
        store(scales + group, best_scales(level_set, transposed, importance + group * kGroup));
      }
      // The codes are chosen for the scales as stored.
      narrow(scales, num_groups, scales_.dtype, scales_.at(row));
      widen(scales_.dtype, scales_.at(row), num_groups, scales);
      for (int64_t group = 0; group < num_groups; group += kLanes)
        store(scales + group, inverse_or_zero(load(scales + group)));
      for (int64_t k = 0; k < num_groups * kGroup; k += 2 * kLanes)
        write_codes(level_set, weights + k, splat(scales[k / kGroup]), values_.at(row, k * LevelSet::kBits / 8));
    }
  }

  Tensor values_, scales_, weight_, importance_;
  const Encoding& encoding_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_quantize(AtomTensor values, AtomTensor scales, AtomTensor weight, AtomEncoding encoding,
                          AtomTensor importance) {
  return atom::create<atom::Quantize>(values, scales, weight, encoding, importance);
}
