// The microkernels, for the table in matmul.cpp. Each file says how its own work.
#pragma once

#include "products/matmul.h"

namespace atom {

// dot_rows.cpp
void dot_plain_rows(const Product& product);
void dot_split_rows(const Product& product);
void dot_bf16_rows(const Product& product);
void dot_dequantized_rows(const Product& product);

// dot_words.cpp
bool dot_words_takes(const Matrix& matrix);
void dot_words(const Product& product);

// dot_strips.cpp
void multiply_strips(const Product& product);

// panels.cpp
void multiply_panels(const Product& product);
void multiply_bf16_panels(const Product& product);
void multiply_amx_panels(const Product& product);

}  // namespace atom
