// The microkernels, for the table in matmul.cpp. Each file says how its own work.
#pragma once

#include "matmul/matmul.h"

namespace atom {

// Whether to prefetch weights past L2. Intel's cores need L2's own prefetcher for their bandwidth. The activations of
// several tokens would push the weights out of L1 before their use.
ATOM_INLINE bool may_bypass_l2([[maybe_unused]] const Matmul& matmul) {
#if defined(__AVX512BF16__)
  return matmul.x.num_tokens() == 1 && matmul.x.bytes() <= 20 * 1024 && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// dot_rows.cpp
void dot_plain_rows(const Matmul& matmul);
void dot_split_rows(const Matmul& matmul);
void dot_bf16_rows(const Matmul& matmul);
void dot_fp8_rows(const Matmul& matmul);
void dot_fp8_in_pairs(const Matmul& matmul);
void dot_dequantized_rows(const Matmul& matmul);

// stream_strips.cpp
constexpr int kMaxStreamedInputs = kRegisters / 4;
void stream_strips(const Matmul& matmul);

// sweep_strips.cpp
void sweep_strips(const Matmul& matmul);

// pair_strips.cpp
void multiply_pair_strips(const Matmul& matmul);

// panels.cpp
void multiply_panels(const Matmul& matmul);
void multiply_split_panels(const Matmul& matmul);
void multiply_bf16_panels(const Matmul& matmul);
void multiply_fp8_in_pairs(const Matmul& matmul);
void multiply_amx_panels(const Matmul& matmul);

}  // namespace atom
