// The activations of a matmul, [tokens][columns], packed once into the format that a microkernel reads.
#pragma once

#include <algorithm>
#include <span>

#include "matmul/matrix.h"
#include "matmul/rounding.h"
#include "runtime/prologue.h"
#include "runtime/scratch.h"
#include "runtime/tensor.h"
#include "vectors/tiles.h"

namespace atom {

enum class Format {
  // For a few tokens, which take dot products with the weights as those pass by.
  rows,        // float32
  split_rows,  // float32, where each two vectors hold first their even columns and then their odd ones
  bf16_rows,   // bfloat16
  // For repacked matrices, at any number of tokens.
  rounded,        // a RoundedGroup for each kGroup columns
  rounded_twice,  // those, and then as many for what they left over
  shorts,         // 16-bit integers in whole vectors, and then their scale
  // For many tokens, in panels of [words][kPanel tokens]. One weight then meets a vector of tokens. The first three
  // have the words of the formats of rows, in the order of segments.h.
  panels,
  split_panels,
  bf16_panels,
  amx_panels,  // bfloat16, in the order of the columns
};

constexpr bool is_rounded(Format format) { return format == Format::rounded || format == Format::rounded_twice; }
constexpr bool is_split(Format format) { return format == Format::split_rows || format == Format::split_panels; }
constexpr bool is_in_panels(Format format) { return format >= Format::panels; }

// Whether each 32-bit word is two consecutive columns.
constexpr bool is_bf16(Format format) {
  return format == Format::bf16_rows || format == Format::bf16_panels || format == Format::amx_panels;
}

// Columns that are packed apart from the others must start at a multiple of this.
constexpr int64_t column_unit(Format format) {
  if (format == Format::bf16_rows) return kLanes;
  return is_rounded(format) ? kGroup : is_split(format) || is_bf16(format) ? 2 * kLanes : kLanes;
}

struct Columns {
  int64_t first, count;
};

// A view of memory that a Scratch owns.
class Activations {
 public:
  Activations(Format format, int64_t num_tokens, int64_t num_columns, Scratch& scratch);
  // In the order of this matrix's columns. If that is not the inputs' own, only whole rows can be packed.
  Activations(Format format, int64_t num_tokens, const Matrix& matrix, Scratch& scratch);

  bool suit(Format format, const Matrix& matrix) const { return format == format_ && matrix.order.data == order_; }

  Format format() const { return format_; }
  int64_t num_tokens() const { return num_tokens_; }
  int64_t num_columns() const { return num_columns_; }
  int64_t bytes() const { return num_tokens_ * token_bytes_; }

  // One token, in a format of rows.
  template <class T = float>
  T* row(int64_t token) const {
    return reinterpret_cast<T*>(data_ + (gathered_ ? gathered_[token] : token) * token_bytes_);
  }

  // The panel that starts at this token, from its word `k` on.
  float* panel(int64_t first_token, int64_t k = 0) const {
    return reinterpret_cast<float*>(data_ + first_token * token_bytes_) + k * kPanel;
  }

  // Up to `count` tokens. In panels, `first` must start one.
  Activations slice(int64_t first, int64_t count) const;
  // These tokens, of a format of rows. Nothing is copied.
  Activations gather(std::span<const int32_t> tokens) const;

  // Packing comes in parts of a few tokens, which threads can share.
  int64_t tokens_per_part() const { return is_in_panels(format_) ? kLanes : 1; }
  int64_t num_parts() const { return ceil_div(num_tokens_, tokens_per_part()); }

  // `source(token)` is the address of the first of `columns`, stored as `dtype`. A format of bfloat16 takes only that.
  template <class Source>
  void pack(int64_t part, Columns columns, DType dtype, Source&& source) const {
    const void* rows[kLanes];
    const int64_t count = tokens_per_part();
    for (int64_t i = 0; i < count; i++) rows[i] = source(std::min(part * count + i, num_tokens_ - 1));
    if (order_) pack_in_order(part, dtype, rows);
    else pack_rows(part, columns, dtype, rows);
  }

  template <class Source>
  void pack(int64_t part, DType dtype, Source&& source) const {
    pack(part, {.first = 0, .count = num_columns_}, dtype, source);
  }

  template <class Source>
  void pack_all(DType dtype, Source&& source) const {
    for (int64_t part = 0; part < num_parts(); part++) pack(part, dtype, source);
  }

  // Packing all of `x`, as work to defer. Both must outlive that.
  RowWork packing_of(const Tensor& x) const;

 private:
  void pack_in_order(int64_t part, DType dtype, const void* const* sources) const;
  void pack_rows(int64_t part, Columns columns, DType dtype, const void* const* sources) const;
  void pack_row(int64_t token, Columns columns, DType dtype, const void* source) const;
  void pack_lanes(int64_t first_token, Columns columns, DType dtype, const void* const* sources) const;
  template <class Load>
  void transpose_into_lanes(int64_t first_token, Columns words, Load&& load_words) const;

  Format format_;
  int64_t num_tokens_, num_columns_;
  int64_t token_bytes_;
  char* data_;
  const char* order_ = nullptr;
  const int32_t* gathered_ = nullptr;
};

}  // namespace atom
