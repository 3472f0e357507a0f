// The argument of a Hopper kernel.
#pragma once

#include "gemm/batch_plan.h"
#include "gemm/decode_plan.h"
#include "runtime/tensor_map.h"

namespace nybble::gemm {

template <class Plan>
struct Params {
  Problem problem;
  Plan plan;
  bool x_mapped = false;  ///< Whether x has `x_map`. If not, the kernel gathers it.
  CUtensorMap x_map{};
};

// These pick a kernel's instance. Each kernel and dtype is compiled in a file of its own.
template <class T>
void launch_instance(const Params<DecodePlan>& params, Device device, Stream stream);
template <class T>
void launch_instance(const Params<BatchPlan>& params, Device device, Stream stream);

}  // namespace nybble::gemm
