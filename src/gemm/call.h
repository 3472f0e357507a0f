// Runs a validated problem on its device.
#pragma once

#include <span>

#include "gemm/problem.h"

namespace nybble::gemm {

/// Checks the tuning. `workspace` has been checked.
void run(const Problem& problem, const LinearTuning& tuning, std::span<char> workspace,
         Stream stream);

/// Runs the problem on the norm of its x, if one kernel can do both. Returns whether it has.
bool run_with_norm(const Problem& problem, const InputNorm& norm, const LinearTuning& tuning,
                   Stream stream);

/// The workspace in which all of x is gathered or quantized at once, if it is.
int64_t staging_bytes(const Problem& problem);

/// The most workspace that `run` uses.
int64_t workspace_bytes(const Problem& problem);

/// Describes the plans for `m` tokens, the chosen one first.
std::vector<std::string> describe_plans(const WeightOperand& weight, int64_t m, int max_sms);

}  // namespace nybble::gemm
