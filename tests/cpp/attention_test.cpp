// What Python cannot reach: the workspace, and plans for GPUs that are not here.
#include <cmath>

#include "attention/decode_plan.h"
#include "attention/mla_plan.h"
#include "attention/prefill_plan.h"
#include "gpus.h"
#include "numbers/narrow.h"
#include "support.h"

namespace nybble::test {
namespace {

using Attention = DeviceTest;
NYBBLE_TEST_ON_DEVICES(Attention);

struct Sizes {
  int q_len;
  int kv_len;
  int heads;
  int d;
  DType kv_dtype;
};

// One sequence with one KV head, whose values are the first columns of its keys.
class RandomAttention {
 public:
  RandomAttention(Device device, Sizes sizes, std::mt19937& random)
      : device_(device), sizes_(sizes) {
    std::normal_distribution<float> normal;
    for (Float16& value : q_) value = Float16::from(normal(random));
    for (size_t i = 0; i < narrow_k_.size(); ++i) {
      narrow_k_[i] = E4M3::from(normal(random));
      k_[i] = Float16::from(narrow_k_[i].value());
    }
  }

  testing::AssertionResult is_right(bool has_workspace) const {
    const auto [q_len, kv_len, heads, d, kv_dtype] = sizes_;
    const Buffer q(device_, q_);
    const Buffer k = kv_dtype == DType::kFloat16 ? Buffer(device_, k_) : Buffer(device_, narrow_k_);
    const Buffer out(device_, std::vector<float>(static_cast<size_t>(q_len) * heads * dv(), NAN));
    const auto keys = TensorView::contiguous(k.as<void>(), kv_dtype, device_, {1, kv_len, 1, d});
    TensorView values = keys;
    values.shape[3] = dv();
    const Buffer dirty(
        device_, std::vector<uint8_t>(has_workspace ? attention_workspace_bytes(values) : 0, 0xff));
    attention(TensorView::contiguous(q.as<void>(), DType::kFloat16, device_, {1, q_len, heads, d}),
              keys, values,
              MutableTensorView::contiguous(out.as<void>(), DType::kFloat32, device_,
                                            {1, q_len, heads, dv()}),
              {.mask = {.causal = true}, .workspace = dirty.bytes()});

    const std::vector<float> results = out.read<float>();
    for (int row = 0; row < q_len * heads; ++row) {
      const std::vector<double> expected = answer(row, kv_len - q_len + row / heads + 1);
      for (int col = 0; col < dv(); ++col) {
        const float result = results[row * dv() + col];
        if (!(std::abs(result - expected[col]) < 1e-3))
          return testing::AssertionFailure()
                 << row << ", " << col << " is " << result << ", not " << expected[col];
      }
    }
    return testing::AssertionSuccess();
  }

 private:
  int dv() const { return std::min(sizes_.d, attn::kMlaValueSize); }

  std::vector<double> answer(int row, int keys) const {
    const int d = sizes_.d;
    std::vector<double> sums(dv());
    double total = 0;
    for (int key = 0; key < keys; ++key) {
      double score = 0;
      for (int col = 0; col < d; ++col)
        score += double{q_[row * d + col].value()} * k_[key * d + col].value();
      const double weight = std::exp(score / std::sqrt(d));
      total += weight;
      for (int col = 0; col < dv(); ++col) sums[col] += weight * k_[key * d + col].value();
    }
    for (double& sum : sums) sum /= total;
    return sums;
  }

  Device device_;
  Sizes sizes_;
  std::vector<Float16> q_ =
      std::vector<Float16>(static_cast<size_t>(sizes_.q_len) * sizes_.heads * sizes_.d);
  std::vector<Float16> k_ = std::vector<Float16>(static_cast<size_t>(sizes_.kv_len) * sizes_.d);
  std::vector<E4M3> narrow_k_ = std::vector<E4M3>(k_.size());
};

TEST_P(Attention, IsRightWithADirtyWorkspaceOrNone) {
  std::mt19937 random(1);
  for (const int d : {64, 128, 256, 576}) {
    for (const DType kv_dtype : {DType::kFloat16, DType::kFloat8E4M3}) {
      for (const int q_len : {1, 37}) {
        const RandomAttention call(GetParam(), {q_len, 700, 4, d, kv_dtype}, random);
        EXPECT_TRUE(call.is_right(true)) << d << ", " << kv_dtype << ", " << q_len;
        EXPECT_TRUE(call.is_right(false)) << d << ", " << kv_dtype << ", " << q_len;
      }
    }
  }
}

TEST(AttentionSupport, NeverThrows) {
  TensorView nonsense{.device = Device::cpu(), .rank = 9};
  EXPECT_EQ(why_attention_is_unsupported(nonsense, {}, {}, {}),
            "attention: q has 9 dimensions, but must have 4 without q_starts");
  nonsense = {.device = Device::cpu(), .rank = 4, .shape = {-1, 1, 1, 8}, .strides = {8, 8, 8, 1}};
  EXPECT_EQ(why_attention_is_unsupported(nonsense, nonsense, nonsense, {}),
            "attention: q has the negative size -1");
}

void check_shares(const attn::FeedPlan& plan, const attn::Problem& problem, const GpuInfo& gpu) {
  const attn::Shares& shares = plan.shares;
  const int blocks_per_sm = gpu.shared_bytes_per_sm / (plan.shared_bytes + kReservedSharedBytes);
  EXPECT_EQ(shares.blocks, blocks_per_sm * gpu.sms);
  EXPECT_GE(shares.teams, 1);
  EXPECT_LE(shares.teams * shares.team_size.value(), shares.blocks);
  EXPECT_EQ(shares.team_heads.value() * shares.head_groups.value(), problem.kv_heads);
  EXPECT_GE(plan.tiles.slots, 1);
  EXPECT_LE(plan.pieces.end(), plan.shared_bytes);
  EXPECT_LE(plan.pieces.slots, attn::kMaxPieceSlots);
  EXPECT_EQ((plan.tiles.slot_bytes | plan.pieces.slot_bytes | plan.v_offset) % kSwizzleBytes, 0);
  const attn::PartStore store{nullptr, 2 * shares.blocks, 2, shares.unit_rows.value(), problem.dv};
  EXPECT_LE(store.bytes(), attn::workspace_bytes(problem.dv, gpu));
}

TEST(AttentionPlan, EveryProblemHasOneThatFits) {
  std::mt19937 random(2);
  const auto up_to = [&](int bits) {
    return static_cast<int>(1 + random() % (2U << random() % bits));
  };
  for (int trial = 0; trial < 20000; ++trial) {
    const GpuInfo& gpu = trial % 2 == 0 ? kH100 : kAda;
    attn::Problem problem;
    problem.sequences.count = up_to(9);
    problem.sequences.kv_room = up_to(20);
    problem.kv_dtype = random() % 2 == 0 ? DType::kBFloat16 : DType::kFloat8E4M3;
    problem.kv_heads = up_to(8);
    problem.group = Divisor(up_to(7));
    const bool is_mla = random() % 8 == 0;
    problem.d = is_mla ? attn::kMlaKeySize : 8 * up_to(5);
    problem.dv = is_mla ? attn::kMlaValueSize : std::min(problem.d, 8 * up_to(5));
    problem.k.row_bytes = problem.v.row_bytes = problem.d;
    problem.v_is_k = random() % 2 == 0;
    problem.max_q_len = up_to(6);
    problem.tokens = int64_t{problem.max_q_len} * problem.sequences.count;

    check_shares(attn::make_decode_plan(problem, gpu, INT_MAX, true), problem, gpu);
    if (attn::MlaPlan::suits(problem, gpu))
      check_shares(attn::MlaPlan::of(problem, gpu, true), problem, gpu);
    if (attn::PrefillPlan::suits(problem, gpu)) {
      const auto plan = attn::PrefillPlan::of(problem, gpu, 0, true);
      const attn::PartStore store{nullptr, plan.blocks, 1, plan.sizes.rows(), problem.dv};
      EXPECT_LE(store.bytes(), attn::workspace_bytes(problem.dv, gpu));
      EXPECT_LE(plan.shared_bytes() + kReservedSharedBytes, gpu.shared_bytes_per_sm);
      EXPECT_EQ(plan.sections * plan.section_heads.value(), problem.kv_heads);
    }
    ASSERT_FALSE(HasFailure()) << "trial " << trial << ": " << problem.d << " / " << problem.dv
                               << ", " << problem.kv_dtype;
  }
}

}  // namespace
}  // namespace nybble::test
