#include "gemm/gather.cuh"
#include "gemm/launch.h"
#include "gemm/teams.h"
#include "ptx/sync.cuh"
#include "runtime/launch.cuh"

namespace nybble::gemm {
namespace {

struct GatherParams {
  Activations x;
  int64_t m;
  Rows target;
};

// For a few tokens. Its blocks are small enough to fit beside two of the decode kernel's.
constexpr int kFewThreads = 128;

__global__ void __maxnreg__(32) gather_few(const __grid_constant__ GatherParams params) {
  ptx::start_next_kernel();
  for (int col = 2 * (blockIdx.x * kFewThreads + threadIdx.x); col < params.target.stride;
       col += 2 * gridDim.x * kFewThreads) {
    const ColumnGather gather(params.x, col);
    ptx::wait_for_previous_kernel();
#pragma unroll 2
    for (int64_t token = blockIdx.y; token < params.m; token += gridDim.y) {
      *reinterpret_cast<uint32_t*>(params.target.at(token, col)) = gather(token);
    }
  }
}

// For many. Scattered reads are ten times as fast from shared memory, so each row goes there first.
constexpr int kManyThreads = 512;
constexpr int kMaxStagedBytes = 96 << 10;

// Loads `x`'s row into shared memory, in the widest pieces that it is made of.
template <class Piece>
__device__ void stage_row(uint16_t* row, const uint16_t* source, int cols) {
#pragma unroll 4
  for (int i = threadIdx.x; i < cols * 2 / sizeof(Piece); i += kManyThreads)
    reinterpret_cast<Piece*>(row)[i] = __ldcg(reinterpret_cast<const Piece*>(source) + i);
}

__global__ void __launch_bounds__(kManyThreads)
    gather_many(const __grid_constant__ GatherParams params) {
  extern __shared__ __align__(16) uint16_t row[];
  const int cols = params.x.source_k;
  Activations staged = params.x;
  staged.rows = {row, 0};
  ptx::start_next_kernel();
  ptx::wait_for_previous_kernel();
  for (int64_t token = blockIdx.x; token < params.m; token += gridDim.x) {
    const uint16_t* source = params.x.rows.at(token, 0);
    (reinterpret_cast<uintptr_t>(source) | 2 * cols) % 16 == 0
        ? stage_row<uint4>(row, source, cols)
        : stage_row<uint16_t>(row, source, cols);
    __syncthreads();
#pragma unroll 2
    for (int col = 8 * threadIdx.x; col < params.target.stride; col += 8 * kManyThreads) {
      const auto pair = [&](int i) { return ColumnGather(staged, col + 2 * i)(0); };
      *reinterpret_cast<uint4*>(params.target.at(token, col)) = {pair(0), pair(1), pair(2),
                                                                 pair(3)};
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
