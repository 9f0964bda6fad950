#include "products/matrix.h"

#include "products/strips.h"

namespace atom {
namespace {

constexpr int64_t kBlockUnit = 16;  // the widest build's vector: no vector may span two scales

int64_t bits_of(const AtomMatrix& matrix) {
  switch (matrix.encoding) {
    case ATOM_ENCODING_PLAIN:
      return 8 * matrix.weight.item_size;
    case ATOM_ENCODING_FP8:
    case ATOM_ENCODING_INT8:
    case ATOM_ENCODING_OFFSET_INT8:
      return 8;
    case ATOM_ENCODING_OFFSET_INT4:
    case ATOM_ENCODING_FP4:
      return 4;
  }
  fail(int(matrix.encoding), " is not a known weight encoding");
}

}  // namespace

Matrix::Matrix(const AtomMatrix& stored)
    : weight(stored.weight),
      bias(stored.bias),
      scales(stored.scales),
      zeros(stored.zeros),
      packed(stored.packed),
      encoding(stored.encoding),
      bits(bits_of(stored)),
      columns(encoding == ATOM_ENCODING_PLAIN ? weight.shape[1] : stored.columns),
      rows_per_scale(stored.block_rows),
      columns_per_scale(stored.block_columns),
      scale_row_offset(stored.first_row) {}

void Matrix::check(const char* name, int64_t expected_rows, int64_t expected_columns) const {
  if (!packed) return check_rows(name, expected_rows, expected_columns);
  if (bias) bias.expect_floats("bias", {rows()});
  weight.expect_shape(name, {expected_rows, kAny});
  require(columns == expected_columns, name, " has ", columns, " columns, expected ", expected_columns);
  require(Strips::suit(*this), name, " was repacked by another build");
  Strips(*this).check();
}

void Matrix::check_packed_size(int64_t bytes) const {
  packed.expect_shape("packed", {bytes});
  require(packed.dtype == ATOM_UINT8 && packed.stride[0] == 1, "packed must be consecutive bytes");
}

void Matrix::check_rows(const char* name, int64_t expected_rows, int64_t expected_columns) const {
  require(expected_columns > 0, name, " needs at least one column");
  if (bias) bias.expect_floats("bias", {rows()});
  if (encoding == ATOM_ENCODING_PLAIN) return weight.expect_floats(name, {expected_rows, expected_columns});

  require(weight.dtype == ATOM_UINT8, name, " must be bytes");
  require(columns == expected_columns, name, " has ", columns, " columns, expected ", expected_columns);
  weight.expect_shape(name, {expected_rows, kAny});
  require(weight.width() >= bytes_of(columns) && (weight.width() == 1 || weight.stride[1] == 1), name,
          " needs rows of ", bytes_of(columns), " consecutive bytes");
  require(rows_per_scale > 0 && scale_row_offset >= 0 && columns_per_scale > 0 &&
              (columns_per_scale % kBlockUnit == 0 || columns_per_scale >= columns),
          "a block of scales must be a multiple of ", kBlockUnit, " columns wide, or span the row");
  const Shape blocks{ceil_div(rows() + scale_row_offset, rows_per_scale), ceil_div(columns, columns_per_scale)};
  if (scales.dtype == ATOM_UINT8) scales.expect_shape("scales", blocks);
  else scales.expect_floats("scales", blocks);
  if (!zeros) return;
  require(zeros.dtype == ATOM_INT8, "zeros must be int8");
  zeros.expect_shape("zeros", blocks);
}

}  // namespace atom
