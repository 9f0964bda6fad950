#include "attention/online_softmax.h"

#include "vectors/math.h"

namespace atom {
namespace {

// Finite, so that a row which has seen no key yet subtracts it without making a NaN.
constexpr float kInitialMax = std::numeric_limits<float>::lowest();
constexpr int kMaxRowsTogether = std::min<int>(kDotInputs, 4);

ATOM_INLINE Ints is_visible(Vec distance, int64_t window) {
  const float limit = window ? float(window) : kInfinity;
  return (distance >= 0.0f) & (distance < limit);
}

ATOM_INLINE Vec masked(Vec scores, Vec distance, int64_t window) {
  return is_visible(distance, window) ? nan_unless_finite(scores) : splat(-kInfinity);
}

}  // namespace

void RowResult::merge(const RowResult& other) const {
  const float new_max = std::max(row_max(), other.row_max());
  const float rescale = std::exp(row_max() - new_max);
  const float other_rescale = std::exp(other.row_max() - new_max);
  for (int64_t c = 0; c < v_head_dim_; c += kLanes)
    store(acc_ + c, load(acc_ + c) * rescale + load(other.acc_ + c) * other_rescale);
  row_sum() = row_sum() * rescale + other.row_sum() * other_rescale;
  row_max() = new_max;
}

void RowResult::write_normalized(DType dtype, char* to, const Tensor& sinks, int64_t head) const {
  const float sink = sinks ? std::exp(sinks.number(head) - row_max()) : 0;
  const float normalizer = 1.0f / (row_sum() + sink);
  for (int64_t c = 0; c < v_head_dim_; c += kLanes) store(acc_ + c, load(acc_ + c) * normalizer);
  narrow(acc_, v_head_dim_, dtype, to);
}

OnlineSoftmax::OnlineSoftmax(const Shape& shape, Scratch& scratch)
    : shape_(shape),
      padded_rows_(round_up(shape.num_rows, kPanel)),
      key_stride_(round_up(shape.head_dim, kLanes)),
      value_stride_(round_up(shape.v_head_dim, kLanes)),
      result_stride_(RowResult::size(shape.v_head_dim)),
      scores_(scratch.floats(kBlockKeys * kPanel)),
      queries_(scratch.floats(padded_rows_ * key_stride_)),
      results_(scratch.floats(padded_rows_ * result_stride_)),
      query_panels_(scratch.floats(padded_rows_ * key_stride_)),
      output_panels_(scratch.floats(padded_rows_ * value_stride_)),
      row_max_(scratch.floats(padded_rows_)),
      row_sum_(scratch.floats(padded_rows_)),
      token_of_row_(scratch.floats(padded_rows_)) {}

bool OnlineSoftmax::has_few_rows() const { return shape_.num_rows <= std::max(kDotInputs, kLanes / 2); }

void OnlineSoftmax::start(float scale, float soft_cap) {
  soft_cap_ = soft_cap;
  for (float* q = queries_; q < query(shape_.num_rows); q += kLanes) store(q, load(q) * scale);
  std::fill_n(row_max_, padded_rows_, kInitialMax);
  std::fill_n(row_sum_, padded_rows_, 0.0f);
  for (int32_t row = 0; row < padded_rows_; row++) token_of_row_[row] = row / int32_t(shape_.group_size);
  if (has_few_rows()) {
    std::fill_n(results_, shape_.num_rows * result_stride_, 0.0f);
    return;
  }
  std::fill(query(shape_.num_rows), query(padded_rows_), 0.0f);
  std::fill_n(output_panels_, padded_rows_ * value_stride_, 0.0f);
  for (int64_t row = 0; row < shape_.num_rows; row += kPanel)
    transpose(query(row), key_stride_, kPanel, key_stride_, query_panels_ + row * key_stride_, kPanel);
}

OnlineSoftmax::KeyRange OnlineSoftmax::seen_by_all(int64_t first_row, int64_t last_row, int64_t first_key,
                                                   int64_t num_keys) const {
  const int64_t earliest = shape_.position + int64_t(token_of_row_[first_row]) - first_key;
  const int64_t latest = shape_.position + int64_t(token_of_row_[last_row]) - first_key;
  const int64_t begin = shape_.window ? std::clamp<int64_t>(latest + 1 - shape_.window, 0, num_keys) : 0;
  return {.begin = begin, .end = std::clamp(earliest + 1, begin, num_keys)};
}

ATOM_INLINE Vec OnlineSoftmax::distances(int64_t first_row, int64_t key) const {
  return load(token_of_row_ + first_row) + float(shape_.position - key);
}

ATOM_INLINE void OnlineSoftmax::cap(float* scores, int64_t count, int64_t stride) const {
  if (soft_cap_ == 0) return;
  const float inverse = 1 / soft_cap_;
  for (int64_t i = 0; i < count; i++)
    store(scores + i * stride, soft_cap_ * tanh(nan_unless_finite(load(scores + i * stride)) * inverse));
}

// Turns one row's scores into probabilities and updates its statistics. Returns the factor for its output so far.
ATOM_INLINE Vec OnlineSoftmax::softmax_row(const StoredBlock& block, int64_t row, float* scores) {
  cap(scores, ceil_div(block.num_keys, kLanes), kLanes);
  const float first_distance = float(shape_.position - block.first_key) + token_of_row_[row];
  Vec maxima = splat(row_max_[row]);
  for (int64_t key = 0; key < block.num_keys; key += kLanes) {
    const Vec keys = lane_numbers() + float(key);
    const Vec distance = keys < float(block.num_keys) ? first_distance - keys : splat(-1.0f);
    const Vec visible = masked(load(scores + key), distance, shape_.window);
    store(scores + key, visible);
    maxima = max(maxima, visible);
  }
  const float new_max = max_lane(maxima);
  Vec block_sum{};
  for (int64_t key = 0; key < block.num_keys; key += kLanes) {
    const Vec probs = exp(load(scores + key) - new_max);
    store(scores + key, probs);
    block_sum += probs;
  }
  const Vec rescale = exp(splat(row_max_[row] - new_max));
  row_max_[row] = new_max;
  row_sum_[row] = row_sum_[row] * rescale[0] + sum(block_sum);
  return rescale;
}

template <int rows, class T>
void OnlineSoftmax::add_to_rows(const StoredBlock& block, Lookahead& next, int64_t first_row) {
  for (int64_t key = 0; key < block.num_keys; key += kDotRows) {
    next.prefetch(kDotRows);
    DotTile<rows> tile;
    for (int64_t c = 0; c < key_stride_; c += kLanes)
      tile.add([&](int r) { return load(query(first_row + r) + c); },
               [&](int i) { return load(reinterpret_cast<const T*>(block.keys[key + i]) + c); });
    ATOM_UNROLL for (int r = 0; r < rows; r++)
      write(scores_ + r * kBlockKeys + key, tile.totals(r));
  }

  Vec rescale[rows];
  for (int r = 0; r < rows; r++) {
    next.prefetch(kDotRows);
    rescale[r] = softmax_row(block, first_row + r, scores_ + r * kBlockKeys);
  }

  const KeyRange common = seen_by_all(first_row, first_row + rows - 1, block.first_key, block.num_keys);
  const bool all_visible = common.end - common.begin == block.num_keys;
  KeyRange seen[rows];
  for (int r = 0; r < rows; r++)
    seen[r] = all_visible ? common : seen_by_all(first_row + r, first_row + r, block.first_key, block.num_keys);

  constexpr int64_t kVectors = 4;
  for (int64_t channel = 0; channel < value_stride_; channel += kVectors * kLanes)
    with_count<kVectors>((value_stride_ - channel) / kLanes, [&](auto vectors) {
      float* outputs = results_ + first_row * result_stride_ + channel;
      OuterTile<rows, vectors> tile;
      tile.load_from(outputs, result_stride_);
      tile.each([&](int r, int v) { tile.acc[r][v] *= rescale[r]; });
      auto add_values = [&](auto sees) __attribute__((always_inline)) {
        for (int64_t key = 0; key < block.num_keys; key++) {
          next.prefetch(1);
          const T* values = reinterpret_cast<const T*>(block.values[key]) + channel;
          tile.each([&](int r, int v) {
            if (sees(r, key)) tile.acc[r][v] += splat(scores_[r * kBlockKeys + key]) * load(values + v * kLanes);
          });
        }
      };
      if (all_visible) add_values([](int, int64_t) { return true; });
      else add_values([&](int r, int64_t key) { return seen[r].holds(key); });
      tile.store_to(outputs, result_stride_);
    });
}

// softmax_row for a vector of rows, whose scores lie kPanel apart.
ATOM_INLINE Vec OnlineSoftmax::softmax_lanes(int64_t first_row, int64_t first_key, int64_t num_keys, bool all_visible,
                                             float* scores) {
  cap(scores, num_keys, kPanel);
  const Vec old_max = load(row_max_ + first_row);
  Vec new_max = old_max;
  Vec block_sum{};
  if (all_visible) {
    for (int64_t key = 0; key < num_keys; key++) {
      const Vec score = load(scores + key * kPanel);
      new_max = max(new_max, score);
      block_sum += score * 0.0f;  // NaN unless the score is finite, and free while the maximum waits for itself
    }
  } else {
    const Vec first_distance = distances(first_row, first_key);
    for (int64_t key = 0; key < num_keys; key++) {
      const Vec score = masked(load(scores + key * kPanel), first_distance - float(key), shape_.window);
      store(scores + key * kPanel, score);
      new_max = max(new_max, score);
    }
  }
  for (int64_t key = 0; key < num_keys; key++) {
    const Vec probs = exp(load(scores + key * kPanel) - new_max);
    store(scores + key * kPanel, probs);
    block_sum += probs;
  }
  const Vec rescale = exp(old_max - new_max);
  store(row_max_ + first_row, new_max);
  store(row_sum_ + first_row, load(row_sum_ + first_row) * rescale + block_sum);
  return rescale;
}

bool OnlineSoftmax::values_are_finite(const WidenedBlock& block, KeyRange keys) const {
  Vec zeros{};
  for (int64_t key = keys.begin; key < keys.end; key++) {
    Vec own{};  // a chain of its own for each key, so that the additions overlap
    for (int64_t c = 0; c < value_stride_; c += kLanes) own += load(block.values + key * block.value_stride + c) * 0.0f;
    zeros += own;
  }
  return sum(zeros) == 0.0f;
}

// The slow way, for one vector of rows. It adds in the tiles' order, so a row that sees no NaN gets the very same bits.
void OnlineSoftmax::add_visible_values(const WidenedBlock& block, int64_t num_keys, int64_t first_row,
                                       const float* probs, Vec rescale) {
  const Vec first_distance = distances(first_row, block.first_key);
  float* outputs = output_panels_ + first_row / kPanel * kPanel * value_stride_ + first_row % kPanel;
  for (int64_t channel = 0; channel < value_stride_; channel++) {
    Vec acc = load(outputs + channel * kPanel) * rescale;
    for (int64_t key = 0; key < num_keys; key++) {
      const Vec value = splat(block.values[key * block.value_stride + channel]);
      acc += (is_visible(first_distance - float(key), shape_.window) ? value : Vec{}) * load(probs + key * kPanel);
    }
    store(outputs + channel * kPanel, acc);
  }
}

template <int vectors>
void OnlineSoftmax::add_to_panel(const WidenedBlock& block, Lookahead& next, int64_t first_row) {
  const int64_t last_row = std::min(first_row + kPanel, shape_.num_rows) - 1;
  const int64_t first_position = shape_.position + first_row / shape_.group_size;
  const int64_t last_position = shape_.position + last_row / shape_.group_size;
  const int64_t num_keys = std::min(block.num_keys, last_position + 1 - block.first_key);
  const bool behind_window = shape_.window && first_position - (block.first_key + num_keys - 1) >= shape_.window;
  if (num_keys <= 0 || behind_window) return;
  const KeyRange common = seen_by_all(first_row, last_row, block.first_key, num_keys);
  const bool all_visible = common.end - common.begin == num_keys;

  const Vectors queries{.data = query_panels_ + first_row * key_stride_, .stride = kPanel};
  for (int64_t key = 0; key < num_keys; key += kOuterRows) {
    next.prefetch(kOuterRows / 2);
    OuterTile<kOuterRows, vectors> tile;
    tile.clear();
    tile.add({.data = block.keys + key * block.key_stride, .row_stride = block.key_stride}, queries, shape_.head_dim);
    tile.store_to(scores_ + key * kPanel, kPanel);
  }

  Vec rescale[vectors];
  for (int v = 0; v < vectors; v++)
    rescale[v] = softmax_lanes(first_row + v * kLanes, block.first_key, num_keys, all_visible, scores_ + v * kLanes);

  const bool masking_is_safe =
      all_visible || (values_are_finite(block, {0, common.begin}) && values_are_finite(block, {common.end, num_keys}));
  if (!masking_is_safe) {
    for (int v = 0; v < vectors; v++)
      add_visible_values(block, num_keys, first_row + v * kLanes, scores_ + v * kLanes, rescale[v]);
    return;
  }

  // A padded head is a multiple of 4 wide, so what is left after the whole tiles is even.
  for (int64_t channel = 0; channel < value_stride_; channel += kOuterRows)
    with_count<kOuterRows / 2>((value_stride_ - channel) / 2, [&](auto channel_pairs) {
      float* outputs = output_panels_ + first_row * value_stride_ + channel * kPanel;
      const Scalars values{.data = block.values + channel, .row_stride = 1, .step = block.value_stride};
      next.prefetch(1);
      OuterTile<2 * channel_pairs, vectors> tile;
      tile.load_from(outputs, kPanel);
      tile.each([&](int r, int v) { tile.acc[r][v] *= rescale[v]; });
      tile.add(values, {.data = scores_, .stride = kPanel}, num_keys);
      tile.store_to(outputs, kPanel);
    });
}

void OnlineSoftmax::add_block(StoredBlock& block, DType dtype, Lookahead& next) {
  // The last tile reads a few keys too many, whose scores are masked.
  std::fill(block.keys + block.num_keys, block.keys + round_up(block.num_keys, kDotRows), block.keys[0]);
  const int64_t together = even_part(shape_.num_rows, kMaxRowsTogether);
  with_cache_type(dtype, [&]<class T>(T) {
    for (int64_t row = 0; row < shape_.num_rows; row += together)
      with_count<kMaxRowsTogether>(std::min(together, shape_.num_rows - row),
                                   [&](auto rows) { add_to_rows<rows, T>(block, next, row); });
  });
}

void OnlineSoftmax::add_block(const WidenedBlock& block, Lookahead& next) {
  if (has_few_rows()) {
    StoredBlock stored{.keys = {}, .values = {}, .first_key = block.first_key, .num_keys = block.num_keys};
    for (int64_t i = 0; i < block.num_keys; i++) {
      stored.keys[i] = reinterpret_cast<const char*>(block.keys + i * block.key_stride);
      stored.values[i] = reinterpret_cast<const char*>(block.values + i * block.value_stride);
    }
    return add_block(stored, ATOM_FLOAT32, next);
  }
  for (int64_t row = 0; row < shape_.num_rows; row += kPanel) {
    if (shape_.num_rows - row > kLanes) add_to_panel<2>(block, next, row);
    else add_to_panel<1>(block, next, row);
  }
}

void OnlineSoftmax::finish() {
  if (!has_few_rows())
    for (int64_t row = 0; row < shape_.num_rows; row += kPanel)
      transpose(output_panels_ + row * value_stride_, kPanel, value_stride_, kPanel, results_ + row * result_stride_,
                result_stride_);
  for (int64_t row = 0; row < shape_.num_rows; row++) {
    result(row).row_max() = row_max_[row];
    result(row).row_sum() = row_sum_[row];
  }
}

}  // namespace atom
