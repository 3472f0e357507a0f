// What code shared by the host and the GPU needs.
#pragma once

#include <cstdint>

#include "nybble/tensor.h"

#ifdef __CUDACC__
#define NYBBLE_HD __host__ __device__ __forceinline__
#define NYBBLE_UNROLL _Pragma("unroll")
#else
#define NYBBLE_HD __attribute__((always_inline)) inline
#define NYBBLE_UNROLL
#endif

namespace nybble {

template <class Int>
NYBBLE_HD constexpr Int ceil_div(Int value, std::type_identity_t<Int> divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Int>
NYBBLE_HD constexpr Int round_up(Int value, std::type_identity_t<Int> multiple) {
  return ceil_div(value, multiple) * multiple;
}

struct Range {
  int first = 0;
  int count = 0;
};

/// Divides items among parts whose sizes differ by at most one, the larger ones first.
struct EvenSplit {
  int base = 0;
  int larger = 0;

  NYBBLE_HD static constexpr EvenSplit of(int items, int parts) {
    return {items / parts, items % parts};
  }

  NYBBLE_HD constexpr Range operator[](int part) const {
    return part < larger ? Range{part * (base + 1), base + 1} : Range{part * base + larger, base};
  }
};

/// The offset of an element of a matrix, in elements.
template <class Void>
NYBBLE_HD int64_t offset_of(const BasicTensorView<Void>& matrix, int64_t row, int64_t col) {
  return row * matrix.strides[0] + col * matrix.strides[1];
}

}  // namespace nybble
