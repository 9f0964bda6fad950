// Microkernels for a few tokens, which are bound by memory: dot products with the rows of weights where they lie.
#include "matmul/microkernels.h"
#include "matmul/segments.h"
#include "matmul/spread_rows.h"

namespace atom {
namespace {

constexpr int64_t kBytesAhead = 1536;  // in each row of a tile

// A reader adds to a tile the dot products of the cache line of weights that starts at column k.
struct PlainReader {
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
  static ATOM_INLINE void add_line(Tile& sums, const float* const* x, const T* const* rows, int64_t k) {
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
  static ATOM_INLINE void add_line(Tile& sums, const float* const* x, const bf16* const* rows, int64_t k) {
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
  static ATOM_INLINE void add_line(Tile& sums, const float* const* x, const bf16* const* rows, int64_t k) {
    sums.template add<Pairs>([&](int token) { return load(x[token] + k / 2); },
                             [&](int r) { return read<Vec>(rows[r] + k); });
  }
};

// For Format::rows. A weight has the bits that Matrix::dequantize_row gives it.
class ScaledFp8 {
 public:
  using Stored = e4m3;
  using Words = Floats;

  ScaledFp8(const Matrix& matrix, Scratch& scratch)
      : matrix_(matrix),
        block_bits_(std::bit_width(uint64_t(matrix.columns_per_scale - 1))),
        stride_(round_up(matrix.scales.width(), kLanes)),
        scales_(scratch.floats(kDotRows * stride_)) {}

  void begin_row(int r, int64_t row) {
    float* to = scales_ + r * stride_;
    widen(matrix_.scales.dtype, matrix_.scales.at(matrix_.scale_row(row)), matrix_.scales.width(), to);
    for (int64_t i = 0; i < stride_; i += kLanes) store(to + i, load(to + i) * kE4m3Gain);
  }

  template <class Tile>
  ATOM_INLINE void add_line(Tile& sums, const float* const* x, const e4m3* const* rows, int64_t k) const {
    const float* scales = scales_ + (k >> block_bits_);
    ATOM_UNROLL for (int64_t i = 0; i < kCacheLine; i += 2 * kLanes) {
      ATOM_UNROLL for (int half = 0; half < 2; half++)
        sums.add([&](int token) { return load(x[token] + k + i + half * kLanes); },
                 [&](int r) { return load_e4m3_pair(rows[r] + k + i)[half] * scales[r * stride_]; });
    }
  }

 private:
  const Matrix& matrix_;
  int block_bits_;
  int64_t stride_;
  float* scales_;  // [kDotRows][stride]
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
__attribute__((noinline)) void dot_tile(const Matmul& matmul, const Reader reader, const SpreadRows<rows>& spread,
                                        int64_t tile, int64_t first_token, Prefetch ahead) {
  using T = typename Reader::Stored;
  constexpr int64_t kPerLine = kCacheLine / sizeof(T);
  const int64_t num_columns = matmul.matrix.columns;
  const T* weights[rows];
  ATOM_UNROLL for (int r = 0; r < rows; r++)
    weights[r] = reinterpret_cast<const T*>(matmul.matrix.weight.at(spread.row(tile, r)));
  const float* x[inputs];
  ATOM_UNROLL for (int i = 0; i < inputs; i++)
    x[i] = matmul.x.row(first_token + i);

  Quad totals[inputs] = {};
  for (int64_t k = 0; k < num_columns;) {
    const int64_t end = std::min(num_columns, k + kSegmentWords * Reader::Words::kColumns);
    DotTile<inputs, rows> sums;
    for (; k + kPerLine <= end; k += kPerLine) {
      // With one input Intel's cores run ahead by themselves. AMD's, which read in pairs, gain a quarter on short rows.
      if constexpr (inputs > 1 || std::is_same_v<Reader, InPairs> || std::is_same_v<Reader, ScaledFp8>)
        ahead.issue(weights);
      reader.add_line(sums, x, weights, k);
    }
    // Only Format::rows may end inside a line.
    if constexpr (std::is_same_v<Reader, InOrder<T>>)
      for (; k < end; k += kLanes) {
        Vec tails[rows];
        for (int r = 0; r < rows; r++) tails[r] = load_up_to(weights[r] + k, end - k);
        sums.add([&](int token) { return load(x[token] + k); }, [&](int r) { return tails[r]; });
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

// No line of weights may span two scales.
bool dot_fp8_rows_takes(const Matrix& matrix) {
  const uint64_t block = matrix.columns_per_scale;
  const bool has_whole_lines = matrix.columns % kCacheLine == 0 && block >= kCacheLine &&
                               (std::has_single_bit(block) || matrix.columns_per_scale >= matrix.columns);
  const bool has_only_float_scales = matrix.is_symmetric() && !matrix.super_scales && matrix.scales.item_size > 1;
  return matrix.encoding().number_format == ATOM_NUMBER_E4M3 && has_whole_lines && has_only_float_scales;
}

void dot_fp8_rows(const Matmul& matmul) { dot_block<ScaledFp8, kDotRows>(matmul); }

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
