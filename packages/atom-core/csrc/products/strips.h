// The layout into which integer matrices are repacked. A strip is kLanes rows, one to each lane of its vectors:
//
//   for each block of columns: [kLanes] scales, in the dtype that they came in, and [kLanes] zeros if there are any
//   then the codes: [groups][vectors][kLanes][4 bytes]
//
// In 8 bits a vector holds one quad of each row. In 4 bits it holds two: the first in its low nibbles.
#pragma once

#include "products/matrix.h"
#include "products/rounding.h"

namespace atom {

constexpr int64_t kVectorBytes = 4 * kLanes;

class Strips {
 public:
  // Whether this build has an integer kernel for the matrix.
  static bool suit(const Matrix& matrix);

  explicit Strips(const Matrix& matrix);

  // Raises unless `matrix.packed` holds what this build would write.
  void check() const;
  // Writes a strip from the matrix's rows.
  void pack(int64_t strip) const;

  int64_t count() const { return ceil_div(matrix_.rows(), kLanes); }
  int64_t total_bytes() const { return kHeaderBytes + count() * strip_bytes_; }
  int64_t strip_bytes() const { return strip_bytes_; }
  int64_t group_bytes() const { return kGroup * kLanes * matrix_.bits / 8; }
  int64_t num_groups() const { return num_groups_; }
  int64_t num_blocks() const { return num_blocks_; }
  int64_t groups_per_block() const { return groups_per_block_; }
  int64_t block_of(int64_t group) const { return groups_per_block_ == 1 ? group : group / groups_per_block_; }

  // Of one block's scales and zeros.
  int64_t block_bytes() const { return block_bytes_; }

  char* scales(int64_t strip, int64_t block = 0) const { return start(strip) + block * block_bytes_; }
  char* zeros(int64_t strip, int64_t block = 0) const {
    return scales(strip, block) + kLanes * matrix_.scales.item_size;
  }
  char* codes(int64_t strip, int64_t group = 0) const { return start(strip) + codes_offset_ + group * group_bytes(); }

 private:
  static constexpr int64_t kHeaderBytes = kCacheLine;

  char* start(int64_t strip) const { return matrix_.packed.data + kHeaderBytes + strip * strip_bytes_; }
  int64_t signature() const;
  void pack_codes(int64_t strip, const int64_t* rows) const;

  const Matrix& matrix_;
  int64_t num_groups_, num_blocks_, groups_per_block_;
  int64_t block_bytes_, codes_offset_, strip_bytes_;
};

}  // namespace atom
