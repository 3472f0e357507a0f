// Descriptors for Hopper's tensor copies (TMA).
#pragma once

#include <cuda.h>

#include <array>

namespace nybble {

/// A three-dimensional array of 16-bit values, innermost dimension first, and the box that one copy
/// moves into the 128-byte swizzle. Values outside the array read as 0.
struct MappedTensor {
  void* data = nullptr;  ///< A multiple of 16, as are the strides.
  std::array<cuuint64_t, 3> shape{};
  std::array<cuuint64_t, 2> stride_bytes{};  ///< Of the outer two dimensions.
  std::array<cuuint32_t, 3> box{};
};

CUtensorMap make_tensor_map(const MappedTensor& tensor);

}  // namespace nybble
