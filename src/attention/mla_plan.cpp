#include "attention/mla_plan.h"

namespace nybble::attn {

// With one warp's rows, the decode kernel keeps up with the memory, and starts sooner.
bool MlaPlan::suits(const Problem& problem, const GpuInfo& gpu) {
  return gpu.backend == Backend::kHopper && problem.d == kMlaKeySize && problem.v_is_k &&
         problem.typical_rows() > kWarpRows;
}

MlaPlan MlaPlan::of(const Problem& problem, const GpuInfo& gpu, bool may_split) {
  MlaPlan plan;
  plan.shares = Shares::of(problem, gpu.sms, kRows, kKeys, INT_MAX, may_split);
  // The sums of a part then take longer to store and merge than a tile takes to multiply.
  if (plan.shares.splits && problem.typical_rows() >= kRows) plan.shares.least_stretch = 2;
  plan.tiles = {.slots = 2 * kTileSlots, .slot_bytes = kSlabs / kTileSlots * kKeys * kSlabRowBytes};
  plan.pieces = plan.tiles.next(1, kSlabs * kRows * kSlabRowBytes);
  plan.weights = plan.pieces.next(2, kRows * 20);
  const bool pairs = problem.kv_heads == 1 && problem.group.value() % (2 * kRows) == 0 &&
                     plan.shares.team_size.value() % 2 == 0 && 2 * gpu.clusters[2] == gpu.sms;
  plan.peers = plan.weights.next(pairs ? plan.tiles.slots : 0, RingLayout::kBarrierBytes);
  plan.landings = plan.tiles;
  plan.landings.barriers = plan.peers.next(0, 0).barriers;
  plan.shared_bytes = plan.peers.end();
  plan.prefetched_tiles = 1;
  plan.reads_once = problem.typical_rows() <= (pairs ? 2 : 1) * kRows;
  return plan;
}

}  // namespace nybble::attn
