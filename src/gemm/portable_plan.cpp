#include "gemm/portable_plan.h"

#include <algorithm>

namespace nybble::gemm {

namespace {

std::optional<PortablePlan> make_plan(int team_warps, int tokens, const Layout& layout, int64_t m,
                                      const GpuInfo& gpu) {
  PortablePlan plan;
  plan.teams = Teams::of(team_warps);
  plan.tokens = tokens;
  plan.slabs = {plan.is_wide() ? tokens : slab_rows(tokens), chunk_slabs(layout)};
  plan.codes_offset = plan.slabs.bytes();

  // In a wide patch a warp reads all of its tiles, even one that does not exist.
  const int warp_tiles = plan.is_wide() ? PortablePlan::kWideWarpTiles : kMaxWarpTiles;
  const int tile_step = plan.is_wide() ? warp_tiles : 1;
  const int room =
      (gpu.shared_bytes_per_sm - kReservedSharedBytes) / (kPortableStages * plan.teams.count);
  const int tile_bytes = layout.code_bytes() + layout.param_bytes();
  const int most_tiles =
      std::min(team_warps * warp_tiles, (room - room % kSlabRowBytes - plan.codes_offset) /
                                            tile_bytes / tile_step * tile_step);
  if (most_tiles < 1) return std::nullopt;

  // The fewest patches that fit, then as many more as the same number of waves has room for.
  const int64_t token_ranges = ceil_div(m, tokens);
  const int64_t waves = ceil_div(ceil_div(layout.tiles, most_tiles) * token_ranges, gpu.sms);
  plan.patch_rows =
      static_cast<int>(std::min<int64_t>(layout.tiles, waves * gpu.sms / token_ranges));
  plan.patch_tiles = EvenSplit::of(layout.tiles, plan.patch_rows);
  plan.blocks = static_cast<int>(std::min<int64_t>(gpu.sms, plan.patch_rows * token_ranges));

  const int tiles = round_up(plan.patch_tiles[0].count, tile_step);
  plan.params_offset = plan.codes_offset + tiles * layout.code_bytes();
  plan.team_bytes = round_up(plan.codes_offset + tiles * tile_bytes, kSlabRowBytes);

  constexpr int kBytesPerClock = 32;   // From L2 to one SM.
  constexpr int kCopyingClocks = 800;  // To issue a step's copies.
  constexpr int kPatchClocks = 3000;   // To fill the pipeline, and to add up the sums.
  const int products =
      plan.is_wide() ? (tiles > 8 ? 1600 : 1000) : plan.teams.step_clocks(tiles, tokens);
  const int step =
      std::max(products + kCopyingClocks, plan.teams.count * plan.team_bytes / kBytesPerClock);
  plan.cost =
      static_cast<float>(waves) *
      (static_cast<float>(ceil_div(layout.chunks, plan.teams.count)) * static_cast<float>(step) +
       kPatchClocks);
  return plan;
}

}  // namespace

std::optional<PortablePlan> make_portable_plan(int team_warps, const Layout& layout, int64_t m,
                                               const GpuInfo& gpu) {
  const auto tokens = static_cast<int>(std::min<int64_t>(m, kTeamedTokens));
  return make_plan(team_warps, tokens, layout, m, gpu);
}

std::optional<PortablePlan> make_wide_plan(const Layout& layout, int64_t m, const GpuInfo& gpu) {
  if (m <= kTeamedTokens) return std::nullopt;
  return make_plan(kTeamedWarps, PortablePlan::kWideTokens, layout, m, gpu);
}

void PortablePlan::print(std::ostream& stream) const {
  stream << "portable blocks=" << blocks << " team_warps=" << teams.warps << " tokens=" << tokens
         << " rows=" << patch_tiles[0].count * kTileRows;
}

}  // namespace nybble::gemm
