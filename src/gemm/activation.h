// Activation functions in fp32, for the host and the GPU. All keep NaN.
#pragma once

#include <cmath>

#include "nybble/linear.h"
#include "runtime/host_device.h"

namespace nybble::gemm {

#ifdef __CUDA_ARCH__
__device__ __forceinline__ float quick_exp(float x) { return __expf(x); }
__device__ __forceinline__ float quick_divide(float x, float y) { return __fdividef(x, y); }
#else
NYBBLE_HD float quick_exp(float x) { return std::exp(x); }
NYBBLE_HD float quick_divide(float x, float y) { return x / y; }
#endif

NYBBLE_HD float relu(float x) { return x < 0 ? 0 : x; }

NYBBLE_HD float times_sigmoid(float x, float argument) {
  return quick_divide(x, 1 + quick_exp(-argument));
}

/// The normal distribution's tail comes from Abramowitz and Stegun's formula 26.2.17, which is
/// within 7.5e-8 and takes half the instructions of `erff`.
NYBBLE_HD float gelu(float x) {
  const float t = quick_divide(1, 1 + 0.2316419F * fabsf(x));
  const float series =
      t * (0.319381530F +
           t * (-0.356563782F + t * (1.781477937F + t * (-1.821255978F + t * 1.330274429F))));
  const float tail = 0.398942280F * quick_exp(-0.5F * x * x) * series;
  return x * (x < 0 ? tail : 1 - tail);
}

/// (1 + tanh(y)) / 2 is the sigmoid of 2y.
NYBBLE_HD float gelu_tanh(float x) {
  return times_sigmoid(x, x * (1.59576912F + 0.07135482F * x * x));
}

/// Calls `apply` with the function that `activation` names, unless it is the identity.
template <class Apply>
NYBBLE_HD void with_activation(Activation activation, const Apply& apply) {
  switch (activation) {
    case Activation::kIdentity: return;
    case Activation::kRelu: return apply([](float x) { return relu(x); });
    case Activation::kSilu: return apply([](float x) { return times_sigmoid(x, x); });
    case Activation::kGelu: return apply([](float x) { return gelu(x); });
    case Activation::kGeluTanh: return apply([](float x) { return gelu_tanh(x); });
  }
}

}  // namespace nybble::gemm
