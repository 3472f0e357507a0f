// The GPU's team for `sample`: a block or, on Hopper while there are SMs to spare, a cluster.
#include <cooperative_groups.h>

#include <cub/block/block_scan.cuh>

#include "device/team.cuh"
#include "device/warp.cuh"
#include "layers/sample.h"
#include "ptx/copy.cuh"
#include "runtime/dispatch.h"

namespace nybble::layers {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / 32;
constexpr int kOwnDigits = kDigits / kThreads;

// Blocks write to each other, and then meet. They use two sets of places in turn, so that no one
// writes where another may still be reading.
class ClusterTeam {
  using Scan = cub::BlockScan<uint32_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

 public:
  struct Memory {
    uint32_t own_amounts[kDigits];
    uint32_t amounts[2][kDigits];
    uint4 by_warp[2][kMaxCluster * kWarps];
    uint64_t barriers[2];
    Scan::TempStorage scan;
    Crossing crossing;
  };

  __device__ ClusterTeam(Memory& memory, int blocks) : memory_(memory), blocks_(blocks) {
    for (int digit = threadIdx.x; digit < kDigits; digit += kThreads)
      memory.own_amounts[digit] = memory.amounts[0][digit] = memory.amounts[1][digit] = 0;
    // synccheck loses track of these barriers if two lanes start them just before `meet`.
    if (blocks > 1 && threadIdx.x == 0) {
      for (int turn : {0, 1}) ptx::mbarrier_init(barrier(turn), 1);
    }
    __syncthreads();
    meet();
  }

  __device__ int rank() const { return block() * kThreads + threadIdx.x; }
  __device__ int size() const { return blocks_ * kThreads; }

  /// The largest key in this thread's set, of at least so many sets.
  __device__ uint32_t top_of_set(uint32_t key, unsigned sets) const {
    return ThreadTeam(min(std::bit_floor(size() / sets), 32U))
        .reduce(key, [](uint32_t a, uint32_t b) { return max(a, b); });
  }

  template <class Value>
  __device__ Value gather(Value value) const {
    uint4* places = memory_.by_warp[gathers_ % 2];
    value = warp_reduce(value, Plus{});
    exchange(std::bit_cast<uint4>(value), places);
    ++gathers_;
    value = {};
#pragma unroll 1
    for (int warp = lane(); warp < kWarps * blocks_; warp += 32) {
      value = value + std::bit_cast<Value>(places[warp]);
    }
    return warp_reduce(value, Plus{});
  }

  template <class Fill>
  __device__ Crossing find_crossing(uint32_t wanted, const Fill& fill) const {
    fill([&](uint32_t digit) { atomicAdd(memory_.own_amounts + digit, 1); });
    __syncthreads();
    uint32_t* amounts = memory_.amounts[crossings_++ % 2];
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
  __device__ static int lane() { return threadIdx.x % 32; }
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

  __device__ ptx::SharedAddress barrier(int turn) const {
    return __cvta_generic_to_shared(memory_.barriers + turn);
  }

  // Puts the warp's value in each block's `places`, and waits for all. Unlike `meet`, this has no
  // fence.
  __device__ void exchange(uint4 own, uint4* places) const {
    uint4* place = places + rank() / 32;
#if __CUDA_ARCH__ == 900
    if (blocks_ > 1) {
      const ptx::SharedAddress arrived = barrier(gathers_ % 2);
      if (threadIdx.x == 0) ptx::mbarrier_expect(arrived, sizeof own * kWarps * blocks_);
      if (lane() < blocks_)
        ptx::send_to_block(lane(), __cvta_generic_to_shared(place), own, arrived);
      __syncwarp();
      return ptx::mbarrier_wait(arrived, gathers_ / 2 % 2);
    }
#endif
    if (lane() == 0) *place = own;
    __syncthreads();
  }

  __device__ void meet() const {
#if __CUDA_ARCH__ == 900
    if (blocks_ > 1) return cooperative_groups::this_cluster().sync();
#endif
    __syncthreads();
  }

  Memory& memory_;
  int blocks_;
  mutable unsigned gathers_ = 0;
  mutable unsigned crossings_ = 0;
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
  dispatch<1, kRowWidth>(has_vector_rows({rows.logits, rows.marks, rows.noise}) ? kRowWidth : 1,
                         [&](auto width) {
                           dispatch_float(rows.logits.dtype, [&]<class T>() {
                             launch_kernel<sample_kernel<T, decltype(width)::value>>(
                                 shape, SampleParams{rows, blocks}, device, stream);
                           });
                         });
}

}  // namespace nybble::layers
