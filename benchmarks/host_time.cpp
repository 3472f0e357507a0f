// The host's time for one call of each operator from C++, in microseconds, as host_time.py has it.
#include <algorithm>
#include <chrono>
#include <functional>
#include <iostream>

#include "gpu_memory.h"
#include "nybble/nybble.h"

namespace nybble {
namespace {

constexpr int64_t kSize = 4096;

void report(const char* name, const std::function<void()>& call) {
  constexpr int kCalls = 200;
  std::array<double, 31> times{};
  for (double& time : times) {
    check(cudaDeviceSynchronize());
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < kCalls; ++i) call();
    time =
        std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(times);
  std::cout << name << ',' << times[times.size() / 2] / kCalls << '\n';
}

void run() {
  std::vector<std::shared_ptr<char>> owners;
  const auto tensor = [&](std::initializer_list<int64_t> shape, DType dtype = kType) {
    int64_t count = 1;
    for (const int64_t size : shape) count *= size;
    char* data = owners.emplace_back(random_values(2 * count)).get();
    if (dtype != kType) check(cudaMemset(data, 0, 4 * count));
    return MutableTensorView::contiguous(data, dtype, kGpu, shape);
  };
  const auto weight = [&](const WeightSpec& spec) {
    return quantize(spec, tensor({kSize, kSize}), tensor({packed_bytes(spec)}, DType::kUInt8));
  };
  const Weight w4 = weight({.n = kSize, .k = kSize});
  const Weight w8 = weight({.n = kSize,
                            .k = kSize,
                            .bits = 8,
                            .group_size = WeightSpec::kPerChannel,
                            .inputs = Inputs::kInt8});
  const auto x = tensor({1, kSize});
  const auto out = tensor({1, kSize});
  const auto workspace = tensor({32 << 20}, DType::kUInt8);
  report("linear", [&] { linear(x, w4, out); });
  report("linear w8a8", [&] { linear(x, w8, out, {.workspace = workspace}); });
  const FeedForwardLayer layer{.w1 = w8, .w2 = w8, .ranges = {.x = 4, .hidden = 200}};
  report("feed_forward", [&] { feed_forward(x, layer, out, workspace); });

  const auto q = tensor({1, 1, 32, 128});
  const auto heads = tensor({1, 1, 32, 128});
  const auto k = tensor({16, 64, 8, 128});
  const auto v = tensor({16, 64, 8, 128});
  AttentionOptions options{.batch = {.page_table = tensor({1, 16}, DType::kInt32)}};
  options.workspace = workspace;
  report("attention", [&] { attention(q, k, v, heads, options); });

  const auto norm = tensor({kSize});
  const auto token = tensor({1, 8, 128});
  const auto index = tensor({1}, DType::kInt32);
  report("rms_norm", [&] { rms_norm(x, norm, 1e-6F, out); });
  report("append_kv", [&] { append_kv(token, token, k, v, index); });
  report("sample", [&] { sample(x, index); });
}

}  // namespace
}  // namespace nybble

int main() {
  try {
    nybble::run();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
