#include "matmul/strips.h"

#include "matmul/codes.h"
#include "matmul/strip_scales.h"
#include "runtime/op.h"
#include "runtime/scratch.h"
#include "vectors/lanes.h"

namespace atom {
namespace {

// The four nibbles of each lane's low half, one to a byte.
ATOM_INLINE Bits spread_nibbles(Bits words) {
  const Bits pairs = (words & 0xff) | (words & 0xff00) << 8;
  return (pairs | pairs << 4) & 0x0f0f0f0f;
}

// One group, from the words of its rows.
template <class Codes>
void pack_group(const Matrix& matrix, const Bits* words, char* to) {
  if constexpr (Codes::kBits == 8) {
    // Flipping its top bit moves a code's offset.
    const uint32_t signs = matrix.encoding().is_unsigned() == bool(kByteOffset) ? 0 : 0x80808080;
    for (int q = 0; q < kQuadsPerGroup; q++) write(to + q * kVectorBytes, words[q] ^ signs);
  } else if constexpr (Codes::kBits <= 4) {
    Bits quads[kQuadsPerGroup];
    ATOM_UNROLL for (int q = 0; q < kQuadsPerGroup; q++)
      quads[q] = spread_nibbles(words[q / 2] >> q % 2 * 16);
    Codes::pack(quads, to);
  } else {
    Codes::pack(words, to);
  }
}

// Writes a row of `from` for each lane, with each column's lanes together.
template <class T>
void interleave_rows(const Tensor& from, const int64_t* rows, char* to, int64_t column_bytes) {
  for (int64_t lane = 0; lane < kLanes; lane++)
    for (int64_t column = 0; column < from.width(); column++)
      write(to + column * column_bytes + lane * sizeof(T), read<T>(from.at(rows[lane], column)));
}

void interleave_rows(const Tensor& from, const int64_t* rows, const StripField& field, int64_t strip) {
  if (from.item_size == 1) interleave_rows<uint8_t>(from, rows, field.at(strip), field.block_bytes);
  if (from.item_size == 2) interleave_rows<uint16_t>(from, rows, field.at(strip), field.block_bytes);
  if (from.item_size == 4) interleave_rows<uint32_t>(from, rows, field.at(strip), field.block_bytes);
}

class Repack final : public Op {
 public:
  explicit Repack(const AtomMatrix& matrix) : matrix_(matrix) {
    matrix_.check_rows("weight", kAny, matrix_.num_inputs);
    require(Strips::suit(matrix_), "this build has no integer kernel for this matrix");
    matrix_.check_packed_size(Strips(matrix_).total_bytes());
  }

  void run(Team& team) const override {
    const Strips strips(matrix_);
    team.for_rows(strips.count(), strips.strip_bytes(), [&](int64_t first, int64_t end) {
      for (int64_t strip = first; strip < end; strip++) strips.pack(strip);
    });
  }

 private:
  Matrix matrix_;
};

}  // namespace

bool Strips::has_half_groups(const Matrix& matrix) {
  return matrix.columns_per_scale % kGroup != 0 && matrix.columns_per_scale < matrix.columns;
}

bool Strips::suit(const Matrix& matrix) {
  const bool fits_bytes = matrix.encoding().is_repacked();
  const bool may_halve = matrix.encoding().scaled_by != ScaledBy::groups;
  const bool takes_blocks = !has_half_groups(matrix) || (may_halve && matrix.is_symmetric());
  const bool has_supers = !matrix.super_scales || matrix.columns_per_super > 0;
  return kByteDot != ByteDot::none && fits_bytes && takes_blocks && has_supers && matrix.columns_per_scale > 0 &&
         matrix.rows() > 0;
}

Strips::Strips(const Matrix& matrix)
    : matrix_(matrix),
      num_groups_(ceil_div(matrix.columns, kGroup)),
      num_blocks_(ceil_div(matrix.columns, matrix.columns_per_scale)),
      super_bytes_(bytes_of(matrix.super_scales) + bytes_of(matrix.super_mins)),
      block_bytes_(bytes_of(matrix.scales) + bytes_of(matrix.mins) + bytes_of(matrix.zeros)),
      blocks_offset_(matrix.super_scales ? ceil_div(matrix.columns, matrix.columns_per_super) * super_bytes_ : 0),
      codes_offset_(round_up(blocks_offset_ + num_blocks_ * block_bytes_, kCacheLine)),
      strip_bytes_(codes_offset_ + num_groups_ * group_bytes()) {}

// Tells apart the layouts that have one size.
int64_t Strips::signature() const {
  const int64_t build = kLanes << 2 | int(kByteDot);
  const int64_t encoding = matrix_.encoding_row << 8 | uint8_t(matrix_.centre);
  return matrix_.columns << 32 | build << 24 | encoding << 8 | matrix_.scales.dtype;
}

void Strips::check() const {
  matrix_.check_packed_size(total_bytes());
  require(read<int64_t>(matrix_.packed.data) == signature(), "this matrix was repacked by another build");
}

void Strips::pack(int64_t strip) const {
  if (strip == 0) write(matrix_.packed.data, signature());
  // The last strip repeats the last row.
  int64_t rows[kLanes];
  int64_t scale_rows[kLanes];
  for (int64_t lane = 0; lane < kLanes; lane++) {
    rows[lane] = std::min(strip * kLanes + lane, matrix_.rows() - 1);
    scale_rows[lane] = matrix_.scale_row(rows[lane]);
  }
  interleave_rows(matrix_.super_scales, scale_rows, super_scales(), strip);
  interleave_rows(matrix_.super_mins, scale_rows, super_mins(), strip);
  interleave_rows(matrix_.scales, scale_rows, scales(), strip);
  interleave_rows(matrix_.mins, scale_rows, mins(), strip);
  interleave_rows(matrix_.zeros, scale_rows, zeros(), strip);

  Scratch scratch;
  Bits* words = scratch.take<Bits>(num_groups_ * matrix_.bits);
  transpose_codes(rows, words);
  with_codes(matrix_.encoding_row, [&]<class Codes>(Codes) {
    for (int64_t g = 0; g < num_groups_; g++) pack_group<Codes>(matrix_, words + g * matrix_.bits, codes(strip, g));
  });
}

// Puts each row's 32-bit words into a lane. Padding columns may hold any code, since they meet activations of zero.
void Strips::transpose_codes(const int64_t* rows, Bits* to) const {
  const int64_t row_bytes = matrix_.bytes_of(matrix_.columns);
  const int64_t num_words = num_groups_ * matrix_.bits;
  for (int64_t word = 0; word < num_words; word += kLanes) {
    const int64_t first_byte = std::min(4 * word, row_bytes);
    Vec square[kLanes] = {};
    for (int64_t lane = 0; lane < kLanes; lane++) {
      const char* from = matrix_.at(rows[lane]) + first_byte;
      if (first_byte + kVectorBytes <= row_bytes) square[lane] = read<Vec>(from);
      else std::memcpy(&square[lane], from, row_bytes - first_byte);
    }
    transpose(square);
    for (int64_t i = 0; i < std::min(kLanes, num_words - word); i++) to[word + i] = Bits(square[i]);
  }
}

void Strips::dequantize_row(int64_t row, float* to) const {
  const int64_t strip = row / kLanes;
  const int64_t lane = row % kLanes;
  Scratch scratch;
  const SpanVectors steps{.data = scratch.floats(num_blocks_ * kLanes), .stride = kLanes};
  const SpanVectors offsets{.data = scratch.floats(num_blocks_ * kLanes), .stride = kLanes};
  const Spans blocks{.first = 0, .count = num_blocks_, .columns = matrix_.columns_per_scale};
  widen_scales<1>(*this, strip, blocks, steps);
  widen_offsets(*this, strip, /*num_strips=*/1, offsets);
  with_codes(matrix_.encoding_row, [&]<class Codes>(Codes) {
    constexpr int kOffset = Codes::Sums::kOffset;
    for (int64_t column = 0; column < matrix_.columns; column += 4) {
      const uint32_t quad = Codes::quad(codes(strip, column / kGroup), column % kGroup / 4)[lane];
      const int64_t place = column / blocks.columns * kLanes + lane;
      for (int i = 0; i < 4; i++) {
        const uint8_t byte = quad >> 8 * i;
        const int level = kOffset ? byte - kOffset : int8_t(byte);
        to[column + i] = level * Codes::kGain * steps.data[place] + offsets.data[place];
      }
    }
  });
}

}  // namespace atom

bool atom_packed_size(AtomMatrix stored, int64_t* bytes) {
  return atom::succeeds([&] {
    const atom::Matrix matrix(stored);
    *bytes = atom::Strips::suit(matrix) ? atom::Strips(matrix).total_bytes() : 0;
  });
}

AtomObject* atom_repack(AtomMatrix matrix) { return atom::create<atom::Repack>(matrix); }
