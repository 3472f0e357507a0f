// How the strip kernel (strip_kernel.cuh) divides a problem. Planning makes no CUDA call.
#pragma once

#include <ostream>

#include "device/slabs.h"
#include "gemm/problem.h"
#include "runtime/gpu.h"

namespace nybble::gemm {

struct StripPlan {
  static constexpr int kRows = 32;
  static constexpr int kTokens = 16;
  static constexpr int kMaxWarps = 8;
  static constexpr int kStages = 3;

  // Each warp has its stages, then its sums. A stage is a slab of the weight, then one of x.
  static constexpr int kStageBytes = (kRows + kTokens) * kSlabRowBytes;
  static constexpr int kWarpBytes = kStages * kStageBytes + kRows * kTokens * 4;

  int blocks = 0;
  int warps = 0;
  int token_ranges = 0;
  int64_t patches = 0;
  int steps = 0;  ///< That each warp takes in a patch.
  bool overlaps = false;
  float cost = 0;  ///< Roughly microseconds.

  int shared_bytes() const { return warps * kWarpBytes; }
  void print(std::ostream& stream) const;
};

StripPlan make_strip_plan(const WeightForm& weight, int64_t m, const GpuInfo& gpu);

}  // namespace nybble::gemm
