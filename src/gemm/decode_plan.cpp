#include "gemm/decode_plan.h"

#include <algorithm>
#include <bit>

namespace nybble::gemm {
namespace {

// Measured on an H100. docs/architecture.md says how they shape the kernel.
constexpr float kXBytesPerUs = 26e3F;     // To one SM, while all the others load x too.
constexpr int kInFlightBytes = 24 << 10;  // An SM's share of what keeps the memory busy.
constexpr int kPrefetchBytes = 32 << 10;  // And of what it can read between two kernels.

// Up to this size a block's time is latency, to which every request in the memory's queues adds.
constexpr int kShortRunBytes = 140 << 10;

constexpr int kEarlyBytes = 64 << 10;
constexpr int kLaterBytes = 128 << 10;  // All SMs' together take a third of L2.
constexpr int kLaterBytesPerClock = 20;

constexpr int kMaxWeightSlots = 48;

// The sizes of the largest block.
struct Block {
  int tiles;
  int chunks;
  int64_t weight_bytes;
  int64_t x_bytes;
};

bool lay_out_shared_memory(DecodePlan& plan, const Block& block, const Layout& layout, int budget) {
  const int x_rounds = plan.tokens > 2 ? 2 : 3;
  const int split_k = plan.choice.split_k;
  const int teams = plan.teams.count;
  const int x_chunks = std::min(teams, kMaxXChunks);
  plan.slabs = {slab_rows(plan.tokens), x_chunks * chunk_slabs(layout)};
  plan.x_chunks = x_chunks;
  plan.x = {.barriers = RingLayout::kBarrierBytes,  // After the block's own words.
            .slots = std::min(x_rounds * teams / x_chunks, ceil_div(block.chunks, x_chunks)),
            .slot_bytes = round_up(plan.slabs.bytes(), kSwizzleBytes)};
  if (plan.choice.norms) {
    plan.x.slots = ceil_div(block.chunks, x_chunks);
    plan.x.slot_bytes = plan.slabs.bytes();
  }
  const int inbox_slots = split_k > 1 ? 1 : 0;
  const int inbox_bytes = round_up(block.tiles, split_k) * plan.token_tiles() * kFragmentBytes;

  // Every team needs a slot for its sums, and two for a stream.
  const int slot_bytes =
      round_up(block.tiles * (layout.code_bytes() + layout.param_bytes()), kCopyAlignment);
  const int room = budget - round_up(plan.x.end(), kSwizzleBytes) - inbox_slots * inbox_bytes;
  const int fit = std::min(room / slot_bytes, kMaxWeightSlots);
  const int whole = std::max(block.chunks, teams);
  if (fit < std::min(whole, 2 * teams)) return false;
  plan.weights = plan.x.next(fit >= whole ? whole : fit & -teams, slot_bytes);
  if (plan.choice.norms) {
    plan.weights.barriers = plan.x.barriers + kTeamedWarps * static_cast<int>(sizeof(float));
    plan.weights.data = round_up(plan.weights.data, kSwizzleBytes);
  }
  plan.inbox = plan.weights.next(inbox_slots, inbox_bytes);
  return true;
}

// A layer that normalizes comes just before attention or soon after it, and the memory is idle
// during both. A short run leaves some copies for its own time, so as not to slow the layer before.
// A long one goes on into L2 while it waits.
void schedule_around_attention(DecodePlan& plan, const Block& block) {
  const RingLayout& ring = plan.weights;
  if (ring.slots >= block.chunks) {
    plan.early_slots = ceil_div(kEarlyBytes, ring.slot_bytes);
    return;
  }
  plan.later_chunks = std::min(kLaterBytes / ring.slot_bytes, block.chunks - ring.slots);
  plan.later_clocks = ring.slot_bytes / kLaterBytesPerClock;
}

// Whatever else an SM reads waits behind the weights in flight, so a block that is still waiting
// for the previous kernel asks for no more than the memory needs. It starts just as that kernel
// loads its x, and a short run that must refill its ring holds back for that too.
void schedule_first_fill(DecodePlan& plan, const Block& block, const Layout& layout) {
  plan.early_slots = plan.weights.slots;
  plan.feeders = std::min(plan.teams.count, 2);
  const int turn_bytes = plan.feeders * plan.weights.slot_bytes;
  if (layout.is_dense()) {
    plan.slots_in_flight = plan.weights.slots;
    plan.prefetched_chunks =
        std::min(ceil_div(kPrefetchBytes, turn_bytes), block.chunks / plan.feeders);
    return;
  }
  plan.slots_in_flight = plan.feeders * std::max(1, (kInFlightBytes + turn_bytes / 2) / turn_bytes);
  const bool refills = plan.weights.slots < block.chunks;
  if (plan.choice.norms) {
    schedule_around_attention(plan, block);
  } else if (refills && block.weight_bytes <= kShortRunBytes && plan.tokens > 2) {
    const float x_us = static_cast<float>(block.x_bytes) / kXBytesPerUs;
    plan.delay_clocks = static_cast<int>(std::min(x_us, 2.0F) * kClocksPerUs);
  }
}

// A kernel takes as long as its bytes stream or its blocks multiply, and longer where the two fail
// to overlap: most of all when each team has few slots. The terms' weights are fitted to timings.
float estimate_cost(const DecodePlan& plan, const Block& block, const Layout& layout,
                    const GpuInfo& gpu) {
  const auto real = [](auto value) { return static_cast<float>(value); };
  const int split_k = plan.choice.split_k;
  const float waves = real(ceil_div(std::min(plan.clusters, layout.tiles) * split_k, gpu.sms));
  // Only pairs of blocks are sure to get SMs of their own. Larger clusters often double up.
  const float crowding = split_k > 2 ? 2 : 1;
  const float steps = crowding * waves * real(ceil_div(block.chunks, plan.teams.count));
  const float multiply =
      steps * real(plan.teams.step_clocks(block.tiles, plan.tokens)) / kClocksPerUs;
  const float stream = real(layout.codes_at(layout.chunks, 0)) / kMemoryBytesPerUs;
  const float stalls = plan.weights.slots < block.chunks
                           ? 2.4F * real(plan.teams.count) / real(plan.weights.slots)
                           : 0;
  const float exchange = split_k > 1 ? 0.2F : 0;
  if (layout.is_dense())
    return std::max(stream, 1.3F + multiply / 2) + 0.2F * multiply + 0.3F * stalls + exchange;
  return std::max(stream, 1.3F + multiply) + 0.55F * multiply + stalls + exchange;
}

}  // namespace

std::optional<DecodePlan> make_decode_plan(DecodeChoice choice, const Layout& layout, int64_t m,
                                           const GpuInfo& gpu) {
  if (choice.split_k > std::min(layout.chunks, gpu.sms)) return std::nullopt;
  DecodePlan plan;
  plan.choice = choice;
  plan.tokens = static_cast<int>(m);
  plan.log2_tokens = std::countr_zero(std::bit_ceil(static_cast<unsigned>(m)));
  if (choice.norms &&
      (m > kMmaTokens || layout.chunks > (kMaxNormedValues / kChunkCols >> plan.log2_tokens)))
    return std::nullopt;
  plan.log2_split_k = std::countr_zero(static_cast<unsigned>(choice.split_k));
  plan.teams = Teams::of(choice.team_warps);

  // One block for each SM. Only the widest team may take several waves of them, and it does so
  // when its tiles overflow its registers or a ring of three slots.
  const int wave = gpu.sms >> plan.log2_split_k;
  const int most_tiles = std::min(choice.team_warps * kMaxWarpTiles, 128 / layout.bits);
  const int waves = ceil_div(layout.tiles, wave * most_tiles);
  if (waves > 1 && (plan.teams.count > 1 || choice.split_k > 1 || gpu.is_capped))
    return std::nullopt;
  plan.clusters = wave * waves;
  plan.cluster_tiles = EvenSplit::of(layout.tiles, plan.clusters);
  plan.block_chunks = EvenSplit::of(layout.chunks, choice.split_k);

  const int tiles = plan.cluster_tiles[0].count;
  const int chunks = plan.block_chunks[0].count;
  const Block block{tiles, chunks, int64_t{tiles} * chunks * layout.code_bytes(),
                    int64_t{plan.tokens} * chunks * chunk_slabs(layout) * kSlabRowBytes};
  // A weight whose x is gathered by a third block is never normalized here.
  const int budget =
      choice.norms ? gpu.shared_bytes_per_sm / 2 - kReservedSharedBytes : gpu.half_sm_bytes();
  if (!lay_out_shared_memory(plan, block, layout, budget)) return std::nullopt;
  schedule_first_fill(plan, block, layout);
  plan.cost = estimate_cost(plan, block, layout, gpu);
  return plan;
}

void DecodePlan::print(std::ostream& stream) const {
  stream << "decode clusters=" << clusters << " split_k=" << choice.split_k
         << " team_warps=" << choice.team_warps << " x_slots=" << x.slots
         << " weight_slots=" << weights.slots;
}

}  // namespace nybble::gemm
