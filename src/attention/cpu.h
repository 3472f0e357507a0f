#pragma once

#include "attention/problem.h"

namespace nybble::attn {

/// Checks the lengths and pages first, and throws if one is out of range.
void run_on_cpu(const Problem& problem);

}  // namespace nybble::attn
