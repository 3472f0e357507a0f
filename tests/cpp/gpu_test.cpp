// Plans that the planner would not pick at these sizes, and launches that overlap.
#include <algorithm>
#include <numeric>

#include "runtime/cuda.h"
#include "runtime/host_device.h"
#include "support.h"

namespace nybble::test {
namespace {

// With few SMs, small weights give every count of tiles to a warp and wrap the rings.
void check_every_plan(unsigned most_n, unsigned most_k,
                      const std::function<int64_t(std::mt19937&)>& tokens, int max_sms,
                      size_t most_plans) {
  std::mt19937 random(most_n);
  const Buffer dirty(Device::cuda(), std::vector<uint8_t>(32 << 20, 0xff));
  for (WeightSpec spec : all_formats(0, 0)) {
    spec.n = static_cast<int64_t>(1 + random() % most_n);
    spec.k = static_cast<int64_t>(8 * (1 + random() % (most_k / 8)) + (random() % 4 == 0 ? 1 : 0));
    if (random() % 2 == 0) spec.n = round_up(spec.n, 4);
    const RandomWeight weight(spec, Device::cuda(), random);
    const int64_t m = tokens(random);
    const auto plans = linear_plans(m, weight.packed, max_sms);
    std::vector<int> indices(plans.size());
    std::iota(indices.begin(), indices.end(), 0);
    std::shuffle(indices.begin(), indices.end(), random);
    indices.resize(std::min(most_plans, plans.size()));
    for (const int index : indices) {
      const RandomCall call(weight, {.m = m, .bias = true}, random);
      LinearOptions options = call.options();
      options.tuning = {index, max_sms};
      options.workspace = dirty.bytes();
      linear(call.x(), weight.packed, call.out(), options);
      ASSERT_TRUE(call.is_right()) << describe(spec) << ", m " << m << ", " << plans[index];
    }
  }
}

TEST(Gpu, PlansForFewTokens) {
  NYBBLE_REQUIRE_GPU();
  const auto tokens = [](std::mt19937& random) { return 1 + random() % 16; };
  check_every_plan(128, 8000, tokens, 8, 12);
  check_every_plan(1200, 2400, tokens, 8, 12);
}

TEST(Gpu, PlansForManyTokens) {
  NYBBLE_REQUIRE_GPU();
  check_every_plan(300, 1600, [](std::mt19937& random) { return 17 + random() % 130; }, 0, 8);
  check_every_plan(600, 300, [](std::mt19937& random) { return 17 + random() % 400; }, 3, 4);
}

TEST(Gpu, AnyWorkspaceGivesTheRightAnswer) {
  NYBBLE_REQUIRE_GPU();
  std::mt19937 random(4);
  const RandomWeight weight({.n = 136, .k = 4099}, Device::cuda(), random);
  for (const int m : {5, 600}) {
    for (const int percent : {0, 12, 25, 100}) {
      const RandomCall call(weight, {.m = m}, random);
      const int64_t bytes = linear_workspace_bytes(call.x(), weight.packed);
      ASSERT_LE(bytes, 32 << 20);
      const Buffer dirty(Device::cuda(), std::vector<uint8_t>(bytes * percent / 100, 0xff));
      linear(call.x(), weight.packed, call.out(),
             {.tuning = {.max_sms = 20}, .workspace = dirty.bytes()});
      EXPECT_TRUE(call.is_right()) << m << " tokens, " << percent << "%";
    }
  }
}

// Its signals must be gone before the graph's next run, which raises the same ones.
TEST(Gpu, HelpersRunAgainInAGraph) {
  NYBBLE_REQUIRE_GPU();
  if (backend_for(Device::cuda()) != Backend::kHopper) GTEST_SKIP() << "only Hopper has helpers";
  std::mt19937 random(5);
  const RandomWeight weight({.n = 640, .k = 4096}, Device::cuda(), random);
  const auto plans = linear_plans(40, weight.packed, 7);
  const auto helped = std::ranges::find_if(
      plans, [](const std::string& plan) { return !plan.ends_with("tail=0"); });
  ASSERT_NE(helped, plans.end());
  const RandomCall call(weight, {.m = 40}, random);
  LinearOptions options{.tuning = {static_cast<int>(helped - plans.begin()), 7}};
  EXPECT_THROW(linear(call.x(), weight.packed, call.out(), options), InvalidArgument);

  const Buffer workspace(Device::cuda(),
                         std::vector<uint8_t>(linear_workspace_bytes(call.x(), weight.packed)));
  options.workspace = workspace.bytes();
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  check_cuda(cudaStreamBeginCapture(cudaStreamPerThread, cudaStreamCaptureModeGlobal), "capturing");
  linear(call.x(), weight.packed, call.out(), options, cudaStreamPerThread);
  check_cuda(cudaStreamEndCapture(cudaStreamPerThread, &graph), "capturing");
  check_cuda(cudaGraphInstantiate(&replay, graph), "capturing");
  for (int run = 0; run < 3; ++run) {
    const RandomCall other(weight, {.m = 40}, random);
    check_cuda(cudaMemcpy(const_cast<void*>(call.x().data), other.x().data, size_t{2} * 40 * 4096,
                          cudaMemcpyDefault),
               "copying");
    check_cuda(cudaGraphLaunch(replay, cudaStreamPerThread), "replaying");
    EXPECT_TRUE(call.is_right()) << run;
  }
  cudaGraphExecDestroy(replay);
  cudaGraphDestroy(graph);
}

// Each call reads what the last one wrote, as x and as its bias, and overwrites what that one read.
TEST(Gpu, OverlappedCallsGiveTheBitsOfSeparateOnes) {
  NYBBLE_REQUIRE_GPU();
  const Device device = Device::cuda();
  std::mt19937 random(2);
  for (const auto& [size, m] : {std::pair{256, 1}, {1024, 5}, {4096, 16}, {2048, 40}, {512, 700}}) {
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
