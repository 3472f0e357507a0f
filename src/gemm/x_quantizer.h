// Makes 8-bit activations in aligned rows, on every back end.
#pragma once

#include <cfloat>

#include "gemm/problem.h"

namespace nybble::gemm {

/// Divides by a scale. A product with its reciprocal would break ties, which are common in 16 bits.
class Steps {
 public:
  NYBBLE_HD explicit Steps(float scale)
      : scale_(scale), reciprocal_(1 / scale), bound_(2 * E4M3::kMax * fabsf(scale)) {}

  NYBBLE_HD float operator()(float value) const {
#ifdef __CUDA_ARCH__
    // One step of Newton's method rounds the quotient right. The bound keeps infinity out of it.
    value = bounded(value, -bound_, bound_);
    const float first = value * reciprocal_;
    return fmaf(-fmaf(first, scale_, -value), reciprocal_, first);
#else
    return value / scale_;
#endif
  }

 private:
  float scale_;
  [[maybe_unused]] float reciprocal_;
  [[maybe_unused]] float bound_;
};

/// `x` may be 8-bit already, and is then only gathered.
struct XQuantizer {
  Activations x;
  int64_t m = 0;
  Rows target;  ///< Gets `x.k` columns.
  XScale scale;
  bool finds_scales = false;  ///< Whether `scale.rows` is written, not read.

  /// The scale of a row whose largest magnitude is given. A row of zeros must not divide by 0.
  NYBBLE_HD float scale_for(float largest) const {
    const float found = largest / (target.dtype == DType::kInt8 ? Int8::kMax : E4M3::kMax);
    return found < FLT_MIN ? FLT_MIN : found;
  }

  NYBBLE_HD float given_scale(int64_t token) const { return scale.factor * scale.varying(token); }

  NYBBLE_HD uint32_t codes(const float (&steps)[4]) const {
    return target.dtype == DType::kInt8 ? Int8::quad(steps) : E4M3::quad(steps);
  }

  /// One code of the target, from a row of x.
  template <class T>
  NYBBLE_HD uint8_t code(const T* row, int col, const Steps& steps) const {
    const int source = x.source(col);
    if (source < 0) return 0;
    if constexpr (sizeof(T) == 1) {
      return row[source].bits;
    } else {
      return static_cast<uint8_t>(codes({steps(row[source].value())}));
    }
  }

  /// Calls `function.operator()<T>()` with the format of x. Int8 stands for both of 8 bits.
  template <class Function>
  void dispatch(const Function& function) const {
    size_of(x.rows.dtype) == 1 ? function.template operator()<Int8>()
                               : dispatch_float(x.rows.dtype, function);
  }

  /// `gpu` is null on the CPU.
  void run(const GpuInfo* gpu, Device device, Stream stream) const;

 private:
  void launch(const GpuInfo& gpu, Device device, Stream stream) const;
};

}  // namespace nybble::gemm
