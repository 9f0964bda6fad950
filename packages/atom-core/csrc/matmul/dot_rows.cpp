// Microkernels for a few tokens, which are bound by memory: dot products with the rows of weights where they lie.
#include "matmul/microkernels.h"
#include "matmul/segments.h"
#include "matmul/spread_rows.h"
#include "vectors/e4m3.h"

namespace atom {
namespace {

constexpr int64_t kBytesAhead = 1536;  // in each row of a tile

// A reader adds to a tile the dot products of the kLines cache lines of weights that start at column k.
struct PlainReader {
  static constexpr int kLines = 1;
  PlainReader(const Matrix&, Scratch&) {}
  // Makes this row of the matrix row `r` of the tile.
  void begin_row(int, int64_t) {}
};

template <class T>
struct InOrder : PlainReader {
  using PlainReader::PlainReader;
  using Stored = T;
  using Words = Floats;

  template <class Tile>
  static ATOM_INLINE void add_lines(Tile& sums, const float* const* x, const T* const* rows, int64_t k) {
    ATOM_UNROLL for (size_t i = 0; i < kCacheLine / sizeof(T); i += kLanes)
      sums.add([&](int token) { return load(x[token] + k + i); }, [&](int r) { return load(rows[r] + k + i); });
  }
};

// For Format::split_rows. One shift or mask widens a vector of bfloat16, where keeping their order takes two steps.
struct EvensThenOdds : PlainReader {
  using PlainReader::PlainReader;
  using Stored = bf16;
  using Words = Floats;

  template <class Tile>
  static ATOM_INLINE void add_lines(Tile& sums, const float* const* x, const bf16* const* rows, int64_t k) {
    sums.add([&](int token) { return load(x[token] + k); },
             [&](int r) { return first_of_pairs(read<Bits>(rows[r] + k)); });
    sums.add([&](int token) { return load(x[token] + k + kLanes); },
             [&](int r) { return second_of_pairs(read<Bits>(rows[r] + k)); });
  }
};

// For Format::bf16_rows.
struct InPairs : PlainReader {
  using PlainReader::PlainReader;
  using Stored = bf16;
  using Words = Pairs;

  template <class Tile>
  static ATOM_INLINE void add_lines(Tile& sums, const float* const* x, const bf16* const* rows, int64_t k) {
    sums.template add<Pairs>([&](int token) { return load(x[token] + k / 2); },
                             [&](int r) { return read<Vec>(rows[r] + k); });
  }
};

// The scales of a tile's rows, times a gain. Their blocks are a power of two wide, or span the row.
class TileScales {
 public:
  TileScales(const Matrix& matrix, Scratch& scratch, float gain)
      : matrix_(matrix),
        gain_(gain),
        block_bits_(std::bit_width(uint64_t(matrix.columns_per_scale - 1))),
        stride_(round_up(matrix.scales.width(), kLanes)),
        scales_(scratch.floats(kDotRows * stride_)) {}

  void begin_row(int r, int64_t row) {
    const int64_t scale_row = matrix_.scale_row(row);
    if (std::exchange(scale_rows_[r], scale_row) == scale_row) return;
    float* to = scales_ + r * stride_;
    matrix_.widen_scales(row, 0, matrix_.scales.width(), to);
    for (int64_t i = 0; i < stride_; i += kLanes) store(to + i, load(to + i) * gain_);
  }

 protected:
  ATOM_INLINE float scale(int r, int64_t column) const { return scales_[r * stride_ + (column >> block_bits_)]; }

 private:
  const Matrix& matrix_;
  float gain_;
  int block_bits_;
  int64_t stride_;
  float* scales_;  // [kDotRows][stride]
  int64_t scale_rows_[kDotRows] = {-1, -1, -1, -1};
};

// For Format::rows. A weight has the bits that Matrix::dequantize_row gives it.
struct ScaledFp8 : TileScales {
  ScaledFp8(const Matrix& matrix, Scratch& scratch) : TileScales(matrix, scratch, kE4m3Gain) {}
  using Stored = e4m3;
  using Words = Floats;
  static constexpr int kLines = 1;

  template <class Tile>
  ATOM_INLINE void add_lines(Tile& sums, const float* const* x, const e4m3* const* rows, int64_t k) const {
    ATOM_UNROLL for (int64_t i = 0; i < kCacheLine; i += 2 * kLanes) {
      ATOM_UNROLL for (int half = 0; half < 2; half++)
        sums.add([&](int token) { return load(x[token] + k + i + half * kLanes); },
                 [&](int r) { return load_e4m3_pair(rows[r] + k + i)[half] * scale(r, k); });
    }
  }
};

// For Format::bf16_rows. It takes a span at a time.
struct Fp8InPairs : TileScales {
  Fp8InPairs(const Matrix& matrix, Scratch& scratch) : TileScales(matrix, scratch, /*gain=*/1) {}
  using Stored = e4m3;
  using Words = Pairs;
  static constexpr int kLines = kSpanColumns / kCacheLine;

  template <int inputs, int num_rows>
  ATOM_INLINE void add_lines(DotTile<inputs, num_rows>& sums, const float* const* x, const e4m3* const* rows,
                             int64_t k) const {
    ATOM_UNROLL for (int r = 0; r < num_rows; r++) {
      Vec spans[inputs] = {};
      ATOM_UNROLL for (int64_t c = 0; c < kSpanColumns; c += kCodesPerVector) {
        const auto words = e4m3_to_pairs<kInOrder>(read<Bits>(rows[r] + k + c));
        ATOM_UNROLL for (int v = 0; v < 2; v++) {
          ATOM_UNROLL for (int i = 0; i < inputs; i++)
            spans[i] = Pairs::add_product(spans[i], words[v], load(x[i] + k / 2 + c / 2 + v * kLanes));
        }
      }
      ATOM_UNROLL for (int i = 0; i < inputs; i++)
        sums.acc[i][r] = multiply_add(spans[i], splat(scale(r, k)), sums.acc[i][r]);
    }
  }
};

// Where a tile prefetches, from each of its rows. Beyond a row's end it goes on in the row that follows.
struct Prefetch {
  int64_t offset;  // in bytes
  int64_t step;    // for each cache line that is read
  int64_t row_bytes, bytes_to_next;
  bool bypasses_l2;

  template <int rows, class T>
  ATOM_INLINE void issue(const T* const (&weights)[rows]) {
    const int64_t bytes = offset < row_bytes ? offset : offset - row_bytes + bytes_to_next;
    offset += step;
    ATOM_UNROLL for (int r = 0; r < rows; r++) {
      if (bypasses_l2) prefetch_past_l2(weights[r], bytes);
      else prefetch_to_l1(weights[r], bytes);
    }
  }
};

template <class Reader, int inputs, int rows>
__attribute__((noinline)) void dot_tile(const Matmul& matmul, const Reader& reader, const SpreadRows<rows>& spread,
                                        int64_t tile, int64_t first_token, Prefetch ahead) {
  using T = typename Reader::Stored;
  constexpr int64_t kStep = Reader::kLines * kCacheLine / sizeof(T);
  constexpr int64_t kColumnsPerWord = Reader::Words::kColumns;
  const int64_t num_columns = matmul.matrix.columns;
  const T* weights[rows];
  ATOM_UNROLL for (int r = 0; r < rows; r++)
    weights[r] = reinterpret_cast<const T*>(matmul.matrix.weight.at(spread.row(tile, r)));
  const float* x[inputs];
  ATOM_UNROLL for (int i = 0; i < inputs; i++)
    x[i] = matmul.x.row(first_token + i);

  Quad totals[inputs] = {};
  for (int64_t k = 0; k < num_columns;) {
    const int64_t end = std::min(num_columns, k + kSegmentWords * kColumnsPerWord);
    DotTile<inputs, rows> sums;
    for (; k + kStep <= end; k += kStep) {
      // With one input Intel's cores run ahead by themselves. AMD's, which read in pairs, gain a quarter on short rows.
      if constexpr (inputs > 1 || std::is_same_v<Reader, InPairs> || std::is_same_v<T, e4m3>)
        for (int line = 0; line < Reader::kLines; line++) ahead.issue(weights);
      reader.add_lines(sums, x, weights, k);
    }
    // Only these may end inside a line.
    if constexpr (std::is_same_v<Reader, InOrder<T>> || std::is_same_v<Reader, InPairs>)
      for (; k < end; k += kLanes * kColumnsPerWord) {
        using Word = std::conditional_t<kColumnsPerWord == 1, T, f32>;
        Vec tails[rows];
        for (int r = 0; r < rows; r++)
          tails[r] = load_up_to(reinterpret_cast<const Word*>(weights[r] + k), (end - k) / kColumnsPerWord);
        sums.template add<typename Reader::Words>([&](int token) { return load(x[token] + k / kColumnsPerWord); },
                                                  [&](int r) { return tails[r]; });
      }
    else k = end;
    ATOM_UNROLL for (int i = 0; i < inputs; i++)
      totals[i] += sums.totals(i);
  }
  ATOM_UNROLL for (int i = 0; i < inputs; i++)
    spread.add_to_output(totals[i], tile, first_token + i);
}

template <class Reader, int rows>
void dot_block(const Matmul& matmul) {
  const int64_t num_tokens = matmul.x.num_tokens();
  const int64_t tokens_per_pass = even_part(num_tokens, kDotInputs);
  const int64_t step = ceil_div(kCacheLine, ceil_div(num_tokens, tokens_per_pass));
  const int64_t row_bytes = matmul.matrix.bytes_of(matmul.matrix.columns);
  // More tokens than fit one tile take several passes over its rows. Each pass prefetches its part of the next rows.
  const bool has_one_pass = num_tokens == tokens_per_pass;
  const SpreadRows<rows> spread(matmul);
  Scratch scratch;
  Reader reader(matmul.matrix, scratch);
  for (int64_t tile = 0; tile < spread.num_tiles(); tile++) {
    for (int r = 0; r < rows; r++) reader.begin_row(r, spread.row(tile, r));
    Prefetch ahead{.offset = has_one_pass ? std::min(kBytesAhead, row_bytes) : row_bytes,
                   .step = step,
                   .row_bytes = row_bytes,
                   .bytes_to_next = spread.bytes_to_next(tile),
                   .bypasses_l2 = has_one_pass && may_bypass_l2(matmul)};
    for (int64_t token = 0; token < num_tokens; token += tokens_per_pass) {
      with_count<kDotInputs>(std::min(tokens_per_pass, num_tokens - token), [&](auto inputs) {
        dot_tile<Reader, inputs>(matmul, reader, spread, tile, token, ahead);
      });
      ahead.offset += step * (row_bytes / kCacheLine);
    }
  }
}

}  // namespace

void dot_plain_rows(const Matmul& matmul) {
  constexpr int64_t kRegistersForWidening = 2;
  const int64_t inputs = even_part(matmul.x.num_tokens(), kDotInputs);
  const bool whole_tile_fits = inputs * (kDotRows + 1) + kRegistersForWidening <= kRegisters;
  with_float_type(matmul.matrix.weight.dtype, [&]<class T>(T) {
    if (kRegisters == 32 || whole_tile_fits) dot_block<InOrder<T>, kDotRows>(matmul);
    else dot_block<InOrder<T>, kDotRows - 1>(matmul);
  });
}

void dot_split_rows(const Matmul& matmul) {
  if constexpr (kLanes == 16) dot_block<EvensThenOdds, kDotRows>(matmul);
  else fail("split rows need vectors of a cache line, and got a block of ", matmul.num_rows, " rows");
}

void dot_bf16_rows(const Matmul& matmul) {
  if constexpr (kHasBf16Dot) dot_block<InPairs, kDotRows>(matmul);
  else fail("this build has no bfloat16 matmuls, and got a block of ", matmul.num_rows, " rows");
}

void dot_fp8_rows(const Matmul& matmul) { dot_block<ScaledFp8, kDotRows>(matmul); }

void dot_fp8_in_pairs(const Matmul& matmul) {
  if constexpr (kHasBf16Dot) dot_block<Fp8InPairs, kDotRows>(matmul);
  else fail("this build has no bfloat16 matmuls, and got a block of ", matmul.num_rows, " rows");
}

// Other quantized rows are decoded into L1 a segment at a time, once for all tokens.
void dot_dequantized_rows(const Matmul& matmul) {
  constexpr int64_t kStride = padded_stride(kSegmentWords);
  const Matrix& matrix = matmul.matrix;
  const Activations& x = matmul.x;
  Scratch scratch;
  float* weights = scratch.floats(kDotRows * kStride);
  const SpreadRows<kDotRows> spread(matmul);
  for (int64_t tile = 0; tile < spread.num_tiles(); tile++)
    for (int64_t k = 0; k < matrix.columns; k += kSegmentWords) {
      const int64_t depth = std::min(kSegmentWords, matrix.columns - k);
      for (int r = 0; r < kDotRows; r++) {
        const int64_t row = spread.row(tile, r);
        for (int64_t byte = 0; byte < matrix.bytes_of(depth); byte += kCacheLine)
          prefetch_to_l1(matrix.at(row, k), matrix.row_bytes() + byte);
        matrix.dequantize_row(row, k, depth, weights + r * kStride);
      }
      for (int64_t first_token = 0; first_token < x.num_tokens(); first_token += kDotInputs)
        with_count<kDotInputs>(x.num_tokens() - first_token, [&](auto inputs) {
          DotTile<inputs> sums;
          for (int64_t i = 0; i < depth; i += kLanes)
            sums.add([&](int token) { return load(x.row(first_token + token) + k + i); },
                     [&](int r) { return load(weights + r * kStride + i); });
          ATOM_UNROLL for (int i = 0; i < inputs.value; i++)
            spread.add_to_output(sums.totals(i), tile, first_token + i);
        });
    }
}

}  // namespace atom
