#include "matmul/matrix.h"

#include "matmul/pair_strips.h"

namespace atom {
namespace {

constexpr int64_t kBlockUnit = 16;  // the widest build's vector: no vector may span two scales

}  // namespace

Matrix::Matrix(const AtomMatrix& stored)
    : weight(stored.weight),
      bias(stored.bias),
      scales(stored.scales),
      zeros(stored.zeros),
      mins(stored.mins),
      super_scales(stored.super_scales),
      super_mins(stored.super_mins),
      order(stored.order),
      codebook(stored.codebook),
      packed(stored.packed),
      encoding_row(find_encoding(stored.encoding)),
      bits(encoding().is_plain() ? 8 * weight.item_size : encoding().stored_bits()),
      centre(encoding().is_unsigned() ? (int64_t{1} << (encoding().bits - 1)) - stored.encoding.offset : 0),
      num_inputs(encoding().is_plain() && !packed ? weight.shape[1] : stored.columns),
      columns(order ? order.shape[0] : num_inputs),
      rows_per_scale(stored.block_rows),
      columns_per_scale(stored.block_columns),
      columns_per_super(stored.super_columns),
      scale_row_offset(stored.first_row) {
  if (Strips::suit(*this)) strips = Strips(*this);
}

void Matrix::check_inputs(const char* name, int64_t expected) const {
  require(num_inputs == expected, name, " has ", num_inputs, " columns, expected ", expected);
  if (!order) return;
  order.expect_shape("order", {kAny});
  require(order.dtype == ATOM_INT32 && order.stride[0] == 1 && columns > 0, "order must be consecutive int32");
  for (int64_t column = 0; column < columns; column++) {
    const int64_t input = order.integer(column);
    require(input >= -1 && input < num_inputs, "order names input ", input, " of ", num_inputs);
  }
}

void Matrix::check(const char* name, int64_t expected_rows, int64_t expected_columns) const {
  if (!packed) return check_rows(name, expected_rows, expected_columns);
  if (bias) bias.expect_floats("bias", {rows()});
  weight.expect_shape(name, {expected_rows, kAny});
  check_inputs(name, expected_columns);
  if (is_in_pair_strips()) return PairStrips(*this).check();
  require(Strips::suit(*this), name, " was repacked by another build");
  strips.check(*this);
}

void Matrix::dequantize_whole_row(int64_t row, float* to) const {
  if (packed) strips.dequantize_row(*this, row, to);
  else dequantize_row(row, 0, columns, to);
}

int64_t Matrix::row_major_bytes() const {
  int64_t total = rows() * bytes_of(columns);
  for (const Tensor& terms : {scales, zeros, mins, super_scales, super_mins})
    total += terms.shape[0] * terms.shape[1] * terms.item_size;
  return total;
}

void Matrix::check_packed_size(int64_t bytes) const {
  packed.expect_shape("packed", {bytes});
  require(packed.dtype == ATOM_UINT8 && packed.stride[0] == 1, "packed must be consecutive bytes");
}

void Matrix::check_rows(const char* name, int64_t expected_rows, int64_t expected_columns) const {
  require(expected_columns > 0, name, " needs at least one column");
  if (bias) bias.expect_floats("bias", {rows()});
  if (encoding().is_plain()) {
    require(!order, "only quantized weights have an order");
    return weight.expect_floats(name, {expected_rows, expected_columns});
  }

  require(weight.dtype == ATOM_UINT8, name, " must be bytes");
  check_inputs(name, expected_columns);
  weight.expect_shape(name, {expected_rows, kAny});
  require(weight.width() >= bytes_of(columns) && (weight.width() == 1 || weight.stride[1] == 1), name,
          " needs rows of ", bytes_of(columns), " consecutive bytes");
  check_scales();
}

void Matrix::check_scales() const {
  require(rows_per_scale > 0 && scale_row_offset >= 0 && columns_per_scale > 0 &&
              (columns_per_scale % kBlockUnit == 0 || columns_per_scale >= columns),
          "a block of scales must be a multiple of ", kBlockUnit, " columns wide, or span the row");
  const Shape blocks{ceil_div(rows() + scale_row_offset, rows_per_scale), ceil_div(columns, columns_per_scale)};
  if (scales.dtype == ATOM_UINT8 || scales.dtype == ATOM_INT8) scales.expect_shape("scales", blocks);
  else scales.expect_floats("scales", blocks);
  if (zeros) {
    require(zeros.dtype == ATOM_INT8, "zeros must be int8");
    zeros.expect_shape("zeros", blocks);
  }
  if (mins) {
    require(mins.dtype == scales.dtype, "mins must have the dtype of the scales");
    mins.expect_shape("mins", blocks);
  }
  require(bool(super_mins) == (mins && super_scales), "mins have super-blocks if and only if the scales do");
  if (!super_scales) return;
  require(columns_per_super > 0 && (columns_per_super % columns_per_scale == 0 || columns_per_super >= columns),
          "a super-block must be whole blocks, or span the row");
  const Shape supers{scales.shape[0], ceil_div(columns, columns_per_super)};
  super_scales.expect_floats("super_scales", supers);
  if (!super_mins) return;
  require(super_mins.dtype == super_scales.dtype, "super_mins must have the dtype of super_scales");
  super_mins.expect_floats("super_mins", supers);
}

}  // namespace atom
