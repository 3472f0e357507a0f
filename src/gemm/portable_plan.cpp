#include "gemm/portable_plan.h"

#include <algorithm>

namespace nybble::gemm {

std::optional<PortablePlan> make_portable_plan(int team_warps, const Layout& layout, int64_t m,
                                               const GpuInfo& gpu) {
  PortablePlan plan;
  plan.teams = Teams::of(team_warps);
  plan.tokens = static_cast<int>(std::min<int64_t>(m, kTeamedTokens));
  plan.slabs = {slab_rows(plan.tokens), chunk_slabs(layout)};
  plan.codes_offset = plan.slabs.bytes();

  const int room =
      (gpu.shared_bytes_per_sm - kReservedSharedBytes) / (kPortableStages * plan.teams.count);
  const int tile_bytes = layout.code_bytes() + layout.param_bytes();
  const int most_tiles = std::min(team_warps * kMaxWarpTiles,
                                  (room - room % kSlabRowBytes - plan.codes_offset) / tile_bytes);
  if (most_tiles < 1) return std::nullopt;

  // The fewest patches that fit, then as many more as the same number of waves has room for.
  const int64_t token_ranges = ceil_div(m, kTeamedTokens);
  const int64_t waves = ceil_div(ceil_div(layout.tiles, most_tiles) * token_ranges, gpu.sms);
  plan.patch_rows =
      static_cast<int>(std::min<int64_t>(layout.tiles, waves * gpu.sms / token_ranges));
  plan.patch_tiles = EvenSplit::of(layout.tiles, plan.patch_rows);
  plan.blocks = static_cast<int>(std::min<int64_t>(gpu.sms, plan.patch_rows * token_ranges));

  const int tiles = plan.patch_tiles[0].count;
  plan.params_offset = plan.codes_offset + tiles * layout.code_bytes();
  plan.team_bytes = round_up(plan.codes_offset + tiles * tile_bytes, kSlabRowBytes);

  constexpr int kBytesPerClock = 32;   // From L2 to one SM.
  constexpr int kCopyingClocks = 800;  // To issue a step's copies.
  constexpr int kPatchClocks = 3000;   // To fill the pipeline, and to add up the sums.
  const int step = std::max(plan.teams.step_clocks(tiles, plan.tokens) + kCopyingClocks,
                            plan.teams.count * plan.team_bytes / kBytesPerClock);
  plan.cost =
      static_cast<float>(waves) *
      (static_cast<float>(ceil_div(layout.chunks, plan.teams.count)) * static_cast<float>(step) +
       kPatchClocks);
  return plan;
}

void PortablePlan::print(std::ostream& stream) const {
  stream << "portable blocks=" << blocks << " team_warps=" << teams.warps
         << " rows=" << patch_tiles[0].count * kTileRows;
}

}  // namespace nybble::gemm
