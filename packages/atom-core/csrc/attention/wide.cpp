// A lane is a query. Keys and values are then broadcast, heads of any width fill their vectors, and the online softmax
// (Milakov and Gimelshein, 2018) never sums across lanes.
#include "attention/wide.h"

#include "attention/cached_words.h"
#include "vectors/math.h"
#include "vectors/tiles.h"

namespace atom {
namespace {

constexpr int kTileRows = 6;
constexpr int kTileVectors = kRegisters / 8;
constexpr int64_t kTileQueries = kTileVectors * kLanes;
constexpr int64_t kKeysTogether = 96;  // whose scores stay in L1
constexpr int64_t kMinQueries = 256;   // that pay for packing the keys
constexpr int64_t kPackedBytes = 16 << 20;

// out = out * factors + a b, where `b` and `out` have rows of kTileQueries. Without factors `out` is not read.
template <class Words, int rows>
__attribute__((noinline)) void multiply_tile(Scalars a, const float* b, int64_t depth, const Vec* factors, float* out) {
  OuterTile<rows, kTileVectors> tile;
  tile.clear();
  tile.template add<Words>(a, {.data = b, .stride = kTileQueries}, depth);
  if (factors)
    tile.each([&](int r, int v) {
      tile.acc[r][v] = multiply_add(load(out + r * kTileQueries + v * kLanes), factors[v], tile.acc[r][v]);
    });
  tile.store_to(out, kTileQueries);
}

template <class Words>
class WideAttention {
  static constexpr bool kInPairs = Words::kColumns == 2;
  static constexpr int64_t kRunColumns = kLanes * Words::kColumns;

 public:
  explicit WideAttention(const PagedAttention& attention)
      : op_(attention),
        num_keys_(op_.keys.shape[1]),
        num_kv_heads_(op_.keys.shape[2]),
        group_size_(op_.queries.shape[1] / num_kv_heads_),
        key_words_(ceil_div(op_.keys.width(), Words::kColumns)),
        key_stride_(round_up(key_words_, kLanes)),
        value_stride_(round_up(op_.values.width(), kRunColumns)),
        head_words_(num_keys_ * key_stride_ + ceil_div(num_keys_, Words::kColumns) * value_stride_) {}

  void run(Team& team) const {
    const int64_t heads_together = even_part(num_kv_heads_, ceil_div(kPackedBytes, head_words_ * sizeof(float)));
    const int64_t num_blocks = ceil_div(num_keys_, kKeysTogether);
    const int64_t num_tiles = ceil_div(op_.queries.shape[0], kTileQueries);
    Scratch scratch;
    float* packed = scratch.floats(heads_together * head_words_);
    for (int64_t first = 0; first < num_kv_heads_; first += heads_together) {
      const int64_t count = std::min(heads_together, num_kv_heads_ - first);
      team.for_each(count * num_blocks, [&](int64_t item) {
        pack(first + item % count, item / count * kKeysTogether, packed + item % count * head_words_);
      });
      team.account([&] { return Account{.name = "attention", .bytes = count * head_words_ * int64_t{sizeof(float)}}; });
      team.for_each(count * group_size_ * num_tiles, [&](int64_t item) {
        const int64_t head = item / num_tiles;
        attend(first * group_size_ + head, item % num_tiles * kTileQueries, packed + head / group_size_ * head_words_);
      });
    }
  }

 private:
  // Whole vectors of words, padded with zeros.
  static void to_words(const Tensor& tensor, const char* from, float* to) {
    if constexpr (!kInPairs) return widen(tensor.dtype, from, tensor.width(), to);
    for (int64_t c = 0; c < tensor.width(); c += kRunColumns)
      store(to + c / 2, load_pairs(reinterpret_cast<const bf16*>(from) + c, tensor.width() - c));
  }

  // A head is its keys, as [key][word], and then its values, as [key or pair of keys][channel].
  void pack(int64_t kv_head, int64_t first_key, float* head) const {
    const int64_t end_key = std::min(first_key + kKeysTogether, num_keys_);
    for (int64_t key = first_key; key < end_key; key++)
      to_words(op_.keys, op_.keys.at(0, key, kv_head), head + key * key_stride_);
    for (int64_t key = first_key; key < end_key; key += Words::kColumns) {
      float* to = head + num_keys_ * key_stride_ + key / Words::kColumns * value_stride_;
      if constexpr (kInPairs) pack_pair_of_values(kv_head, key, to);
      else to_words(op_.values, op_.values.at(0, key, kv_head), to);
    }
  }

  // A last key without a partner takes itself, with a probability of zero.
  void pack_pair_of_values(int64_t kv_head, int64_t key, float* to) const {
    const char* pair[] = {op_.values.at(0, key, kv_head), op_.values.at(0, std::min(key + 1, num_keys_ - 1), kv_head)};
    for (int64_t c = 0; c < op_.values.width(); c += kRunColumns)
      CachedWords<Words, bf16>::of_values(pair, c, op_.values.width() - c,
                                          [&](int v, Vec words) { store(to + c + v * kLanes, words); });
  }

  // As [word][query]. The last query stands in for those that would fill the tile.
  float* transposed_queries(int64_t head, int64_t first, int64_t count, Scratch& scratch) const {
    float* rows = scratch.floats(kTileQueries * key_stride_);
    for (int64_t i = 0; i < kTileQueries; i++)
      to_words(op_.queries, op_.queries.at(first + std::min(i, count - 1), head), rows + i * key_stride_);
    float* queries = scratch.floats(key_stride_ * kTileQueries);
    transpose(rows, key_stride_, kTileQueries, key_stride_, queries, kTileQueries);
    return queries;
  }

  // For each query, over the keys so far.
  struct Statistics {
    Vec maxima[kTileVectors];  // before the scale
    Vec sums[kTileVectors];
    Vec factors[kTileVectors];  // by which the latest keys shrank the weight of the others
  };

  void attend(int64_t head, int64_t first_query, const float* keys) const {
    const float* values = keys + num_keys_ * key_stride_;
    const int64_t num_queries = std::min(kTileQueries, op_.queries.shape[0] - first_query);
    const int64_t channels = op_.values.width();
    Scratch scratch;
    const float* queries = transposed_queries(head, first_query, num_queries, scratch);
    float* scores = scratch.floats(kKeysTogether * kTileQueries);
    float* results = scratch.floats(value_stride_ * kTileQueries);
    std::fill_n(results, value_stride_ * kTileQueries, 0.0f);
    Statistics statistics{};
    std::ranges::fill(statistics.maxima, splat(std::numeric_limits<float>::lowest()));

    for (int64_t first = 0; first < num_keys_; first += kKeysTogether) {
      const int64_t count = std::min(kKeysTogether, num_keys_ - first);
      for (int64_t key = 0; key < count; key += kTileRows)
        with_count<kTileRows>(count - key, [&](auto rows) {
          multiply_tile<Words, rows>({.data = keys + (first + key) * key_stride_, .row_stride = key_stride_}, queries,
                                     key_words_, nullptr, scores + key * kTileQueries);
        });
      soften(scores, count, statistics);
      const float* block = values + first / Words::kColumns * value_stride_;
      for (int64_t c = 0; c < channels; c += kTileRows)
        with_count<kTileRows>(channels - c, [&](auto rows) {
          multiply_tile<Words, rows>({.data = block + c, .row_stride = 1, .step = value_stride_}, scores,
                                     ceil_div(count, Words::kColumns), statistics.factors, results + c * kTileQueries);
        });
    }

    for (int64_t c = 0; c < channels; c++)
      for (int v = 0; v < kTileVectors; v++) {
        float* result = results + c * kTileQueries + v * kLanes;
        store(result, load(result) / statistics.sums[v]);
      }
    float* rows = scratch.floats(kTileQueries * value_stride_);
    transpose(results, kTileQueries, value_stride_, kTileQueries, rows, value_stride_);
    for (int64_t i = 0; i < num_queries; i++)
      narrow(rows + i * value_stride_, channels, op_.out.dtype, op_.out.at(first_query + i, head));
  }

  // Turns scores into words of probabilities. A score that is not finite makes its query's result NaN.
  __attribute__((noinline)) void soften(float* scores, int64_t num_keys, Statistics& statistics) const {
    const auto at = [scores](int64_t row, int v) { return scores + row * kTileQueries + v * kLanes; };
    const Vec scale = splat(op_.scale);
    const bool is_rough = kInPairs || op_.may_round;
    Vec maxima[kTileVectors], sums[kTileVectors] = {};
    std::ranges::copy(statistics.maxima, maxima);
    for (int64_t key = 0; key < num_keys; key++) ATOM_UNROLL
      for (int v = 0; v < kTileVectors; v++) {
        maxima[v] = max(load(at(key, v)), maxima[v]);
        sums[v] = multiply_add(load(at(key, v)), Vec{}, sums[v]);
      }

    const auto probability = [&](int64_t key, int v) __attribute__((always_inline)) {
      const Vec relative = (load(at(key, v)) - maxima[v]) * scale;
      return is_rough ? rough_exp(relative) : exp(relative);
    };
    for (int64_t key = 0; key < num_keys; key += Words::kColumns) ATOM_UNROLL
      for (int v = 0; v < kTileVectors; v++) {
        Vec words = probability(key, v);
        if constexpr (kInPairs) words = side_by_side(words, key + 1 < num_keys ? probability(key + 1, v) : Vec{});
        store(at(key / Words::kColumns, v), words);
        sums[v] = Words::add_product(sums[v], words, kInPairs ? side_by_side(splat(1), splat(1)) : splat(1));
      }
    ATOM_UNROLL for (int v = 0; v < kTileVectors; v++) {
      statistics.factors[v] = exp((statistics.maxima[v] - maxima[v]) * scale);
      statistics.sums[v] = multiply_add(statistics.sums[v], statistics.factors[v], sums[v]);
      statistics.maxima[v] = maxima[v];
    }
  }

  // Each lane's two as one of Pairs. They are cut and not rounded, since the sum that divides them is of the same.
  static ATOM_INLINE Vec side_by_side(Vec first, Vec second) {
    return Vec(Bits(first) >> 16 | (Bits(second) & 0xffff0000));
  }

  const PagedAttention& op_;
  int64_t num_keys_, num_kv_heads_, group_size_;
  int64_t key_words_, key_stride_, value_stride_, head_words_;
};

}  // namespace

bool suits_wide(const PagedAttention& attention) {
  const Tensor& queries = attention.queries;
  const bool is_empty = queries.shape[1] == 0 || queries.width() == 0 || attention.out.width() == 0;
  const bool has_keys = attention.keys.shape[1] > 0 && attention.keys.dtype == queries.dtype;
  return queries.shape[0] >= kMinQueries && !is_empty && has_keys && attention.scale > 0;
}

void attend_wide(Team& team, const PagedAttention& attention) {
  if constexpr (kHasBf16Dot)
    if (bf16_dot_pays() && attention.may_round && attention.keys.dtype == ATOM_BFLOAT16)
      return WideAttention<Pairs>(attention).run(team);
  WideAttention<Floats>(attention).run(team);
}

}  // namespace atom
