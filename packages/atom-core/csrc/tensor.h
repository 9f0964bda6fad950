// A view of a caller's tensor, and the checks made on it at the boundary.
#pragma once

#include <initializer_list>
#include <sstream>
#include <stdexcept>

#include "simd.h"

namespace atom {

template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

template <class... Parts>
ATOM_INLINE void require(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

// native.py mirrors this enum and the struct below.
enum class DType : int64_t { absent, float32, bfloat16, float16, int32, int64, uint8, int8 };
constexpr int64_t kAny = -1;

struct Tensor {
  char* data;
  DType dtype;
  int64_t item_size, rank, shape[4], stride[4];

  explicit operator bool() const { return dtype != DType::absent; }
  int64_t width() const { return shape[rank - 1]; }

  char* at(int64_t i, int64_t j = 0, int64_t k = 0) const {
    return data + (i * stride[0] + j * stride[1] + k * stride[2]) * item_size;
  }

  int64_t integer(int64_t i, int64_t j = 0) const {
    return dtype == DType::int32 ? read<int32_t>(at(i, j)) : read<int64_t>(at(i, j));
  }

  float number(int64_t i, int64_t j = 0, int64_t k = 0) const;

  void expect_shape(const char* name, std::initializer_list<int64_t> sizes) const;
  void expect_floats(const char* name, std::initializer_list<int64_t> sizes) const;
  void expect_integers(const char* name, std::initializer_list<int64_t> sizes) const;
};

// Calls `body` with a value of the element type.
template <class Body>
ATOM_INLINE void with_float_type(DType dtype, Body&& body) {
  if (dtype == DType::bfloat16) body(bf16{});
  else if (dtype == DType::float16) body(f16{});
  else body(f32{});
}

// Fills `to` up to a whole number of vectors, with zeros after `count`.
template <class T>
ATOM_INLINE void widen(const T* from, int64_t count, float* to) {
  int64_t i = 0;
  ATOM_UNROLL_4 for (; i + kLanes <= count; i += kLanes)
    store(to + i, load(from + i));
  if (i < count) store(to + i, load_first(from + i, count - i));
}

void widen(DType dtype, const char* from, int64_t count, float* to);

// Writes exactly `count` elements, but reads whole vectors.
void narrow(const float* from, int64_t count, DType dtype, char* to);

}  // namespace atom
