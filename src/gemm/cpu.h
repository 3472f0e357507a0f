#pragma once

#include "gemm/problem.h"

namespace nybble::gemm {

/// x has the weight's `x_dtype`.
void run_on_cpu(const Problem& problem);

}  // namespace nybble::gemm
