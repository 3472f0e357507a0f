#pragma once

#if NYBBLE_WITH_CUDA
#include <nvtx3/nvtx3.hpp>
#endif

namespace nybble {

/// Names the rest of a scope for NVIDIA's profilers.
#if NYBBLE_WITH_CUDA
using ProfileRange = nvtx3::scoped_range;
#else
struct ProfileRange {
  explicit ProfileRange(const char* /*name*/) {}
};
#endif

}  // namespace nybble
