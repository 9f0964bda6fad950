#include "matmul.h"

namespace atom {
namespace {

constexpr int64_t kDepth = 256;                 // columns widened at a time: a panel of them fits L1
constexpr int64_t kWideStride = kDepth + 16;    // keeps a tile's rows out of each other's cache sets
constexpr int64_t kResidentFloats = 48 * 1024;  // activations that stay in L2 while weights stream by

// Bfloat16 against dealt rows. One shift or mask widens a vector, where keeping the order takes AVX-512 two steps.
struct Dealt : bf16 {};

// More tokens than fit one tile take several passes over its rows. Each pass asks for its part of the next rows.
template <class T, int inputs, int rows>
ATOM_INLINE void dot_rows(const T* const (&weights)[rows], int64_t columns, const float* x, int64_t x_stride,
                          int64_t ahead, int64_t ahead_step, DotTile<inputs, rows>& tile) {
  constexpr int64_t kPerLine = kCacheLine / sizeof(T);
  int64_t k = 0;
  for (; k + kPerLine <= columns; k += kPerLine, ahead += ahead_step) {
    // With one input the loads already run ahead by themselves.
    if constexpr (inputs > 1) {
      ATOM_UNROLL for (int r = 0; r < rows; r++)
        prefetch<3>(weights[r], ahead);
    }
    ATOM_UNROLL for (int64_t i = 0; i < kPerLine; i += kLanes)
      tile.add(x + k + i, x_stride, [&](int r) {
        if constexpr (!std::is_same_v<T, Dealt>) return load(weights[r] + k + i);
        else return Vec(i ? read<Bits>(weights[r] + k) & 0xffff0000 : read<Bits>(weights[r] + k) << 16);
      });
  }
  for (; k < columns; k += kLanes) {
    Vec tails[rows];
    for (int r = 0; r < rows; r++) tails[r] = load_first(weights[r] + k, std::min(kLanes, columns - k));
    tile.add(x + k, x_stride, [&](int r) { return tails[r]; });
  }
}

template <class T, int rows>
void multiply_rows(const Matrix& matrix, const Streams& streams, const Packed& x, int64_t together, float* out) {
  const int64_t passes = ceil_div(x.tokens, together), ahead_step = ceil_div(kCacheLine, passes);
  for (int64_t tile = 0; tile < streams.span; tile++) {
    const T* weights[rows];
    for (int r = 0; r < rows; r++) weights[r] = reinterpret_cast<const T*>(matrix.at(streams.row(tile, r)));
    const int64_t next_row = (tile + 1 < streams.span ? 1 : streams.count - tile) * matrix.row_bytes();
    for (int64_t pass = 0, token = 0; pass < passes; pass++, token += together)
      with_count<kDotInputs>(std::min(together, x.tokens - token), [&](auto inputs) __attribute__((noinline)) {
        DotTile<inputs, rows> sums;
        const int64_t ahead = next_row + pass * ahead_step * (x.columns * int64_t(sizeof(T)) / kCacheLine);
        dot_rows(weights, x.columns, x.data + token * x.stride, x.stride, ahead, ahead_step, sums);
        streams.add_totals(sums, tile, out + token * kBlockRows);
      });
  }
}

void multiply_plain_rows(const Matrix& matrix, int64_t first, int64_t count, const Packed& x, float* out) {
  const int64_t together = ceil_div(x.tokens, ceil_div(x.tokens, kDotInputs));
  if constexpr (kLanes == 16)
    if (x.dealt) return multiply_rows<Dealt, kDotRows>(matrix, {first, count, kDotRows}, x, together, out);
  with_float_type(matrix.weight.dtype, [&]<class T>(T) {
    // Widening takes two registers of its own.
    if (together * (kDotRows + 1) + 2 <= kRegisters)
      multiply_rows<T, kDotRows>(matrix, {first, count, kDotRows}, x, together, out);
    else multiply_rows<T, kDotRows - 1>(matrix, {first, count, kDotRows - 1}, x, together, out);
  });
}

// Quantized rows are decoded into L1 a stretch at a time, once for all tokens.
void multiply_decoded_rows(const Matrix& matrix, int64_t first, int64_t count, const Packed& x, float* out,
                           float* wide) {
  constexpr int64_t kStretch = 1024, kStride = kStretch + 16;
  static_assert(kDotRows * kStride <= kBlockRows * kWideStride);
  const Streams streams(first, count, kDotRows);
  for (int64_t tile = 0; tile < streams.span; tile++)
    for (int64_t k = 0; k < x.columns; k += kStretch) {
      const int64_t depth = std::min(kStretch, x.columns - k);
      for (int64_t r = 0; r < kDotRows; r++) {
        for (int64_t byte = 0; byte < matrix.bytes_of(depth); byte += kCacheLine)
          prefetch<3>(matrix.at(streams.row(tile, r), k), matrix.row_bytes() + byte);
        matrix.widen_row(streams.row(tile, r), k, depth, wide + r * kStride);
      }
      for (int64_t token = 0; token < x.tokens; token += kDotInputs)
        with_count<kDotInputs>(x.tokens - token, [&](auto inputs) {
          DotTile<inputs> sums;
          for (int64_t i = 0; i < depth; i += kLanes)
            sums.add(x.data + token * x.stride + k + i, x.stride, [&](int r) { return load(wide + r * kStride + i); });
          streams.add_totals(sums, tile, out + token * kBlockRows);
        });
    }
}

// Memory to ask for while a tile computes: `rows` runs, `stride` bytes apart, of `step` bytes per kBurst columns.
struct Ahead {
  static constexpr int64_t kBurst = 32;
  const char* start;
  int64_t rows, stride, step;
};

template <int vectors, bool paired>
__attribute__((noinline)) void outer_tile(const float* wide, const float* panel, int64_t depth, bool fresh, float* sums,
                                          Ahead ahead) {
  OuterTile<kOuterRows, vectors> tile;
  if (fresh) tile.clear();
  else tile.load_from(sums, kPanel);
  auto add = [&](int64_t k, int64_t count) __attribute__((always_inline)) {
    if constexpr (paired) tile.add_pairs(wide + k, kWideStride, panel + k * kPanel, kPanel, count);
    else tile.add(wide + k, kWideStride, 1, panel + k * kPanel, kPanel, count);
  };
  int64_t k = 0;
  for (int64_t offset = 0; k + Ahead::kBurst <= depth; k += Ahead::kBurst, offset += ahead.step) {
    for (int64_t r = 0; r < ahead.rows; r++)
      for (int64_t line = 0; line < ahead.step; line += kCacheLine)
        prefetch<2>(ahead.start, r * ahead.stride + offset + line);
    add(k, Ahead::kBurst);
  }
  add(k, depth - k);
  tile.store_to(sums, kPanel);
}

template <bool paired>
void multiply_panels(const Matrix& matrix, int64_t first, int64_t count, const Packed& x, float* out, float* scratch) {
  float *wide = scratch, *sums = wide + kBlockRows * kWideStride;  // sums is [panel][kBlockRows][kPanel]
  const int64_t row_bytes = matrix.row_bytes();
  // Activations that fit L2 can be reread for every tile of rows, and the weights then stream in order.
  // Larger ones are read once for the whole block.
  const int64_t group = x.floats() <= kResidentFloats ? kOuterRows : kBlockRows;

  for (int64_t top = 0; top < count; top += group) {
    const int64_t rows = std::min(group, count - top);
    for (int64_t k = 0; k < x.columns; k += kDepth) {
      const int64_t depth = std::min(kDepth, x.columns - k);
      for (int64_t r = 0; r < rows; r++) matrix.widen_row(first + top + r, k, depth, wide + r * kWideStride);

      const char* next = k + depth < x.columns ? matrix.at(first + top, k + depth) : matrix.at(first + top + rows);
      for (int64_t token = 0; token < x.tokens; token += kPanel)
        for (int64_t r = 0; r < rows; r += kOuterRows) {
          const Ahead ahead{next + r * row_bytes, token == 0 ? kOuterRows : 0, row_bytes,
                            matrix.bytes_of(Ahead::kBurst)};
          (x.tokens - token > kLanes ? outer_tile<2, paired>
                                     : outer_tile<1, paired>)(wide + r * kWideStride,
                                                              x.data + token * x.stride + k * kPanel, depth, k == 0,
                                                              sums + token * kBlockRows + (top + r) * kPanel, ahead);
        }
    }
  }
  for (int64_t token = 0; token < x.tokens; token += kPanel)
    transpose(sums + token * kBlockRows, kPanel, count, std::min(kPanel, x.tokens - token), out + token * kBlockRows,
              kBlockRows);
}

}  // namespace

void Packed::pack_tile(const float* tile, int64_t column, int64_t count) const {
  if (as_rows) {
    for (int64_t token = 0; token < tokens; token++)
      std::copy_n(tile + token * kBlockRows, round_up(count, kLanes), data + token * stride + column);
    return;
  }
  for (int64_t token = 0; token < tokens; token += kPanel)
    transpose(tile + token * kBlockRows, kBlockRows, std::min(kPanel, tokens - token), count,
              data + token * stride + column * kPanel, kPanel);
}

void Packed::pack_row(DType dtype, const char* row, float* to) const {
  widen(dtype, row, columns, to);
  for (int64_t k = 0; dealt && k < columns; k += kPanel) {
    const Vec a = load(to + k), b = load(to + k + kLanes);
    store(to + k, shuffle<kEvens>(a, b));
    store(to + k + kLanes, shuffle<kOdds>(a, b));
  }
}

void Packed::pack_lanes(int64_t part, DType dtype, const char* const* rows) const {
  float* lanes = data + part / 2 * kPanel * stride + part % 2 * kLanes;
  with_float_type(dtype, [&]<class T>(T) {
    for (int64_t k = 0; k < columns; k += kLanes) {
      Vec square[kLanes];
      ATOM_UNROLL for (int i = 0; i < kLanes; i++) {
        const T* from = reinterpret_cast<const T*>(rows[i]) + k;
        square[i] = k + kLanes <= columns ? load(from) : load_first(from, columns - k);
      }
      transpose(square);
      ATOM_UNROLL for (int i = 0; i < kLanes; i++)
        store(lanes + (k + i) * kPanel, square[i]);
    }
  });
}

static_assert(kBlockRows * kWideStride >= kLeastScratch);
int64_t multiply_scratch_floats(int64_t tokens) { return kBlockRows * (kWideStride + round_up(tokens, kPanel)); }

void multiply(const Matrix& matrix, int64_t first, int64_t count, const Packed& x, float* out, float* scratch) {
  if (x.as_rows) {
    std::fill_n(out, x.tokens * kBlockRows, 0.0f);
    if (matrix.encoding == Encoding::plain) multiply_plain_rows(matrix, first, count, x, out);
    else if (!multiply_grouped_rows(matrix, first, count, x, out, scratch))
      multiply_decoded_rows(matrix, first, count, x, out, scratch);
  } else {
    (x.paired ? multiply_panels<kHasPairProducts> : multiply_panels<false>)(matrix, first, count, x, out, scratch);
  }

  if (!matrix.bias) return;
  widen(matrix.bias.dtype, matrix.bias.at(first), count, scratch);
  for (float* row = out; row < out + x.tokens * kBlockRows; row += kBlockRows)
    for (int64_t r = 0; r < count; r += kLanes) store(row + r, load(row + r) + load(scratch + r));
}

}  // namespace atom
