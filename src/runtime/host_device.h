// What code shared by the host and the GPU needs.
#pragma once

#include <bit>
#include <cstdint>

#include "nybble/tensor.h"

#ifdef __CUDACC__
#define NYBBLE_HD __host__ __device__ __forceinline__
#define NYBBLE_PRAGMA(text) _Pragma(#text)
#define NYBBLE_UNROLL _Pragma("unroll")
#define NYBBLE_UNROLL_BY(count) NYBBLE_PRAGMA(unroll count)
/// Lets the template that follows take functions that run only on the host, or only on the GPU.
#define NYBBLE_ANY_CALLER _Pragma("nv_exec_check_disable")
#else
#define NYBBLE_HD inline  // `always_inline` would stop the `flatten` of runtime/cpu_vectors.h.
#define NYBBLE_UNROLL
#define NYBBLE_UNROLL_BY(count)
#define NYBBLE_ANY_CALLER
#endif

/// For a long lambda in a kernel. After a call, ptxas would wait for every wgmma in turn.
#define NYBBLE_INLINED __attribute__((always_inline))

namespace nybble {

template <class Int>
NYBBLE_HD constexpr Int ceil_div(Int value, std::type_identity_t<Int> divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Int>
NYBBLE_HD constexpr Int round_up(Int value, std::type_identity_t<Int> multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class Value>
NYBBLE_HD constexpr Value smaller(Value a, std::type_identity_t<Value> b) {
  return a < b ? a : b;
}

template <class Value>
NYBBLE_HD constexpr Value larger(Value a, std::type_identity_t<Value> b) {
  return a < b ? b : a;
}

/// Divides numbers from 0 to 2^31 - 1 by one that the host knows, with a product and a shift.
class Divisor {
 public:
  constexpr Divisor() : Divisor(1) {}
  explicit constexpr Divisor(int value)
      : value_(value),
        shift_(32 - std::countl_zero(static_cast<uint32_t>(value - 1))),
        multiplier_(static_cast<uint32_t>(ceil_div(uint64_t{1} << (31 + shift_), value))) {}

  NYBBLE_HD constexpr int value() const { return value_; }

  NYBBLE_HD friend constexpr int operator/(int number, const Divisor& divisor) {
    const uint64_t product = uint64_t{2 * static_cast<uint32_t>(number)} * divisor.multiplier_;
    return static_cast<int>(static_cast<uint32_t>(product >> 32) >> divisor.shift_);
  }

  NYBBLE_HD friend constexpr int operator%(int number, const Divisor& divisor) {
    return number - number / divisor * divisor.value_;
  }

 private:
  int value_;
  int shift_;
  uint32_t multiplier_;
};

struct Range {
  int first = 0;
  int count = 0;

  NYBBLE_HD constexpr int last() const { return first + count - 1; }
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
