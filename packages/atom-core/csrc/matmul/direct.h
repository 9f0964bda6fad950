// The microkernel of convolutions that need no copy of their windows. Unlike those of `multiply`, it has no
// twin for a few tokens whose order of sums it must keep.
#pragma once

#include <functional>
#include <span>

#include "matmul/matmul.h"

namespace atom {

constexpr int64_t kDirectRows = 64;  // of the filters, which are taken together

// The inputs of some pixels. A pixel's window is the places at its corner plus each of the taps.
struct Windows {
  std::span<const char* const> places;
  std::span<const int32_t> corners, taps;
  int64_t channels;
  DType dtype;
};

bool suits_direct(const Matrix& filters, int64_t channels, DType dtype);

using WriteRows = std::function<void(const Results& results, int64_t first_row, int64_t num_rows)>;

// Calls `write` for each block of rows in turn. The results include the bias.
void multiply_direct(const Windows& windows, const Matrix& filters, int64_t first_row, int64_t end_row,
                     const WriteRows& write);

}  // namespace atom
