// The layout into which integer matrices are repacked. A strip is kLanes rows, one to each lane of its vectors:
//
//   for each super-block: [kLanes] scales, and as many mins if there are any
//   for each block: [kLanes] scales, and as many mins and zeros if there are any, all in the dtypes that they came in
//   then the codes: [groups][vectors][kLanes][4 bytes]
//
// A group has as many vectors as a code has bits. codes.h says where its quads lie in them.
#pragma once

#include "matmul/matrix.h"
#include "matmul/rounding.h"

namespace atom {

constexpr int64_t kVectorBytes = 4 * kLanes;

// One value for each block, or each super-block, of every strip.
struct StripField {
  DType dtype;
  int64_t columns;  // of a block
  char* first;
  int64_t block_bytes, strip_bytes;

  explicit operator bool() const { return dtype != ATOM_ABSENT; }
  char* at(int64_t strip, int64_t block = 0) const { return first + strip * strip_bytes + block * block_bytes; }
};

class Strips {
 public:
  // Whether this build has an integer kernel for the matrix.
  static bool suit(const Matrix& matrix);
  // Whether its scales change in the middle of a group.
  static bool has_half_groups(const Matrix& matrix);

  explicit Strips(const Matrix& matrix);

  // Raises unless `matrix.packed` holds what this build would write.
  void check() const;
  // Writes a strip from the matrix's rows.
  void pack(int64_t strip) const;
  // One row as float32. It writes whole quads.
  void dequantize_row(int64_t row, float* to) const;

  int64_t count() const { return ceil_div(matrix_.rows(), kLanes); }
  int64_t total_bytes() const { return kHeaderBytes + count() * strip_bytes_; }
  int64_t strip_bytes() const { return strip_bytes_; }
  int64_t group_bytes() const { return matrix_.encoding().bits * kVectorBytes; }
  int64_t num_groups() const { return num_groups_; }
  int64_t centre() const { return matrix_.centre; }
  int64_t num_blocks() const { return num_blocks_; }

  StripField super_scales() const { return of_supers(matrix_.super_scales, 0); }
  StripField super_mins() const { return of_supers(matrix_.super_mins, bytes_of(matrix_.super_scales)); }
  StripField scales() const { return of_blocks(matrix_.scales, 0); }
  StripField mins() const { return of_blocks(matrix_.mins, bytes_of(matrix_.scales)); }
  StripField zeros() const { return of_blocks(matrix_.zeros, bytes_of(matrix_.scales) + bytes_of(matrix_.mins)); }
  char* codes(int64_t strip, int64_t group = 0) const { return start(strip) + codes_offset_ + group * group_bytes(); }

 private:
  static constexpr int64_t kHeaderBytes = kCacheLine;

  static int64_t bytes_of(const Tensor& field) { return kLanes * field.item_size; }
  char* start(int64_t strip) const { return matrix_.packed.data + kHeaderBytes + strip * strip_bytes_; }
  StripField of_supers(const Tensor& field, int64_t offset) const {
    return {field.dtype, matrix_.columns_per_super, start(0) + offset, super_bytes_, strip_bytes_};
  }
  StripField of_blocks(const Tensor& field, int64_t offset) const {
    return {field.dtype, matrix_.columns_per_scale, start(0) + blocks_offset_ + offset, block_bytes_, strip_bytes_};
  }
  int64_t signature() const;
  void transpose_codes(const int64_t* rows, Bits* to) const;

  const Matrix& matrix_;
  int64_t num_groups_, num_blocks_;
  int64_t super_bytes_, block_bytes_;
  int64_t blocks_offset_, codes_offset_, strip_bytes_;
};

}  // namespace atom
