// What the microkernels for repacked matrices multiply.
#pragma once

#include <span>

#include "matmul/matmul.h"

namespace atom {

// A row of rounded activations, and where its results go.
struct RoundedInput {
  const RoundedGroup* groups;
  float* out;
};

// Calls `body` with an input for each token, or with two if it was rounded twice. Their results are then added.
template <class Body>
void with_rounded_inputs(const Matmul& matmul, Body&& body) {
  const int64_t num_tokens = matmul.x.num_tokens();
  const int64_t num_residuals = matmul.x.format() == Format::rounded_twice ? num_tokens : 0;
  Scratch scratch;
  RoundedInput* inputs = scratch.take<RoundedInput>(num_tokens + num_residuals);
  RoundedInput* residuals = inputs + num_tokens;
  for (int64_t token = 0; token < num_tokens; token++)
    inputs[token] = {.groups = matmul.x.row<RoundedGroup>(token), .out = matmul.out.row(token)};
  for (int64_t token = 0; token < num_residuals; token++)
    residuals[token] = {.groups = inputs[token].groups + matmul.matrix.strips.num_groups,
                        .out = scratch.floats(matmul.out.stride())};

  body(std::span<const RoundedInput>(inputs, num_tokens + num_residuals));

  for (int64_t token = 0; token < num_residuals; token++)
    for (int64_t r = 0; r < matmul.num_rows; r += kLanes)
      store(inputs[token].out + r, load(inputs[token].out + r) + load(residuals[token].out + r));
}

// The first strip that the thread will probably read after this matmul's.
inline const char* upcoming_strip(const Matmul& matmul) {
  const auto [matrix, first_row] = matmul.upcoming;
  if (matrix && matrix->packed) return matrix->strips.at(first_row / kStripRows);
  return matmul.matrix.strips.at(ceil_div(matmul.first_row + matmul.num_rows, kStripRows));
}

}  // namespace atom
