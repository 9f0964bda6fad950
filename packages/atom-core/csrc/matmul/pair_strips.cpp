#include "matmul/pair_strips.h"

#include "matmul/microkernels.h"
#include "vectors/amx.h"
#include "vectors/math.h"

namespace atom {
namespace {

constexpr bool kHasShortDot = kByteDot == ByteDot::vnni || kByteDot == ByteDot::pairs;
// The error of integers grows with the root of a row's width. Up to here it stays below twice that of float16.
constexpr int64_t kMaxShortColumns = 4096;
// Its square is below 2^31, even after rounding has lengthened a row by half the root of kMaxShortColumns.
constexpr float kShortLength = 46000;

constexpr int kTileTokens = 6;
constexpr int kTileStrips = kRegisters / 16;

// Two consecutive 16-bit integers. Their sums are integers too, in the bits of a Vec.
struct ShortPairs {
  static ATOM_INLINE Vec add_product(Vec sums, Vec a, Vec b) {
    // In assembly for the reasons of add_byte_dot.
#if defined(__AVX512VNNI__)
    asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#elif defined(__AVXVNNI__)
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
#elif defined(__AVX2__)
    Vec products;
    asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(a), "v"(b));
#else
    const Ints firsts = (Ints(Bits(a) << 16) >> 16) * (Ints(Bits(b) << 16) >> 16);
    sums = Vec(Bits(sums) + Bits(firsts) + Bits((Ints(a) >> 16) * (Ints(b) >> 16)));
#endif
    return sums;
  }
};

using Inputs = std::array<const float*, kTileTokens>;

// The last token stands in for those beyond it.
Inputs inputs_from(const Activations& x, int64_t first_token) {
  Inputs inputs;
  for (int64_t i = 0; i < kTileTokens; i++) inputs[i] = x.row(std::min(first_token + i, x.num_tokens() - 1));
  return inputs;
}

// A token's results for a strip, each a sum times its scale.
struct StripSums {
  Vec sums[kStripVectors], scales[kStripVectors];
};

// A few tokens times a few strips. With each vector of its inputs it asks for one of the next tokens', and for
// `bytes_ahead` of the weights at `ahead`.
struct Tile {
  Inputs inputs, next_inputs;
  const float* weights;
  int64_t num_words;
  const char* ahead;
  int64_t bytes_ahead;

  template <class Words, int tokens, int strips, class Output>
  __attribute__((noinline)) void multiply(const Output& output, int64_t first_token, int64_t first_row) const {
    const Output own = output;  // which no store can then seem to change
    ATOM_UNROLL for (int i = 0; i < tokens * strips; i++)
      prefetch_to_l1(own.at(first_token + i / strips, first_row + i % strips * kStripRows));
    OuterTile<tokens, strips * kStripVectors> tile;
    tile.clear();
    const char* wanted = ahead;
    for (int64_t first = 0; first < num_words; first += kLanes) {
      for (const char* end = wanted + bytes_ahead; wanted < end; wanted += kCacheLine) prefetch_to_l2(wanted);
      ATOM_UNROLL for (const float* input : next_inputs)
        prefetch_to_l2(input, first * sizeof(float));
      for (int64_t k = first; k < first + kLanes; k++)
        tile.each([&](int token, int v) {
          tile.acc[token][v] = Words::add_product(tile.acc[token][v], broadcast_word(inputs[token] + k), words(k, v));
        });
    }
    ATOM_UNROLL for (int i = 0; i < tokens * strips; i++) {
      const int token = i / strips;
      StripSums result;
      ATOM_UNROLL for (int half = 0; half < kStripVectors; half++) {
        const int v = i % strips * kStripVectors + half;
        constexpr bool kInShorts = std::is_same_v<Words, ShortPairs>;
        result.sums[half] = kInShorts ? to_floats(Ints(tile.acc[token][v])) : tile.acc[token][v];
        result.scales[half] = kInShorts ? words(num_words, v) * inputs[token][num_words] : splat(1);
      }
      own.put(first_token + token, first_row + i % strips * kStripRows, result);
    }
  }

  // Word `k` of a vector of rows.
  ATOM_INLINE Vec words(int64_t k, int v) const {
    return load(weights + (v / kStripVectors * (num_words + 1) + k) * kStripRows + v % kStripVectors * kLanes);
  }
};

// The block's strips stay in L2 while the tokens pass, and together the tiles ask for those of the next block.
template <class Words, class Output>
void sweep(const PairStrips& strips, int64_t first_row, int64_t num_rows, const Activations& x, const Output& output) {
  const int64_t first_strip = first_row / kStripRows;
  const int64_t num_strips = ceil_div(num_rows, kStripRows);
  const int64_t vectors_ahead = ceil_div(kTileStrips * kStripRows, ceil_div(x.num_tokens(), kTileTokens));
  Tile tile{.inputs = {},
            .next_inputs = inputs_from(x, 0),
            .weights = nullptr,
            .num_words = strips.num_words(),
            .ahead = reinterpret_cast<const char*>(strips.at(first_strip + num_strips)),
            .bytes_ahead = vectors_ahead * kVectorBytes};
  for (int64_t token = 0; token < x.num_tokens(); token += kTileTokens) {
    tile.inputs = std::exchange(tile.next_inputs, inputs_from(x, token + kTileTokens));
    for (int64_t strip = 0; strip < num_strips; strip += kTileStrips) {
      tile.weights = strips.at(first_strip + strip);
      with_count<kTileTokens>(x.num_tokens() - token, [&](auto tokens) {
        with_count<kTileStrips>(num_strips - strip, [&](auto count) {
          tile.multiply<Words, tokens, count>(output, token, strip * kStripRows);
        });
      });
      tile.ahead += tile.num_words / kLanes * tile.bytes_ahead;
    }
  }
}

template <class Output>
void multiply_block(const Matrix& matrix, int64_t first_row, int64_t num_rows, const Activations& x,
                    const Output& output) {
  if (x.num_tokens() == 0) return;
  if constexpr (kHasShortDot)
    if (matrix.is_in_shorts()) return sweep<ShortPairs>(PairStrips(matrix), first_row, num_rows, x, output);
  if constexpr (kHasBf16Dot) sweep<Pairs>(PairStrips(matrix), first_row, num_rows, x, output);
  else fail("this build has no bfloat16 matmuls, and got a block of ", num_rows, " rows");
}

// An output's rows count from the first of the block.
struct FloatOutput {
  Results results;

  float* at(int64_t token, int64_t row) const { return results.row(token) + row; }
  ATOM_INLINE void put(int64_t token, int64_t row, const StripSums& strip) const {
    ATOM_UNROLL for (int v = 0; v < kStripVectors; v++)
      store(at(token, row) + v * kLanes, strip.sums[v] * strip.scales[v]);
  }
};

template <class T>
ATOM_INLINE void store_strip(T* to, Vec low, Vec high) {
  if constexpr (std::is_same_v<T, bf16>) return write(to, to_pairs(low, high));
  store(to, low);
  store(to + kLanes, high);
}

// Out of line, so that it takes no tile's sums out of their registers.
template <class T>
__attribute__((noinline, cold)) void store_part_of_strip(T* to, Vec low, Vec high, int64_t count) {
  T whole[kStripRows];
  store_strip(whole, low, high);
  std::memcpy(to, whole, count * sizeof(T));
}

template <class T>
struct HalfOutput {
  char* data;
  int64_t token_bytes, num_rows;
  const float* bias;

  T* at(int64_t token, int64_t row) const { return reinterpret_cast<T*>(data + token * token_bytes) + row; }
  ATOM_INLINE void put(int64_t token, int64_t row, const StripSums& strip) const {
    const Vec low = multiply_add(strip.sums[0], strip.scales[0], load(bias + row));
    const Vec high = multiply_add(strip.sums[1], strip.scales[1], load(bias + row + kLanes));
    if (row + kStripRows <= num_rows) store_strip(at(token, row), low, high);
    else store_part_of_strip(at(token, row), low, high, num_rows - row);
  }
};

// Of `count` floats, which fill whole pairs of vectors.
float short_scale_of(const float* values, int64_t count) {
  constexpr float kSmallest = 1e-30f;  // keeps the scale and its inverse normal
  // As integers, a NaN is larger than any number.
  Ints magnitudes = Ints(splat(kSmallest));
  for (int64_t i = 0; i < count; i += kLanes) magnitudes = max(magnitudes, Ints(load(values + i)) & 0x7fffffff);
  const float largest = std::bit_cast<float>(max_lane(magnitudes));
  if (!(largest < kInfinity)) return kNaN;
  // Relative to the largest, no square overflows.
  const float inverse = 1 / largest;
  Vec squares[2] = {};
  for (int64_t i = 0; i < count; i += 2 * kLanes) ATOM_UNROLL
    for (int v = 0; v < 2; v++) {
      const Vec relative = load(values + i + v * kLanes) * inverse;
      squares[v] = multiply_add(relative, relative, squares[v]);
    }
  return largest * std::max(std::sqrt(sum(squares[0] + squares[1])) / kShortLength, 1.0f / INT16_MAX);
}

}  // namespace

float round_to_shorts(DType dtype, const char* from, int64_t count, float* words) {
  const int64_t padded = round_up(count, 2 * kLanes);
  Scratch scratch;
  float* values = scratch.floats(padded);
  store(values + padded - kLanes, Vec{});
  widen(dtype, from, count, values);
  const float scale = short_scale_of(values, padded);
  const Vec inverse = splat(1 / scale);
  for (int64_t i = 0; i < padded; i += kLanes) {
    const Bits shifted = Bits(multiply_add(load(values + i), inverse, splat(kRounder)));
    write(words + i / 2, __builtin_convertvector(shifted, HalfBits));
  }
  return scale;
}

bool PairStrips::suit(const Matrix& matrix) {
  if (!matrix.encoding().is_plain() || matrix.rows() <= 0 || matrix.columns <= 0 || matrix.columns % 2) return false;
  if (matrix.weight.dtype == ATOM_BFLOAT16) return bf16_dot_pays() && !kHasAmx;
  return kHasShortDot && matrix.columns <= kMaxShortColumns;
}

void PairStrips::check() const {
  require(suit(matrix_) && !matrix_.order, "this matrix was repacked by another build");
  matrix_.check_packed_size(total_bytes());
  require(read<int64_t>(matrix_.packed.data) == signature(), "this matrix was repacked by another build");
}

// The last strip repeats the last row.
void PairStrips::pack(int64_t strip) const {
  if (strip == 0) write(matrix_.packed.data, signature());
  Scratch scratch;
  float* rows = scratch.floats(kStripRows * num_words());
  float scales[kStripRows];
  for (int64_t r = 0; r < kStripRows; r++) {
    const char* from = matrix_.at(std::min(strip * kStripRows + r, matrix_.rows() - 1));
    float* words = rows + r * num_words();
    scales[r] = 1;
    if (matrix_.is_in_shorts()) scales[r] = round_to_shorts(matrix_.weight.dtype, from, matrix_.columns, words);
    else widen(reinterpret_cast<const f32*>(from), matrix_.columns / 2, words);
  }
  transpose(rows, num_words(), kStripRows, num_words(), at(strip), kStripRows);
  write(at(strip) + num_words() * kStripRows, std::to_array(scales));
}

void multiply_pair_strips(const Matmul& matmul) {
  multiply_block(matmul.matrix, matmul.first_row, matmul.num_rows, matmul.x, FloatOutput{matmul.out});
}

void PairStrips::multiply_to_halves(int64_t first_row, int64_t num_rows, const Activations& x, DType dtype, char* out,
                                    int64_t token_bytes) const {
  Scratch scratch;
  float* bias = scratch.floats(round_up(num_rows, kStripRows));
  std::fill_n(bias, round_up(num_rows, kStripRows), 0.0f);
  if (matrix_.bias) widen(matrix_.bias.dtype, matrix_.bias.at(first_row), num_rows, bias);
  const auto multiply_to = [&]<class T>(T) {
    const HalfOutput<T> output{.data = out, .token_bytes = token_bytes, .num_rows = num_rows, .bias = bias};
    multiply_block(matrix_, first_row, num_rows, x, output);
  };
  if (dtype == ATOM_BFLOAT16) multiply_to(bf16{});
  else multiply_to(f16{});
}

}  // namespace atom
