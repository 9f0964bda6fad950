// A block's keys are transposed, so that a lane is a key. For its values a lane is a channel. Both products are then
// made of the same tile, which broadcasts a few rows' queries or probabilities. Many rows share a packed copy
// of the block. A few are bound by memory, and take its words as they are read.
#include "attention/softmax.h"

#include "attention/cached_words.h"
#include "vectors/math.h"
#include "vectors/tiles.h"

namespace atom {
namespace {

// Finite, so that a row which sees no key subtracts it without making a NaN.
constexpr float kLowestMax = std::numeric_limits<float>::lowest();
constexpr int kTileRows = 6;
constexpr int kTileVectors = kRegisters / 8;
constexpr int64_t kTileWidth = kTileVectors * kLanes;
constexpr int64_t kRowsTogether = 48;  // whose scores stay in L1
constexpr int kMaxStreamingRows = 4;
constexpr int64_t kValuesTogether = 16;
constexpr int kStreamedVectors = kRegisters / 8;  // of values
constexpr int64_t kStreamedWidth = kStreamedVectors * kLanes;
constexpr int64_t kBlockVectors = kBlockKeys / kLanes;

// `b` is [depth][kTileWidth]. Packing asks ahead for half the bytes that it passes, and the tiles for the rest.
template <class Words, int rows, int vectors>
__attribute__((noinline)) void multiply_tile(Scalars a, const float* b, int64_t depth, float* out, int64_t out_stride,
                                             Lookahead& next) {
  constexpr int64_t kBurst = 8;
  OuterTile<rows, vectors> tile;
  tile.clear();
  for (; depth >= kBurst; depth -= kBurst, a.data += kBurst, b += kBurst * kTileWidth) {
    next.ask_for<kBurst * vectors * kLanes * Words::kColumns>();
    tile.template add<Words>({.data = a.data, .row_stride = a.row_stride}, {.data = b, .stride = kTileWidth}, kBurst);
  }
  tile.template add<Words>({.data = a.data, .row_stride = a.row_stride}, {.data = b, .stride = kTileWidth}, depth);
  tile.store_to(out, out_stride);
}

// Adds to some rows' scores of kLanes keys the products of a few channels.
template <class Words, class T, int rows>
__attribute__((noinline)) void add_keys_tile(Scalars queries, const char* const* keys, int64_t channel, float* scores) {
  using Cached = CachedWords<Words, T>;
  OuterTile<rows, 1> tile;
  tile.load_from(scores, kBlockKeys);
  const float* own[rows];
  ATOM_UNROLL for (int r = 0; r < rows; r++)
    own[r] = queries.data + r * queries.row_stride;
  Cached::of_keys(keys, channel, Cached::kKeyChannels, [&](int step, Vec words) {
    ATOM_UNROLL for (int r = 0; r < rows; r++)
      tile.acc[r][0] = Words::add_product(tile.acc[r][0], broadcast_word(own[r] + step), words);
  });
  tile.store_to(scores, kBlockKeys);
}

// Adds kValuesTogether values to kStreamedWidth channels of some rows' results.
template <class Words, class T, int rows>
__attribute__((noinline)) void add_values_tile(const float* probabilities, const char* const* values, int64_t channel,
                                               bool is_first, float* out, int64_t out_stride) {
  using Cached = CachedWords<Words, T>;
  OuterTile<rows, kStreamedVectors> tile;
  if (is_first) tile.clear();
  else tile.load_from(out, out_stride);
  ATOM_UNROLL for (int key = 0; key < kValuesTogether; key += Words::kColumns, probabilities++) {
    ATOM_UNROLL for (int half = 0; half < kStreamedVectors; half += 2)
      Cached::of_values(values + key, channel + half * kLanes, Cached::kValueChannels, [&](int v, Vec words) {
        ATOM_UNROLL for (int r = 0; r < rows; r++) {
          Vec& sums = tile.acc[r][half + v];
          sums = Words::add_product(sums, broadcast_word(probabilities + r * kBlockKeys), words);
        }
      });
  }
  tile.store_to(out, out_stride);
}

}  // namespace

// One block's work for all rows.
template <class Words>
class Softmax::BlockPass {
  static constexpr bool kInPairs = Words::kColumns == 2;
  static constexpr int64_t kValueSteps = kBlockKeys / Words::kColumns;

 public:
  BlockPass(Softmax& softmax, const KeyBlock& block, Lookahead& next, Scratch& scratch)
      : softmax_(softmax),
        shape_(softmax.shape_),
        block_(block),
        next_(next),
        key_steps_(round_up(shape_.head_dim, 2 * kLanes) / Words::kColumns),
        value_vectors_(ceil_div(shape_.v_head_dim, kLanes)),
        keys_(scratch.floats(key_steps_ * kBlockKeys)),
        values_(scratch.floats(round_up(shape_.v_head_dim, kTileWidth) * kValueSteps)),
        scores_(scratch.floats(kRowsTogether * kBlockKeys)),
        depth_(softmax.order_.depth()),
        all_see_all_(softmax.seen_by_all_.begin <= block.index * kBlockKeys + block.held.begin &&
                     softmax.seen_by_all_.end >= block.index * kBlockKeys + block.held.end) {}

  void run() {
    softmax_.order_.push(block_.index);
    softmax_.order_.pop_before(block_.index + 1);
    const int64_t key_unit = (shape_.cache_dtype == ATOM_FLOAT8 ? 4 : 2) * kLanes;
    const bool has_whole_tiles = shape_.head_dim % key_unit == 0 && shape_.v_head_dim % kStreamedWidth == 0;
    if (shape_.num_rows > kMaxStreamingRows || !all_see_all_ || !has_whole_tiles) return run_packed();
    with_stored_type([&]<class T>(T) {
      with_count<kMaxStreamingRows>(shape_.num_rows, [&](auto rows) {
        stream_keys<T, rows>();
        soften<rows>(/*first_row=*/0);
        stream_values<T, rows>();
      });
    });
    softmax_.merge_down(0, shape_.num_rows, depth_, softmax_.order_.depth());
  }

 private:
  struct Rows {
    int64_t first, count;
  };

  template <class Body>
  ATOM_INLINE void with_stored_type(Body&& body) const {
    if constexpr (!kInPairs) with_cache_type(shape_.cache_dtype, body);
    else if (shape_.cache_dtype == ATOM_FLOAT8) body(e4m3{});
    else body(bf16{});
  }

  template <class T, int rows>
  void stream_keys() {
    using Cached = CachedWords<Words, T>;
    const auto [begin, end] = block_.held;
    std::fill_n(scores_, rows * kBlockKeys, 0.0f);
    for (int64_t key = begin / kLanes * kLanes; key < end; key += kLanes)
      for (int64_t c = 0; c < shape_.head_dim; c += Cached::kKeyChannels) {
        next_.ask_for<kLanes * Cached::kKeyChannels * sizeof(T)>();
        const Scalars queries{.data = softmax_.queries_ + c / Words::kColumns, .row_stride = softmax_.query_stride_};
        add_keys_tile<Words, T, rows>(queries, block_.keys + key, c, scores_ + key);
      }
  }

  template <class T, int rows>
  void stream_values() {
    const auto [begin, end] = block_.held;
    float* const results = softmax_.stacked(0, depth_).data();
    const int64_t start = begin / kValuesTogether * kValuesTogether;
    for (int64_t key = start; key < end; key += kValuesTogether)
      for (int64_t c = 0; c < shape_.v_head_dim; c += kStreamedWidth) {
        next_.ask_for<kValuesTogether * kStreamedWidth * sizeof(T)>();
        add_values_tile<Words, T, rows>(scores_ + key / Words::kColumns, block_.values + key, c, key == start,
                                        results + c, softmax_.result_stride_);
      }
  }

  void run_packed() {
    with_stored_type([&]<class T>(T) { pack_keys<T>(); });
    for (int64_t first = 0; first < shape_.num_rows; first += kRowsTogether) {
      const Rows rows{.first = first, .count = std::min(kRowsTogether, shape_.num_rows - first)};
      score(rows);
      for (int64_t i = 0; i < rows.count; i += 4)
        with_count<4>(rows.count - i, [&](auto count) { soften<count>(first + i); });
      if (first == 0) {
        pack_values(block_);
        masking_is_safe_ = all_see_all_ || values_are_finite();
      }
      if (masking_is_safe_) add_values(rows);
      else add_values_row_by_row(rows);
      softmax_.merge_down(first, rows.count, depth_, softmax_.order_.depth());
    }
  }

  float* scores_of(int64_t row) const { return scores_ + row % kRowsTogether * kBlockKeys; }

  KeyRange seen_by(int64_t row) const {
    const KeyRange seen = softmax_.seen_[row].in_block(block_.index);
    return {.begin = std::max(seen.begin, block_.held.begin), .end = std::min(seen.end, block_.held.end)};
  }

  KeyRange seen_by_any(Rows rows) const {
    KeyRange any{.begin = kBlockKeys, .end = 0};
    for (int64_t row = rows.first; row < rows.first + rows.count; row++)
      if (const KeyRange seen = seen_by(row); !seen.empty())
        any = {.begin = std::min(any.begin, seen.begin), .end = std::max(any.end, seen.end)};
    return any.empty() ? KeyRange{} : any;
  }

  // Calls `body` with the first row of each tile, its count of rows as a constant, and the keys that any of them sees.
  template <class Body>
  ATOM_INLINE void for_each_tile(Rows rows, Body&& body) const {
    const int64_t end = rows.first + rows.count;
    const int64_t per_tile = even_part(rows.count, kTileRows);
    for (int64_t first = rows.first; first < end; first += per_tile) {
      const int64_t count = std::min(per_tile, end - first);
      const KeyRange seen = all_see_all_ ? block_.held : seen_by_any({.first = first, .count = count});
      with_count<kTileRows>(count, [&](auto constant) { body(first, constant, seen); });
    }
  }

  // Into [kBlockKeys / kTileWidth][steps][kTileWidth].
  template <class T>
  void pack_keys() {
    using Cached = CachedWords<Words, T>;
    const auto [begin, end] = block_.held;
    const int64_t head_dim = shape_.head_dim;
    for (int64_t first = begin / kLanes * kLanes; first < end; first += kLanes)
      for (int64_t c = 0; c < head_dim; c += Cached::kKeyChannels) {
        next_.ask_for<kLanes * Cached::kKeyChannels * sizeof(T) / 2>();
        float* to = keys_ + (first / kTileWidth * key_steps_ + c / Words::kColumns) * kTileWidth + first % kTileWidth;
        const auto keep = [&](int step, Vec words) { store(to + step * kTileWidth, words); };
        if (c + Cached::kKeyChannels <= head_dim) Cached::of_keys(block_.keys + first, c, Cached::kKeyChannels, keep);
        else Cached::of_keys(block_.keys + first, c, head_dim - c, keep);
      }
  }

  // Into [channels / kTileWidth][kValueSteps][kTileWidth].
  void pack_values(const KeyBlock& block) {
    const auto [begin, end] = block.held;
    const int64_t width = shape_.v_head_dim;
    with_stored_type([&]<class T>(T) {
      using Cached = CachedWords<Words, T>;
      for (int64_t first = begin / kValuesTogether * kValuesTogether; first < end; first += kValuesTogether)
        for (int64_t c = 0; c < width; c += Cached::kValueChannels) {
          next_.ask_for<kValuesTogether * Cached::kValueChannels * sizeof(T) / 2>();
          float* to = values_ + (c / kTileWidth * kValueSteps + first / Words::kColumns) * kTileWidth + c % kTileWidth;
          const auto pack_channels = [&](int64_t count) __attribute__((always_inline)) {
            ATOM_UNROLL_4 for (int key = 0; key < kValuesTogether; key += Words::kColumns, to += kTileWidth)
              Cached::of_values(block.values + first + key, c, count,
                                [&](int v, Vec words) { store(to + v * kLanes, words); });
          };
          if (c + Cached::kValueChannels <= width) pack_channels(Cached::kValueChannels);
          else pack_channels(width - c);
        }
    });
  }

  bool values_are_finite() const {
    Vec zeros{};
    for (int64_t step = block_.held.begin / Words::kColumns; step < ceil_div(block_.held.end, Words::kColumns);
         step++) {
      Vec own{};  // a chain of its own for each step, so that the additions overlap
      for (int64_t v = 0; v < value_vectors_; v++) {
        const float* values =
            values_ + (v / kTileVectors * kValueSteps + step) * kTileWidth + v % kTileVectors * kLanes;
        own = Words::add_product(own, load(values), Vec{});
      }
      zeros += own;
    }
    return sum(zeros) == 0.0f;
  }

  void score(Rows rows) {
    const int64_t depth = ceil_div(shape_.head_dim, Words::kColumns);
    const int64_t stride = softmax_.query_stride_;
    for (int64_t key = 0; key < block_.held.end; key += kTileWidth)
      for_each_tile(rows, [&](int64_t first, auto count, KeyRange seen) {
        if (seen.end <= key || seen.begin >= key + kTileWidth) return;
        with_count<kTileVectors>(ceil_div(seen.end - key, kLanes), [&](auto vectors) {
          multiply_tile<Words, count.value, vectors>({.data = softmax_.queries_ + first * stride, .row_stride = stride},
                                                     keys_ + key * key_steps_, depth, scores_of(first) + key,
                                                     kBlockKeys, next_);
        });
      });
  }

  void add_biases(Rows rows) const {
    for (int64_t row = rows.first; row < rows.first + rows.count; row++) {
      const float* bias = shape_.biases[row].of_block(block_.index);
      float* scores = scores_of(row);
      ATOM_UNROLL for (int key = 0; key < kBlockKeys; key += kLanes)
        store(scores + key, load(scores + key) + load(bias + key));
    }
  }

  // Turns the scores of up to four rows into words of probabilities, and writes their statistics.
  template <int rows>
  void soften(int64_t first_row) const {
    const bool is_whole = all_see_all_ && block_.held == KeyRange{0, kBlockKeys};
    float* scores = scores_of(first_row);
    if (shape_.biases) add_biases({.first = first_row, .count = rows});
    float maxima[rows];
    ATOM_UNROLL for (int r = 0; r < rows; r++)
      maxima[r] = max_lane(is_whole ? scale_scores</*masks=*/false>({}, scores + r * kBlockKeys)
                                    : scale_scores</*masks=*/true>(seen_by(first_row + r), scores + r * kBlockKeys));
    Vec by_lane[4] = {};
    ATOM_UNROLL for (int r = 0; r < rows; r++)
      by_lane[r] = exponentiate(scores + r * kBlockKeys, maxima[r]);
    const Quad totals = sums(by_lane[0], by_lane[1], by_lane[2], by_lane[3]);
    ATOM_UNROLL for (int r = 0; r < rows; r++) {
      const RowResult result = softmax_.stacked(first_row + r, depth_);
      result.row_max() = maxima[r];
      result.row_sum() = totals[r];
    }
  }

  // Returns the largest in each lane. A score that is not finite becomes NaN, and one that is not `seen` minus
  // infinity.
  template <bool masks>
  ATOM_INLINE Vec scale_scores(KeyRange seen, float* scores) const {
    const float scale = shape_.scale;
    const float soft_cap = shape_.soft_cap;
    Vec maxima = splat(kLowestMax);
    ATOM_UNROLL for (int v = 0; v < kBlockVectors; v++) {
      Vec score = nan_unless_finite(load(scores + v * kLanes) * scale);
      if (soft_cap) score = soft_cap * tanh(score * (1 / soft_cap));
      const Vec keys = lane_numbers() + float(v * kLanes);
      if (masks) score = (keys >= float(seen.begin)) & (keys < float(seen.end)) ? score : splat(-kInfinity);
      store(scores + v * kLanes, score);
      maxima = max(score, maxima);
    }
    return maxima;
  }

  // Returns the sums of each lane.
  ATOM_INLINE Vec exponentiate(float* scores, float row_max) const {
    const bool is_rough = kInPairs || shape_.may_round;
    const auto probabilities = [&](int v) __attribute__((always_inline)) {
      const Vec relative = load(scores + v * kLanes) - row_max;
      return is_rough ? rough_exp(relative) : exp(relative);
    };
    Vec sums{};
    ATOM_UNROLL for (int v = 0; v < kBlockVectors; v += Words::kColumns) {
      const Vec words = kInPairs ? to_pairs(probabilities(v), probabilities(v + 1)) : probabilities(v);
      const Vec ones = kInPairs ? to_pairs(splat(1.0f), splat(1.0f)) : splat(1.0f);
      store(scores + v / Words::kColumns * kLanes, words);
      sums = Words::add_product(sums, words, ones);
    }
    return sums;
  }

  void add_values(Rows rows) {
    for (int64_t v = 0; v < value_vectors_; v += kTileVectors)
      for_each_tile(rows, [&](int64_t first, auto count, KeyRange seen) {
        const int64_t step = seen.begin / Words::kColumns;
        const Scalars probabilities{.data = scores_of(first) + step, .row_stride = kBlockKeys};
        with_count<kTileVectors>(value_vectors_ - v, [&](auto vectors) {
          multiply_tile<Words, count.value, vectors>(
              probabilities, values_ + (v / kTileVectors * kValueSteps + step) * kTileWidth,
              ceil_div(seen.end, Words::kColumns) - step, softmax_.stacked(first, depth_).data() + v * kLanes,
              softmax_.result_stride_, next_);
        });
      });
  }

  // Each row meets only the values that it sees, and one that sees nothing amiss gets the very same bits.
  void add_values_row_by_row(Rows rows) {
    for (int64_t row = rows.first; row < rows.first + rows.count; row++) {
      KeyBlock own = block_;
      own.held = seen_by(row);
      if (!own.held.empty()) {
        own.repeat_ends();
        pack_values(own);
      }
      add_values({.first = row, .count = 1});
    }
  }

  Softmax& softmax_;
  const Shape shape_;
  const KeyBlock& block_;
  Lookahead& next_;
  int64_t key_steps_, value_vectors_;
  float *keys_, *values_;
  float* scores_;  // [kRowsTogether][kBlockKeys]
  int64_t depth_;  // where this block's results go
  bool all_see_all_;
  bool masking_is_safe_ = true;
};

Softmax::Softmax(const Shape& shape, Scratch& scratch)
    : shape_(shape),
      in_pairs_(bf16_dot_pays() && shape.may_round &&
                (shape.cache_dtype == ATOM_BFLOAT16 || shape.cache_dtype == ATOM_FLOAT8)),
      query_stride_(padded_stride(in_pairs_ ? ceil_div(shape.head_dim, 2) : shape.head_dim)),
      result_stride_(RowResult::size(shape.v_head_dim)),
      queries_(scratch.floats(shape.num_rows * query_stride_)),
      seen_(scratch.take<KeyRange>(shape.num_rows)),
      results_(scratch.floats(PairwiseOrder::max_depth(shape.num_blocks) * shape.num_rows * result_stride_)) {}

void Softmax::set_row(int64_t row, DType dtype, const char* query, KeyRange seen) {
  seen_[row] = seen;
  seen_by_all_ = {.begin = std::max(seen_by_all_.begin, seen.begin), .end = std::min(seen_by_all_.end, seen.end)};
  float* to = queries_ + row * query_stride_;
  if (!in_pairs_) return widen(dtype, query, shape_.head_dim, to);
  with_float_type(dtype, [&]<class T>(T) {
    for (int64_t c = 0; c < shape_.head_dim; c += 2 * kLanes)
      store(to + c / 2, load_pairs(reinterpret_cast<const T*>(query) + c, shape_.head_dim - c));
  });
}

void Softmax::add_block(const KeyBlock& block, const KeyBlock* next) {
  const int64_t item_size = shape_.cache_dtype == ATOM_FLOAT8 ? 1 : float_size(shape_.cache_dtype);
  const int64_t lead = shape_.num_rows <= kMaxStreamingRows ? kBlockKeys : 2 * kBlockKeys;
  Lookahead ahead(block, next, lead, shape_.head_dim * item_size, shape_.v_head_dim * item_size);
  Scratch scratch;
  if (!in_pairs_) BlockPass<Floats>(*this, block, ahead, scratch).run();
  else if constexpr (kHasBf16Dot) BlockPass<Pairs>(*this, block, ahead, scratch).run();
  ahead.finish();
}

void Softmax::merge_down(int64_t first_row, int64_t num_rows, int64_t top, int64_t depth) const {
  for (; top >= depth; top--) stacked(first_row, top - 1).merge(stacked(first_row, top), num_rows);
}

void Softmax::finish() { merge_down(0, shape_.num_rows, order_.depth() - 1, /*depth=*/1); }

}  // namespace atom
