// Leaves the product of an unquantized weight to cuBLASLt. Any epilogue but a row of bias then runs
// as a second kernel, on fp32 sums in the workspace.
#pragma once

#include <optional>
#include <ostream>
#include <span>

#include "gemm/problem.h"
#include "runtime/gpu.h"

namespace nybble::gemm {

struct BlasPlan {
  static constexpr int64_t kOwnBytes = 4 << 20;  ///< Of the workspace, for cuBLASLt itself.

  float cost = 0;  ///< Roughly microseconds.

  static void print(std::ostream& stream) { stream << "cublaslt"; }
};

std::optional<BlasPlan> make_blas_plan(const WeightForm& weight, int64_t m, const GpuInfo& gpu);

/// Runs the plan from the first token on, and returns how many it finished. It stops where cuBLASLt
/// has no kernel or the workspace is too small.
int64_t run_blas(const Problem& problem, std::span<char> workspace, Stream stream);

}  // namespace nybble::gemm
