#include "gemm/batch_plan.h"

#include <algorithm>
#include <cmath>

namespace nybble::gemm {
namespace {

constexpr int kMaxSlots = 8;

// Fitted to timings on an H100.
float estimate_cost(const BatchPlan& plan, const Layout& layout, int64_t patches,
                    const GpuInfo& gpu) {
  const auto [tokens, warp_tiles, split_k] = plan.choice;
  const auto real = [](auto value) { return static_cast<float>(value); };
  const float waves = real(ceil_div<int64_t>(patches, plan.clusters));

  // A chunk takes the longer of its products and its decoding, and more where they are close.
  constexpr float kDecodeClocks = 600;
  const float product_clocks = real(8 * tokens);
  const float tile_clocks =
      std::sqrt(std::hypot(product_clocks * product_clocks, kDecodeClocks * kDecodeClocks));
  // The GPU slows its clock as more tensor cores draw power.
  const float clocks_per_us =
      kClocksPerUs - 320 * real(patches * split_k) / waves / real(gpu.clusters[1]);
  const float multiply = waves * real(plan.block_chunks[0].count) *
                         (real(warp_tiles) * tile_clocks + 20) / clocks_per_us;
  const float stream = real(layout.codes_at(layout.chunks, 0)) / kMemoryBytesPerUs;
  const float sums = real(tokens * warp_tiles);
  const float finish = split_k > 1 ? 0.025F * sums + 0.35F + 0.08F * real(split_k) : 0.0125F * sums;
  return 1.3F + std::max(stream, multiply) + 0.1F * std::min(stream, multiply) + waves * finish;
}

}  // namespace

std::optional<BatchPlan> make_batch_plan(BatchChoice choice, const Layout& layout, int64_t m,
                                         const GpuInfo& gpu) {
  const auto [tokens, warp_tiles, split_k] = choice;
  const int tiles = kBatchWarps * warp_tiles;
  BatchPlan plan;
  plan.choice = choice;
  plan.patch_rows = ceil_div(layout.tiles, tiles);
  const int64_t patches = plan.patch_rows * ceil_div<int64_t>(m, tokens);
  if (split_k > 1 && (patches > gpu.clusters[split_k] || split_k > layout.chunks))
    return std::nullopt;
  plan.clusters = static_cast<int>(std::min<int64_t>(patches, gpu.clusters[split_k]));
  plan.block_chunks = EvenSplit::of(layout.chunks, split_k);

  const int budget = gpu.shared_bytes_per_sm - kReservedSharedBytes;
  const int data_bytes =
      2 * tokens * kSlabRowBytes + tiles * (layout.code_bytes() + layout.param_bytes());
  RingLayout& ring = plan.ring;
  plan.slabs = {tokens, kChunkSlabs};
  ring.slot_bytes = round_up(data_bytes, kSwizzleBytes);
  ring.slots = std::min(kMaxSlots, (budget - ring.data) / ring.slot_bytes);
  plan.inboxes = ring.next(split_k > 1 ? kBatchWarps : 0,
                           round_up(tokens / kMmaTokens, split_k) * warp_tiles * kFragmentBytes);
  plan.inboxes.data = ring.data;
  plan.shared_bytes = std::max(ring.end(), plan.inboxes.end());
  plan.cost = estimate_cost(plan, layout, patches, gpu);
  return plan;
}

void BatchPlan::print(std::ostream& stream) const {
  stream << "batch clusters=" << clusters << " split_k=" << choice.split_k
         << " tokens=" << choice.tokens << " rows=" << kBatchWarps * choice.warp_tiles * kTileRows
         << " slots=" << ring.slots;
}

}  // namespace nybble::gemm
