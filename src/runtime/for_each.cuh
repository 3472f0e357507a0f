// The GPU side of for_each.h.
#pragma once

#include <cuda_runtime.h>

#include <cuda/atomic>
#include <memory>

#include "runtime/cuda.h"
#include "runtime/for_each.h"
#include "runtime/host_device.h"

namespace nybble {

template <class Function>
__global__ void for_each_kernel(int64_t count, const __grid_constant__ Function function) {
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  for (int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; index < count;
       index += step) {
    function(index);
  }
}

template <class Function>
void cuda_for_each(Device device, Stream stream, int64_t count, const Function& function) {
  if (count == 0) return;
  constexpr int kThreads = 256;
  const DeviceGuard guard(device);
  const auto blocks = std::min<int64_t>(ceil_div(count, kThreads), 64 * gpu_info(device).sms);
  for_each_kernel<<<blocks, kThreads, 0, stream>>>(count, function);
  check_cuda(cudaGetLastError(), "launching a kernel");
}

/// Device memory for a result, on the current device.
template <class Value>
auto make_result(Stream stream) {
  Value* result = nullptr;
  check_cuda(cudaMallocAsync(&result, sizeof(Value), stream), "allocating a search result");
  const auto release = [stream](Value* pointer) { cudaFreeAsync(pointer, stream); };
  return std::unique_ptr<Value, decltype(release)>(result, release);
}

template <class Function>
float cuda_find_max(Device device, Stream stream, int64_t count, const Function& function) {
  const DeviceGuard guard(device);
  const auto owner = make_result<int>(stream);
  int* bits = owner.get();  // Without signs, floats are in the order of their bits.
  cuda_for_each(device, stream, 1, [=] __device__(int64_t) { *bits = 0; });
  cuda_for_each(device, stream, count, [=] __device__(int64_t index) {
    atomicMax(bits, __float_as_int(function(index)));
  });
  float largest = 0;
  cuda_copy(device, stream, &largest, bits, sizeof(float));
  return largest;
}

template <class Search>
std::optional<Finding> cuda_find_first(Device device, Stream stream, int64_t count,
                                       const Search& search) {
  const DeviceGuard guard(device);
  const auto owner = make_result<Finding>(stream);
  Finding* shared = owner.get();

  cuda_for_each(device, stream, 1, [=] __device__(int64_t) { shared->index = count; });
  cuda_for_each(device, stream, count, [=] __device__(int64_t index) {
    if (!search.matches(search.value(index))) return;
    cuda::atomic_ref<int64_t, cuda::thread_scope_device>(shared->index)
        .fetch_min(index, cuda::memory_order_relaxed);
  });
  cuda_for_each(device, stream, 1, [=] __device__(int64_t) {
    shared->value = shared->index < count ? search.value(shared->index) : 0;
  });

  Finding finding;
  cuda_copy(device, stream, &finding, shared, sizeof(Finding));
  if (finding.index == count) return std::nullopt;
  return finding;
}

}  // namespace nybble
