// A weight matrix as the checkpoint stores it, one row per output, and how its rows become float32.
#pragma once

#include "tensor.h"

namespace atom {

// kernels/matrix.py defines these, and native.py mirrors the struct.
enum class Encoding : int64_t { plain, fp8, int8, offset_int8, offset_int4, fp4 };

struct Matrix {
  Tensor weight, bias, scales, zeros;
  Encoding encoding;
  int64_t columns, block_rows, block_columns, first_row;

  int64_t rows() const { return weight.shape[0]; }
  int64_t row_bytes() const { return weight.stride[0] * weight.item_size; }
  int64_t bytes_of(int64_t count) const {
    return encoding == Encoding::offset_int4 || encoding == Encoding::fp4 ? (count + 1) / 2 : count * weight.item_size;
  }
  const char* at(int64_t row, int64_t column = 0) const { return weight.at(row) + bytes_of(column); }

  void check(const char* name, int64_t expected_rows, int64_t expected_columns) const;

  // Pads `to` with zeros to whole vectors. `column` must start a vector.
  void widen_row(int64_t row, int64_t column, int64_t count, float* to) const;
};

// A prefetch never faults, so the address may lie past the end of the weights.
template <int locality>
ATOM_INLINE void prefetch(const void* base, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes), 0, locality);
}

}  // namespace atom
