#include "softmax_stream.h"

#include <cmath>

namespace atom {
namespace {

// Finite, so that a row which has seen no key yet subtracts it without making a NaN.
constexpr float kNothingYet = std::numeric_limits<float>::lowest();

constexpr int kMostTogether = std::min<int>(kDotInputs, 4);

ATOM_INLINE Ints is_visible(Vec age, int64_t window) {
  const float limit = window ? float(window) : kInfinity;
  return (age >= 0.0f) & (age < limit);
}

ATOM_INLINE Vec hide_unless_visible(Vec scores, Vec age, int64_t window) {
  return is_visible(age, window) ? scores : splat(-kInfinity);
}

}  // namespace

void write_normalized(float* result, int64_t value_width, DType dtype, char* to, const Tensor& sinks, int64_t head) {
  const Totals totals = totals_of(result, value_width);
  const float normalizer = 1.0f / (totals.weight + (sinks ? std::exp(sinks.number(head) - totals.highest) : 0));
  for (int64_t c = 0; c < value_width; c += kLanes) store(result + c, load(result + c) * normalizer);
  narrow(result, value_width, dtype, to);
}

int64_t SoftmaxStream::floats_needed(const Shape& shape) {
  const int64_t per_row = 2 * round_up(shape.key_width, kLanes) + 2 * result_stride(shape.value_width) + 3;
  return round_up(shape.rows, kPanel) * per_row + kBlockKeys * kPanel;
}

SoftmaxStream::SoftmaxStream(const Shape& shape, float* memory)
    : shape_(shape),
      padded_rows_(round_up(shape.rows, kPanel)),
      key_stride_(round_up(shape.key_width, kLanes)),
      value_stride_(round_up(shape.value_width, kLanes)),
      result_stride_(result_stride(shape.value_width)) {
  auto take = [&](int64_t floats) { return std::exchange(memory, memory + floats); };
  scores_ = take(kBlockKeys * kPanel);
  queries_ = take(padded_rows_ * key_stride_);
  results_ = take(padded_rows_ * result_stride_);
  query_panels_ = take(padded_rows_ * key_stride_);
  output_panels_ = take(padded_rows_ * value_stride_);
  highest_ = take(padded_rows_);
  weights_ = take(padded_rows_);
  offsets_ = take(padded_rows_);
}

bool SoftmaxStream::few_rows() const { return shape_.rows <= std::max(kDotInputs, kLanes / 2); }

void SoftmaxStream::start(float scale) {
  for (float* q = queries_; q < query(shape_.rows); q += kLanes) store(q, load(q) * scale);
  std::fill_n(highest_, padded_rows_, kNothingYet);
  std::fill_n(weights_, padded_rows_, 0.0f);
  for (int64_t row = 0; row < padded_rows_; row++) offsets_[row] = row / shape_.group;
  if (few_rows()) return void(std::fill_n(results_, shape_.rows * result_stride_, 0.0f));

  std::fill(query(shape_.rows), query(padded_rows_), 0.0f);
  std::fill_n(output_panels_, padded_rows_ * value_stride_, 0.0f);
  for (int64_t row = 0; row < shape_.rows; row += kPanel)
    transpose(query(row), key_stride_, kPanel, key_stride_, query_panels_ + row * key_stride_, kPanel);
}

SoftmaxStream::KeyRange SoftmaxStream::seen_by_all(int64_t first_row, int64_t last_row, int64_t first,
                                                   int64_t count) const {
  const int64_t earliest = shape_.position + int64_t(offsets_[first_row]) - first;
  const int64_t latest = shape_.position + int64_t(offsets_[last_row]) - first;
  const int64_t begin = shape_.window ? std::clamp<int64_t>(latest + 1 - shape_.window, 0, count) : 0;
  return {begin, std::clamp(earliest + 1, begin, count)};
}

bool SoftmaxStream::values_are_finite(const KeyBlock& block, KeyRange keys) const {
  Vec zeros{};
  for (int64_t key = keys.begin; key < keys.end; key++) {
    Vec own{};  // a chain of its own for each key, so that the additions overlap
    for (int64_t i = 0; i < value_stride_; i += kLanes) own += load(block.values + key * block.value_stride + i) * 0.0f;
    zeros += own;
  }
  return sum(zeros) == 0.0f;
}

// For one vector of a panel's rows. It adds in the tiles' order, so a row that sees no NaN gets the very same bits.
void SoftmaxStream::add_visible_values(const KeyBlock& block, int64_t count, int64_t row, const float* weights,
                                       Vec fade) {
  const Vec first_age = load(offsets_ + row) + float(shape_.position - block.first);
  float* outputs = output_panels_ + row / kPanel * kPanel * value_stride_ + row % kPanel;
  for (int64_t channel = 0; channel < value_stride_; channel++, outputs += kPanel) {
    Vec total = load(outputs) * fade;
    for (int64_t key = 0; key < count; key++) {
      const Vec value = splat(block.values[key * block.value_stride + channel]);
      total += (is_visible(first_age - float(key), shape_.window) ? value : Vec{}) * load(weights + key * kPanel);
    }
    store(outputs, total);
  }
}

template <int rows, class T>
void SoftmaxStream::absorb_rows(const StoredBlock& block, Lookahead& next, int64_t first_row) {
  for (int64_t key = 0; key < block.count; key += kDotRows) {
    next.fetch(kDotRows);
    DotTile<rows> tile;
    for (int64_t i = 0; i < key_stride_; i += kLanes)
      tile.add(query(first_row) + i, key_stride_,
               [&](int r) { return load(reinterpret_cast<const T*>(block.keys[key + r]) + i); });
    ATOM_UNROLL for (int r = 0; r < rows; r++)
      write(scores_ + r * kBlockKeys + key, tile.totals(r));
  }

  Vec fade[rows];
  for (int r = 0; r < rows; r++) {
    next.fetch(kDotRows);
    const int64_t row = first_row + r;
    float* scores = scores_ + r * kBlockKeys;
    Vec peaks = splat(highest_[row]), total{};
    for (int64_t key = 0; key < block.count; key += kLanes) {
      const Vec index = lane_numbers() + float(key), age = float(shape_.position - block.first) + offsets_[row] - index;
      const Vec visible = hide_unless_visible(nan_unless_finite(load(scores + key)),
                                              index < float(block.count) ? age : splat(-1.0f), shape_.window);
      store(scores + key, visible);
      peaks = max(peaks, visible);
    }
    const float highest = largest(peaks);
    for (int64_t key = 0; key < block.count; key += kLanes) {
      const Vec weight = exp(load(scores + key) - highest);
      store(scores + key, weight);
      total += weight;
    }
    fade[r] = exp(splat(highest_[row] - highest));
    highest_[row] = highest;
    weights_[row] = weights_[row] * fade[r][0] + sum(total);
  }

  const KeyRange common = seen_by_all(first_row, first_row + rows - 1, block.first, block.count);
  const bool all_visible = common.end - common.begin == block.count;
  KeyRange seen[rows];
  for (int r = 0; r < rows; r++)
    seen[r] = all_visible ? common : seen_by_all(first_row + r, first_row + r, block.first, block.count);

  constexpr int64_t kVectors = 4;
  for (int64_t i = 0; i < value_stride_; i += kVectors * kLanes)
    with_count<kVectors>((value_stride_ - i) / kLanes, [&](auto vectors) {
      float* results = results_ + first_row * result_stride_ + i;
      OuterTile<rows, vectors> tile;
      tile.load_from(results, result_stride_);
      tile.each([&](int r, int v) { tile.sums[r][v] *= fade[r]; });
      auto add_values = [&](auto sees) __attribute__((always_inline)) {
        for (int64_t key = 0; key < block.count; key++) {
          if (key % 2) next.fetch(1);
          const T* values = reinterpret_cast<const T*>(block.values[key]) + i;
          tile.each([&](int r, int v) {
            if (sees(r, key)) tile.sums[r][v] += splat(scores_[r * kBlockKeys + key]) * load(values + v * kLanes);
          });
        }
      };
      if (all_visible) add_values([](int, int64_t) { return true; });
      else add_values([&](int r, int64_t key) { return seen[r].holds(key); });
      tile.store_to(results, result_stride_);
    });
}

template <int vectors>
void SoftmaxStream::absorb_panel(const KeyBlock& block, int64_t first_row) {
  const int64_t earliest = shape_.position + first_row / shape_.group;
  const int64_t last_row = std::min(first_row + kPanel, shape_.rows) - 1;
  const int64_t latest = shape_.position + last_row / shape_.group;
  const int64_t count = std::min(block.count, latest + 1 - block.first);
  if (count <= 0 || (shape_.window && earliest - (block.first + count - 1) >= shape_.window)) return;
  const KeyRange common = seen_by_all(first_row, last_row, block.first, count);
  const bool all_visible = common.end - common.begin == count;

  for (int64_t key = 0; key < count; key += kOuterRows) {
    block.next.fetch(kOuterRows / 2);
    OuterTile<kOuterRows, vectors> tile;
    tile.clear();
    tile.add(block.keys + key * block.key_stride, block.key_stride, 1, query_panels_ + first_row * key_stride_, kPanel,
             shape_.key_width);
    tile.store_to(scores_ + key * kPanel, kPanel);
  }

  Vec fade[vectors];
  for (int v = 0; v < vectors; v++) {
    const int64_t row = first_row + v * kLanes;
    float* scores = scores_ + v * kLanes;
    Vec highest = load(highest_ + row), total{};
    if (all_visible) {
      for (int64_t key = 0; key < count; key++) {
        const Vec score = load(scores + key * kPanel);
        highest = max(highest, score);
        total += score * 0.0f;  // NaN unless the score is finite, and free while the maximum waits for itself
      }
    } else {
      const Vec first_age = load(offsets_ + row) + float(shape_.position - block.first);
      for (int64_t key = 0; key < count; key++) {
        const Vec score =
            hide_unless_visible(nan_unless_finite(load(scores + key * kPanel)), first_age - float(key), shape_.window);
        store(scores + key * kPanel, score);
        highest = max(highest, score);
      }
    }
    for (int64_t key = 0; key < count; key++) {
      const Vec weight = exp(load(scores + key * kPanel) - highest);
      store(scores + key * kPanel, weight);
      total += weight;
    }
    fade[v] = exp(load(highest_ + row) - highest);
    store(highest_ + row, highest);
    store(weights_ + row, load(weights_ + row) * fade[v] + total);
  }

  if (!all_visible && !(values_are_finite(block, {0, common.begin}) && values_are_finite(block, {common.end, count}))) {
    for (int v = 0; v < vectors; v++)
      add_visible_values(block, count, first_row + v * kLanes, scores_ + v * kLanes, fade[v]);
    return;
  }

  auto add_values = [&](int64_t channel, auto channels) {
    float* outputs = output_panels_ + first_row * value_stride_ + channel * kPanel;
    block.next.fetch(1);
    OuterTile<channels, vectors> tile;
    tile.load_from(outputs, kPanel);
    tile.each([&](int r, int v) { tile.sums[r][v] *= fade[v]; });
    tile.add(block.values + channel, 1, block.value_stride, scores_, kPanel, count);
    tile.store_to(outputs, kPanel);
  };
  // A padded width is a multiple of 4, so what is left after the whole tiles is even.
  for (int64_t channel = 0; channel < value_stride_; channel += kOuterRows)
    with_count<kOuterRows / 2>((value_stride_ - channel) / 2,
                               [&](auto pairs) { add_values(channel, std::integral_constant<int, 2 * pairs>{}); });
}

void SoftmaxStream::absorb(StoredBlock& block, DType dtype, Lookahead& next) {
  std::fill(block.keys + block.count, block.keys + round_up(block.count, kDotRows), block.keys[0]);
  const int64_t together = ceil_div(shape_.rows, ceil_div(shape_.rows, kMostTogether));
  with_float_type(dtype, [&]<class T>(T) {
    for (int64_t row = 0; row < shape_.rows; row += together)
      with_count<kMostTogether>(std::min(together, shape_.rows - row),
                                [&](auto rows) { absorb_rows<rows, T>(block, next, row); });
  });
}

void SoftmaxStream::absorb(const KeyBlock& block) {
  if (few_rows()) {
    StoredBlock stored{{}, {}, block.first, block.count};
    for (int64_t i = 0; i < block.count; i++) {
      stored.keys[i] = reinterpret_cast<const char*>(block.keys + i * block.key_stride);
      stored.values[i] = reinterpret_cast<const char*>(block.values + i * block.value_stride);
    }
    return absorb(stored, DType::float32, block.next);
  }
  for (int64_t row = 0; row < shape_.rows; row += kPanel) {
    if (shape_.rows - row > kLanes) absorb_panel<2>(block, row);
    else absorb_panel<1>(block, row);
  }
}

float* SoftmaxStream::finish() {
  if (!few_rows())
    for (int64_t row = 0; row < shape_.rows; row += kPanel)
      transpose(output_panels_ + row * value_stride_, kPanel, value_stride_, kPanel, results_ + row * result_stride_,
                result_stride_);
  for (int64_t row = 0; row < shape_.rows; row++)
    totals_of(results_ + row * result_stride_, shape_.value_width) = {highest_[row], weights_[row]};
  return results_;
}

}  // namespace atom
