// Activation functions in fp32, for the host and the GPU. All keep NaN.
#pragma once

#include <cmath>

#include "numbers/quick_math.h"
#include "nybble/linear.h"
#include "runtime/host_device.h"

namespace nybble::gemm {

NYBBLE_HD float relu(float x) { return at_least(x, 0); }

/// x times the sigmoid of `exponent / -log2(e)`.
NYBBLE_HD float times_sigmoid(float x, float exponent) {
  return x * quick_reciprocal(1 + quick_exp2(exponent));
}

NYBBLE_HD float silu(float x) { return times_sigmoid(x, -kLog2E * x); }

/// The normal distribution's tail comes from Abramowitz and Stegun's formula 26.2.17, which is
/// within 7.5e-8 and takes half the instructions of `erff`.
NYBBLE_HD float gelu(float x) {
  constexpr float kPeak = 0.398942280F;  // Of the density.
  const float t = quick_reciprocal(1 + 0.2316419F * fabsf(x));
  const float series =
      t *
      (kPeak * 0.319381530F +
       t * (kPeak * -0.356563782F +
            t * (kPeak * 1.781477937F + t * (kPeak * -1.821255978F + t * (kPeak * 1.330274429F)))));
  const float tail = series * quick_exp2(-0.5F * kLog2E * x * x);
  return x * (x < 0 ? tail : 1 - tail);
}

/// (1 + tanh(y)) / 2 is the sigmoid of 2y.
NYBBLE_HD float gelu_tanh(float x) {
  return times_sigmoid(x, x * (-kLog2E * 1.59576912F - kLog2E * 0.07135482F * x * x));
}

/// Calls `apply` with the function that `activation` names, unless it is the identity.
template <class Apply>
NYBBLE_HD void with_activation(Activation activation, const Apply& apply) {
  switch (activation) {
    case Activation::kIdentity: return;
    case Activation::kRelu: return apply([](float x) { return relu(x); });
    case Activation::kSilu: return apply([](float x) { return silu(x); });
    case Activation::kGelu: return apply([](float x) { return gelu(x); });
    case Activation::kGeluTanh: return apply([](float x) { return gelu_tanh(x); });
  }
}

}  // namespace nybble::gemm
