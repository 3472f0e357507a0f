#include "gemm/plan.h"

#include "gpus.h"
#include "runtime/check.h"
#include "support.h"

namespace nybble::test {
namespace {

// What each kernel takes for granted.
void check_plan(const gemm::DecodePlan& plan, const Layout& layout, const GpuInfo& gpu) {
  const auto [split_k, team_warps, norms] = plan.choice;
  const Range last_tiles = plan.cluster_tiles[plan.clusters - 1];
  const Range last_chunks = plan.block_chunks[split_k - 1];
  const int chunks = plan.block_chunks[0].count;
  EXPECT_EQ(last_tiles.first + last_tiles.count, layout.tiles);
  EXPECT_EQ(last_chunks.first + last_chunks.count, layout.chunks);
  EXPECT_GE(last_chunks.count, 1);
  EXPECT_TRUE(!gpu.is_capped || plan.clusters * split_k <= gpu.sms);
  EXPECT_LE(plan.cluster_tiles[0].count, team_warps * gemm::kMaxWarpTiles);
  EXPECT_LE(2 * (plan.shared_bytes() + kReservedSharedBytes), gpu.shared_bytes_per_sm);

  const int teams = plan.teams.count;
  const int x_chunks = plan.x.slots * plan.x_chunks;
  EXPECT_GE(plan.weights.slots, teams);
  EXPECT_TRUE(plan.weights.slots >= chunks || plan.weights.slots % teams == 0);
  EXPECT_TRUE(x_chunks >= chunks || x_chunks % teams == 0);
  EXPECT_EQ(teams % plan.feeders, 0);
  EXPECT_GE(plan.slots_in_flight, plan.feeders);
  EXPECT_EQ((plan.x.data | (norms ? plan.weights.data : plan.x.slot_bytes)) % kSwizzleBytes, 0);
  EXPECT_TRUE(!norms || x_chunks >= chunks);
  EXPECT_TRUE(plan.later_chunks == 0 || plan.weights.slots + plan.later_chunks <= chunks);
  EXPECT_EQ((plan.weights.data | plan.weights.slot_bytes) % kCopyAlignment, 0);
  EXPECT_LE(plan.inbox.barriers + RingLayout::kBarrierBytes, kBarrierAreaBytes);
}

void check_plan(const gemm::PortablePlan& plan, const Layout& layout, const GpuInfo& gpu) {
  const Range last = plan.patch_tiles[plan.patch_rows - 1];
  EXPECT_EQ(last.first + last.count, layout.tiles);
  EXPECT_GE(last.count, 1);
  EXPECT_LE(plan.patch_tiles[0].count,
            plan.teams.warps *
                (plan.is_wide() ? gemm::PortablePlan::kWideWarpTiles : gemm::kMaxWarpTiles));
  const int tiles = round_up(plan.patch_tiles[0].count, plan.is_wide() ? 2 : 1);
  EXPECT_LE(plan.params_offset + tiles * layout.param_bytes(), plan.team_bytes);
  EXPECT_LE(tiles * plan.tokens * kTileRows * 4, plan.shared_bytes());
  EXPECT_GE(plan.blocks, 1);
  EXPECT_LE(plan.blocks, gpu.sms);
  EXPECT_LE(plan.shared_bytes() + kReservedSharedBytes, gpu.shared_bytes_per_sm);
}

void check_plan(const gemm::BatchPlan& plan, const Layout& layout, const GpuInfo& gpu) {
  const auto [patch, split_k, helpers, sharing] = plan.choice;
  const gemm::LastWave& last = plan.last_wave;
  EXPECT_GE(plan.patch_rows * patch.tiles() * (sharing == gemm::Sharing::kX ? 2 : 1), layout.tiles);
  EXPECT_TRUE(split_k == 1 || sharing == gemm::Sharing::kNone);
  EXPECT_TRUE(patch.crews == 1 || (split_k == 1 && helpers == 0));
  EXPECT_LE(plan.inboxes.next(0, 0).barriers, plan.scales.data);
  EXPECT_EQ(plan.staging % kSwizzleBytes, 0);
  EXPECT_EQ(plan.whole_patches + last.owners, int64_t{plan.patch_rows} * plan.token_ranges);
  EXPECT_LE(last.places(), plan.clusters);
  EXPECT_GE(last.helpers * last.share, last.owners * last.tail);
  EXPECT_LT(last.tail, layout.chunks);
  EXPECT_TRUE(last.owners == 0 || (split_k == 1 && plan.whole_patches % plan.clusters == 0));
  EXPECT_GE(plan.block_chunks[split_k - 1].count, 1);
  EXPECT_GE(plan.clusters, 1);
  EXPECT_LE(plan.clusters * plan.choice.cluster(), gpu.sms);
  EXPECT_GE(plan.ring.slots, 2);
  EXPECT_EQ((plan.ring.data | plan.ring.slot_bytes) % kSwizzleBytes, 0);
  EXPECT_LE(plan.shared_bytes + kReservedSharedBytes, gpu.shared_bytes_per_sm);
}

void check_plan(const gemm::StripPlan& plan, const Layout& /*layout*/, const GpuInfo& gpu) {
  EXPECT_GE(plan.blocks, 1);
  EXPECT_LE(plan.blocks, gpu.sms);
  EXPECT_GE(plan.warps * 32 * gemm::Epilogue::kWidth, plan.kRows * plan.kTokens);
  EXPECT_LE(plan.shared_bytes() + kReservedSharedBytes, gpu.shared_bytes_per_sm);
}

void check_plan(const gemm::BlasPlan& /*plan*/, const Layout& layout, const GpuInfo& gpu) {
  EXPECT_TRUE(layout.is_dense() && !gpu.is_capped);
}

std::vector<gemm::WeightForm> all_forms(int64_t n, int64_t k) {
  std::vector<gemm::WeightForm> forms;
  for (const WeightSpec& spec : all_formats(n, k)) forms.push_back(gemm::WeightForm::of(spec));
  for (const WeightSpec& spec : byte_formats(n, k)) forms.push_back(gemm::WeightForm::of(spec));
  for (const int bits : {16, 32}) {
    for (const bool is_direct : {false, true})
      forms.push_back({Layout::dense(n, k, bits), forms[0].n, forms[0].k, is_direct, true});
  }
  return forms;
}

TEST(Plan, EveryProblemHasPlansThatTheKernelsCanRun) {
  std::mt19937 random(1);
  const auto extent = [&](int bits) {
    return static_cast<int64_t>(1 + random() % (2U << random() % bits));
  };
  for (int trial = 0; trial < 500; ++trial) {
    const GpuInfo gpu = gemm::capped(trial % 3 == 0 ? kAda : kH100,
                                     trial % 2 * static_cast<int>(1 + random() % 132));
    for (const gemm::WeightForm& form : all_forms(extent(24), extent(24))) {
      const int64_t m = extent(random() % 2 == 0 ? 5 : 30);
      const auto plans = gemm::all_plans(form, m, gpu);
      ASSERT_EQ(concat(plans.at(0)), concat(gemm::best_plan(form, m, gpu, INT64_MAX)));
      ASSERT_EQ(gemm::needed_bytes(gemm::best_plan(form, m, gpu, 0)), 0);
      if (const auto plan = gemm::best_norming_plan(form, m, gpu))
        check_plan(*plan, form.layout, gpu);
      for (const gemm::Plan& plan : plans) {
        std::visit([&](const auto& chosen) { check_plan(chosen, form.layout, gpu); }, plan);
        EXPECT_LE(gemm::needed_bytes(plan), gemm::most_needed_bytes(form, m, gpu));
        ASSERT_FALSE(HasFailure()) << form.n << " x " << form.k << ", m " << m << ", " << plan;
      }
    }
  }
}

gemm::DecodePlan decode_plan(const WeightSpec& spec, int m) {
  return std::get<gemm::DecodePlan>(gemm::best_plan(gemm::WeightForm::of(spec), m, kH100, 0));
}

TEST(Plan, SplitsKWhereEveryBlockReadingAllOfXWouldDominate) {
  EXPECT_EQ(decode_plan({.n = 4096, .k = 14336}, 16).choice.split_k, 2);
}

TEST(Plan, GivesEverySmOneBlock) {
  const gemm::DecodePlan plan = decode_plan({.n = 28672, .k = 4096}, 8);
  EXPECT_EQ(plan.clusters * plan.choice.split_k, kH100.sms);
}

}  // namespace
}  // namespace nybble::test
