#include "products/matmul.h"

#include "products/microkernels.h"

namespace atom {
namespace {

// Up to here dot products are faster than panels, most of whose lanes would be empty.
constexpr int64_t kMaxDotTokens = kLanes == 4 ? 3 : kLanes == 8 ? 12 : 24;
constexpr int64_t kMaxWordTokens = 3;

bool is_bf16(const Matrix& matrix) { return matrix.weight.dtype == ATOM_BFLOAT16; }

// The first that takes a product gets it.
constexpr Microkernel kMicrokernels[] = {
    {.takes =
         [](const Matrix& matrix, DType x_dtype, int64_t num_tokens) {
           return kHasBf16Dot && is_bf16(matrix) && x_dtype == ATOM_BFLOAT16 && matrix.columns % 2 == 0 &&
                  num_tokens > kPanel;
         },
     .format = Format::bf16_panels,
     .block_rows = 48,
     .multiply = multiply_bf16_panels},
    {.takes = [](const Matrix&, DType, int64_t num_tokens) { return num_tokens > kMaxDotTokens; },
     .format = Format::panels,
     .block_rows = 48,
     .multiply = multiply_panels},
    {.takes = [](const Matrix& matrix, DType,
                 int64_t) { return kLanes == 16 && is_bf16(matrix) && matrix.columns % (2 * kLanes) == 0; },
     .format = Format::split_rows,
     .block_rows = 48,
     .multiply = dot_split_rows},
    {.takes = [](const Matrix& matrix, DType, int64_t) { return matrix.encoding == ATOM_ENCODING_PLAIN; },
     .format = Format::rows,
     .block_rows = 48,
     .multiply = dot_plain_rows},
    {.takes = [](const Matrix& matrix, DType,
                 int64_t num_tokens) { return num_tokens <= kMaxWordTokens && dot_words_takes(matrix); },
     .format = Format::rows,
     .block_rows = 48,
     .multiply = dot_words},
    {.takes = [](const Matrix&, DType, int64_t) { return true; },
     .format = Format::rows,
     .block_rows = 48,
     .multiply = dot_dequantized_rows},
};

void add_bias(const Product& product) {
  const Tensor& stored = product.matrix.bias;
  Scratch scratch;
  float* bias = scratch.floats(product.num_rows);
  widen(stored.dtype, stored.at(product.first_row), product.num_rows, bias);
  for (int64_t token = 0; token < product.x.num_tokens(); token++) {
    float* out = product.out.row(token);
    for (int64_t r = 0; r < product.num_rows; r += kLanes) store(out + r, load(out + r) + load(bias + r));
  }
}

}  // namespace

const Microkernel& choose_microkernel(const Matrix& matrix, DType x_dtype, int64_t num_tokens) {
  for (const Microkernel& kernel : kMicrokernels)
    if (kernel.takes(matrix, x_dtype, num_tokens)) return kernel;
  fail("no microkernel takes this matrix");
}

void multiply(const Microkernel& kernel, const Product& product) {
  kernel.multiply(product);
  if (product.matrix.bias) add_bias(product);
}

}  // namespace atom
