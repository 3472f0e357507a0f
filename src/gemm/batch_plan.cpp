#include "gemm/batch_plan.h"

#include <algorithm>
#include <cmath>
#include "runtime/knob.h"

namespace nybble::gemm {
namespace {

constexpr int kMaxSlots = 8;

constexpr float real(auto value) { return static_cast<float>(value); }

// What a block's steps take, in microseconds. Fitted to timings on an H100.
struct Times {
  float chunk;
  float store;
  float send;  // A whole patch's sums, within a cluster.
  float give;  // A helper's sums for one patch.
  float take;  // The same, for their owner.

  Times(PatchSize patch, const Layout& layout, float busy_share) {
    // A chunk takes the longer of its products and its decoding, and more where they are close.
    const float warpgroup_pairs = real(patch.tiles()) / 8;
    float decoding = warpgroup_pairs * (layout.bits == 4   ? 420.0F
                                        : layout.bits == 8 ? 480.0F
                                                           : 650.0F) +
                     160;
    float products = warpgroup_pairs * real(8 * patch.tokens);
    if (layout.takes_bytes())
      products /= 2, decoding = real(patch.tokens * 128 + patch.tiles() * layout.code_bytes()) / 60;
    const float clocks = std::sqrt(std::hypot(products * products, decoding * decoding));
    // The GPU slows its clock as more tensor cores draw power.
    chunk = clocks / (kClocksPerUs - 307 * busy_share * products / clocks);
    store = real(patch.sum_bytes()) / 104e3F;
    send = real(patch.sum_bytes()) / 26e3F;
    take = real(patch.sum_bytes()) / 64e3F;
    give = take + 0.2F;
  }
};

// Gives helpers so many chunks that they end just before the owners need their sums.
LastWave share_out(int owners, int helpers, int chunks, const Times& times) {
  constexpr float kSignalUs = 1.5F;
  const float per_owner = real(helpers) / real(owners);
  const float gives = helpers % owners == 0 ? 1 : 1 / per_owner + 1;
  const float spare = real(chunks) - (gives * times.give + kSignalUs) / times.chunk;
  const int share = std::max(0, static_cast<int>(std::lround(spare / (1 + per_owner))));
  const int tail = std::min(share * helpers / owners, chunks - 1);
  if (tail == 0) return {};
  return {ceil_div(tail * owners, share), owners, tail, share};
}

float estimate_cost(const BatchPlan& plan, const Layout& layout, const Times& times,
                    const GpuInfo& gpu) {
  const int split_k = plan.choice.split_k;
  const LastWave& last = plan.last_wave;
  float waves = real(ceil_div<int64_t>(plan.whole_patches, plan.clusters));
  float chunks = waves * real(plan.block_chunks[0].count);
  float finish =
      split_k > 1 ? times.send * real(split_k - 1) / real(split_k) + 0.134F * real(split_k) : 0;
  if (last.owners > 0) {
    waves += 1;
    chunks += real(layout.chunks - last.tail);
    finish =
        0.37F + real(ceil_div(last.tail, last.share) + (last.tail % last.share != 0)) * times.take;
  }
  const float multiply = chunks * times.chunk;
  // It takes about three quarters of the SMs to keep the memory busy.
  const float stream =
      real(layout.codes_at(layout.chunks, 0)) / kMemoryBytesPerUs *
      (plan.token_ranges > 1 ? 1.2F : 1) *
      std::max(1.0F, 0.7F * real(gpu.sms) / real(plan.clusters * plan.choice.cluster()));
  return 1.9F + std::max(stream, multiply) + 0.18F * std::min(stream, multiply) + finish +
         waves * times.store / real(split_k);
}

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

std::optional<BatchPlan> make_batch_plan(BatchChoice choice, const Layout& layout, int64_t m,
                                         const GpuInfo& gpu) {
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

  const float waves = real(ceil_div<int64_t>(patches, wave));
  const Times times(
      patch, layout,
      helpers > 0 ? 1 : real(patches * choice.cluster()) / waves / real(gpu.clusters[1]));
  if (helpers > 0) {
    const int owners = static_cast<int>(patches % wave);
    const int idle = wave - owners;
    if (owners == 0 || idle <= (helpers - 1) * owners) return std::nullopt;
    plan.last_wave = share_out(owners, std::min(idle, helpers * owners), layout.chunks, times);
    if (plan.last_wave.owners == 0) return std::nullopt;
    plan.whole_patches -= owners;
    plan.clusters = std::max(plan.clusters, plan.last_wave.places());
  }
  lay_out_shared_memory(plan, layout, gpu.shared_bytes_per_sm - kReservedSharedBytes);
  plan.cost = estimate_cost(plan, layout, times, gpu);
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
