// The microkernels, for the table in matmul.cpp. Each file says how its own work.
#pragma once

#include "matmul/matmul.h"

namespace atom {

// dot_rows.cpp
void dot_plain_rows(const Matmul& matmul);
void dot_split_rows(const Matmul& matmul);
void dot_bf16_rows(const Matmul& matmul);
void dot_dequantized_rows(const Matmul& matmul);

// stream_strips.cpp
constexpr int kMaxStreamedInputs = kRegisters / 4;
void stream_strips(const Matmul& matmul);

// sweep_strips.cpp
void sweep_strips(const Matmul& matmul);

// panels.cpp
void multiply_panels(const Matmul& matmul);
void multiply_split_panels(const Matmul& matmul);
void multiply_bf16_panels(const Matmul& matmul);
void multiply_amx_panels(const Matmul& matmul);

}  // namespace atom
