#include "gemm/batch_plan.h"

#include <algorithm>

namespace nybble::gemm {
namespace {

constexpr int kMaxSlots = 8;

float estimate_cost(const BatchPlan& plan, const Layout& layout, int64_t patches) {
  const auto [tokens, warp_tiles, split_k] = plan.choice;
  const auto real = [](auto value) { return static_cast<float>(value); };
  const float waves = real(ceil_div<int64_t>(patches, plan.clusters));
  const float chunk_clocks = real(16 * warp_tiles * std::max(tokens / 2, 36) + 100);
  const float multiply = real(plan.block_chunks[0].count) * chunk_clocks / 1750;
  const float finish =
      real(tokens * warp_tiles) * (split_k > 1 ? 0.01F : 0.004F) + (split_k > 1 ? 0.7F : 0);
  const float stream = real(layout.codes_at(layout.chunks, 0)) / 3.2e6F;
  return 2.5F + std::max(stream, waves * multiply) + waves * finish;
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
  const int staging_bytes = kBatchWarps * (split_k > 1 ? tokens : kStagedTokens / warp_tiles) *
                            staged_token_bytes(warp_tiles);
  const int data_bytes =
      2 * tokens * kSlabRowBytes + tiles * (layout.code_bytes() + layout.param_bytes());
  RingLayout& ring = plan.ring;
  plan.slabs = {tokens, kChunkSlabs};
  ring.slot_bytes = round_up(data_bytes, kSwizzleBytes);
  ring.slots = std::min(kMaxSlots,
                        (budget - ring.data - (split_k > 1 ? 0 : staging_bytes)) / ring.slot_bytes);
  plan.staging_offset = split_k > 1 ? ring.data : ring.end();
  plan.shared_bytes = std::max(ring.end(), plan.staging_offset + staging_bytes);
  plan.cost = estimate_cost(plan, layout, patches);
  return plan;
}

void BatchPlan::print(std::ostream& stream) const {
  stream << "batch clusters=" << clusters << " split_k=" << choice.split_k
         << " tokens=" << choice.tokens << " rows=" << kBatchWarps * choice.warp_tiles * kTileRows
         << " slots=" << ring.slots;
}

}  // namespace nybble::gemm
