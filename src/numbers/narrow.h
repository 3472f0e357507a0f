// The 8- and 4-bit formats. Conversions round to nearest even and saturate.
#pragma once

#include <cmath>

#include "numbers/number.h"

namespace nybble {

/// `fminf` and `fmaxf` for a `bound` that is a number. On the host those are calls, which keep a
/// loop from being vectorised.
NYBBLE_HD float no_more_than(float value, float bound) {
#ifdef __CUDA_ARCH__
  return fminf(value, bound);
#else
  return value < bound ? value : bound;
#endif
}

NYBBLE_HD float no_less_than(float value, float bound) {
#ifdef __CUDA_ARCH__
  return fmaxf(value, bound);
#else
  return value > bound ? value : bound;
#endif
}

/// NaN becomes 0.
struct Int8 {
  static constexpr float kMax = 127;

  uint8_t bits;

  /// The nearest int8, still as a float. From 2^23 up, floats are whole numbers.
  NYBBLE_HD static float rounded(float value) {
    return no_more_than(no_less_than(value, -kMax - 1), kMax) + 0x1.8p23F - 0x1.8p23F;
  }

  NYBBLE_HD static Int8 from(float value) {
    return {static_cast<uint8_t>(std::isnan(value) ? 0 : static_cast<int>(rounded(value)))};
  }

  NYBBLE_HD static uint32_t quad(const float (&values)[4]) {
    uint32_t word = 0;
#ifdef __CUDA_ARCH__
    for (int i = 2; i >= 0; i -= 2) {
      asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;"
          : "+r"(word)
          : "r"(__float2int_rn(values[i + 1])), "r"(__float2int_rn(values[i])));
    }
#else
    for (int i = 0; i < 4; ++i) word |= uint32_t{from(values[i]).bits} << (8 * i);
#endif
    return word;
  }

  NYBBLE_HD float value() const { return static_cast<int8_t>(bits); }
};

/// It has NaN, but no infinity.
struct E4M3 {
  static constexpr float kMax = 448;

  uint8_t bits;

  NYBBLE_HD static E4M3 from(float value) {
    const auto word = std::bit_cast<uint32_t>(value);
    if (std::isnan(value)) return {0x7f};
    const float size = no_more_than(fabsf(value), kMax);
    const auto magnitude = std::bit_cast<uint32_t>(size);
    // Floats near 2^14 are as far apart as the subnormals, so the sum does the rounding.
    const uint32_t result =
        size < 0x1p-6F
            ? std::bit_cast<uint32_t>(size + 0x1p14F) & 0xfU
            : (magnitude - ((127U - 7U) << 23) + 0x7ffffU + (magnitude >> 20 & 1U)) >> 20;
    return {static_cast<uint8_t>(result | (word >> 24 & 0x80U))};
  }

  NYBBLE_HD static uint32_t quad(const float (&values)[4]) {
#if __CUDA_ARCH__ >= 890
    uint32_t word;
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
        "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
        : "=r"(word)
        : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
#else
    uint32_t word = 0;
    for (int i = 0; i < 4; ++i) word |= uint32_t{from(values[i]).bits} << (8 * i);
#endif
    return word;
  }

  /// Its fields, in fp16's places, are its value over 256.
  NYBBLE_HD float value() const {
    const unsigned fields = (bits & 0x7fU) == 0x7f ? 0x7e00 : (bits & 0x7fU) << 7;
    return Float16{static_cast<uint16_t>(fields | (bits & 0x80U) << 8)}.value() * 256;
  }

#ifdef __CUDACC__
  /// The first two and the last two values in a word, each as a pair in fp16. That is exact.
  __device__ static uint2 widen(uint32_t word) {
    uint2 pairs;
#if __CUDA_ARCH__ >= 890
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;\n"
        "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(word));
#else
    const auto pair = [](uint32_t high_bytes) {
      const uint32_t fields = (high_bytes & 0x7f007f00) >> 1;
      const uint32_t nan = (fields + 0x00800080) & 0x40004000;
      const uint32_t halves = fields | nan | (high_bytes & 0x80008000);
      const __half2 values =
          __hmul2(reinterpret_cast<const __half2&>(halves), __float2half2_rn(256));
      return reinterpret_cast<const uint32_t&>(values);
    };
    pairs = {pair(__byte_perm(word, 0, 0x1404)), pair(__byte_perm(word, 0, 0x3424))};
#endif
    return pairs;
  }

  __device__ static uint4 widen(uint2 words) {
    const uint2 low = widen(words.x);
    const uint2 high = widen(words.y);
    return {low.x, low.y, high.x, high.y};
  }
#endif
};

inline constexpr float kMaxE2M1 = 6;

/// The code of a value: a sign in bit 3, and an index into 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
NYBBLE_HD unsigned to_e2m1(float value) {
  const float size = fabsf(value);
  const unsigned index = (size > 0.25F) + (size >= 0.75F) + (size > 1.25F) + (size >= 1.75F) +
                         (size > 2.5F) + (size >= 3.5F) + (size > 5.0F);
  return index | (value < 0 ? 8U : 0U);
}

}  // namespace nybble
