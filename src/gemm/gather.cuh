// Reads x element by element, for rows that are not aligned or a weight that is reordered.
#pragma once

#include "gemm/problem.h"

namespace nybble::gemm {

/// Two adjacent packed columns, whose sources are looked up once for all tokens.
class ColumnGather {
 public:
  /// Reads only the weight, so it may come before the wait for the previous kernel.
  __device__ ColumnGather(const Activations& x, int first_col)
      : x_(x), low_(x.source(first_col)), high_(x.source(first_col + 1)) {}

  __device__ uint32_t operator()(int64_t token) const {
    return x_.at(token, low_) | uint32_t{x_.at(token, high_)} << 16;
  }

 private:
  const Activations& x_;
  int low_;
  int high_;
};

}  // namespace nybble::gemm
