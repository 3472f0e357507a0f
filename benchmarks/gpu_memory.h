// GPU memory for the C++ benchmarks.
#pragma once

#include <algorithm>
#include <memory>
#include <random>
#include <vector>

#include "numbers/number.h"
#include "runtime/cuda.h"

namespace nybble {

inline constexpr Device kGpu = Device::cuda();
inline constexpr DType kType = DType::kBFloat16;

inline void check(cudaError_t error) { check_cuda(error, "benchmarking"); }

inline std::shared_ptr<char> allocate(int64_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes));
  return {static_cast<char*>(memory), cudaFree};
}

inline std::shared_ptr<char> random_values(int64_t count) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  std::vector<BFloat16> values(std::min<int64_t>(count, 1000003));
  for (BFloat16& value : values) value = BFloat16::from(normal(random));
  auto memory = allocate(2 * count);
  for (int64_t first = 0; first < count; first += std::ssize(values)) {
    const int64_t bytes = 2 * std::min(std::ssize(values), count - first);
    check(cudaMemcpy(memory.get() + 2 * first, values.data(), bytes, cudaMemcpyDefault));
  }
  return memory;
}

}  // namespace nybble
