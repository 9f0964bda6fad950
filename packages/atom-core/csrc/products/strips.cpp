#include "products/strips.h"

#include "runtime/op.h"
#include "vectors/lanes.h"

namespace atom {
namespace {

// The four nibbles of each lane's low half, one to a byte.
ATOM_INLINE Bits spread_nibbles(Bits words) {
  const Bits pairs = (words & 0xff) | (words & 0xff00) << 8;
  return (pairs | pairs << 4) & 0x0f0f0f0f;
}

ATOM_INLINE Bits interleave_quads(Bits words) { return spread_nibbles(words) | spread_nibbles(words >> 16) << 4; }

// Stored codes in the form that the decoders of byte_tiles.h expect. Flipping its top bit moves a code's offset.
ATOM_INLINE Bits recode(AtomEncoding encoding, Bits words) {
  switch (encoding) {
    case ATOM_ENCODING_INT8:
      return kByteOffset ? words ^ 0x80808080 : words;
    case ATOM_ENCODING_OFFSET_INT8:
      return kByteOffset ? words : words ^ 0x80808080;
    case ATOM_ENCODING_OFFSET_INT4:
      return interleave_quads(kWeightOffset ? words : words ^ 0x88888888);
    case ATOM_ENCODING_FP4:
      return interleave_quads(words);
    case ATOM_ENCODING_PLAIN:
    case ATOM_ENCODING_FP8:
      break;
  }
  fail("only integers and FP4 are repacked");
}

// Writes a row of `from` for each lane, with each column's lanes together.
template <class T>
void interleave_rows(const Tensor& from, const int64_t* rows, char* to, int64_t column_bytes) {
  for (int64_t lane = 0; lane < kLanes; lane++)
    for (int64_t column = 0; column < from.width(); column++)
      write(to + column * column_bytes + lane * sizeof(T), read<T>(from.at(rows[lane], column)));
}

void interleave_rows(const Tensor& from, const int64_t* rows, char* to, int64_t column_bytes) {
  if (from.item_size == 1) interleave_rows<uint8_t>(from, rows, to, column_bytes);
  else if (from.item_size == 2) interleave_rows<uint16_t>(from, rows, to, column_bytes);
  else interleave_rows<uint32_t>(from, rows, to, column_bytes);
}

class Repack final : public Op {
 public:
  explicit Repack(const AtomMatrix& matrix) : matrix_(matrix) {
    matrix_.check_rows("weight", kAny, matrix_.columns);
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

bool Strips::suit(const Matrix& matrix) {
  const bool fits_bytes = matrix.encoding != ATOM_ENCODING_PLAIN && matrix.encoding != ATOM_ENCODING_FP8;
  const bool has_whole_groups = matrix.columns_per_scale % kGroup == 0 || matrix.columns_per_scale >= matrix.columns;
  return kByteDot != ByteDot::none && fits_bytes && has_whole_groups && matrix.columns_per_scale > 0 &&
         matrix.rows() > 0;
}

Strips::Strips(const Matrix& matrix)
    : matrix_(matrix),
      num_groups_(ceil_div(matrix.columns, kGroup)),
      num_blocks_(ceil_div(matrix.columns, matrix.columns_per_scale)),
      groups_per_block_(ceil_div(matrix.columns_per_scale, kGroup)),
      block_bytes_(kLanes * (matrix.scales.item_size + (matrix.zeros ? 1 : 0))),
      codes_offset_(round_up(num_blocks_ * block_bytes_, kCacheLine)),
      strip_bytes_(codes_offset_ + num_groups_ * group_bytes()) {}

// Tells apart the layouts that have one size.
int64_t Strips::signature() const {
  return matrix_.columns << 32 | kLanes << 24 | int(kByteDot) << 16 | matrix_.encoding << 8 | matrix_.scales.dtype;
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
  interleave_rows(matrix_.scales, scale_rows, scales(strip), block_bytes_);
  if (matrix_.zeros) interleave_rows(matrix_.zeros, scale_rows, zeros(strip), block_bytes_);
  pack_codes(strip, rows);
}

// A transpose of 32-bit words. Padding columns may hold any code, since they meet activations of zero.
void Strips::pack_codes(int64_t strip, const int64_t* rows) const {
  const int64_t row_bytes = matrix_.bytes_of(matrix_.columns);
  const int64_t num_words = num_groups_ * group_bytes() / kVectorBytes;
  for (int64_t word = 0; word < num_words; word += kLanes) {
    const int64_t first_byte = std::min(4 * word, row_bytes);
    Vec square[kLanes] = {};
    for (int64_t lane = 0; lane < kLanes; lane++) {
      const char* from = matrix_.at(rows[lane]) + first_byte;
      if (first_byte + kVectorBytes <= row_bytes) square[lane] = read<Vec>(from);
      else std::memcpy(&square[lane], from, row_bytes - first_byte);
    }
    transpose(square);
    for (int64_t i = 0; i < std::min(kLanes, num_words - word); i++)
      write(codes(strip) + (word + i) * kVectorBytes, recode(matrix_.encoding, Bits(square[i])));
  }
}

}  // namespace atom

bool atom_packed_size(AtomMatrix stored, int64_t* bytes) {
  return atom::succeeds([&] {
    const atom::Matrix matrix(stored);
    *bytes = atom::Strips::suit(matrix) ? atom::Strips(matrix).total_bytes() : 0;
  });
}

AtomObject* atom_repack(AtomMatrix matrix) { return atom::create<atom::Repack>(matrix); }
