// A weight matrix with one row for each output, as kernels/matrix.py describes it.
#pragma once

#include "matmul/encodings.h"
#include "matmul/strips.h"
#include "runtime/tensor.h"

namespace atom {

struct Matrix {
  Matrix(const AtomMatrix& stored);

  // Raises unless the tensors fit each other and this shape.
  void check(const char* name, int64_t expected_rows, int64_t expected_columns) const;
  // The same for the rows as stored, which a repacked matrix may have given up.
  void check_rows(const char* name, int64_t expected_rows, int64_t expected_columns) const;
  void check_packed_size(int64_t bytes) const;

  const Encoding& encoding() const { return kEncodings[encoding_row]; }
  int64_t rows() const { return weight.shape[0]; }
  int64_t row_bytes() const { return weight.stride[0] * weight.item_size; }
  int64_t bytes_of(int64_t num_columns) const { return (num_columns * bits + 7) / 8; }
  const char* at(int64_t row, int64_t column = 0) const { return weight.at(row) + bytes_of(column); }
  // The row of `scales` and `zeros` that a row of weights uses.
  int64_t scale_row(int64_t row) const { return (row + scale_row_offset) / rows_per_scale; }

  bool is_in_pair_strips() const { return packed && encoding().is_plain(); }
  bool is_in_shorts() const { return is_in_pair_strips() && weight.dtype != ATOM_BFLOAT16; }
  // Whether a token's activations can be packed for it only all at once.
  bool needs_whole_rows() const { return order || is_in_shorts(); }

  // What a matmul reads of it.
  int64_t total_bytes() const { return packed ? packed.shape[0] : row_major_bytes(); }
  int64_t row_major_bytes() const;

  // `count` weights as float32, padded with zeros to whole vectors. `column` must start a vector.
  void dequantize_row(int64_t row, int64_t column, int64_t count, float* to) const;
  // The same for a whole row, which a repacked matrix can give too. It writes whole groups.
  void dequantize_whole_row(int64_t row, float* to) const;
  // `count` of the scales that a row of weights uses, as float32, padded to whole vectors.
  void widen_scales(int64_t row, int64_t first_block, int64_t count, float* to) const;

  // Whether a weight is its code's distance from the middle one, times one scale.
  bool is_symmetric() const { return !zeros && !mins && centre == 0; }

  Tensor weight, bias, scales, zeros, mins;
  Tensor super_scales, super_mins;
  Tensor order;      // the input that each column meets, or -1. Without it they are in order.
  Tensor codebook;   // the runs of codes that may occur, if the encoding has any
  Tensor packed;     // the same weights in Strips or PairStrips, if it was repacked
  int encoding_row;  // of kEncodings
  int64_t bits;      // of one weight in a row
  int64_t centre;    // the value of the middle code, from which the kernels count
  int64_t num_inputs;
  int64_t columns;  // as stored, which with an order includes its padding
  int64_t rows_per_scale, columns_per_scale, columns_per_super;
  int64_t scale_row_offset;  // how far into its block of one scale the first row lies
  Strips strips;             // if they suit it

 private:
  void check_inputs(const char* name, int64_t expected) const;
  void check_scales() const;
};

}  // namespace atom
