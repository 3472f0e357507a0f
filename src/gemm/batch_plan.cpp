#include "gemm/batch_plan.h"

#include <algorithm>

#include "gemm/batch_cost.h"

namespace nybble::gemm {
namespace {

constexpr int kMaxSlots = 8;

void lay_out_shared_memory(BatchPlan& plan, const Layout& layout, int budget) {
  const auto [patch, split_k, helpers, sharing] = plan.choice;
  plan.slabs = {patch.tokens, chunk_slabs(layout)};
  RingLayout& ring = plan.ring;
  if (layout.takes_bytes()) {
    // This kernel's barriers leave half of their area free, and the largest patches need it.
    plan.scales = {0, kBarrierAreaBytes / 2, patch.crews,
                   4 * (2 * patch.tiles() * kTileRows + patch.tokens)};
    ring = plan.scales.next(0, 0);
    ring.data = round_up(ring.data, kSwizzleBytes);
    if (split_k == 1) {
      plan.staging = ring.data;
      ring.data += patch.crews * patch.warps / 4 * 2 * patch.staged_bytes();
    }
  }
  ring.slot_bytes =
      round_up(plan.slabs.bytes() + patch.tiles() * (layout.code_bytes() + layout.param_bytes()),
               kSwizzleBytes);
  const auto slots_in = [&](int bytes) {
    return std::min(kMaxSlots, (bytes - ring.data) / ring.slot_bytes);
  };

  // Inboxes lie over the ring only where they would leave it too short.
  const int inboxes = split_k > 1 ? patch.warps : 0;
  const int inbox_bytes =
      round_up(patch.tokens / kMmaTokens, split_k) * patch.warp_tiles * kFragmentBytes;
  const int slots_beside = slots_in(budget - inboxes * inbox_bytes);
  const bool apart = inboxes == 0 || slots_beside >= 4;
  ring.slots = apart ? slots_beside : slots_in(budget);
  plan.handover = ring.next(1, 0);
  plan.inboxes = plan.handover.next(inboxes, inbox_bytes);
  if (!apart) plan.inboxes.data = ring.data;
  plan.shared_bytes = std::max(ring.end(), plan.inboxes.end());
}

}  // namespace

std::optional<BatchPlan> make_batch_plan(BatchChoice choice, const WeightForm& weight, int64_t m,
                                         const GpuInfo& gpu) {
  const Layout& layout = weight.layout;
  const auto [patch, split_k, helpers, sharing] = choice;
  BatchPlan plan;
  plan.choice = choice;
  plan.patch_rows = ceil_div(layout.tiles, patch.tiles());
  plan.token_ranges = static_cast<int>(ceil_div(m, patch.tokens));
  if (patch.crews > 1 && (split_k > 1 || helpers > 0)) return std::nullopt;
  if (sharing != Sharing::kNone) {
    int& halved = sharing == Sharing::kX ? plan.patch_rows : plan.token_ranges;
    if (!patch.may_pair(layout.scheme) || halved % 2 != 0 || gpu.clusters[2] == 0)
      return std::nullopt;
    halved /= 2;
  }
  const int64_t patches = int64_t{plan.patch_rows} * plan.token_ranges;
  const int wave = gpu.clusters[choice.cluster()];
  if (split_k > 1 && (patches > wave || split_k > layout.chunks)) return std::nullopt;
  plan.clusters = static_cast<int>(std::min<int64_t>(patches, wave));
  plan.whole_patches = patches;
  plan.block_chunks = EvenSplit::of(layout.chunks, split_k);

  const auto room = static_cast<float>(ceil_div<int64_t>(patches, wave) * gpu.clusters[1]);
  const BatchCost cost(plan, weight, m,
                       helpers > 0 ? 1 : static_cast<float>(patches * choice.cluster()) / room,
                       gpu);
  if (helpers > 0) {
    const int owners = static_cast<int>(patches % wave);
    const int idle = wave - owners;
    if (owners == 0 || idle <= (helpers - 1) * owners) return std::nullopt;
    plan.last_wave = cost.share_out(owners, std::min(idle, helpers * owners));
    if (plan.last_wave.owners == 0) return std::nullopt;
    plan.whole_patches -= owners;
    plan.clusters = std::max(plan.clusters, plan.last_wave.places());
  }
  lay_out_shared_memory(plan, layout, gpu.shared_bytes_per_sm - kReservedSharedBytes);
  plan.cost = cost.total();
  return plan;
}

int64_t batch_workspace_bytes(const Layout& layout, int64_t m, const GpuInfo& gpu) {
  BatchPlan largest;
  largest.last_wave.owners = gpu.sms;
  int tokens = 0;
  for (const PatchSize patch : kPatchSizes) {
    PatchSize& best = largest.choice.patch;
    if (!patch.suits(layout.scheme, layout.bits, layout.block_groups > 1)) continue;
    if (patch.tokens > tokens && tokens >= m) break;
    tokens = patch.tokens;
    if (patch.sum_bytes() >= best.sum_bytes()) best = patch;
  }
  return largest.workspace_bytes();
}

void BatchPlan::prepare() {
  const auto of = [](int value) { return Divisor(std::max(value, 1)); };
  divisors = {of(choice.cluster()), of(last_wave.tail), of(last_wave.share), of(kBand * patch_rows),
              of(token_ranges % kBand)};
}

void BatchPlan::print(std::ostream& stream) const {
  stream << "batch clusters=" << clusters << " split_k=" << choice.split_k
         << " tokens=" << choice.patch.tokens << " rows=" << choice.patch.tiles() * kTileRows
         << " slots=" << ring.slots << " helpers=" << last_wave.helpers
         << " tail=" << last_wave.tail;
  if (choice.patch.crews == 2) stream << " crews";
  if (choice.sharing != Sharing::kNone)
    stream << " share=" << (choice.sharing == Sharing::kX ? "x" : "weights");
}

}  // namespace nybble::gemm
