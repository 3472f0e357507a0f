#pragma once

#include "gemm/problem.h"

namespace nybble::gemm {

void run_on_cpu(const Problem& problem);
void run_dense_on_cpu(const Problem& problem);

}  // namespace nybble::gemm
