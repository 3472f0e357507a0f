// Times `linear` from C++, with the plan that it chooses (index 0) and the runners-up.
//
//   linear_plans BITS N K M...
//
// bf16, symmetric; groups of 128 with 4 bits and per channel with 8. The method is that of
// python/nybble/timing.py.
#include <algorithm>
#include <functional>
#include <iostream>
#include <memory>
#include <random>
#include <vector>

#include "formats/number.h"
#include "nybble/nybble.h"
#include "runtime/cuda.h"

namespace nybble {
namespace {

constexpr Device kGpu = Device::cuda();
constexpr DType kType = DType::kBFloat16;
constexpr int kMostPlans = 24;
constexpr int64_t kColdBytes = int64_t{320} << 20;

void check(cudaError_t error) { check_cuda(error, "benchmarking"); }

std::shared_ptr<char> allocate(int64_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes));
  return {static_cast<char*>(memory), cudaFree};
}

std::shared_ptr<char> random_values(int64_t count) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  std::vector<BFloat16> values(count);
  for (BFloat16& value : values) value = BFloat16::from(normal(random));
  auto memory = allocate(2 * count);
  check(cudaMemcpy(memory.get(), values.data(), 2 * count, cudaMemcpyDefault));
  return memory;
}

float time_us(const std::vector<Weight>& weights, const std::function<void(const Weight&)>& call) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  check(cudaStreamBeginCapture(cudaStreamPerThread, cudaStreamCaptureModeGlobal));
  const size_t calls = round_up<size_t>(32, weights.size());
  for (size_t i = 0; i < calls; ++i) call(weights[i % weights.size()]);
  check(cudaStreamEndCapture(cudaStreamPerThread, &graph));
  check(cudaGraphInstantiate(&replay, graph));

  std::array<cudaEvent_t, 2> events{};
  for (cudaEvent_t& event : events) check(cudaEventCreate(&event));
  std::array<float, 5> milliseconds{};
  for (float& time : milliseconds) {
    check(cudaEventRecord(events[0], cudaStreamPerThread));
    check(cudaGraphLaunch(replay, cudaStreamPerThread));
    check(cudaEventRecord(events[1], cudaStreamPerThread));
    check(cudaEventSynchronize(events[1]));
    check(cudaEventElapsedTime(&time, events[0], events[1]));
  }
  for (cudaEvent_t event : events) check(cudaEventDestroy(event));
  check(cudaGraphExecDestroy(replay));
  check(cudaGraphDestroy(graph));
  std::sort(milliseconds.begin(), milliseconds.end());
  return milliseconds[2] * 1e3F / static_cast<float>(calls);
}

void compare_plans(const std::vector<Weight>& weights, int64_t m) {
  const WeightSpec& spec = weights[0].spec;
  const auto inputs = random_values(m * spec.k);
  const auto outputs = allocate(2 * m * spec.n);
  const auto x = TensorView::matrix(inputs.get(), kType, kGpu, m, spec.k);
  const auto out = MutableTensorView::matrix(outputs.get(), kType, kGpu, m, spec.n);
  const int64_t bytes = linear_workspace_bytes(x, weights[0]);
  const auto workspace = allocate(bytes);
  int index = 0;
  for (const std::string& plan : linear_plans(m, weights[0])) {
    if (index == kMostPlans) break;
    const LinearOptions options{
        .tuning = {.plan = index},
        .workspace = MutableTensorView::vector(workspace.get(), DType::kUInt8, kGpu, bytes)};
    const float us =
        time_us(weights, [&](const Weight& w) { linear(x, w, out, options, cudaStreamPerThread); });
    std::cout << spec.bits << ',' << spec.n << ',' << spec.k << ',' << m << ',' << us << ','
              << index++ << ',' << plan << std::endl;
  }
}

void run(const std::vector<std::string>& arguments) {
  if (arguments.size() < 4) throw InvalidArgument("usage: linear_plans BITS N K M...");
  const int bits = std::stoi(arguments[0]);
  const WeightSpec spec{std::stoll(arguments[1]), std::stoll(arguments[2]), bits,
                        bits == 4 ? 128 : WeightSpec::kPerChannel};
  const int64_t bytes = packed_bytes(spec);
  const int64_t stride = round_up(bytes, 512);
  const int64_t copies = std::clamp<int64_t>(ceil_div(kColdBytes, stride), 2, 256);
  const auto pool = allocate(copies * stride);

  // Rows that overlap in memory are random enough, and quick to make.
  const auto values = random_values(spec.n + spec.k);
  std::vector weights{quantize(spec,
                               TensorView::matrix(values.get(), kType, kGpu, spec.n, spec.k, 1),
                               MutableTensorView::vector(pool.get(), DType::kUInt8, kGpu, bytes))};
  for (int64_t copy = 1; copy < copies; ++copy) {
    check(cudaMemcpy(pool.get() + copy * stride, pool.get(), bytes, cudaMemcpyDefault));
    weights.push_back({spec, pool.get() + copy * stride, kGpu});
  }
  check(cudaDeviceSynchronize());

  std::cout << "bits,n,k,m,us,index,plan\n";
  for (size_t i = 3; i < arguments.size(); ++i) compare_plans(weights, std::stoll(arguments[i]));
}

}  // namespace
}  // namespace nybble

int main(int argc, char** argv) {
  try {
    nybble::run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
