// Microkernels for many tokens, which are bound by arithmetic.
//
// A segment of each row is copied to L1, as float32 or as pairs of bfloat16. A tile then broadcasts each weight
// against a panel's vectors of tokens, so a weight is decoded once for all of them. The sums are [row][token], and are
// transposed at the end.
#include "matmul/microkernels.h"
#include "matmul/segments.h"
#include "vectors/amx.h"
#include "vectors/e4m3.h"

namespace atom {
namespace {

constexpr int64_t kResidentBytes = 192 * 1024;  // activations that stay in L2 while the weights pass
constexpr int64_t kSegmentStride = padded_stride(kSegmentWords);

// Memory to ask for while a tile computes: `num_rows` rows, each `step` bytes further in every burst.
struct Stream {
  const char* start;
  int64_t num_rows, row_bytes, step;

  ATOM_INLINE void issue() {
    for (int64_t r = 0; r < num_rows; r++)
      for (int64_t line = 0; line < step; line += kCacheLine) prefetch_to_l2(start, r * row_bytes + line);
    start += step;
  }
};

struct Prefetch {
  Stream weights, panel;

  ATOM_INLINE void issue() {
    weights.issue();
    panel.issue();
  }
};

// Copies `count` words of a row, from word `k` on, and pads them to whole vectors.
template <Format format>
void copy_words(const Matrix& matrix, int64_t row, int64_t k, int64_t count, float* to) {
  if constexpr (is_bf16(format)) {
    widen(reinterpret_cast<const f32*>(matrix.at(row)) + k, count, to);
  } else if constexpr (is_split(format)) {
    for (int64_t i = 0; i < count; i += 2 * kLanes) {
      const Bits pairs = read<Bits>(matrix.at(row, k + i));
      store(to + i, first_of_pairs(pairs));
      store(to + i + kLanes, second_of_pairs(pairs));
    }
  } else {
    matrix.dequantize_row(row, k, count, to);
  }
}

// A tile adds `depth` words of its kRows rows, times `vectors` of a panel's tokens, to their sums. Those are at most
// kWords, and it prefetches in kBursts. The rows lie padded_stride(kWords) apart, as its `copy_row` leaves them.
//
// This one makes the sum of each lane of a dot product in turn, as `Lanes` says, and adds those pairwise.
template <class Lanes>
struct VectorTile : Lanes {
  static constexpr int64_t kRows = kOuterRows;
  static constexpr int64_t kWords = kSegmentWords;
  static constexpr int64_t kBursts = kLanes;
  static constexpr int64_t kPanelsTogether = 2;  // that pass a tile's rows while those are in L1

  template <int vectors>
  __attribute__((noinline)) void add(const float* weights, const float* panel, int64_t depth, bool is_first,
                                     float* sums, Prefetch ahead) {
    constexpr int kRowsAtOnce = Lanes::rows_at_once(vectors);
    const int64_t chain = ceil_div(depth, kLanes);
    Vec waiting[std::countr_zero(uint64_t{kLanes})][kRows][vectors];
    for (int64_t lane = 0; lane < kLanes; lane++) {
      ahead.issue();
      for (int top = 0; top < kRows; top += kRowsAtOnce) {
        OuterTile<kRowsAtOnce, vectors> tile;
        tile.clear();
        Lanes::add_lane(tile, weights + top * kSegmentStride, lane, panel + lane * chain * kPanel, chain);
        int level = 0;
        for (; lane >> level & 1; level++)
          tile.each([&](int r, int v) { tile.acc[r][v] += waiting[level][top + r][v]; });
        if (lane + 1 < kLanes) {
          tile.each([&](int r, int v) { waiting[level][top + r][v] = tile.acc[r][v]; });
          continue;
        }
        float* own = sums + top * kPanel;
        if (!is_first) tile.each([&](int r, int v) { tile.acc[r][v] += load(own + r * kPanel + v * kLanes); });
        tile.store_to(own, kPanel);
      }
    }
  }
};

// For rows whose words are the weights themselves.
template <Format format>
struct PlainLanes {
  static constexpr Format kFormat = format;
  static constexpr auto copy_row = copy_words<format>;
  static constexpr int rows_at_once(int) { return kOuterRows; }

  template <class Tile>
  static ATOM_INLINE void add_lane(Tile& tile, const float* rows, int64_t lane, const float* panel, int64_t chain) {
    tile.template add<std::conditional_t<is_bf16(format), Pairs, Floats>>(
        {.data = rows + lane, .row_stride = kSegmentStride, .step = kLanes}, {.data = panel, .stride = kPanel}, chain);
  }
};

// For FP8 in pairs. A row's padding holds the scale of each of its spans.
struct SpanLanes {
  static constexpr Format kFormat = Format::bf16_panels;
  static constexpr int rows_at_once(int vectors) { return kOuterRows / vectors; }  // a span has sums of its own

  static void copy_row(const Matrix& matrix, int64_t row, int64_t k, int64_t count, float* to) {
    const int64_t first_column = 2 * k;
    const int64_t num_columns = 2 * count;
    const char* codes = matrix.at(row, first_column);
    for (int64_t c = 0; c < num_columns; c += kCodesPerVector)
      write(to + c / 2, e4m3_to_pairs<kInOrder>(read<Bits>(codes + c)));

    const int block_bits = std::bit_width(uint64_t(matrix.columns_per_scale - 1));
    const int64_t first_block = first_column >> block_bits;
    float scales[kLanes];
    matrix.widen_scales(row, first_block, ((num_columns - 1) >> block_bits) + 1, scales);
    for (int64_t c = 0; c < num_columns; c += kSpanColumns)
      to[kSegmentWords + c / kSpanColumns] = scales[c >> block_bits];
  }

  template <class Tile>
  static ATOM_INLINE void add_lane(Tile& tile, const float* rows, int64_t lane, const float* panel, int64_t chain) {
    const float* scales = rows + kSegmentWords;
    for (int64_t k = 0; k < chain; k += kSpanVectors, scales++) {
      Tile span;
      span.clear();
      span.template add<Pairs>({.data = rows + k * kLanes + lane, .row_stride = kSegmentStride, .step = kLanes},
                               {.data = panel + k * kPanel, .stride = kPanel}, kSpanVectors);
      tile.each([&](int r, int v) {
        tile.acc[r][v] = multiply_add(span.acc[r][v], splat(scales[r * kSegmentStride]), tile.acc[r][v]);
      });
    }
  }
};

// A panel is already what AMX wants for B, and rows of weights are A. Both are padded with zeros to whole tiles.
struct AmxTile {
  static constexpr Format kFormat = Format::amx_panels;
  static constexpr auto copy_row = copy_words<kFormat>;
  static constexpr int64_t kRows = 2 * kAmxRows;
  static constexpr int64_t kWords = 256;  // a panel of them fits L1
  static constexpr int64_t kWordsPerStep = kAmxRowBytes / sizeof(float);
  static constexpr int64_t kBursts = kWords / kWordsPerStep;
  static constexpr int64_t kPanelsTogether = 1;
  static constexpr int64_t kStride = padded_stride(kWords);
  static constexpr int64_t kPanelBytes = kPanel * sizeof(float);
  static constexpr int kA = AmxRegisters::kA;
  static constexpr int kB = AmxRegisters::kB;

  template <int vectors>
  void add(const float* weights, const float* panel, int64_t depth, bool is_first, float* sums, Prefetch ahead) {
    // Calls `body` with each tile of C, and which halves of the rows and of the tokens it holds.
    auto each = [](auto body) {
      body.template operator()<0, 0, 0>();
      body.template operator()<1, 1, 0>();
      if constexpr (vectors == 2) {
        body.template operator()<2, 0, 1>();
        body.template operator()<3, 1, 1>();
      }
    };
    auto sums_at = [&](int rows, int tokens) { return sums + rows * kAmxRows * kPanel + tokens * kLanes; };
    each([&]<int c, int rows, int tokens> {
      if (is_first) amx.clear<c>();
      else amx.load<c>(sums_at(rows, tokens), kPanelBytes);
    });
    for (int64_t k = 0; k < depth; k += kWordsPerStep) {
      ahead.issue();
      each([&]<int c, int rows, int tokens> {
        if (tokens == 0) amx.load<kA + rows>(weights + rows * kAmxRows * kStride + k, kStride * sizeof(float));
        if (rows == 0) amx.load<kB + tokens>(panel + k * kPanel + tokens * kLanes, kPanelBytes);
        amx.add_bf16<c, kA + rows, kB + tokens>();
      });
    }
    each([&]<int c, int rows, int tokens> { amx.store<c>(sums_at(rows, tokens), kPanelBytes); });
  }

  AmxRegisters amx;
};

template <class Tile>
class PanelMatmul {
 public:
  PanelMatmul(const Matmul& matmul, Scratch& scratch)
      : matmul_(matmul),
        x_(matmul.x),
        num_words_(matmul.matrix.columns / kColumnsPerWord),
        padded_rows_(round_up(round_up(matmul.num_rows, Tile::kRows), kLanes)),
        is_resident_(x_.bytes() <= kResidentBytes),
        rows_per_sweep_(is_resident_ ? Tile::kRows : padded_rows_),
        weights_(scratch.floats(rows_per_sweep_ * kStride)),
        sums_(scratch.floats(round_up(x_.num_tokens(), kPanel) * padded_rows_)) {}

  // Activations that fit L2 can be read again for every tile of rows, and the weights then pass in order.
  // Larger ones are read once for the whole block.
  void run() {
    for (int64_t top = 0; top < matmul_.num_rows; top += rows_per_sweep_)
      for (int64_t k = 0; k < num_words_; k += Tile::kWords) sweep(top, k);
    for (int64_t token = 0; token < x_.num_tokens(); token += kPanel)
      transpose(sums_ + token * padded_rows_, kPanel, matmul_.num_rows, std::min(kPanel, x_.num_tokens() - token),
                matmul_.out.row(token), matmul_.out.stride());
  }

 private:
  static constexpr int64_t kColumnsPerWord = is_bf16(Tile::kFormat) ? 2 : 1;
  static constexpr int64_t kStride = padded_stride(Tile::kWords);
  static constexpr int64_t kTokensTogether = Tile::kPanelsTogether * kPanel;

  // Some rows' words from `k` on, times all tokens.
  void sweep(int64_t top, int64_t k) {
    const Matrix& matrix = matmul_.matrix;
    const int64_t first_row = matmul_.first_row + top;
    const int64_t num_rows = std::min(rows_per_sweep_, matmul_.num_rows - top);
    const int64_t depth = std::min(Tile::kWords, num_words_ - k);
    for (int64_t r = 0; r < num_rows; r++) Tile::copy_row(matrix, first_row + r, k, depth, weights_ + r * kStride);

    const char* next_words =
        k + depth < num_words_ ? matrix.at(first_row, (k + depth) * kColumnsPerWord) : matrix.at(first_row + num_rows);
    for (int64_t first = 0; first < x_.num_tokens(); first += kTokensTogether)
      for (int64_t r = 0; r < num_rows; r += Tile::kRows)
        for (int64_t token = first; token < std::min(first + kTokensTogether, x_.num_tokens()); token += kPanel) {
          const Prefetch ahead{.weights = {.start = next_words + r * matrix.row_bytes(),
                                           .num_rows = token == 0 ? Tile::kRows : 0,
                                           .row_bytes = matrix.row_bytes(),
                                           .step = matrix.bytes_of(Tile::kWords / Tile::kBursts * kColumnsPerWord)},
                               .panel = part_of_next_panel(token, k, r / Tile::kRows, ceil_div(num_rows, Tile::kRows))};
          with_count<2>(ceil_div(x_.num_tokens() - token, kLanes), [&](auto vectors) {
            tile_.template add<vectors>(weights_ + r * kStride, x_.panel(token, k), depth, /*is_first=*/k == 0,
                                        sums_ + token * padded_rows_ + (top + r) * kPanel, ahead);
          });
        }
  }

  // The tiles that pass one panel each ask for a part of a later one, unless all panels stay in L2.
  Stream part_of_next_panel(int64_t token, int64_t k, int64_t tile, int64_t num_tiles) const {
    constexpr int64_t kBytesPerBurst = Tile::kWords / Tile::kBursts * kPanel * sizeof(float);
    const int64_t later = token + kTokensTogether;
    const float* panel =
        later < x_.num_tokens() ? x_.panel(later, k) : x_.panel(token % kTokensTogether, k + Tile::kWords);
    const int64_t step = round_up(ceil_div(kBytesPerBurst, num_tiles), kCacheLine);
    return {.start = reinterpret_cast<const char*>(panel) + tile * step * Tile::kBursts,
            .num_rows = is_resident_ ? 0 : 1,
            .row_bytes = 0,
            .step = step};
  }

  const Matmul& matmul_;
  const Activations& x_;
  int64_t num_words_, padded_rows_;
  bool is_resident_;
  int64_t rows_per_sweep_;
  float* weights_;
  float* sums_;  // [panel][padded_rows][kPanel]
  Tile tile_;
};

template <class Tile>
void multiply_block(const Matmul& matmul) {
  Scratch scratch;
  PanelMatmul<Tile>(matmul, scratch).run();
}

}  // namespace

void multiply_panels(const Matmul& matmul) { multiply_block<VectorTile<PlainLanes<Format::panels>>>(matmul); }

void multiply_split_panels(const Matmul& matmul) {
  if constexpr (kLanes == 16) multiply_block<VectorTile<PlainLanes<Format::split_panels>>>(matmul);
  else fail("split panels need vectors of a cache line, and got a block of ", matmul.num_rows, " rows");
}

void multiply_bf16_panels(const Matmul& matmul) {
  if constexpr (kHasBf16Dot) multiply_block<VectorTile<PlainLanes<Format::bf16_panels>>>(matmul);
  else fail("this build has no bfloat16 matmuls, and got a block of ", matmul.num_rows, " rows");
}

void multiply_fp8_in_pairs(const Matmul& matmul) {
  if constexpr (kHasBf16Dot) multiply_block<VectorTile<SpanLanes>>(matmul);
  else fail("this build has no bfloat16 matmuls, and got a block of ", matmul.num_rows, " rows");
}

void multiply_amx_panels(const Matmul& matmul) {
  if constexpr (kHasAmx) multiply_block<AmxTile>(matmul);
  else fail("this build has no AMX, and got a block of ", matmul.num_rows, " rows");
}

}  // namespace atom
