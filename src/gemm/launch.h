// Carries out a plan on the GPU.
#pragma once

#include "gemm/plan.h"

namespace nybble::gemm {

/// The plan may have been made for more tokens than `problem` has.
void launch(const Plan& plan, const Problem& problem, Device device, Stream stream);

/// Copies `m` tokens of x to aligned rows, in the packed weight's order and padded with zeros.
void launch_gather(const Activations& x, int64_t m, const Rows& target, const GpuInfo& gpu,
                   Device device, Stream stream);

}  // namespace nybble::gemm
