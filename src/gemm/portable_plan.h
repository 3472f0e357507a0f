// How the portable kernel (portable_kernel.cuh) divides a problem. Planning makes no CUDA call.
#pragma once

#include <optional>
#include <ostream>

#include "gemm/problem.h"
#include "gemm/teams.h"
#include "runtime/gpu.h"

namespace nybble::gemm {

inline constexpr int kPortableStages = 3;

struct PortablePlan {
  static constexpr int kWideTokens = 64;
  static constexpr int kWideTokenTiles = kWideTokens / kMmaTokens;
  static constexpr int kWideWarpTiles = 2;

  Teams teams;

  int tokens = 0;      ///< In a patch.
  int patch_rows = 0;  ///< Patches along n.
  EvenSplit patch_tiles;
  int blocks = 0;  ///< Each takes patch after patch.

  // Shared memory is [stage][team]. Each holds one chunk: x, codes, then params.
  Slabs slabs;
  int codes_offset = 0;
  int params_offset = 0;
  int team_bytes = 0;

  float cost = 0;  ///< In clocks, roughly.

  bool is_wide() const { return tokens > kTeamedTokens; }
  int shared_bytes() const { return kPortableStages * teams.count * team_bytes; }
  void print(std::ostream& stream) const;
};

/// The plan with teams of this many warps, if it fits. With 8 it always does.
std::optional<PortablePlan> make_portable_plan(int team_warps, const Layout& layout, int64_t m,
                                               const GpuInfo& gpu);

/// The plan with wide patches.
std::optional<PortablePlan> make_wide_plan(const Layout& layout, int64_t m, const GpuInfo& gpu);

}  // namespace nybble::gemm
