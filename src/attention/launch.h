// Plans a call on the GPU, and launches its kernels.
#pragma once

#include <span>

#include "attention/problem.h"

namespace nybble::attn {

void run_on_gpu(const Problem& problem, std::span<char> workspace, Stream stream);

}  // namespace nybble::attn
