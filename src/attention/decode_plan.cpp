#include "attention/decode_plan.h"

#include <algorithm>
#include <bit>

namespace nybble::attn {
namespace {

// Measured on an H100. A longer ring makes the memory slower.
constexpr int kRingBytes = 64 << 10;
constexpr int kPrefetchBytes = 32 << 10;

// Returns whether it fits.
bool lay_out(DecodePlan& plan, const Problem& problem, DecodeSizes sizes, int piece_slots,
             int fewest_slots, int budget) {
  const int slab_bytes = sizes.tile_keys() * kSlabRowBytes;
  const int q_bytes = plan.row_warps * sizes.q_bytes();
  plan.v_offset = problem.v_is_k ? 0 : sizes.k_slabs() * slab_bytes;

  // A piece's last slot also takes the warps' sums.
  plan.tiles = {.slot_bytes = std::max(plan.v_offset + sizes.k_slabs() * slab_bytes,
                                       kDecodeWarps * sizes.sum_bytes())};
  for (plan.tiles.slots = std::max(2, kRingBytes / plan.tiles.slot_bytes);
       plan.tiles.slots >= fewest_slots; --plan.tiles.slots) {
    plan.pieces = plan.tiles.next(piece_slots, q_bytes);
    plan.q_offset = plan.pieces.end();
    plan.scales_offset = plan.q_offset + (sizes.value_bytes == 1 ? q_bytes : 0);
    plan.totals_offset = plan.scales_offset + (sizes.value_bytes == 1 ? 4 * kMaxUnitRows : 0);
    // If all warps meet to trade scores, none can still be reading the totals.
    const bool overlaps = sizes.col_warps() == kDecodeWarps;
    plan.trades_offset = plan.totals_offset + (overlaps ? 0 : 16 * kDecodeWarps * kWarpRows);
    plan.shared_bytes = plan.trades_offset + sizes.trade_bytes();
    if (plan.shared_bytes <= budget) return true;
  }
  return false;
}

}  // namespace

DecodePlan make_decode_plan(const Problem& problem, const GpuInfo& gpu, int most_rows,
                            bool may_split) {
  const auto sizes = DecodeSizes::of(problem.d, size_of(problem.kv_dtype));
  const int rows = std::clamp(most_rows < INT_MAX ? problem.group.value() : problem.typical_rows(),
                              1, most_rows);
  const int spare_warps = kDecodeWarps / sizes.col_warps();
  DecodePlan plan;
  plan.row_warps =
      std::min(spare_warps, static_cast<int>(std::bit_ceil<unsigned>(ceil_div(rows, kWarpRows))));
  plan.key_shift = std::countr_zero(static_cast<unsigned>(spare_warps / plan.row_warps));

  // Two blocks an SM hide each other's steps from piece to piece. A third must not fit.
  const int half = gpu.shared_bytes_per_sm / 2 - 3 * kReservedSharedBytes;
  const int whole = gpu.shared_bytes_per_sm - kReservedSharedBytes;
  const auto fits = [&](int budget) {
    return lay_out(plan, problem, sizes, 2, 2, budget) ||
           lay_out(plan, problem, sizes, 1, 2, budget);
  };
  const bool doubles = fits(half) && plan.tiles.slots * plan.tiles.slot_bytes <= kRingBytes;
  if (!doubles && !fits(whole)) lay_out(plan, problem, sizes, 1, 1, whole);
  plan.shared_bytes = std::max(plan.shared_bytes, gpu.shared_bytes_per_sm / (doubles ? 3 : 2));

  plan.shares = Shares::of(problem, doubles ? 2 * gpu.sms : gpu.sms, plan.row_warps * kWarpRows,
                           sizes.tile_keys(), most_rows, may_split);
  plan.reads_once = rows <= plan.row_warps * kWarpRows;
  if (gpu.backend == Backend::kHopper)
    plan.prefetched_tiles = ceil_div(kPrefetchBytes, plan.tiles.slot_bytes);
  return plan;
}

}  // namespace nybble::attn
