// Carries out a plan on the GPU.
#pragma once

#include "gemm/plan.h"

namespace nybble::gemm {

/// `workspace` has the plan's `needed_bytes`. It is no BlasPlan.
void launch(const Plan& plan, const Problem& problem, char* workspace, bool follows_gather,
            Stream stream);

/// Copies `m` tokens of x to aligned rows, in the packed weight's order and padded with zeros.
void launch_gather(const Activations& x, int64_t m, const Rows& target, const GpuInfo& gpu,
                   Device device, Stream stream);

}  // namespace nybble::gemm
