// fp32 functions that take one instruction on the GPU. There they are good to about 22 bits,
// and treat subnormal numbers as zero.
#pragma once

#include <cmath>
#include <numbers>

#include "runtime/host_device.h"

namespace nybble {

inline constexpr float kLog2E = std::numbers::log2e_v<float>;

/// These two are exact, and keep a NaN in `x` or `low`.
NYBBLE_HD float at_least(float x, float low) {
#ifdef __CUDA_ARCH__
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(low));
  return x;
#else
  return x < low || std::isnan(low) ? low : x;
#endif
}

NYBBLE_HD float bounded(float x, float low, float high) {
  x = at_least(x, low);
#ifdef __CUDA_ARCH__
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(high));
  return x;
#else
  return x > high ? high : x;
#endif
}

NYBBLE_HD float quick_exp2(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return std::exp2(x);
#endif
}

NYBBLE_HD float quick_log2(float x) {
#ifdef __CUDA_ARCH__
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return std::log2(x);
#endif
}

NYBBLE_HD float quick_reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / x;
#endif
}

}  // namespace nybble
