// fp32 functions that take one instruction on the GPU. They are good to about 22 bits,
// and may treat subnormal numbers as zero.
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
  // Unlike a call, this is vectorised. The sum's low bits hold the nearest whole number.
  constexpr float kRounder = 0x1.8p23F;
  x = bounded(x, -127, 128);
  const float sum = x + kRounder;
  const float rest = (x - (sum - kRounder)) * std::numbers::ln2_v<float>;
  float series = 1.0F / 720;
  for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F})
    series = series * rest + term;
  return series * std::bit_cast<float>((std::bit_cast<uint32_t>(sum) + 127) << 23);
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
