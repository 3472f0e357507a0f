// Plans that the planner would not pick at these sizes, and launches that overlap.
#include "gemm/decode_plan.h"
#include "runtime/cuda.h"
#include "support.h"

namespace nybble::test {
namespace {

TEST(Hopper, EveryDecodePlanIsRight) {
  NYBBLE_REQUIRE_GPU();
  const Device device = Device::cuda();
  std::mt19937 random(1);
  // With few SMs, small weights give every count of tiles to a warp and wrap the rings.
  GpuInfo gpu = gpu_info(device);
  gpu.sms = 8;
  int plans = 0;
  for (int round = 0; round < 2; ++round) {
    for (WeightSpec spec : all_formats(0, 0)) {
      spec.n = static_cast<int64_t>(1 + random() % (round == 0 ? 300 : 1200));
      spec.k = static_cast<int64_t>(8 * (1 + random() % (round == 0 ? 1000 : 300)) +
                                    round * (random() % 2));
      const RandomWeight weight(spec, device, random);
      for (const int split_k : {1, 2, 4, 8}) {
        for (const int team_warps : {1, 2, 4, 8}) {
          const auto m = static_cast<int64_t>(1 + random() % 18);
          const auto plan = gemm::make_decode_plan({split_k, team_warps}, Layout::of(spec), m, gpu);
          if (!plan) continue;
          const RandomCall call(weight, {.m = m, .bias = true}, random);
          gemm::launch_decode(
              *plan, gemm::make_problem(call.x(), weight.packed, call.out(), call.options()),
              device, nullptr);
          ASSERT_TRUE(call.is_right()) << describe(spec) << ", m " << m << ", " << *plan;
          ++plans;
        }
      }
    }
  }
  EXPECT_GT(plans, 200);
}

// Each call reads what the last one wrote, as x and as its bias, and overwrites what that one read.
TEST(Hopper, OverlappedCallsGiveTheBitsOfSeparateOnes) {
  NYBBLE_REQUIRE_GPU();
  const Device device = Device::cuda();
  std::mt19937 random(2);
  for (const auto& [size, m] : {std::pair{256, 1}, {1024, 5}, {4096, 16}}) {
    const RandomWeight weight({.n = size, .k = size}, device, random);
    const auto run = [&, size = size, m = m](bool separately) {
      std::mt19937 same(3);
      const RandomCall call(weight, {.m = m}, same);
      const Buffer result(device, std::vector<uint16_t>(static_cast<size_t>(m) * size));
      MutableTensorView from = call.out();
      MutableTensorView to = from;
      to.data = result.as<void>();
      linear(call.x(), weight.packed, from);
      for (int step = 0; step < 101; ++step, std::swap(from, to)) {
        if (separately) check_cuda(cudaDeviceSynchronize(), "waiting");
        linear(from, weight.packed, to,
               {.bias = TensorView::vector(from.data, from.dtype, device, size)});
      }
      return result.read<uint16_t>();
    };
    const auto expected = run(true);
    ASSERT_NE(expected[0] & 0x7f80, 0x7f80) << "the chain overflowed";
    EXPECT_EQ(run(false), expected) << size;
  }
}

}  // namespace
}  // namespace nybble::test
