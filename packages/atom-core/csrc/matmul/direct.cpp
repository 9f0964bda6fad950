// Each place's channels are staged once, in spans of words. A few spans of a block of filters are then transposed into
// L1, so that a lane is an output, and the pixels pass them in tiles that broadcast their words.
#include "matmul/direct.h"

#include <vector>

#include "vectors/amx.h"
#include "vectors/math.h"

namespace atom {
namespace {

constexpr int64_t kSpanWords = 32;
constexpr int64_t kStepsTogether = 3;   // whose filters stay in L1
constexpr int64_t kStagingLead = 4096;  // bytes
constexpr int kTileVectors = kRegisters / 8;

// What rounded words stand for. An integer sum starts from `start`, which cancels the offset of the weights' bytes.
struct SpanTerms {
  int32_t start;
  float scale;  // NaN, if the span holds anything that is not finite
};

struct FloatSums {
  static constexpr int kTilePixels = 6;
  static ATOM_INLINE Vec begin(const SpanTerms&) { return Vec{}; }
  static ATOM_INLINE Vec add_to(Vec totals, Vec sums, const SpanTerms&) { return totals + sums; }
};

// A kind of word says how to make a span of inputs, or of one row of filters, from `count` columns.
struct FloatWords : Floats, FloatSums {
  template <class T>
  static void stage(const T* from, int64_t count, float* to, SpanTerms&) {
    widen(from, count, to);
  }

  static void read_row(const Matrix& filters, int64_t row, int64_t column, int64_t count, float* to) {
    filters.dequantize_row(row, column, count, to);
  }
};

struct PairWords : Pairs, FloatSums {
  template <class T>
  static void stage(const T* from, int64_t count, float* to, SpanTerms&) {
    widen(reinterpret_cast<const f32*>(from), count / kColumns, to);
  }

  static void read_row(const Matrix& filters, int64_t row, int64_t column, int64_t count, float* to) {
    widen(reinterpret_cast<const f32*>(filters.at(row, column)), count / kColumns, to);
  }
};

// Four bytes. A row of filters has one scale, and so has a span of inputs.
struct QuadWords {
  static constexpr int64_t kColumns = 4;
  static constexpr int kTilePixels = kRegisters == 32 ? 6 : 4;

  static ATOM_INLINE Ints begin(const SpanTerms& terms) { return Ints{} + terms.start; }
  static ATOM_INLINE Ints add_product(Ints sums, Vec filters, Vec inputs) {
    return add_byte_dot(sums, Bits(filters), Bits(inputs));
  }
  static ATOM_INLINE Vec add_to(Vec totals, Ints sums, const SpanTerms& terms) {
    return multiply_add(to_floats(sums), splat(terms.scale), totals);
  }

  template <class T>
  static void stage(const T* from, int64_t count, float* to, SpanTerms& terms) {
    constexpr float kSmallest = 1e-30f;        // keeps the scale and its inverse normal
    Ints magnitudes = Ints(splat(kSmallest));  // as integers, a NaN is larger than any number
    for (int64_t c = 0; c < count; c += kLanes) magnitudes = max(magnitudes, Ints(load(from + c)) & 0x7fffffff);
    const float largest = std::bit_cast<float>(max_lane(magnitudes));
    terms.scale = largest < kInfinity ? largest / 127 : kNaN;
    const Vec inverse = splat(127 / largest);
    Vec levels{};
    for (int64_t c = 0; c < count; c += kLanes) {
      const Vec shifted = fused_multiply_add(load(from + c), inverse, splat(kRounder));
      store_low_bytes(reinterpret_cast<char*>(to) + c, Ints(shifted));
      levels += shifted - kRounder;
    }
    terms.start = largest < kInfinity ? -kByteOffset * int32_t(sum(levels)) : 0;
  }

  static void read_row(const Matrix& filters, int64_t row, int64_t column, int64_t count, float* to) {
    const f32* from = reinterpret_cast<const f32*>(filters.at(row, column));
    for (int64_t k = 0; k < count / kColumns; k += kLanes)
      store(to + k, Vec(Bits(load_up_to(from + k, count / kColumns - k)) ^ (kByteOffset * 0x01010101u)));
  }
};

// One span of channels at one tap.
struct Step {
  int64_t column, num_words;
  int64_t first_place;  // among those of all spans
};

// The operands of one step.
struct Operands {
  const float* filters;  // [word][kDirectRows]
  const float* inputs;   // [place][word]
  const SpanTerms* terms;
  int64_t num_words;
};

// Adds a step to the totals of one tile, and asks for the next tile's inputs.
template <class Words, int vectors>
__attribute__((noinline)) void add_tile(const Operands& step, const int32_t* corners, int64_t row, float* totals) {
  constexpr int kPixels = Words::kTilePixels;
  using Tile = OuterTile<kPixels, vectors>;
  const float* inputs[kPixels];
  ATOM_UNROLL for (int p = 0; p < kPixels; p++) {
    inputs[p] = step.inputs + corners[p] * kSpanWords;
    prefetch_to_l1(step.inputs + corners[kPixels + p] * kSpanWords);
    prefetch_to_l1(step.inputs + corners[kPixels + p] * kSpanWords, kCacheLine);
  }
  decltype(Words::begin({})) sums[kPixels][vectors];
  Tile::each([&](int p, int v) { sums[p][v] = Words::begin(step.terms[corners[p]]); });
  const float* filters = step.filters + row;
  int64_t k = 0;
  do {
    Tile::each([&](int p, int v) {
      sums[p][v] = Words::add_product(sums[p][v], load(filters + v * kLanes), broadcast_word(inputs[p] + k));
    });
    filters += kDirectRows;
  } while (++k < step.num_words);
  ATOM_UNROLL for (int p = 0; p < kPixels; p++) {
    const SpanTerms terms = step.terms[corners[p]];
    ATOM_UNROLL for (int v = 0; v < vectors; v++) {
      float* total = totals + p * kDirectRows + v * kLanes;
      store(total, Words::add_to(load(total), sums[p][v], terms));
    }
  }
}

template <class Words>
class Direct {
  static constexpr bool kInQuads = std::is_same_v<Words, QuadWords>;
  static constexpr int64_t kSpanColumns = kSpanWords * Words::kColumns;

 public:
  Direct(const Windows& windows, const Matrix& filters, Scratch& scratch)
      : windows_(windows),
        filters_(filters),
        num_pixels_(windows.corners.size()),
        num_places_(windows.places.size() | 1),
        num_spans_(ceil_div(windows.channels, kSpanColumns)),
        corners_(windows.corners.begin(), windows.corners.end()),
        inputs_(scratch.floats(num_spans_ * num_places_ * kSpanWords)),
        terms_(scratch.take<SpanTerms>(num_spans_ * num_places_)),
        transposed_(scratch.floats(kStepsTogether * kSpanWords * kDirectRows)),
        results_(num_pixels_ + Words::kTilePixels, kDirectRows, scratch) {
    corners_.resize(num_pixels_ + 2 * Words::kTilePixels, 0);
    for (int64_t span = 0; span < num_spans_; span++)
      for (int64_t tap = 0; tap < std::ssize(windows.taps); tap++)
        steps_.push_back({.column = tap * windows.channels + span * kSpanColumns,
                          .num_words = columns_in(span) / Words::kColumns,
                          .first_place = span * num_places_ + windows.taps[tap]});
  }

  void run(int64_t first_row, int64_t end_row, const WriteRows& write) const {
    stage();
    for (int64_t row = first_row; row < end_row; row += kDirectRows) {
      const int64_t num_rows = std::min(kDirectRows, end_row - row);
      std::fill_n(results_.row(0), round_up(num_pixels_, Words::kTilePixels) * kDirectRows, 0.0f);
      for (int64_t step = 0; step < std::ssize(steps_); step += kStepsTogether) add_chunk(row, num_rows, step);
      finish(row, num_rows);
      write(results_, row, num_rows);
    }
  }

 private:
  int64_t columns_in(int64_t span) const { return std::min(kSpanColumns, windows_.channels - span * kSpanColumns); }

  std::span<const Step> steps_from(int64_t first) const {
    return std::span(steps_).subspan(first, std::min(kStepsTogether, std::ssize(steps_) - first));
  }

  void stage() const {
    with_float_type(windows_.dtype, [&]<class T>(T) {
      const int64_t last = windows_.places.size() - 1;
      const int64_t lead = ceil_div(kStagingLead, windows_.channels * sizeof(T));
      for (int64_t place = 0; place <= last; place++)
        for (int64_t span = 0; span < num_spans_; span++) {
          for (int64_t byte = 0; byte < columns_in(span) * int64_t{sizeof(T)}; byte += kCacheLine)
            prefetch_to_l2(windows_.places[std::min(place + lead, last)], span * kSpanColumns * sizeof(T) + byte);
          const T* from = reinterpret_cast<const T*>(windows_.places[place]) + span * kSpanColumns;
          const int64_t index = span * num_places_ + place;
          Words::stage(from, columns_in(span), inputs_ + index * kSpanWords, terms_[index]);
        }
    });
  }

  // The last row stands in for those that would fill its vector.
  void transpose_filters(int64_t first_row, int64_t num_rows, const Step& step, float* to) const {
    alignas(kCacheLine) float rows[kLanes][kSpanWords];
    for (int64_t top = 0; top < num_rows; top += kLanes) {
      for (int64_t r = 0; r < kLanes; r++)
        Words::read_row(filters_, first_row + std::min(top + r, num_rows - 1), step.column,
                        step.num_words * Words::kColumns, rows[r]);
      for (int64_t k = 0; k < step.num_words; k += kLanes) {
        Vec square[kLanes];
        ATOM_UNROLL for (int r = 0; r < kLanes; r++)
          square[r] = load(rows[r] + k);
        transpose(square);
        ATOM_UNROLL for (int r = 0; r < kLanes; r++)
          store(to + (k + r) * kDirectRows + top, square[r]);
      }
    }
  }

  void add_chunk(int64_t first_row, int64_t num_rows, int64_t first_step) const {
    const std::span<const Step> steps = steps_from(first_step);
    Operands operands[kStepsTogether];
    for (size_t s = 0; s < steps.size(); s++) {
      float* filters = transposed_ + s * kSpanWords * kDirectRows;
      transpose_filters(first_row, num_rows, steps[s], filters);
      operands[s] = {.filters = filters,
                     .inputs = inputs_ + steps[s].first_place * kSpanWords,
                     .terms = terms_ + steps[s].first_place,
                     .num_words = steps[s].num_words};
    }

    // The tiles share out the prefetching of the next chunk.
    const bool is_last = first_step + kStepsTogether >= std::ssize(steps_);
    const std::span<const Step> next_steps = steps_from(is_last ? 0 : first_step + kStepsTogether);
    int64_t next_row = first_row + (is_last ? kDirectRows : 0);
    const int64_t end_of_next = std::min(next_row + kDirectRows, filters_.rows());
    const int64_t rows_per_tile = ceil_div(kDirectRows * Words::kTilePixels, num_pixels_);

    for (int64_t pixel = 0; pixel < num_pixels_; pixel += Words::kTilePixels) {
      for (int64_t r = 0; r < rows_per_tile && next_row < end_of_next; r++) prefetch(next_row++, next_steps);
      for (int64_t row = 0; row < num_rows; row += kTileVectors * kLanes)
        with_count<kTileVectors>(ceil_div(num_rows - row, kLanes), [&](auto vectors) {
          for (size_t s = 0; s < steps.size(); s++)
            add_tile<Words, vectors>(operands[s], &corners_[pixel], row, results_.row(pixel) + row);
        });
    }
  }

  ATOM_INLINE void prefetch(int64_t row, std::span<const Step> steps) const {
    const int64_t span_bytes = filters_.bytes_of(kSpanColumns);
    for (const Step& step : steps)
      for (int64_t byte = 0; byte <= span_bytes; byte += kCacheLine)  // a mapped row need not start a line
        prefetch_to_l2(filters_.at(row, step.column), byte);
  }

  void finish(int64_t first_row, int64_t num_rows) const {
    alignas(kCacheLine) float scales[kDirectRows + kLanes];
    alignas(kCacheLine) float bias[kDirectRows] = {};
    std::fill_n(scales, kDirectRows, 1.0f);
    if constexpr (kInQuads)
      for (int64_t r = 0; r < num_rows; r++) filters_.widen_scales(first_row + r, 0, 1, scales + r);
    if (filters_.bias) widen(filters_.bias.dtype, filters_.bias.at(first_row), num_rows, bias);
    for (int64_t pixel = 0; pixel < num_pixels_; pixel++) {
      float* totals = results_.row(pixel);
      for (int64_t r = 0; r < num_rows; r += kLanes)
        store(totals + r, multiply_add(load(totals + r), load(scales + r), load(bias + r)));
    }
  }

  const Windows& windows_;
  const Matrix& filters_;
  int64_t num_pixels_;
  int64_t num_places_;  // odd, or all spans would crowd into a few cache sets
  int64_t num_spans_;
  std::vector<int32_t> corners_;  // padded, for the last tile and for what it prefetches
  std::vector<Step> steps_;
  float* inputs_;
  SpanTerms* terms_;
  float* transposed_;
  Results results_;
};

bool is_in_pairs(const Matrix& filters, DType dtype) {
  return filters.weight.dtype == ATOM_BFLOAT16 && dtype == ATOM_BFLOAT16;
}

bool is_in_quads(const Matrix& filters, DType dtype) {
  const bool is_bytes = filters.encoding().number_format == ATOM_NUMBER_SIGNED && filters.bits == 8;
  const bool has_one_scale = filters.columns_per_scale >= filters.columns && !filters.super_scales;
  return kByteDot != ByteDot::none && is_bytes && has_one_scale && filters.is_symmetric() && dtype != ATOM_FLOAT32;
}

}  // namespace

bool suits_direct(const Matrix& filters, int64_t channels, DType dtype) {
  const bool has_whole_groups = channels > 0 && channels % kGroup == 0;
  return has_whole_groups && !filters.packed && !filters.order && !(kHasAmx && is_in_pairs(filters, dtype));
}

void multiply_direct(const Windows& windows, const Matrix& filters, int64_t first_row, int64_t end_row,
                     const WriteRows& write) {
  Scratch scratch;
  if (is_in_quads(filters, windows.dtype))
    return Direct<QuadWords>(windows, filters, scratch).run(first_row, end_row, write);
  if constexpr (kHasBf16Dot)
    if (bf16_dot_pays() && is_in_pairs(filters, windows.dtype))
      return Direct<PairWords>(windows, filters, scratch).run(first_row, end_row, write);
  Direct<FloatWords>(windows, filters, scratch).run(first_row, end_row, write);
}

}  // namespace atom
