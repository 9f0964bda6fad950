#include "matmul/matmul.h"

#include "matmul/microkernels.h"
#include "matmul/segments.h"
#include "vectors/amx.h"
#include "vectors/words.h"

namespace atom {
namespace {

// Up to here dot products are faster than panels, most of whose lanes would be empty.
constexpr int64_t kMaxDotTokens = kLanes == 4 ? 3 : kLanes == 8 ? 12 : 24;
constexpr BlockRows kStreamed{.best = 512, .unit = kStripRows};
constexpr BlockRows kSwept{.best = 64, .unit = kStripRows};
constexpr BlockRows kAmx{.best = 64, .unit = 2 * kAmxRows};
constexpr BlockRows kOuter{.best = 48, .unit = kOuterRows};
constexpr BlockRows kDots{.best = 128, .unit = 2 * kDotRows};

// One way to sum, which the matrix and the dtype decide. The count of tokens only chooses between its two microkernels,
// and those give the same bits.
struct Arithmetic {
  bool (*takes)(const Request& request);
  int64_t max_few_tokens;
  Microkernel few, many;
};

bool takes_shorts(const Request& request) { return request.matrix.is_in_shorts(); }

bool takes_pair_strips(const Request& request) {
  if (!request.matrix.is_in_pair_strips()) return false;
  require(request.x_dtype == ATOM_BFLOAT16, "a repacked matrix of bfloat16 takes only activations of that dtype");
  return true;
}

// Weights of fewer than 8 bits err by far more than activations that are rounded once.
bool takes_rounded_twice(const Request& request) {
  return request.matrix.packed && request.for_logits && request.matrix.encoding().bits >= 8;
}

bool takes_rounded(const Request& request) { return bool(request.matrix.packed); }

bool is_bf16(const Matrix& matrix) { return matrix.weight.dtype == ATOM_BFLOAT16; }

bool is_in_pairs(const Request& request) {
  return is_bf16(request.matrix) && request.x_dtype == ATOM_BFLOAT16 && request.matrix.columns % 2 == 0;
}

// Whether it is FP8 with nothing but scales, and each run of `columns` lies under one of those.
bool is_fp8_in_runs_of(int64_t columns, const Matrix& matrix) {
  const int64_t block = matrix.columns_per_scale;
  const bool has_whole_runs = matrix.columns % columns == 0 &&
                              (block >= matrix.columns || (block >= columns && std::has_single_bit(uint64_t(block))));
  const bool has_only_scales = matrix.is_symmetric() && !matrix.super_scales;
  return matrix.encoding().number_format == ATOM_NUMBER_E4M3 && has_whole_runs && has_only_scales;
}

bool takes_amx(const Request& request) { return kHasAmx && is_in_pairs(request); }
bool takes_pairs(const Request& request) { return bf16_dot_pays() && is_in_pairs(request); }

bool takes_split(const Request& request) {
  return kLanes == 16 && is_bf16(request.matrix) && request.matrix.columns % (2 * kLanes) == 0;
}

bool takes_plain(const Request& request) { return request.matrix.encoding().is_plain(); }

bool takes_fp8_in_pairs(const Request& request) {
  return bf16_dot_pays() && request.x_dtype == ATOM_BFLOAT16 && is_fp8_in_runs_of(kSpanColumns, request.matrix);
}

bool takes_fp8(const Request& request) {
  return request.num_tokens <= kDotInputs && is_fp8_in_runs_of(kCacheLine, request.matrix);
}

bool takes_any(const Request&) { return true; }

// The first that takes a matmul gets it.
constexpr Arithmetic kArithmetics[] = {
    {.takes = takes_shorts, .max_few_tokens = 0, .few = {}, .many = {Format::shorts, kSwept, multiply_pair_strips}},
    {.takes = takes_pair_strips,
     .max_few_tokens = 0,
     .few = {},
     .many = {Format::bf16_rows, kSwept, multiply_pair_strips}},
    {.takes = takes_rounded_twice,
     .max_few_tokens = kMaxStreamedInputs / 2,
     .few = {Format::rounded_twice, kStreamed, stream_strips},
     .many = {Format::rounded_twice, kSwept, sweep_strips}},
    {.takes = takes_rounded,
     .max_few_tokens = kMaxStreamedInputs,
     .few = {Format::rounded, kStreamed, stream_strips},
     .many = {Format::rounded, kSwept, sweep_strips}},
    {.takes = takes_amx, .max_few_tokens = 0, .few = {}, .many = {Format::amx_panels, kAmx, multiply_amx_panels}},
    {.takes = takes_pairs,
     .max_few_tokens = kMaxDotTokens,
     .few = {Format::bf16_rows, kDots, dot_bf16_rows},
     .many = {Format::bf16_panels, kOuter, multiply_bf16_panels}},
    {.takes = takes_split,
     .max_few_tokens = kMaxDotTokens,
     .few = {Format::split_rows, kDots, dot_split_rows},
     .many = {Format::split_panels, kOuter, multiply_split_panels}},
    {.takes = takes_plain,
     .max_few_tokens = kMaxDotTokens,
     .few = {Format::rows, kDots, dot_plain_rows},
     .many = {Format::panels, kOuter, multiply_panels}},
    {.takes = takes_fp8_in_pairs,
     .max_few_tokens = 2 * kDotInputs,
     .few = {Format::bf16_rows, kDots, dot_fp8_in_pairs},
     .many = {Format::bf16_panels, kOuter, multiply_fp8_in_pairs}},
    {.takes = takes_fp8,
     .max_few_tokens = kDotInputs,
     .few = {Format::rows, kDots, dot_fp8_rows},
     .many = {}},  // as the next
    {.takes = takes_any,
     .max_few_tokens = kMaxDotTokens,
     .few = {Format::rows, kDots, dot_dequantized_rows},
     .many = {Format::panels, kOuter, multiply_panels}},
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
  // Only the sweep expands indices into codes.
  const bool is_expanded = request.matrix.packed && request.matrix.codebook;
  for (const Arithmetic& arithmetic : kArithmetics)
    if (arithmetic.takes(request))
      return request.num_tokens <= arithmetic.max_few_tokens && !is_expanded ? arithmetic.few : arithmetic.many;
  fail("no microkernel takes this matrix");
}

void multiply(const Microkernel& kernel, const Matmul& matmul) {
  kernel.multiply(matmul);
  if (matmul.matrix.bias) add_bias(matmul);
}

}  // namespace atom
