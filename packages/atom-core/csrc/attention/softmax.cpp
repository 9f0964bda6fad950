// A block's keys are transposed, so that a lane is a key. For its values a lane is a channel. Both products are then
// made of the same tile, which broadcasts a few rows' queries or probabilities.
#include "attention/softmax.h"

#include <functional>

#include "vectors/math.h"
#include "vectors/tiles.h"

namespace atom {
namespace {

// Finite, so that a row which sees no key subtracts it without making a NaN.
constexpr float kLowestMax = std::numeric_limits<float>::lowest();
constexpr int kTileRows = kRegisters == 32 ? 6 : 3;
constexpr int kTileVectors = 4;
constexpr int64_t kTileWidth = kTileVectors * kLanes;
constexpr int64_t kRowsTogether = 48;  // whose scores stay in L1
constexpr int64_t kBlockVectors = kBlockKeys / kLanes;

// Two vectors of elements as one of Pairs, with zeros from `count` on.
template <class T>
ATOM_INLINE Vec load_pairs(const T* from, int64_t count) {
  if constexpr (std::is_same_v<T, bf16>)
    if (count >= 2 * kLanes) return read<Vec>(from);
  return to_pairs(load_up_to(from, count), count > kLanes ? load_up_to(from + kLanes, count - kLanes) : Vec{});
}

// Each word of the result is an element of `a` and the same of `b`, from element `first` on.
template <int first>
ATOM_INLINE Vec interleave(Vec a, Vec b) {
  using Halves = uint16_t __attribute__((vector_size(sizeof(Vec))));
  return [&]<int... i>(std::integer_sequence<int, i...>) __attribute__((always_inline)) {
#if defined(__clang__)
    return Vec(__builtin_shufflevector(Halves(a), Halves(b), (first + i / 2 + i % 2 * 2 * kLanes)...));
#else
    return Vec(__builtin_shuffle(Halves(a), Halves(b), Halves{(first + i / 2 + i % 2 * 2 * kLanes)...}));
#endif
  }(std::make_integer_sequence<int, 2 * kLanes>{});
}

// Each of a block's four steps asks for a quarter of the next block, as it passes `bytes` of the keys or of the values.
template <int64_t bytes>
ATOM_INLINE void read_ahead(Lookahead& next) {
  constexpr int kBursts = ceil_div(bytes / 2, Lookahead::kLinesPerBurst * kCacheLine);
  ATOM_UNROLL for (int i = 0; i < kBursts; i++)
    next.burst();
}

// `b` is [depth][kTileWidth].
template <class Words, int rows, int vectors>
__attribute__((noinline)) void multiply_tile(Scalars a, const float* b, int64_t depth, float* out, int64_t out_stride,
                                             Lookahead& next) {
  constexpr int64_t kBurst = 8;
  OuterTile<rows, vectors> tile;
  tile.clear();
  for (; depth >= kBurst; depth -= kBurst, a.data += kBurst, b += kBurst * kTileWidth) {
    read_ahead<kBurst * vectors * kLanes * Words::kColumns * sizeof(bf16)>(next);
    tile.template add<Words>({.data = a.data, .row_stride = a.row_stride}, {.data = b, .stride = kTileWidth}, kBurst);
  }
  tile.template add<Words>({.data = a.data, .row_stride = a.row_stride}, {.data = b, .stride = kTileWidth}, depth);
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
    with_cache_type(shape_.cache_dtype, [&]<class T>(T) { pack_keys<T>(); });
    pack_values(block_);
    const bool masking_is_safe = all_see_all_ || values_are_finite();
    const int64_t rows_together = masking_is_safe ? kRowsTogether : 1;
    for (int64_t first = 0; first < shape_.num_rows; first += rows_together) {
      const Rows rows{.first = first, .count = std::min(rows_together, shape_.num_rows - first)};
      if (!masking_is_safe) pack_values_seen_by(first);
      score(rows);
      for (int64_t i = 0; i < rows.count; i += kLanes)
        soften({.first = first + i, .count = std::min(kLanes, rows.count - i)}, scores_ + i * kBlockKeys);
      add_values(rows);
      softmax_.merge_down(first, rows.count, depth_, softmax_.order_.depth());
    }
  }

 private:
  struct Rows {
    int64_t first, count;
  };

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
    // Pairs take half the shuffles, even if they are split afterwards.
    constexpr bool kReadsPairs = kInPairs || std::is_same_v<T, bf16>;
    constexpr int64_t kChannels = kReadsPairs ? 2 * kLanes : kLanes;
    const auto [begin, end] = block_.held;
    const int64_t head_dim = shape_.head_dim;
    for (int64_t first = begin / kLanes * kLanes; first < end; first += kLanes) {
      const T* const* rows = reinterpret_cast<const T* const*>(block_.keys + first);
      float* to = keys_ + first / kTileWidth * key_steps_ * kTileWidth + first % kTileWidth;
      for (int64_t c = 0; c < head_dim; c += kChannels) {
        read_ahead<kLanes * kChannels * sizeof(T)>(next_);
        Vec square[kLanes];
        const auto load_square = [&](int64_t count) __attribute__((always_inline)) {
          ATOM_UNROLL for (int i = 0; i < kLanes; i++)
            square[i] = kReadsPairs ? load_pairs(rows[i] + c, count) : load_up_to(rows[i] + c, count);
        };
        if (c + kChannels <= head_dim) load_square(kChannels);
        else load_square(head_dim - c);
        transpose(square);
        ATOM_UNROLL for (int i = 0; i < kLanes; i++, to += kTileWidth) {
          if constexpr (kReadsPairs && !kInPairs) {
            store(to, first_of_pairs(Bits(square[i])));
            to += kTileWidth;
            store(to, second_of_pairs(Bits(square[i])));
          } else {
            store(to, square[i]);
          }
        }
      }
    }
  }

  // Into [channels / kTileWidth][kValueSteps][kTileWidth].
  void pack_values(const KeyBlock& block) {
    constexpr int64_t kKeysTogether = 16;
    constexpr int64_t kChannels = 2 * kLanes;
    const auto [begin, end] = block.held;
    const int64_t width = shape_.v_head_dim;
    float* const packed = values_;
    with_cache_type(shape_.cache_dtype, [&]<class T>(T) {
      for (int64_t first = begin / kKeysTogether * kKeysTogether; first < end; first += kKeysTogether)
        for (int64_t c = 0; c < width; c += kChannels) {
          read_ahead<kKeysTogether * kChannels * sizeof(T)>(next_);
          const T* const* rows = reinterpret_cast<const T* const*>(block.values + first);
          float* to = packed + (c / kTileWidth * kValueSteps + first / Words::kColumns) * kTileWidth + c % kTileWidth;
          const auto pack_channels = [&](int64_t count) __attribute__((always_inline)) {
            ATOM_UNROLL_4 for (int key = 0; key < kKeysTogether; key += Words::kColumns, to += kTileWidth) {
              if constexpr (kInPairs) {
                const Vec a = load_pairs(rows[key] + c, count);
                const Vec b = load_pairs(rows[key + 1] + c, count);
                store(to, interleave<0>(a, b));
                store(to + kLanes, interleave<kLanes>(a, b));
              } else {
                store(to, load_up_to(rows[key] + c, count));
                if (count > kLanes) store(to + kLanes, load_up_to(rows[key] + c + kLanes, count - kLanes));
              }
            }
          };
          if (c + kChannels <= width) pack_channels(kChannels);
          else pack_channels(width - c);
        }
    });
  }

  void pack_values_seen_by(int64_t row) {
    KeyBlock own = block_;
    own.held = seen_by(row);
    if (own.held.empty()) return;
    own.repeat_ends();
    pack_values(own);
  }

  bool values_are_finite() const {
    Vec zeros{};
    for (int64_t step = block_.held.begin / Words::kColumns; step < ceil_div(block_.held.end, Words::kColumns); step++) {
      Vec own{};  // a chain of its own for each step, so that the additions overlap
      for (int64_t v = 0; v < value_vectors_; v++) {
        const float* values = values_ + (v / kTileVectors * kValueSteps + step) * kTileWidth + v % kTileVectors * kLanes;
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
                                                     keys_ + key * key_steps_, depth,
                                                     scores_ + (first - rows.first) * kBlockKeys + key, kBlockKeys, next_);
        });
      });
  }

  // Turns the scores of up to kLanes rows into words of probabilities, and writes their statistics.
  void soften(Rows rows, float* scores) const {
    const bool is_whole = all_see_all_ && block_.held == KeyRange{0, kBlockKeys};
    Vec by_row[kLanes];
    std::fill(by_row + rows.count, by_row + kLanes, Vec{});
    for (int64_t i = 0; i < rows.count; i++)
      by_row[i] = is_whole ? scale_scores</*masks=*/false>({}, scores + i * kBlockKeys)
                           : scale_scores</*masks=*/true>(seen_by(rows.first + i), scores + i * kBlockKeys);
    float maxima[kLanes];
    store(maxima, fold_each(by_row, [](Vec a, Vec b) { return max(a, b); }));
    for (int64_t i = 0; i < rows.count; i++) by_row[i] = exponentiate(scores + i * kBlockKeys, maxima[i]);
    float sums[kLanes];
    store(sums, fold_each(by_row, std::plus<>()));
    for (int64_t i = 0; i < rows.count; i++) {
      const RowResult result = softmax_.stacked(rows.first + i, depth_);
      result.row_max() = maxima[i];
      result.row_sum() = sums[i];
    }
  }

  // Returns the largest in each lane. A score that is not finite becomes NaN, and one that is not `seen` minus infinity.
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
  static ATOM_INLINE Vec exponentiate(float* scores, float row_max) {
    const auto relative = [&](int v) { return load(scores + v * kLanes) - row_max; };
    Vec sums{};
    ATOM_UNROLL for (int v = 0; v < kBlockVectors; v += Words::kColumns) {
      const Vec words = kInPairs ? to_pairs(rough_exp(relative(v)), rough_exp(relative(v + 1))) : exp(relative(v));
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
        const Scalars probabilities{.data = scores_ + (first - rows.first) * kBlockKeys + step, .row_stride = kBlockKeys};
        with_count<kTileVectors>(value_vectors_ - v, [&](auto vectors) {
          multiply_tile<Words, count.value, vectors>(
              probabilities, values_ + (v / kTileVectors * kValueSteps + step) * kTileWidth,
              ceil_div(seen.end, Words::kColumns) - step, softmax_.stacked(first, depth_).data() + v * kLanes,
              softmax_.result_stride_, next_);
        });
      });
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
  Lookahead ahead(next, shape_.head_dim * item_size, shape_.v_head_dim * item_size);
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
