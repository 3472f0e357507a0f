// Descriptors for Hopper's tensor copies (TMA).
#pragma once

#include <cuda.h>

#include <cstdint>
#include <initializer_list>

namespace nybble {

struct MappedDimension {
  int64_t size = 0;
  int64_t stride_bytes = 0;  ///< A multiple of 16. The first dimension is contiguous instead.
  int box = 0;               ///< How much of it one copy moves.
};

/// Describes an array of up to five dimensions, innermost first, at a multiple of 16. Copies move
/// its boxes into the 128-byte swizzle, or the 64-byte one if they are that wide, and values
/// outside it read as 0.
CUtensorMap make_tensor_map(const void* data, int element_bytes,
                            std::initializer_list<MappedDimension> dimensions);

}  // namespace nybble
