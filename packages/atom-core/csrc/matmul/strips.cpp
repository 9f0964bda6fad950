#include "matmul/strips.h"

#include <atomic>
#include <numeric>
#include <optional>

#include "matmul/pair_strips.h"
#include "matmul/strip_codes.h"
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

std::array<Bits, kQuadsPerGroup> quads_of_nibbles(const Bits* words) {
  std::array<Bits, kQuadsPerGroup> quads;
  ATOM_UNROLL for (int q = 0; q < kQuadsPerGroup; q++)
    quads[q] = spread_nibbles(words[q / 2] >> q % 2 * 16);
  return quads;
}

// One group, from the words of its rows.
template <class Codes>
void pack_group(const Matrix& matrix, const Bits* words, char* to) {
  if constexpr (Codes::kBits == 8) {
    // Flipping its top bit moves a code's offset.
    const uint32_t signs = matrix.encoding().is_unsigned() == bool(kByteOffset) ? 0 : 0x80808080;
    for (int q = 0; q < kQuadsPerGroup; q++) write(to + q * kVectorBytes, words[q] ^ signs);
  } else if constexpr (Codes::kBits <= 4) {
    Codes::pack(quads_of_nibbles(words).data(), to);
  } else {
    Codes::pack(words, to);
  }
}

// Puts each row's 32-bit words into a lane. Padding columns may hold any code, since they meet activations of zero.
void transpose_codes(const Matrix& matrix, const int64_t* rows, Bits* to) {
  const int64_t row_bytes = matrix.bytes_of(matrix.columns);
  const int64_t num_words = ceil_div(matrix.columns, kGroup) * matrix.bits;
  for (int64_t word = 0; word < num_words; word += kLanes) {
    const int64_t first_byte = std::min(4 * word, row_bytes);
    Vec square[kLanes] = {};
    for (int64_t lane = 0; lane < kLanes; lane++) {
      const char* from = matrix.at(rows[lane]) + first_byte;
      if (first_byte + kVectorBytes <= row_bytes) square[lane] = read<Vec>(from);
      else std::memcpy(&square[lane], from, row_bytes - first_byte);
    }
    transpose(square);
    for (int64_t i = 0; i < std::min(kLanes, num_words - word); i++) to[word + i] = Bits(square[i]);
  }
}

// Writes one column of `from`, for the rows of a strip.
void gather_column(const Tensor& from, const int64_t* rows, int64_t column, char* to) {
  auto gather = [&]<class T>(T) {
    for (int64_t r = 0; r < kStripRows; r++) write(to + r * sizeof(T), read<T>(from.at(rows[r], column)));
  };
  if (from.item_size == 1) gather(uint8_t{});
  if (from.item_size == 2) gather(uint16_t{});
  if (from.item_size == 4) gather(uint32_t{});
}

// A matrix's blocks or its super-blocks, as its rows have them.
struct StoredBlocks {
  Tensor scales, mins, zeros;
  int64_t columns;  // of each

  static StoredBlocks of(const Matrix& matrix) {
    return {.scales = matrix.scales, .mins = matrix.mins, .zeros = matrix.zeros, .columns = matrix.columns_per_scale};
  }

  static StoredBlocks supers_of(const Matrix& matrix) {
    return {.scales = matrix.super_scales, .mins = matrix.super_mins, .zeros = {}, .columns = matrix.columns_per_super};
  }

  RecordBlocks in_records(const Matrix& matrix, int64_t offset) const {
    if (!scales) return {};
    const int64_t width = columns < matrix.columns ? std::gcd(columns, kRecordColumns) : kRecordColumns;
    const int16_t mins_offset = kStripRows * scales.item_size;
    const int16_t zeros_offset = mins_offset + kStripRows * mins.item_size;
    return {.dtype = scales.dtype,
            .column_bits = int16_t(std::countr_zero(uint64_t(width))),
            .offset = int16_t(offset),
            .bytes = int16_t(zeros_offset + kStripRows * zeros.item_size),
            .mins = mins ? mins_offset : int16_t{},
            .zeros = zeros ? zeros_offset : int16_t{}};
  }

  // Padding columns take the last block's.
  void pack(const RecordBlocks& layout, const int64_t* rows, int64_t first_column, int64_t num_columns,
            char* record) const {
    if (!scales) return;
    for (int64_t column = 0; column < num_columns; column += layout.columns()) {
      const int64_t block = std::min((first_column + column) / columns, scales.width() - 1);
      char* to = record + layout.at(column);
      gather_column(scales, rows, block, to);
      gather_column(mins, rows, block, to + layout.mins);
      gather_column(zeros, rows, block, to + layout.zeros);
    }
  }
};

// Tells apart the layouts that have one size.
int64_t signature_of(const Matrix& matrix) {
  const int64_t build = kLanes << 2 | int(kByteDot);
  const int64_t encoding = matrix.encoding_row << 8 | uint8_t(matrix.centre);
  return matrix.columns << 32 | build << 24 | encoding << 8 | matrix.scales.dtype;
}

// 0 if this build computes from the rows.
int64_t packed_size(const Matrix& matrix) {
  if (PairStrips::suit(matrix)) return PairStrips(matrix).total_bytes();
  return Strips::suit(matrix) ? matrix.strips.total_bytes(matrix.rows()) : 0;
}

class Repack final : public Op {
 public:
  explicit Repack(const AtomMatrix& matrix) : matrix_(matrix) {
    matrix_.check_rows("weight", kAny, matrix_.num_inputs);
    require(packed_size(matrix_) > 0, "this build has no integer kernel for this matrix, and none for its pairs");
    matrix_.check_packed_size(packed_size(matrix_));
  }

  void run(Team& team) const override {
    if (matrix_.is_in_pair_strips()) pack_pairs(team);
    else pack_codes(team);
  }

 private:
  void pack_pairs(Team& team) const {
    const PairStrips strips(matrix_);
    team.for_each(strips.num_strips(), [&](int64_t strip) { strips.pack(strip); });
  }

  void pack_codes(Team& team) const {
    const Strips& strips = matrix_.strips;
    std::optional<CodebookPacker> packer;
    if (matrix_.codebook) packer.emplace(matrix_);
    std::atomic<bool> is_whole = true;
    team.for_rows(ceil_div(matrix_.rows(), kStripRows), strips.strip_bytes, [&](int64_t first, int64_t end) {
      for (int64_t strip = first; strip < end; strip++)
        if (!strips.pack(matrix_, strip, packer ? &*packer : nullptr)) is_whole = false;
    });
    require(is_whole, "the matrix has codes that its codebook lacks");
  }

  Matrix matrix_;
};

}  // namespace

bool Strips::suit(const Matrix& matrix) {
  const auto fits = [&](int64_t block, int64_t unit) {
    return block > 0 && (block % unit == 0 || block >= matrix.columns);
  };
  const bool may_halve = matrix.encoding().scaled_by != ScaledBy::groups;
  const int64_t unit = may_halve ? kGroup / 2 : kGroup;
  const bool takes_supers = !matrix.super_scales || fits(matrix.columns_per_super, unit);
  const bool takes_codebook = matrix.encoding().codebook.columns ? Codebook::suits(matrix) : !matrix.codebook;
  return kByteDot != ByteDot::none && takes_codebook && matrix.encoding().is_repacked() &&
         fits(matrix.columns_per_scale, unit) && takes_supers && matrix.rows() > 0 && matrix.columns > 0;
}

Strips::Strips(const Matrix& matrix)
    : num_groups(ceil_div(matrix.columns, kGroup)),
      encoding_row(matrix.encoding_row),
      centre(matrix.centre),
      code_bytes(matrix.codebook ? Codebook(matrix).bytes() : matrix.encoding().bits * kVectorBytes),
      supers(StoredBlocks::supers_of(matrix).in_records(matrix, 0)),
      blocks(StoredBlocks::of(matrix).in_records(matrix, supers.end(kRecordColumns))),
      data_(matrix.packed.data) {
  const auto bytes_of = [&](int64_t groups) { return codes_offset(groups) + groups * kStripVectors * code_bytes; };
  const int64_t last = num_records() - 1;
  record_bytes = bytes_of(kRecordGroups);
  strip_bytes = last * record_bytes + bytes_of(groups_in(last));
}

void Strips::check(const Matrix& matrix) const {
  matrix.check_packed_size(total_bytes(matrix.rows()));
  require(read<int64_t>(data_) == signature_of(matrix), "this matrix was repacked by another build");
}

bool Strips::pack(const Matrix& matrix, int64_t strip, const CodebookPacker* packer) const {
  if (strip == 0) write(data_, signature_of(matrix));
  // The last strip repeats the last row.
  int64_t rows[kStripRows];
  int64_t scale_rows[kStripRows];
  for (int64_t r = 0; r < kStripRows; r++) {
    rows[r] = std::min(strip * kStripRows + r, matrix.rows() - 1);
    scale_rows[r] = matrix.scale_row(rows[r]);
  }
  Scratch scratch;
  Bits* words[kStripVectors];
  for (int v = 0; v < kStripVectors; v++) {
    words[v] = scratch.take<Bits>(num_groups * matrix.bits);
    transpose_codes(matrix, rows + v * kLanes, words[v]);
  }
  bool is_whole = true;
  const StoredBlocks stored_supers = StoredBlocks::supers_of(matrix);
  const StoredBlocks stored_blocks = StoredBlocks::of(matrix);
  for (int64_t index = 0; index < num_records(); index++) {
    char* record = at(strip, index);
    const int64_t groups = groups_in(index);
    stored_supers.pack(supers, scale_rows, index * kRecordColumns, groups * kGroup, record);
    stored_blocks.pack(blocks, scale_rows, index * kRecordColumns, groups * kGroup, record);
    with_codes(matrix, [&]<class Codes>(const Codes&, auto) {
      char* to = record + codes_offset(groups);
      for (int64_t g = index * kRecordGroups; g < index * kRecordGroups + groups; g++)
        for (int v = 0; v < kStripVectors; v++, to += code_bytes) {
          const Bits* group = words[v] + g * matrix.bits;
          if constexpr (kReadsInPlace<Codes>) pack_group<Codes>(matrix, group, to);
          else is_whole &= packer->pack(quads_of_nibbles(group).data(), matrix.columns - g * kGroup, to);
        }
    });
  }
  return is_whole;
}

void Strips::dequantize_row(const Matrix& matrix, int64_t row, float* to) const {
  const int64_t v = row % kStripRows / kLanes;
  const int64_t lane = row % kLanes;
  with_codes(matrix, [&]<class Codes>(const Codes& codes, auto) {
    constexpr int kOffset = Codes::Sums::kOffset;
    StripScales<Codes> terms(*this);
    char quads[kQuadsPerGroup * kVectorBytes];
    for (int64_t index = 0; index < num_records(); index++) {
      const char* record = at(row / kStripRows, index);
      const char* groups = record + codes_offset(groups_in(index));
      for (int64_t column = 0; column < groups_in(index) * kGroup; column += 4) {
        if (column % kGroup == 0) expand(codes, groups + (column / kGroup * kStripVectors + v) * code_bytes, 1, quads);
        const StripValues scales = terms.scales(record, column);
        const StripValues offsets = terms.offsets(record, column, scales);
        for (int i = 0; i < 4; i++) {
          const uint8_t byte = quads[column % kGroup / 4 * kVectorBytes + 4 * lane + i];
          const int level = kOffset ? byte - kOffset : int8_t(byte);
          *to++ = level * scales[v][lane] + offsets[v][lane];
        }
      }
    }
  });
}

}  // namespace atom

bool atom_packed_size(AtomMatrix stored, int64_t* bytes) {
  return atom::succeeds([&] { *bytes = atom::packed_size(stored); });
}

AtomObject* atom_repack(AtomMatrix matrix) { return atom::create<atom::Repack>(matrix); }
