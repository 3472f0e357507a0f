#include "gemm/decode_plan.h"

#include "support.h"

namespace nybble::test {
namespace {

constexpr GpuInfo kH100{.capability = 90, .sms = 132, .shared_bytes_per_sm = 233472};

// What the kernel takes for granted.
void check_plan(const gemm::DecodePlan& plan, const Layout& layout, const GpuInfo& gpu) {
  const auto [split_k, team_warps] = plan.choice;
  const Range last_tiles = plan.cluster_tiles[plan.clusters - 1];
  const Range last_chunks = plan.block_chunks[split_k - 1];
  const int chunks = plan.block_chunks[0].count;
  EXPECT_EQ(last_tiles.first + last_tiles.count, layout.tiles);
  EXPECT_EQ(last_chunks.first + last_chunks.count, layout.chunks);
  EXPECT_GE(last_chunks.count, 1);
  EXPECT_LE(plan.cluster_tiles[0].count, team_warps * gemm::kMaxWarpTiles);
  EXPECT_LE(2 * (plan.shared_bytes() + kReservedSharedBytes), gpu.shared_bytes_per_sm);

  EXPECT_GE(plan.weights.slots, plan.teams);
  EXPECT_TRUE(plan.weights.slots >= chunks || plan.weights.slots % plan.teams == 0);
  EXPECT_TRUE(plan.x.slots * plan.x_chunks >= chunks ||
              plan.x.slots * plan.x_chunks % plan.teams == 0);
  EXPECT_EQ(plan.teams % plan.feeders, 0);
  EXPECT_GE(plan.slots_in_flight, plan.feeders);
  EXPECT_EQ((plan.x.offset + RingLayout::kHeaderBytes) % 128, 0);
  EXPECT_EQ(plan.x.slot_bytes % 128, 0);
  EXPECT_EQ(plan.weights.slot_bytes % 16, 0);
}

TEST(DecodePlan, EveryProblemHasAPlanThatTheKernelCanRun) {
  std::mt19937 random(1);
  const auto extent = [&] { return static_cast<int64_t>(1 + random() % (2U << random() % 24)); };
  for (int trial = 0; trial < 1000; ++trial) {
    GpuInfo gpu = kH100;
    if (trial % 2 == 1) gpu.sms = static_cast<int>(1 + random() % 144);
    for (const WeightSpec& spec : all_formats(extent(), extent())) {
      const auto m = static_cast<int64_t>(1 + random() % 20);
      const gemm::DecodePlan plan = gemm::plan_decode(Layout::of(spec), m, gpu);
      check_plan(plan, Layout::of(spec), gpu);
      ASSERT_FALSE(HasFailure()) << describe(spec) << ", m " << m << ", " << plan;
    }
  }
}

TEST(DecodePlan, SplitsKWhereEveryBlockReadingAllOfXWouldDominate) {
  const Layout layout = Layout::of({.n = 4096, .k = 14336});
  EXPECT_EQ(gemm::plan_decode(layout, 16, kH100).choice.split_k, 2);
}

TEST(DecodePlan, GivesEverySmOneBlock) {
  const gemm::DecodePlan plan = gemm::plan_decode(Layout::of({.n = 28672, .k = 4096}), 8, kH100);
  EXPECT_EQ(plan.clusters * plan.choice.split_k, kH100.sms);
}

}  // namespace
}  // namespace nybble::test
