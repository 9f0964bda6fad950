// Turns the rows of a quantized matrix into float32.
#include <algorithm>
#include <array>

#include "matmul/matrix.h"
#include "vectors/lanes.h"

namespace atom {
namespace {

// One nibble per lane, the low one of each byte first. Bits above the nibble are left in place.
ATOM_INLINE Bits nibbles(const char* from) {
  const Bits lanes = __builtin_convertvector(lane_numbers(), Bits);
  Bits words = Bits{} + (kLanes == 4 ? read<uint16_t>(from) : read<uint32_t>(from));
  if constexpr (kLanes == 16) words = lanes < 8 ? words : Bits{} + read<uint32_t>(from + 4);
  return words >> (lanes % 8 * 4);
}

// A decoder turns kBits bits per lane into values, which times kGain are the stored numbers.
struct Fp8 {
  static constexpr int kBits = 8;
  static constexpr float kGain = kE4m3Gain;

  static ATOM_INLINE std::array<Vec, 2> decode_pair(const char* from) { return load_e4m3_pair(from); }

  static ATOM_INLINE Vec decode(const char* from) {
    char padded[2 * kLanes] = {};
    std::memcpy(padded, from, kLanes);
    return decode_pair(padded)[0];
  }
};

struct Int8 {
  static constexpr int kBits = 8;
  static constexpr float kGain = 1;
  static ATOM_INLINE Vec decode(const char* from) { return __builtin_convertvector(signed_bytes(from), Vec); }
};

struct OffsetInt8 : Int8 {
  static ATOM_INLINE Vec decode(const char* from) { return __builtin_convertvector(signed_bytes(from) ^ -128, Vec); }
};

// Unsigned codes in the bottom of their bytes or nibbles, counted from the middle one.
template <int bits, int stored_bits>
struct NarrowInt {
  static constexpr int kBits = stored_bits;
  static constexpr float kGain = 1;
  static ATOM_INLINE Vec decode(const char* from) {
    const Ints codes = stored_bits == 4 ? Ints(nibbles(from)) : signed_bytes(from);
#if defined(__AVX512F__)
    if constexpr (bits == 4) return _mm512_maskz_permutexvar_ps(0xffff, __m512i(codes), lane_numbers() - 8.0f);
#endif
    return to_floats((codes & ((1 << bits) - 1)) - (1 << (bits - 1)));
  }
};

template <const Levels& levels>
struct Nonlinear4 {
  static constexpr int kBits = 4;
  static constexpr float kGain = 1;
  static ATOM_INLINE Vec decode(const char* from) {
    const Bits codes = nibbles(from) & 15;
    Vec values;
    for (int lane = 0; lane < kLanes; lane++) values[lane] = levels[codes[lane]];
    return values;
  }
};

struct Fp4 {
  static constexpr int kBits = 4;
  static constexpr float kGain = 1;
  static ATOM_INLINE Vec decode(const char* from) {
    const Bits codes = nibbles(from);
    const Bits sign = codes << 28 & 0x80000000;
#if defined(__AVX2__) && !defined(__AVX512F__)
    return Vec(sign | Bits(_mm256_permutevar8x32_ps(Vec{0, 0.5f, 1, 1.5f, 2, 3, 4, 6}, __m256i(codes))));
#else
    const Bits magnitude = codes & 7;
    return Vec(sign | (magnitude < 2 ? -magnitude & 0x3f000000 : (magnitude << 22) + 0x3f000000));
#endif
  }
};

template <class Decoder>
ATOM_INLINE std::array<Vec, 2> decode_pair(const char* from) {
  if constexpr (requires { Decoder::decode_pair(from); }) return Decoder::decode_pair(from);
  else return {Decoder::decode(from), Decoder::decode(from + kLanes * Decoder::kBits / 8)};
}

// The decoder of a row of kEncodings.
template <int row>
auto decoder_of() {
  constexpr Encoding kEncoding = kEncodings[row];
  if constexpr (kEncoding.number_format == ATOM_NUMBER_E4M3) return Fp8{};
  else if constexpr (kEncoding.number_format == ATOM_NUMBER_E2M1) return Fp4{};
  else if constexpr (kEncoding.number_format == ATOM_NUMBER_NONLINEAR) return Nonlinear4<kLevelsOf<row>>{};
  else if constexpr (kEncoding.number_format == ATOM_NUMBER_SIGNED) return Int8{};
  else if constexpr (kEncoding.bits == 8) return OffsetInt8{};
  else return NarrowInt<kEncoding.bits, kEncoding.stored_bits()>{};
}

// Bytes are powers of two, as MX formats store them.
ATOM_INLINE float scale_at(DType dtype, const char* scale) {
  switch (dtype) {
    case ATOM_UINT8:
      return std::bit_cast<float>(std::max<uint32_t>(read<uint8_t>(scale) << 23, 1 << 22));
    case ATOM_INT8:
      return read<int8_t>(scale);
    case ATOM_BFLOAT16:
      return std::bit_cast<float>(uint32_t(read<uint16_t>(scale)) << 16);
    case ATOM_FLOAT16:
      return load_first(reinterpret_cast<const f16*>(scale), 1)[0];
    default:
      return read<float>(scale);
  }
}

// A block's weights are (decoded - zero) * scale - min.
struct BlockTerms {
  float scale, zero = 0, min = 0;
};

ATOM_INLINE BlockTerms with_other_terms(const Matrix& matrix, int64_t scale_row, int64_t block, float scale) {
  const auto at = [&](const Tensor& tensor, int64_t index) {
    return scale_at(tensor.dtype, tensor.at(scale_row, index));
  };
  BlockTerms terms{.scale = scale, .zero = -float(matrix.centre)};
  if (matrix.zeros) terms.zero += at(matrix.zeros, block);
  if (matrix.mins) terms.min = at(matrix.mins, block);
  if (!matrix.super_scales) return terms;
  const int64_t super = block * matrix.columns_per_scale / matrix.columns_per_super;
  terms.scale *= at(matrix.super_scales, super);
  if (matrix.mins) terms.min *= at(matrix.super_mins, super);
  return terms;
}

// Reads the terms of a row's blocks in turn. Where those are only floats side by side, it widens a vector at a time.
template <bool has_only_scales>
class RowTerms {
 public:
  RowTerms(const Matrix& matrix, int64_t row, int64_t first_block, float gain)
      : matrix_(matrix), row_(row), scale_row_(matrix.scale_row(row)), block_(first_block), gain_(gain) {}

  ATOM_INLINE BlockTerms next() {
    if (used_ == kLanes) widen_scales();
    const float scale = scales_[used_++];
    const int64_t block = block_++;
    return has_only_scales ? BlockTerms{scale} : with_other_terms(matrix_, scale_row_, block, scale);
  }

 private:
  void widen_scales() {
    matrix_.widen_scales(row_, block_, std::min(kLanes, matrix_.scales.width() - block_), scales_);
    store(scales_, load(scales_) * gain_);
    used_ = 0;
  }

  const Matrix& matrix_;
  int64_t row_, scale_row_, block_;
  float gain_;
  float scales_[kLanes] = {};
  int64_t used_ = kLanes;
};

template <class Decoder, bool has_only_scales>
void decode_row(const Matrix& matrix, int64_t row, int64_t column, int64_t count, float* to) {
  constexpr int64_t kBytesPerVector = kLanes * Decoder::kBits / 8;
  const int64_t columns_per_scale = matrix.columns_per_scale;
  const int64_t first_block = column / columns_per_scale;
  RowTerms<has_only_scales> blocks(matrix, row, first_block, Decoder::kGain);
  const char* codes = matrix.at(row, column);

  int64_t i = 0;
  for (int64_t block_end = (first_block + 1) * columns_per_scale - column; i < count; block_end += columns_per_scale) {
    const BlockTerms terms = blocks.next();
    const auto weights = [&](Vec decoded) { return (decoded - terms.zero) * terms.scale - terms.min; };
    const int64_t end = std::min(count, block_end);
    for (; i + 2 * kLanes <= end; i += 2 * kLanes, codes += 2 * kBytesPerVector) {
      const auto [first, second] = decode_pair<Decoder>(codes);
      store(to + i, weights(first));
      store(to + i + kLanes, weights(second));
    }
    if (i == end) continue;
    for (; i + kLanes <= end; i += kLanes, codes += kBytesPerVector) store(to + i, weights(Decoder::decode(codes)));
    if (i < end) {
      char padded[kBytesPerVector] = {};
      std::memcpy(padded, codes, matrix.bytes_of(end - i));
      store(to + i, lane_numbers() < float(end - i) ? weights(Decoder::decode(padded)) : Vec{});
      return;
    }
  }
}

template <class Decoder>
void decode_row(const Matrix& matrix, int64_t row, int64_t column, int64_t count, float* to) {
  if (matrix.is_symmetric() && !matrix.super_scales) decode_row<Decoder, true>(matrix, row, column, count, to);
  else decode_row<Decoder, false>(matrix, row, column, count, to);
}

}  // namespace

void Matrix::widen_scales(int64_t row, int64_t first_block, int64_t count, float* to) const {
  const int64_t own = scale_row(row);
  if (scales.item_size > 1) return widen(scales.dtype, scales.at(own, first_block), count, to);
  std::fill_n(to, round_up(count, kLanes), 0.0f);
  for (int64_t i = 0; i < count; i++) to[i] = scale_at(scales.dtype, scales.at(own, first_block + i));
}

void Matrix::dequantize_row(int64_t row, int64_t column, int64_t count, float* to) const {
  with_encoding(encoding_row, [&]<int kRow>(std::integral_constant<int, kRow>) {
    if constexpr (kEncodings[kRow].is_plain()) widen(weight.dtype, at(row, column), count, to);
    else decode_row<decltype(decoder_of<kRow>())>(*this, row, column, count, to);
  });
}

}  // namespace atom
