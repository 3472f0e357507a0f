#include "gemm/gather.cuh"
#include "gemm/launch.h"
#include "runtime/launch.cuh"

namespace nybble::gemm {
namespace {

constexpr int kThreads = 256;

struct GatherParams {
  Activations x;
  int64_t m;
  Rows target;
};

// A thread keeps its columns and walks down the tokens.
__global__ void __launch_bounds__(kThreads)
    gather_kernel(const __grid_constant__ GatherParams params) {
#if __CUDA_ARCH__ == 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
  for (int col = 2 * (blockIdx.x * kThreads + threadIdx.x); col < params.target.stride;
       col += 2 * gridDim.x * kThreads) {
    const ColumnGather gather(params.x, col);
#if __CUDA_ARCH__ == 900
    cudaGridDependencySynchronize();
#endif
    // Loads go in batches, since the compiler must assume that a store could change x.
    constexpr int kBatch = 8;
    for (int64_t first = blockIdx.y; first < params.m; first += kBatch * gridDim.y) {
      uint32_t words[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * gridDim.y < params.m) words[i] = gather(first + i * gridDim.y);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * gridDim.y < params.m)
          *reinterpret_cast<uint32_t*>(params.target.at(first + i * gridDim.y, col)) = words[i];
      }
    }
  }
}

}  // namespace

void launch_gather(const Activations& x, int64_t m, const Rows& target, int sms, Device device,
                   Stream stream) {
  const DeviceGuard guard(device);
  const int blocks = gpu_info(device).sms == sms ? 4 * sms : sms;
  const int across = std::min(ceil_div(x.k, 2 * kThreads), blocks);
  const dim3 grid(across, std::min<int64_t>(m, blocks / across));
  launch_kernel<gather_kernel>(
      {.grid = grid, .threads = kThreads, .overlaps = backend_for(device) == Backend::kHopper},
      GatherParams{x, m, target}, device, stream);
}

}  // namespace nybble::gemm
