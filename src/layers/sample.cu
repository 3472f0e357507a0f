// The GPU's team for `sample`: a block or, on Hopper while there are SMs to spare, a cluster.
#include <cooperative_groups.h>

#include <cub/block/block_scan.cuh>

#include "device/team.cuh"
#include "layers/sample.h"

namespace nybble::layers {
namespace {

constexpr int kThreads = 512;
constexpr int kOwnDigits = kDigits / kThreads;

// Blocks write to each other, and then meet. They use two sets of places in turn, so that no one
// writes where another may still be reading.
class ClusterTeam {
  using Scan = cub::BlockScan<uint32_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

 public:
  struct Memory {
    uint32_t own_amounts[kDigits];
    uint32_t amounts[2][kDigits];
    uint64_t by_warp[kThreads / 32];
    uint64_t by_block[2][kMaxCluster];
    Scan::TempStorage scan;
    Crossing crossing;
  };

  __device__ ClusterTeam(Memory& memory, int blocks) : memory_(memory), blocks_(blocks) {
    for (int digit = threadIdx.x; digit < kDigits; digit += kThreads)
      memory.own_amounts[digit] = memory.amounts[0][digit] = memory.amounts[1][digit] = 0;
    meet();
  }

  __device__ int rank() const { return block() * kThreads + threadIdx.x; }
  __device__ int size() const { return blocks_ * kThreads; }

  template <class Value, class Combine>
  __device__ Value reduce(Value value, const Combine& combine) const {
    value = ThreadTeam(kThreads, memory_.by_warp).reduce(value, combine);
    if (blocks_ == 1) return value;
    auto* by_block = reinterpret_cast<Value*>(memory_.by_block[turn_ ^= 1]);
    if (threadIdx.x < blocks_) *in_block(by_block + block(), threadIdx.x) = value;
    meet();
    return ThreadTeam(blocks_).reduce(by_block[threadIdx.x & (blocks_ - 1)], combine);
  }

  template <class Fill>
  __device__ Crossing find_crossing(uint32_t wanted, const Fill& fill) const {
    fill([&](uint32_t digit, uint32_t amount) { atomicAdd(memory_.own_amounts + digit, amount); });
    __syncthreads();
    uint32_t* amounts = memory_.amounts[turn_ ^= 1];
#pragma unroll 1
    for (int digit = threadIdx.x; digit < kDigits; digit += kThreads) {
      const uint32_t amount = take(memory_.own_amounts[digit]);
#pragma unroll 1
      for (int other = 0; other < (amount > 0 ? blocks_ : 0); ++other)
        atomicAdd(in_block(amounts + digit, other), amount);
    }
    meet();

    const uint32_t first = kDigits - 1 - kOwnDigits * threadIdx.x;
    uint32_t own[kOwnDigits];
    uint32_t above[kOwnDigits];
    for (int i = 0; i < kOwnDigits; ++i) own[i] = take(amounts[first - i]);
    Scan(memory_.scan).ExclusiveSum(own, above);
    for (int i = 0; i < kOwnDigits; ++i) {
      if (above[i] < wanted && (above[i] + own[i] >= wanted || first == i))
        memory_.crossing = {first - i, above[i]};
    }
    __syncthreads();
    return memory_.crossing;
  }

 private:
  __device__ int block() const { return blockIdx.x & (blocks_ - 1); }

  __device__ static uint32_t take(uint32_t& amount) { return cuda::std::exchange(amount, 0U); }

  template <class Value>
  __device__ static Value* in_block(Value* own, [[maybe_unused]] int block) {
#if __CUDA_ARCH__ == 900
    return cooperative_groups::this_cluster().map_shared_rank(own, block);
#else
    return own;
#endif
  }

  __device__ void meet() const {
#if __CUDA_ARCH__ == 900
    if (blocks_ > 1) return cooperative_groups::this_cluster().sync();
#endif
    __syncthreads();
  }

  Memory& memory_;
  int blocks_;
  mutable int turn_ = 0;
};

struct SampleParams {
  SampleRows rows;
  int blocks;  // For each row: a power of two.
};

template <class T, int kWidth>
__global__ void __maxnreg__(64) sample_kernel(const __grid_constant__ SampleParams params) {
  extern __shared__ ClusterTeam::Memory sample_memory[];
  ptx::start_next_kernel();
  const ClusterTeam team(*sample_memory, params.blocks);
  ptx::wait_for_previous_kernel();
  RowSampler<T, kWidth, ClusterTeam>(params.rows, team, blockIdx.x / params.blocks).run();
}

}  // namespace

void launch_sample(const SampleRows& rows, Stream stream) {
  const Device device = rows.logits.device;
  const GpuInfo& gpu = gpu_info(device);
  const bool is_hopper = gpu.backend == Backend::kHopper;
  const int64_t count = rows.logits.shape[0];
  const int64_t most = std::min(2 * gpu.sms / count, rows.logits.shape[1] / (kThreads * kRowWidth));
  const int blocks =
      std::bit_floor<unsigned>(std::clamp<int64_t>(most, 1, is_hopper ? kMaxCluster : 1));
  const LaunchShape shape{dim3(count * blocks), kThreads, sizeof(ClusterTeam::Memory), blocks,
                          is_hopper};
  const DeviceGuard guard(device);
  dispatch_sampler(rows, [&]<class T, int kWidth>() {
    launch_kernel<sample_kernel<T, kWidth>>(shape, SampleParams{rows, blocks}, device, stream);
  });
}

}  // namespace nybble::layers
