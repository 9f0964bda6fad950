// A view of a caller's tensor, the checks made on it at the boundary, and its rows as float32.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <vector>

#include "runtime/boundary.h"
#include "vectors/vec.h"

namespace atom {

using DType = AtomDType;
using Shape = std::initializer_list<int64_t>;
constexpr int64_t kAny = -1;  // in a Shape, matches every size

struct Tensor : AtomTensor {
  Tensor() : AtomTensor{} {}
  Tensor(const AtomTensor& view) : AtomTensor(view) {}

  explicit operator bool() const { return dtype != ATOM_ABSENT; }

  // The size of the last dimension.
  int64_t width() const { return shape[rank - 1]; }

  // A view of the start of the last dimension.
  Tensor first_channels(int64_t count) const {
    Tensor view = *this;
    view.shape[rank - 1] = count;
    return view;
  }

  // A view of up to `count` indices of the first dimension.
  Tensor rows(int64_t first, int64_t count) const {
    Tensor view = *this;
    view.data = at(first);
    view.shape[0] = std::min(count, shape[0] - first);
    return view;
  }

  char* at(int64_t i, int64_t j = 0, int64_t k = 0) const {
    return data + (i * stride[0] + j * stride[1] + k * stride[2]) * item_size;
  }

  int64_t integer(int64_t i, int64_t j = 0) const {
    return dtype == ATOM_INT32 ? read<int32_t>(at(i, j)) : read<int64_t>(at(i, j));
  }

  float number(int64_t i, int64_t j = 0, int64_t k = 0) const;

  void expect_shape(const char* name, Shape sizes) const;
  // Also requires an innermost stride of 1.
  void expect_floats(const char* name, Shape sizes) const;
  // The same, but it may also be FP8.
  void expect_cache(const char* name, Shape sizes) const;
  void expect_integers(const char* name, Shape sizes) const;
};

// Of one dimension.
Tensor view_of(std::vector<int64_t>& values);

constexpr int64_t float_size(DType dtype) { return dtype == ATOM_FLOAT32 ? 4 : 2; }

// Calls `body` with a value of the element type.
template <class Body>
ATOM_INLINE void with_float_type(DType dtype, Body&& body) {
  if (dtype == ATOM_BFLOAT16) body(bf16{});
  else if (dtype == ATOM_FLOAT16) body(f16{});
  else body(f32{});
}

template <class Body>
ATOM_INLINE void with_cache_type(DType dtype, Body&& body) {
  if (dtype == ATOM_FLOAT8) body(e4m3{});
  else with_float_type(dtype, body);
}

// Converts `count` elements to float32, and pads `to` with zeros to whole vectors.
template <class T>
ATOM_INLINE void widen(const T* from, int64_t count, float* to) {
  int64_t i = 0;
  ATOM_UNROLL_4 for (; i + kLanes <= count; i += kLanes)
    store(to + i, load(from + i));
  if (i < count) store(to + i, load_first(from + i, count - i));
}

void widen(DType dtype, const char* from, int64_t count, float* to);

// Rounds to `dtype`. Writes exactly `count` elements, but reads whole vectors.
void narrow(const float* from, int64_t count, DType dtype, char* to);

}  // namespace atom
