#include "runtime/tensor.h"

namespace atom {

void Tensor::expect_shape(const char* name, Shape sizes) const {
  require(rank == int64_t(sizes.size()), name, " has ", rank, " dimensions, expected ", sizes.size());
  int axis = 0;
  for (int64_t size : sizes) {
    require(size == kAny || shape[axis] == size, name, " has size ", shape[axis], " in dimension ", axis, ", expected ",
            size);
    axis++;
  }
}

void Tensor::expect_floats(const char* name, Shape sizes) const {
  require(dtype != ATOM_FLOAT8, name, " must be float32, bfloat16 or float16");
  expect_cache(name, sizes);
}

void Tensor::expect_cache(const char* name, Shape sizes) const {
  require(dtype == ATOM_FLOAT32 || dtype == ATOM_BFLOAT16 || dtype == ATOM_FLOAT16 || dtype == ATOM_FLOAT8, name,
          " must be float32, bfloat16 or float16");
  expect_shape(name, sizes);
  require(width() <= 1 || stride[rank - 1] == 1, name, " has innermost stride ", stride[rank - 1], ", expected 1");
}

void Tensor::expect_integers(const char* name, Shape sizes) const {
  require(dtype == ATOM_INT32 || dtype == ATOM_INT64, name, " must be int32 or int64");
  expect_shape(name, sizes);
}

float Tensor::number(int64_t i, int64_t j, int64_t k) const {
  float lanes[kLanes];
  widen(dtype, at(i, j, k), 1, lanes);
  return lanes[0];
}

Tensor view_of(std::vector<int64_t>& values) {
  return AtomTensor{.data = reinterpret_cast<char*>(values.data()),
                    .dtype = ATOM_INT64,
                    .item_size = sizeof(int64_t),
                    .rank = 1,
                    .shape = {int64_t(values.size())},
                    .stride = {1}};
}

void widen(DType dtype, const char* from, int64_t count, float* to) {
  with_cache_type(dtype, [&]<class T>(T) { widen(reinterpret_cast<const T*>(from), count, to); });
}

void narrow(const float* from, int64_t count, DType dtype, char* to) {
  with_cache_type(dtype, [&]<class T>(T) {
    T* typed = reinterpret_cast<T*>(to);
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) store(typed + i, load(from + i));
    if (i < count) store_first(typed + i, load(from + i), count - i);
  });
}

}  // namespace atom
