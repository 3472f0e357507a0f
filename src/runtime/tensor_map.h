// Descriptors for Hopper's tensor copies (TMA).
#pragma once

#include <cuda.h>

#include <cstdint>

namespace nybble {

/// A matrix, and the box that one copy moves. Words outside the matrix read as 0.
struct MappedMatrix {
  const void* data = nullptr;
  int64_t rows = 0;
  int64_t row_bytes = 0;
  int64_t stride_bytes = 0;
  int word_bytes = 2;  ///< 2 or 8: the unit of a copy's column.
  int box_rows = 0;
  int box_row_bytes = 0;  ///< A multiple of 16, up to 256 words.
  bool swizzled = false;  ///< In the 128-byte swizzle, for rows of that size.

  bool can_map() const {
    return reinterpret_cast<uintptr_t>(data) % 16 == 0 && row_bytes % word_bytes == 0 &&
           stride_bytes % 16 == 0 && stride_bytes >= row_bytes && stride_bytes < int64_t{1} << 40;
  }
};

CUtensorMap make_tensor_map(const MappedMatrix& matrix);

}  // namespace nybble
