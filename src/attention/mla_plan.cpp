#include "attention/mla_plan.h"

namespace nybble::attn {

bool MlaPlan::suits(const Problem& problem, const GpuInfo& gpu) {
  return gpu.backend == Backend::kHopper && problem.d == kMlaKeySize && problem.v_is_k &&
         size_of(problem.kv_dtype) == 2;
}

MlaPlan MlaPlan::of(const Problem& problem, const GpuInfo& gpu, bool may_split) {
  MlaPlan plan;
  plan.shares = Shares::of(problem, gpu.sms, kRows, kKeys, INT_MAX, may_split);
  plan.tiles = {.slots = 2 * kTileSlots, .slot_bytes = kSlabs / kTileSlots * kKeys * kSlabRowBytes};
  plan.pieces = plan.tiles.next(1, kSlabs * kRows * kSlabRowBytes);
  plan.weights = plan.pieces.next(2, kRows * 20);
  const bool pairs = problem.kv_heads == 1 && problem.group.value() % (2 * kRows) == 0 &&
                     plan.shares.team_size.value() % 2 == 0 && 2 * gpu.clusters[2] == gpu.sms;
  plan.peers = plan.weights.next(pairs ? plan.tiles.slots : 0, RingLayout::kBarrierBytes);
  plan.shared_bytes = plan.peers.end();
  plan.prefetched_tiles = 1;
  plan.reads_once = problem.typical_rows() <= (pairs ? 2 : 1) * kRows;
  return plan;
}

}  // namespace nybble::attn
