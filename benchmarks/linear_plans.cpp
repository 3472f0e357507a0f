// Times `linear` from C++, with every plan. Index 0 is the one that it chooses.
//
//   linear_plans SCHEME N K M... [, SCHEME N K M...]...
//
// SCHEME is w4a16, w8a16, w8a8, sparse, fp8 or w4a8. Results are bf16, and 8-bit activations come
// quantized. Weights are symmetric, in groups of 128 with 4 bits and per channel with 8. The method
// is that of python/nybble/timing.py, but a rest lasts only as long as the timing before it.
#include <algorithm>
#include <functional>
#include <iostream>
#include <map>
#include <thread>
#include <vector>

#include "gpu_memory.h"
#include "nybble/nybble.h"

namespace nybble {
namespace {

constexpr int64_t kColdBytes = int64_t{320} << 20;

float time_us(const std::vector<Weight>& weights, const std::function<void(const Weight&)>& call) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  check(cudaStreamBeginCapture(cudaStreamPerThread, cudaStreamCaptureModeGlobal));
  const size_t calls = round_up<size_t>(16, weights.size());
  for (size_t i = 0; i < calls; ++i) call(weights[i % weights.size()]);
  check(cudaStreamEndCapture(cudaStreamPerThread, &graph));
  check(cudaGraphInstantiate(&replay, graph));

  std::array<cudaEvent_t, 2> events{};
  for (cudaEvent_t& event : events) check(cudaEventCreate(&event));
  std::array<float, 3> milliseconds{};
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
  std::ranges::sort(milliseconds);
  std::this_thread::sleep_for(std::chrono::duration<float, std::milli>(3 * milliseconds[1]));
  return milliseconds[1] * 1e3F / static_cast<float>(calls);
}

void compare_plans(const std::string& scheme, const std::vector<Weight>& weights, int64_t m) {
  const WeightSpec& spec = weights[0].spec;
  const auto inputs = random_values(m * spec.k);
  const auto outputs = allocate(2 * m * spec.n);
  auto x = TensorView::matrix(inputs.get(), kType, kGpu, m, spec.k);
  const auto codes = allocate(m * spec.k);
  const auto scales = allocate(4 * m);
  std::optional<Scale> x_scale;
  if (spec.inputs != Inputs::k16Bit) {
    const DType dtype = spec.inputs == Inputs::kInt8 ? DType::kInt8 : DType::kFloat8E4M3;
    const auto narrow = MutableTensorView::matrix(codes.get(), dtype, kGpu, m, spec.k);
    const auto found = MutableTensorView::vector(scales.get(), DType::kFloat32, kGpu, m);
    quantize_activations(x, narrow, found, cudaStreamPerThread);
    x = narrow;
    x_scale = Scale{.tensor = found};
  }
  const auto out = MutableTensorView::matrix(outputs.get(), kType, kGpu, m, spec.n);
  const int64_t bytes = linear_workspace_bytes(x, weights[0]);
  const auto workspace = allocate(bytes);
  int index = 0;
  for (const std::string& plan : linear_plans(m, weights[0])) {
    const LinearOptions options{
        .tuning = {.plan = index},
        .workspace = MutableTensorView::vector(workspace.get(), DType::kUInt8, kGpu, bytes),
        .x_scale = x_scale};
    const float us =
        time_us(weights, [&](const Weight& w) { linear(x, w, out, options, cudaStreamPerThread); });
    std::cout << scheme << ',' << spec.n << ',' << spec.k << ',' << m << ',' << us << ',' << index++
              << ',' << plan << '\n'
              << std::flush;
  }
}

void run(const std::vector<std::string>& arguments) {
  if (arguments.size() < 4) throw InvalidArgument("usage: linear_plans SCHEME N K M...");
  const std::string& scheme = arguments[0];
  const std::map<std::string, Inputs> inputs{{"w4a16", Inputs::k16Bit}, {"w8a16", Inputs::k16Bit},
                                             {"w8a8", Inputs::kInt8},   {"sparse", Inputs::kInt8},
                                             {"fp8", Inputs::kE4M3},    {"w4a8", Inputs::kInt8}};
  if (!inputs.contains(scheme)) throw InvalidArgument("there is no scheme " + scheme);
  const int bits = scheme.starts_with("w4") ? 4 : 8;
  const WeightSpec spec{.n = std::stoll(arguments[1]),
                        .k = std::stoll(arguments[2]),
                        .bits = bits,
                        .group_size = bits == 4 ? 128 : WeightSpec::kPerChannel,
                        .inputs = inputs.at(scheme),
                        .sparse = scheme == "sparse"};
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

  for (size_t i = 3; i < arguments.size(); ++i)
    compare_plans(scheme, weights, std::stoll(arguments[i]));
}

}  // namespace
}  // namespace nybble

int main(int argc, char** argv) {
  try {
    std::cout << "scheme,n,k,m,us,index,plan\n";
    for (char** first = argv; first != argv + argc;) {
      char** end = std::find(first + 1, argv + argc, std::string_view(","));
      nybble::run({first + 1, end});
      first = end;
    }
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
