// A block's keys are transposed, so that a lane is a key. For its values a lane is a channel. Both products are then
// made of the same tile, which broadcasts a few rows' queries or probabilities.
#include "attention/softmax.h"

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

// `b` is [depth][kTileWidth].
template <class Words, int rows, int vectors>
__attribute__((noinline)) void multiply_tile(Scalars a, const float* b, int64_t depth, float* out, int64_t out_stride,
                                             Lookahead& next) {
  constexpr int64_t kBurst = 8;
  OuterTile<rows, vectors> tile;
  tile.clear();
  for (; depth >= kBurst; depth -= kBurst, a.data += kBurst, b += kBurst * kTileWidth) {
    next.prefetch(kBurst * vectors * kLanes * Words::kColumns);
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
        depth_(softmax.order_.depth()) {}

  void run() {
    softmax_.order_.push(block_.index);
    softmax_.order_.pop_before(block_.index + 1);
    with_cache_type(shape_.cache_dtype, [&]<class T>(T) { pack_keys<T>(); });
    pack_values(block_.held);
    const bool masking_is_safe = all_see_all() || values_are_finite();
    const int64_t rows_together = masking_is_safe ? kRowsTogether : 1;
    for (int64_t first = 0; first < shape_.num_rows; first += rows_together) {
      const Rows rows{.first = first, .count = std::min(rows_together, shape_.num_rows - first)};
      if (!masking_is_safe) pack_values(seen_by(first));
      score(rows);
      for (int64_t row = first; row < first + rows.count; row++) soften(row, scores_ + (row - first) * kBlockKeys);
      add_values(rows);
      for (int64_t row = first; row < first + rows.count; row++)
        softmax_.merge_down(row, depth_, softmax_.order_.depth());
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

  bool all_see_all() const {
    for (int64_t row = 0; row < shape_.num_rows; row++)
      if (seen_by(row) != block_.held) return false;
    return true;
  }

  // Calls `body` with the first row of each tile, its count of rows as a constant, and the keys that any of them sees.
  template <class Body>
  ATOM_INLINE void for_each_tile(Rows rows, Body&& body) const {
    const int64_t end = rows.first + rows.count;
    const int64_t per_tile = even_part(rows.count, kTileRows);
    for (int64_t first = rows.first; first < end; first += per_tile) {
      const int64_t count = std::min(per_tile, end - first);
      KeyRange any{.begin = kBlockKeys, .end = 0};
      for (int64_t row = first; row < first + count; row++)
        if (const KeyRange seen = seen_by(row); !seen.empty())
          any = {.begin = std::min(any.begin, seen.begin), .end = std::max(any.end, seen.end)};
      with_count<kTileRows>(count, [&](auto constant) { body(first, constant, any.empty() ? KeyRange{} : any); });
    }
  }

  // Into [kBlockKeys / kTileWidth][steps][kTileWidth]. A key that the block lacks repeats another, and is masked.
  template <class T>
  void pack_keys() {
    // Pairs take half the shuffles, even if they are split afterwards.
    constexpr bool kReadsPairs = kInPairs || std::is_same_v<T, bf16>;
    constexpr int64_t kChannels = kReadsPairs ? 2 * kLanes : kLanes;
    const auto [begin, end] = block_.held;
    const int64_t head_dim = shape_.head_dim;
    for (int64_t first = begin / kLanes * kLanes; first < end; first += kLanes) {
      const T* rows[kLanes];
      for (int i = 0; i < kLanes; i++) rows[i] = reinterpret_cast<const T*>(block_.keys[std::clamp(first + i, begin, end - 1)]);
      float* to = keys_ + first / kTileWidth * key_steps_ * kTileWidth + first % kTileWidth;
      for (int64_t c = 0; c < head_dim; c += kChannels) {
        next_.prefetch(kLanes * kChannels * sizeof(T) * 5 / 8);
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

  // Into [channels / kTileWidth][kValueSteps][kTileWidth]. The other half of a pair at an end repeats its own.
  void pack_values(KeyRange keys) {
    if (keys.empty()) return;
    const int64_t width = shape_.v_head_dim;
    with_cache_type(shape_.cache_dtype, [&]<class T>(T) {
      const auto row = [&](int64_t key) {
        return reinterpret_cast<const T*>(block_.values[std::clamp(key, keys.begin, keys.end - 1)]);
      };
      for (int64_t step = keys.begin / Words::kColumns; step < ceil_div(keys.end, Words::kColumns); step++) {
        next_.prefetch(width * sizeof(T) * Words::kColumns * 3 / 8);
        const T* first = row(step * Words::kColumns);
        const T* second = row(step * Words::kColumns + 1);
        for (uint64_t c = 0; c < uint64_t(width); c += kLanes * Words::kColumns) {
          float* to = values_ + (c / kTileWidth * kValueSteps + step) * kTileWidth + c % kTileWidth;
          if constexpr (kInPairs) {
            const Vec a = load_pairs(first + c, width - c);
            const Vec b = load_pairs(second + c, width - c);
            store(to, interleave<0>(a, b));
            store(to + kLanes, interleave<kLanes>(a, b));
          } else {
            store(to, load_up_to(first + c, width - c));
          }
        }
      }
    });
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

  // Turns a row's scores into words of probabilities, and writes its statistics.
  ATOM_INLINE void soften(int64_t row, float* scores) const {
    const KeyRange seen = seen_by(row);
    const bool sees_all = seen.end - seen.begin == kBlockKeys;
    Vec scaled[kBlockVectors];
    Vec maxima = splat(kLowestMax);
    ATOM_UNROLL for (int v = 0; v < kBlockVectors; v++) {
      Vec score = nan_unless_finite(load(scores + v * kLanes) * shape_.scale);
      if (shape_.soft_cap) score = shape_.soft_cap * tanh(score * (1 / shape_.soft_cap));
      const Vec keys = lane_numbers() + float(v * kLanes);
      if (!sees_all) score = (keys >= float(seen.begin)) & (keys < float(seen.end)) ? score : splat(-kInfinity);
      scaled[v] = score;
      maxima = max(score, maxima);
    }
    const float row_max = max_lane(maxima);
    Vec sums{};
    ATOM_UNROLL for (int v = 0; v < kBlockVectors; v += Words::kColumns) {
      if constexpr (kInPairs) {
        const Vec pairs = to_pairs(rough_exp(scaled[v] - row_max), rough_exp(scaled[v + 1] - row_max));
        store(scores + v / 2 * kLanes, pairs);
        sums = Words::add_product(sums, pairs, to_pairs(splat(1.0f), splat(1.0f)));
      } else {
        const Vec probabilities = exp(scaled[v] - row_max);
        store(scores + v * kLanes, probabilities);
        sums += probabilities;
      }
    }
    const RowResult result = softmax_.stacked(row, depth_);
    result.row_max() = row_max;
    result.row_sum() = sum(sums);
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
  float* to = queries_ + row * query_stride_;
  if (!in_pairs_) return widen(dtype, query, shape_.head_dim, to);
  with_float_type(dtype, [&]<class T>(T) {
    for (int64_t c = 0; c < shape_.head_dim; c += 2 * kLanes)
      store(to + c / 2, load_pairs(reinterpret_cast<const T*>(query) + c, shape_.head_dim - c));
  });
}

void Softmax::add_block(const KeyBlock& block, const KeyBlock* next) {
  Lookahead ahead;
  if (next) {
    const int64_t item_size = shape_.cache_dtype == ATOM_FLOAT8 ? 1 : float_size(shape_.cache_dtype);
    for (int64_t i = next->held.begin; i < next->held.end; i++) ahead.add(next->keys[i], shape_.head_dim * item_size);
    for (int64_t i = next->held.begin; i < next->held.end; i++)
      if (next->values[i] != next->keys[i]) ahead.add(next->values[i], shape_.v_head_dim * item_size);
  }
  Scratch scratch;
  if (!in_pairs_) BlockPass<Floats>(*this, block, ahead, scratch).run();
  else if constexpr (kHasBf16Dot) BlockPass<Pairs>(*this, block, ahead, scratch).run();
  ahead.prefetch_rest();
}

void Softmax::merge_down(int64_t row, int64_t top, int64_t depth) const {
  for (; top >= depth; top--) stacked(row, top - 1).merge(stacked(row, top));
}

void Softmax::finish() {
  for (int64_t row = 0; row < shape_.num_rows; row++) merge_down(row, order_.depth() - 1, /*depth=*/1);
}

}  // namespace atom
