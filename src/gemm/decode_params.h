// The argument of the decode kernel.
#pragma once

#include "gemm/decode_plan.h"
#include "runtime/tensor_map.h"

namespace nybble::gemm {

struct DecodeParams {
  Problem problem;
  DecodePlan plan;
  bool x_mapped = false;  ///< Whether x is aligned well enough to have `x_map`.
  CUtensorMap x_map{};
};

template <class T>
void launch_decode_as(const DecodeParams& params, Device device, Stream stream);

}  // namespace nybble::gemm
