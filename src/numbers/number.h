// The floating-point formats. Conversions round to nearest even and keep NaN.
#pragma once

#include <bit>
#include <cstdint>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include "runtime/host_device.h"

namespace nybble {

struct Float16 {
  uint16_t bits;

  NYBBLE_HD static Float16 from(float value) {
#ifdef __CUDA_ARCH__
    return {__half_as_ushort(__float2half_rn(value))};
#else
    const auto word = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = word & 0x7fffffffU;
    uint32_t result = 0;
    if (magnitude >= std::bit_cast<uint32_t>(0x1p16F)) {
      result = magnitude > 0x7f800000U ? 0x7e00U : 0x7c00U;
    } else if (magnitude < std::bit_cast<uint32_t>(0x1p-14F)) {
      // Floats near 0.5 are as far apart as fp16's subnormals, so the sum does the rounding.
      result = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0x7ffU;
    } else {
      result = (magnitude - ((127U - 15U) << 23) + 0xfffU + (magnitude >> 13 & 1U)) >> 13;
    }
    return {static_cast<uint16_t>(result | (word >> 16 & 0x8000U))};
#endif
  }

#ifdef __CUDACC__
  __device__ static uint32_t pair(float low, float high) {
    const __half2_raw both = __floats2half2_rn(low, high);
    return both.x | uint32_t{both.y} << 16;
  }
#endif

  NYBBLE_HD float value() const {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(bits));
#else
    const uint32_t magnitude = bits & 0x7fffU;
    const uint32_t subnormal = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    const uint32_t rebias = magnitude >= 0x7c00U ? 255U - 31U : 127U - 15U;
    const uint32_t normal = (magnitude << 13) + (rebias << 23);
    return std::bit_cast<float>((magnitude < 0x400U ? subnormal : normal) | (bits & 0x8000U) << 16);
#endif
  }
};

struct BFloat16 {
  uint16_t bits;

  NYBBLE_HD static BFloat16 from(float value) {
#ifdef __CUDA_ARCH__
    return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
#else
    const auto word = std::bit_cast<uint32_t>(value);
    if ((word & 0x7fffffffU) > 0x7f800000U) return {0x7fc0};
    return {static_cast<uint16_t>((word + 0x7fffU + (word >> 16 & 1U)) >> 16)};
#endif
  }

#ifdef __CUDACC__
  __device__ static uint32_t pair(float low, float high) {
    const __nv_bfloat162_raw both = __floats2bfloat162_rn(low, high);
    return both.x | uint32_t{both.y} << 16;
  }
#endif

  NYBBLE_HD float value() const {
#ifdef __CUDA_ARCH__
    return __uint_as_float(uint32_t{bits} << 16);
#else
    return std::bit_cast<float>(uint32_t{bits} << 16);
#endif
  }
};

struct Float32 {
  uint32_t bits;

  NYBBLE_HD static Float32 from(float value) { return {std::bit_cast<uint32_t>(value)}; }
  NYBBLE_HD float value() const { return std::bit_cast<float>(bits); }
};

/// Calls `function.operator()<T>()` with the format of a 16-bit dtype.
NYBBLE_ANY_CALLER
template <class Function>
NYBBLE_HD void dispatch_half(DType dtype, const Function& function) {
  dtype == DType::kFloat16 ? function.template operator()<Float16>()
                           : function.template operator()<BFloat16>();
}

/// The same for a 16- or 32-bit one.
NYBBLE_ANY_CALLER
template <class Function>
NYBBLE_HD void dispatch_float(DType dtype, const Function& function) {
  dtype == DType::kFloat32 ? function.template operator()<Float32>()
                           : dispatch_half(dtype, function);
}

/// A value as an fp16, bf16 or fp32 holds it.
NYBBLE_HD float rounded_to(DType dtype, float value) {
  dispatch_float(dtype, [&]<class T>() { value = T::from(value).value(); });
  return value;
}

/// Reads element `index` of an array in fp16, bf16, fp32 or uint8.
NYBBLE_HD float load_as_float(const void* data, DType dtype, int64_t index) {
  switch (dtype) {
    case DType::kFloat16: return static_cast<const Float16*>(data)[index].value();
    case DType::kBFloat16: return static_cast<const BFloat16*>(data)[index].value();
    case DType::kUInt8: return static_cast<const uint8_t*>(data)[index];
    default: break;
  }
  return static_cast<const float*>(data)[index];
}

NYBBLE_HD void store_from_float(void* data, DType dtype, int64_t index, float value) {
  switch (dtype) {
    case DType::kFloat16: static_cast<Float16*>(data)[index] = Float16::from(value); break;
    case DType::kBFloat16: static_cast<BFloat16*>(data)[index] = BFloat16::from(value); break;
    case DType::kUInt8: static_cast<uint8_t*>(data)[index] = static_cast<uint8_t>(value); break;
    default: static_cast<float*>(data)[index] = value; break;
  }
}

NYBBLE_HD float load_at(const TensorView& matrix, int64_t row, int64_t col) {
  return load_as_float(matrix.data, matrix.dtype, offset_of(matrix, row, col));
}

NYBBLE_HD void store_at(const MutableTensorView& matrix, int64_t row, int64_t col, float value) {
  store_from_float(matrix.data, matrix.dtype, offset_of(matrix, row, col), value);
}

}  // namespace nybble
