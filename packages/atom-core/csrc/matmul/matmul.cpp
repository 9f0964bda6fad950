#include "matmul/matmul.h"

#include "matmul/microkernels.h"
#include "vectors/amx.h"

namespace atom {
namespace {

// Up to here dot products are faster than panels, most of whose lanes would be empty.
constexpr int64_t kMaxDotTokens = kLanes == 4 ? 3 : kLanes == 8 ? 12 : 24;
constexpr int64_t kMaxBf16DotTokens = 24;
constexpr int64_t kMaxWordTokens = 3;

bool is_bf16(const Matrix& matrix) { return matrix.weight.dtype == ATOM_BFLOAT16; }

bool takes_rounded_twice(const Request& request) { return request.matrix.packed && request.for_logits; }
bool takes_rounded(const Request& request) { return bool(request.matrix.packed); }

// Intel's cores run the bfloat16 dot product no faster than the two multiply-adds that it stands for.
bool bf16_dot_pays() {
#if defined(__AVX512BF16__)
  return !__builtin_cpu_is("intel");
#else
  return kHasBf16Dot;
#endif
}

bool is_in_pairs(const Request& request) {
  return is_bf16(request.matrix) && request.x_dtype == ATOM_BFLOAT16 && request.matrix.columns % 2 == 0;
}

bool takes_amx_panels(const Request& request) {
  return kHasAmx && is_in_pairs(request) && request.num_tokens > kDotInputs;
}

bool takes_bf16_panels(const Request& request) {
  return bf16_dot_pays() && is_in_pairs(request) && request.num_tokens > kMaxBf16DotTokens;
}

bool takes_bf16_rows(const Request& request) {
  return bf16_dot_pays() && is_in_pairs(request) && request.matrix.columns % (2 * kLanes) == 0;
}

bool takes_panels(const Request& request) { return request.num_tokens > kMaxDotTokens; }

bool takes_split_rows(const Request& request) {
  return kLanes == 16 && is_bf16(request.matrix) && request.matrix.columns % (2 * kLanes) == 0;
}

bool takes_plain_rows(const Request& request) { return request.matrix.encoding().is_plain(); }

bool takes_words(const Request& request) {
  return request.num_tokens <= kMaxWordTokens && dot_words_takes(request.matrix);
}

bool takes_any(const Request&) { return true; }

constexpr BlockRows kStrips{.best = 64, .unit = kLanes};
constexpr BlockRows kAmx{.best = 64, .unit = 2 * kAmxRows};
constexpr BlockRows kOuter{.best = 48, .unit = kOuterRows};
constexpr BlockRows kDots{.best = 48, .unit = 2 * kDotRows};

// The first that takes a matmul gets it.
constexpr Microkernel kMicrokernels[] = {
    {.takes = takes_rounded_twice, .format = Format::rounded_twice, .block_rows = kStrips, .multiply = multiply_strips},
    {.takes = takes_rounded, .format = Format::rounded, .block_rows = kStrips, .multiply = multiply_strips},
    {.takes = takes_amx_panels, .format = Format::bf16_panels, .block_rows = kAmx, .multiply = multiply_amx_panels},
    {.takes = takes_bf16_panels, .format = Format::bf16_panels, .block_rows = kOuter, .multiply = multiply_bf16_panels},
    {.takes = takes_bf16_rows, .format = Format::bf16_rows, .block_rows = kDots, .multiply = dot_bf16_rows},
    {.takes = takes_panels, .format = Format::panels, .block_rows = kOuter, .multiply = multiply_panels},
    {.takes = takes_split_rows, .format = Format::split_rows, .block_rows = kDots, .multiply = dot_split_rows},
    {.takes = takes_plain_rows, .format = Format::rows, .block_rows = kDots, .multiply = dot_plain_rows},
    {.takes = takes_words, .format = Format::rows, .block_rows = kDots, .multiply = dot_words},
    {.takes = takes_any, .format = Format::rows, .block_rows = kDots, .multiply = dot_dequantized_rows},
};

void add_bias(const Matmul& matmul) {
  const Tensor& stored = matmul.matrix.bias;
  Scratch scratch;
  float* bias = scratch.floats(matmul.num_rows);
  widen(stored.dtype, stored.at(matmul.first_row), matmul.num_rows, bias);
  for (int64_t token = 0; token < matmul.x.num_tokens(); token++) {
    float* out = matmul.out.row(token);
    for (int64_t r = 0; r < matmul.num_rows; r += kLanes) store(out + r, load(out + r) + load(bias + r));
  }
}

}  // namespace

const Microkernel& choose_microkernel(const Request& request) {
  for (const Microkernel& kernel : kMicrokernels)
    if (kernel.takes(request)) return kernel;
  fail("no microkernel takes this matrix");
}

void multiply(const Microkernel& kernel, const Matmul& matmul) {
  kernel.multiply(matmul);
  if (matmul.matrix.bias) add_bias(matmul);
}

}  // namespace atom
