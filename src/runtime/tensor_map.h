// Descriptors for Hopper's tensor copies (TMA).
#pragma once

#include <cuda.h>

#include <cstdint>

namespace nybble {

/// A matrix of 8-byte words, and the box that one copy moves. Words outside the matrix read as 0.
struct WordMatrix {
  const void* data = nullptr;  ///< A multiple of 16.
  int64_t rows = 0;
  int64_t row_bytes = 0;     ///< A multiple of 8.
  int64_t stride_bytes = 0;  ///< A multiple of 16.
  int box_rows = 0;
  int box_row_bytes = 0;  ///< A multiple of 16, up to 2048.

  static constexpr int kWordBytes = 8;

  bool can_map() const {
    return reinterpret_cast<uintptr_t>(data) % 16 == 0 && row_bytes % kWordBytes == 0 &&
           stride_bytes % 16 == 0 && stride_bytes >= row_bytes && stride_bytes < int64_t{1} << 40;
  }
};

CUtensorMap make_tensor_map(const WordMatrix& matrix);

}  // namespace nybble
