#include "gemm/gather.cuh"
#include "gemm/launch.h"
#include "gemm/teams.h"
#include "runtime/launch.cuh"

namespace nybble::gemm {
namespace {

struct GatherParams {
  Activations x;
  int64_t m;
  Rows target;
};

__device__ void start_next_kernel() {
#if __CUDA_ARCH__ == 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

__device__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ == 900
  cudaGridDependencySynchronize();
#endif
}

// For a few tokens. Its blocks are small enough to fit beside two of the decode kernel's.
constexpr int kFewThreads = 128;

__global__ void __maxnreg__(32) gather_few(const __grid_constant__ GatherParams params) {
  start_next_kernel();
  for (int col = 2 * (blockIdx.x * kFewThreads + threadIdx.x); col < params.target.stride;
       col += 2 * gridDim.x * kFewThreads) {
    const ColumnGather gather(params.x, col);
    wait_for_previous_kernel();
#pragma unroll 1
    for (int64_t token = blockIdx.y; token < params.m; token += gridDim.y) {
      *reinterpret_cast<uint32_t*>(params.target.at(token, col)) = gather(token);
    }
  }
}

// For many. Scattered reads are ten times as fast from shared memory, so each row goes there first.
constexpr int kManyThreads = 512;
constexpr int kMaxStagedBytes = 96 << 10;

__global__ void __launch_bounds__(kManyThreads)
    gather_many(const __grid_constant__ GatherParams params) {
  extern __shared__ uint16_t row[];
  Activations staged = params.x;
  staged.rows = {row, 0};
  start_next_kernel();
  wait_for_previous_kernel();
  for (int64_t token = blockIdx.x; token < params.m; token += gridDim.x) {
#pragma unroll 8
    for (int col = threadIdx.x; col < params.x.source_k; col += kManyThreads)
      row[col] = __ldcg(params.x.rows.at(token, col));
    __syncthreads();
#pragma unroll 4
    for (int col = 2 * threadIdx.x; col < params.target.stride; col += 2 * kManyThreads) {
      *reinterpret_cast<uint32_t*>(params.target.at(token, col)) = ColumnGather(staged, col)(0);
    }
    __syncthreads();
  }
}

}  // namespace

void launch_gather(const Activations& x, int64_t m, const Rows& target, const GpuInfo& gpu,
                   Device device, Stream stream) {
  const DeviceGuard guard(device);
  const GatherParams params{x, m, target};
  const int blocks = gpu.is_capped ? gpu.sms : 4 * gpu.sms;
  const bool overlaps = gpu.backend == Backend::kHopper;
  if (m > kTeamedTokens && 2 * x.source_k <= kMaxStagedBytes) {
    const LaunchShape shape{.grid = dim3(std::min<int64_t>(m, blocks)),
                            .threads = kManyThreads,
                            .shared_bytes = 2 * x.source_k,
                            .overlaps = overlaps};
    return launch_kernel<gather_many>(shape, params, device, stream);
  }
  const int limit = m > kTeamedTokens ? blocks : gpu.sms;
  const int across = std::min(ceil_div(x.k, 2 * kFewThreads), limit);
  const dim3 grid(across, std::min<int64_t>(m, limit / across));
  launch_kernel<gather_few>({.grid = grid, .threads = kFewThreads, .overlaps = overlaps}, params,
                            device, stream);
}

}  // namespace nybble::gemm
