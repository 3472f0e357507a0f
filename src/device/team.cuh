// The GPU side of team.h. A team is a block, or some lanes of a warp.
#pragma once

#include "device/team.h"
#include "device/warp.cuh"
#include "ptx/sync.cuh"
#include "runtime/launch.cuh"

namespace nybble {

class ThreadTeam {
 public:
  /// `exchange` is shared memory, with a word for each warp of a team that has several.
  __device__ explicit ThreadTeam(int size, uint64_t* exchange = nullptr)
      : size_(size), exchange_(exchange) {}

  __device__ int rank() const { return threadIdx.x & (size_ - 1); }
  __device__ int size() const { return size_; }

  template <class Value, class Combine>
  __device__ Value reduce(Value value, const Combine& combine) const {
    const unsigned members = size_ >= 32 ? ~0U : ((1U << size_) - 1) << (threadIdx.x % 32 & -size_);
    value = warp_reduce(value, combine, min(size_, 32), members);
    if (size_ <= 32) return value;
    Value* exchange = reinterpret_cast<Value*>(exchange_);
    __syncthreads();
    if (threadIdx.x % 32 == 0) exchange[threadIdx.x / 32] = value;
    __syncthreads();
    return warp_reduce(exchange[threadIdx.x & (size_ / 32 - 1)], combine, size_ / 32);
  }

 private:
  int size_;
  uint64_t* exchange_;
};

template <class Job>
struct TeamParams {
  Job job;
  int64_t count;
  int shift;  ///< log2 of a team's size.
};

template <class Job>
__global__ void __maxnreg__(Job::kRegisters)
    team_kernel(const __grid_constant__ TeamParams<Job> params) {
  extern __shared__ uint64_t team_memory[];
  const auto& [job, count, shift] = params;
  const ThreadTeam team(1 << shift, team_memory);
  const int64_t index = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) >> shift;
  ptx::start_next_kernel();
  if (int64_t{blockIdx.x} * blockDim.x >> shift >= count) return ptx::stay_idle();
  if (index < count) job.prefetch(team, index);
  ptx::wait_for_previous_kernel();
  if (index < count) job(team, index);
}

template <class Job>
void cuda_for_each_team(Device device, Stream stream, int64_t count, int threads, const Job& job) {
  const GpuInfo& gpu = gpu_info(device);
  const int block = threads > 32 ? threads : 256;
  LaunchShape shape{.grid = dim3(ceil_div(count * threads, block)),
                    .threads = block,
                    .shared_bytes = 8 * block / 32,
                    .overlaps = gpu.backend == Backend::kHopper};
  // Small blocks on some SMs would make those of later kernels double up on others.
  if (shape.overlaps && shape.grid.x <= gpu.sms) {
    shape.grid.x = gpu.sms;
    shape.shared_bytes = gpu.half_sm_bytes();
  }
  const DeviceGuard guard(device);
  launch_kernel<team_kernel<Job>>(
      shape, TeamParams<Job>{job, count, std::countr_zero(1U * threads)}, device, stream);
}

}  // namespace nybble
