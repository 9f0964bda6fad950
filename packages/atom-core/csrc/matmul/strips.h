// The layout into which integer matrices are repacked. A strip is kStripRows rows, one to each lane of two vectors. It
// is a record for every kRecordColumns columns, so that a matmul reads one stream of consecutive bytes. A record holds:
//
//   for each super-block: [kStripRows] scales, and as many mins if there are any
//   for each block: [kStripRows] scales, and as many mins and zeros if there are any, all in the dtypes that they came
//   in then the codes: [groups][kStripVectors][bits of a code][kLanes][4 bytes]
//
// A block that does not divide a record is stored as several that do. codes.h says where a group's quads lie, and
// codebook.h what stands in their place in a matrix with a codebook.
#pragma once

#include "matmul/rounding.h"

namespace atom {

class CodebookPacker;
struct Matrix;

constexpr int64_t kVectorBytes = 4 * kLanes;
constexpr int kStripVectors = 2;  // which share each broadcast of an input
constexpr int64_t kStripRows = kStripVectors * kLanes;
constexpr int64_t kRecordGroups = 8;
constexpr int64_t kRecordColumns = kRecordGroups * kGroup;

// The blocks of a record, or its super-blocks.
struct RecordBlocks {
  DType dtype = ATOM_ABSENT;  // of the scales and the mins
  int16_t column_bits = std::countr_zero(uint64_t{kRecordColumns});
  int16_t offset = 0, bytes = 0;  // of the first in its record, and of each
  int16_t mins = 0, zeros = 0;    // where those follow a block's scales, or 0 if there are none

  explicit operator bool() const { return dtype != ATOM_ABSENT; }
  int64_t columns() const { return int64_t{1} << column_bits; }
  // Where in a record the block of one of its columns starts.
  int64_t at(int64_t column) const { return offset + (column >> column_bits) * bytes; }
  int64_t end(int64_t num_columns) const { return at(round_up(num_columns, columns())); }
};

// Small, since a step of decode reads one for each matrix, and finds none in a cache.
class Strips {
 public:
  // Whether this build has an integer kernel for the matrix.
  static bool suit(const Matrix& matrix);

  Strips() = default;
  explicit Strips(const Matrix& matrix);

  // Raises unless `matrix.packed` holds what this build would write.
  void check(const Matrix& matrix) const;
  // Writes a strip from the matrix's rows. False if it has a codebook, which needs a packer, and a run is not in that.
  bool pack(const Matrix& matrix, int64_t strip, const CodebookPacker* packer) const;
  // One row as float32. It writes whole groups.
  void dequantize_row(const Matrix& matrix, int64_t row, float* to) const;

  int64_t total_bytes(int64_t num_rows) const { return kHeaderBytes + ceil_div(num_rows, kStripRows) * strip_bytes; }
  int64_t num_records() const { return ceil_div(num_groups, kRecordGroups); }
  int64_t groups_in(int64_t record) const { return std::min(kRecordGroups, num_groups - record * kRecordGroups); }
  char* at(int64_t strip, int64_t record = 0) const {
    return data_ + kHeaderBytes + strip * strip_bytes + record * record_bytes;
  }
  // Where the codes start in a record of this many groups.
  int64_t codes_offset(int64_t groups) const { return round_up(blocks.end(groups * kGroup), kVectorBytes); }

  // Whether its scales change in the middle of a group.
  bool has_half_groups() const { return blocks.columns() < kGroup; }
  // Whether the middle code stands for anything but zero.
  bool has_offsets() const { return centre != 0 || blocks.mins || blocks.zeros; }

  int64_t strip_bytes = 0;
  int32_t record_bytes = 0, num_groups = 0;
  int16_t encoding_row = 0, centre = 0;
  int16_t code_bytes = 0;  // of a group of a vector of rows
  RecordBlocks supers, blocks;

 private:
  static constexpr int64_t kHeaderBytes = kCacheLine;

  char* data_ = nullptr;
};

}  // namespace atom
