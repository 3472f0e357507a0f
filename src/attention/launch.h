// Plans a call on the GPU, and launches its kernels.
#pragma once

#include <span>

#include "attention/problem.h"
#include "layers/append.h"

namespace nybble::attn {

/// `append`, if there is one, comes first. Its q is the problem's.
void run_on_gpu(const Problem& problem, const layers::AppendHeads* append,
                std::span<char> workspace, Stream stream);

}  // namespace nybble::attn
