#include "matrix.h"

#include <algorithm>
#include <array>

namespace atom {
namespace {

constexpr int64_t kBlockUnit = 16;  // the widest build's vector: no vector may span two scales

using SignedBytes = int8_t __attribute__((vector_size(kLanes)));
using PairBytes = int8_t __attribute__((vector_size(2 * kLanes)));
using PairBits = uint16_t __attribute__((vector_size(4 * kLanes)));

ATOM_INLINE Ints signed_bytes(const char* from) {
#if defined(__AVX512F__)
  return Ints(_mm512_maskz_cvtepi8_epi32(0xffff, read<__m128i>(from)));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(from))));
#else
  return __builtin_convertvector(read<SignedBytes>(from), Ints);
#endif
}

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
  static constexpr float kGain = 256;

  // Twice a vector's codes fill one register as float16, so a pair costs little more than one.
  static ATOM_INLINE std::array<Vec, 2> decode_pair(const char* from) {
#if defined(__AVX512F__)
    const PairBits codes = PairBits(_mm512_cvtepi8_epi16(read<__m256i>(from)));
#elif defined(__AVX2__)
    const PairBits codes = PairBits(_mm256_cvtepi8_epi16(read<__m128i>(from)));
#else
    const PairBits codes = __builtin_convertvector(read<PairBytes>(from), PairBits);
#endif
    // Shifted into float16's fields, where only the exponent's bias is different. The exponent's top bit then holds a
    // copy of the sign. Only NaN's code carries into that bit, and so ends with it set.
    const PairBits shifted = codes << 7;
    const PairBits bits = shifted ^ ((shifted + 0x80) & 0x4000);
    const f16* halves = reinterpret_cast<const f16*>(&bits);
    return {load(halves), load(halves + kLanes)};
  }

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

struct OffsetInt4 {
  static constexpr int kBits = 4;
  static constexpr float kGain = 1;
  static ATOM_INLINE Vec decode(const char* from) { return __builtin_convertvector(Ints(nibbles(from) & 15) - 8, Vec); }
};

struct Fp4 {
  static constexpr int kBits = 4;
  static constexpr float kGain = 1;
  static ATOM_INLINE Vec decode(const char* from) {
    const Bits codes = nibbles(from), sign = codes << 28 & 0x80000000;
#if defined(__AVX2__) && !defined(__AVX512F__)
    return Vec(sign | Bits(_mm256_permutevar8x32_ps(Vec{0, 0.5f, 1, 1.5f, 2, 3, 4, 6}, __m256i(codes))));
#else
    const Bits magnitude = codes & 7;
    return Vec(sign | (magnitude < 2 ? -magnitude & 0x3f000000 : (magnitude << 22) + 0x3f000000));
#endif
  }
};

// Bytes are powers of two, as MX formats store them.
ATOM_INLINE float scale_at(DType dtype, const char* scale) {
  switch (dtype) {
    case DType::uint8:
      return std::bit_cast<float>(std::max<uint32_t>(read<uint8_t>(scale) << 23, 1 << 22));
    case DType::bfloat16:
      return std::bit_cast<float>(uint32_t(read<uint16_t>(scale)) << 16);
    case DType::float16:
      return load_first(reinterpret_cast<const f16*>(scale), 1)[0];
    default:
      return read<float>(scale);
  }
}

template <class Decoder, bool has_zeros>
void decode_row(const Matrix& matrix, int64_t row, int64_t column, int64_t count, float* to) {
  constexpr int64_t kBytes = kLanes * Decoder::kBits / 8;
  const int64_t block_row = (row + matrix.first_row) / matrix.block_rows, width = matrix.block_columns;
  const int64_t scale_step = matrix.scales.stride[1] * matrix.scales.item_size, zero_step = matrix.zeros.stride[1];
  const DType scale_type = matrix.scales.dtype;
  const char *from = matrix.at(row, column), *scales = matrix.scales.at(block_row, column / width);
  const char* zeros = has_zeros ? matrix.zeros.at(block_row, column / width) : nullptr;

  for (int64_t i = 0, block_end = width - column % width; i < count; block_end += width) {
    const float scale = scale_at(scale_type, std::exchange(scales, scales + scale_step)) * Decoder::kGain;
    const float zero = has_zeros ? read<int8_t>(std::exchange(zeros, zeros + zero_step)) : 0;
    auto decode = [&](const char* bytes) { return (Decoder::decode(bytes) - zero) * scale; };
    const int64_t end = std::min(count, block_end);
    if constexpr (requires { Decoder::decode_pair(from); })
      for (; i + 2 * kLanes <= end; i += 2 * kLanes, from += 2 * kBytes) {
        const auto [first, second] = Decoder::decode_pair(from);
        store(to + i, (first - zero) * scale);
        store(to + i + kLanes, (second - zero) * scale);
      }
    for (; i + kLanes <= end; i += kLanes, from += kBytes) store(to + i, decode(from));
    if (i < end) {
      char padded[kBytes] = {};
      std::memcpy(padded, from, matrix.bytes_of(end - i));
      store(to + i, lane_numbers() < float(end - i) ? decode(padded) : Vec{});
      return;
    }
  }
}

template <class Decoder>
void decode_row(const Matrix& matrix, int64_t row, int64_t column, int64_t count, float* to) {
  (matrix.zeros ? decode_row<Decoder, true> : decode_row<Decoder, false>)(matrix, row, column, count, to);
}

}  // namespace

void Matrix::check(const char* name, int64_t expected_rows, int64_t expected_columns) const {
  require(expected_columns > 0, name, " needs at least one column");
  if (encoding == Encoding::plain) {
    weight.expect_floats(name, {expected_rows, expected_columns});
  } else {
    require(encoding <= Encoding::fp4 && weight.dtype == DType::uint8, name, " must be bytes in a known encoding");
    require(columns == expected_columns, name, " has ", columns, " columns, expected ", expected_columns);
    weight.expect_shape(name, {expected_rows, kAny});
    require(weight.width() >= bytes_of(columns) && (weight.width() == 1 || weight.stride[1] == 1), name,
            " needs rows of ", bytes_of(columns), " consecutive bytes");
    require(block_rows > 0 && first_row >= 0 && block_columns > 0 &&
                (block_columns % kBlockUnit == 0 || block_columns >= columns),
            "a block of scales must be a multiple of ", kBlockUnit, " columns wide, or span the row");
    const std::initializer_list<int64_t> blocks{ceil_div(rows() + first_row, block_rows),
                                                ceil_div(columns, block_columns)};
    if (scales.dtype == DType::uint8) scales.expect_shape("scales", blocks);
    else scales.expect_floats("scales", blocks);
    require(!zeros || zeros.dtype == DType::int8, "zeros must be int8");
    if (zeros) zeros.expect_shape("zeros", blocks);
  }
  if (bias) bias.expect_floats("bias", {rows()});
}

void Matrix::widen_row(int64_t row, int64_t column, int64_t count, float* to) const {
  switch (encoding) {
    case Encoding::plain:
      return widen(weight.dtype, at(row, column), count, to);
    case Encoding::fp8:
      return decode_row<Fp8>(*this, row, column, count, to);
    case Encoding::int8:
      return decode_row<Int8>(*this, row, column, count, to);
    case Encoding::offset_int8:
      return decode_row<OffsetInt8>(*this, row, column, count, to);
    case Encoding::offset_int4:
      return decode_row<OffsetInt4>(*this, row, column, count, to);
    case Encoding::fp4:
      return decode_row<Fp4>(*this, row, column, count, to);
  }
}

}  // namespace atom
