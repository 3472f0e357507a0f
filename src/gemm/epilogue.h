// What happens to a finished fp32 sum, on every back end.
#pragma once

#include <cstdint>

#include "runtime/host_device.h"

namespace nybble::gemm {

struct Epilogue {
  /// Outputs are finished this many at a time.
  static constexpr int kWidth = 4;

  void* out = nullptr;
  int64_t out_stride = 0;
  int n = 0;
  const void* bias = nullptr;
  bool vectors =
      false;  ///< Whether n, the stride and the addresses suit accesses of kWidth values.

  template <class T>
  NYBBLE_HD T* row(int64_t token) const {
    return static_cast<T*>(out) + token * out_stride;
  }

  /// Finishes one token's outputs from `col`, a multiple of kWidth, as far as they exist.
  template <class T>
  NYBBLE_HD void store(T* out_row, int col, const float (&sums)[kWidth]) const {
    const T* biases = static_cast<const T*>(bias);
#ifdef __CUDA_ARCH__
    if (__builtin_expect(vectors, true)) {
      if (col >= n) return;
      const uint2 added =
          bias != nullptr ? __ldca(reinterpret_cast<const uint2*>(biases + col)) : uint2{};
      const auto pair = [&](int i, uint32_t two) {
        return finish(sums[i], T{static_cast<uint16_t>(two)}).bits |
               uint32_t{finish(sums[i + 1], T{static_cast<uint16_t>(two >> 16)}).bits} << 16;
      };
      __stwb(reinterpret_cast<uint2*>(out_row + col), {pair(0, added.x), pair(2, added.y)});
      return;
    }
#endif
    for (int i = 0; i < kWidth; ++i) {
      if (col + i < n) out_row[col + i] = finish(sums[i], bias != nullptr ? biases[col + i] : T{});
    }
  }

 private:
  template <class T>
  NYBBLE_HD static T finish(float sum, T bias_value) {
    return T::from(sum + bias_value.value());
  }
};

}  // namespace nybble::gemm
