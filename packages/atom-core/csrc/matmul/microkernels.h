// The microkernels, for the table in matmul.cpp. Each file says how its own work.
#pragma once

#include "matmul/matmul.h"

namespace atom {

// dot_rows.cpp
void dot_plain_rows(const Matmul& matmul);
void dot_split_rows(const Matmul& matmul);
void dot_bf16_rows(const Matmul& matmul);
void dot_dequantized_rows(const Matmul& matmul);

// dot_words.cpp
bool dot_words_takes(const Matrix& matrix);
void dot_words(const Matmul& matmul);

// dot_strips.cpp
void multiply_strips(const Matmul& matmul);

// panels.cpp
void multiply_panels(const Matmul& matmul);
void multiply_bf16_panels(const Matmul& matmul);
void multiply_amx_panels(const Matmul& matmul);

}  // namespace atom
