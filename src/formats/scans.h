// Passes over a matrix's values, for `find_first` and `find_max`.
#pragma once

#include <cmath>

#include "formats/packing.h"

namespace nybble {

/// An element whose magnitude is over `limit`, or NaN.
struct OutOfRange {
  TensorView matrix;
  float limit = 0;

  NYBBLE_HD float value(int64_t index) const {
    const int64_t row = index / matrix.shape[1];
    const int64_t col = index % matrix.shape[1];
    if (matrix.dtype != DType::kFloat8E4M3) return load_at(matrix, row, col);
    return E4M3{static_cast<uint8_t>(code_at(matrix, row, col))}.value();
  }

  NYBBLE_HD bool matches(float value) const { return !(fabsf(value) <= limit); }
};

/// Four adjacent 8-bit codes of which more than two are not zero.
struct BrokenPattern {
  TensorView codes;

  NYBBLE_HD int64_t row_fours() const { return ceil_div(codes.shape[1], 4); }

  NYBBLE_HD float value(int64_t index) const {
    const int64_t first = index % row_fours() * 4;
    float count = 0;
    for (int64_t col = first; col < smaller(first + 4, codes.shape[1]); ++col)
      count += code_at(codes, index / row_fours(), col) != symmetric_zero(8) ? 1 : 0;
    return count;
  }

  NYBBLE_HD bool matches(float count) const { return count > 2; }
};

/// A row's magnitudes, 32 at a time. NaN counts as infinite.
struct Magnitudes {
  static constexpr int kRun = 32;

  TensorView matrix;

  NYBBLE_HD int64_t row_runs() const { return ceil_div(matrix.shape[1], kRun); }

  NYBBLE_HD float operator()(int64_t index) const {
    const int64_t first = index % row_runs() * kRun;
    float largest = 0;
    for (int64_t col = first; col < smaller(first + kRun, matrix.shape[1]); ++col) {
      const float value = load_at(matrix, index / row_runs(), col);
      largest = std::isnan(value) ? INFINITY : larger(largest, fabsf(value));
    }
    return largest;
  }
};

/// The largest magnitude in a matrix of floats. Waits for `stream`.
float largest_magnitude(const TensorView& matrix, Stream stream);

}  // namespace nybble
