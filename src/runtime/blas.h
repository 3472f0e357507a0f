// cuBLASLt's matrix product. The library is loaded on first use, so nybble runs without it.
#pragma once

#include <span>

#include "nybble/tensor.h"

namespace nybble {

bool has_blas();

/// `out = x @ weight.T + bias`, summed in true fp32.
struct BlasProduct {
  TensorView x;
  TensorView weight;  ///< One of its strides is 1.
  MutableTensorView out;
  const void* bias = nullptr;
  std::span<char> workspace{};
};

/// Returns false, and does nothing, if cuBLASLt has no kernel for it. The device must be current.
bool blas_multiply(const BlasProduct& product, Stream stream);

}  // namespace nybble
