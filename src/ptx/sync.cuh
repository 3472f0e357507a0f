// Synchronising instructions that cuda::ptx lacks.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "ptx/shared.cuh"

// Instructions from sm_90 on, and what stands in for them before.
#if __CUDA_ARCH__ >= 900
#define NYBBLE_ELECT "elect.sync _|p, 0xffffffff;"
#define NYBBLE_WAIT "try_wait"
#else
#define NYBBLE_ELECT ".reg .u32 lane; mov.u32 lane, %%laneid; setp.eq.u32 p, lane, 0;"
#define NYBBLE_WAIT "test_wait"
#endif

namespace nybble::ptx {

/// What one arrival counts for. racecheck does not see that a lane which arrives after `__syncwarp`
/// speaks for its warp. In a build for that tool each lane arrives, for a 32nd of the whole.
#ifdef NYBBLE_RACECHECK
inline constexpr int kArrival = 32;
#else
inline constexpr int kArrival = 1;
#endif

// Dependent launch, for kernels that are also built for GPUs where nybble does not use it.

__device__ __forceinline__ void start_next_kernel() {
#if __CUDA_ARCH__ == 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ == 900
  cudaGridDependencySynchronize();
#endif
}

/// For a block that is there only to keep its place on an SM. When the previous kernel ends, the
/// next one's last blocks are still being placed, and must not find this place free.
__device__ __forceinline__ void stay_idle() {
  wait_for_previous_kernel();
#if __CUDA_ARCH__ == 900
  constexpr uint32_t kClocks = 1600;
  const auto start = static_cast<uint32_t>(clock());
  while (static_cast<uint32_t>(clock()) - start < kClocks) __nanosleep(64);
#endif
}

/// Waits until `threads` threads have reached barrier `id`. `__syncthreads` uses barrier 0.
__device__ __forceinline__ void named_barrier(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// The same while some of those threads may still be meeting at other barriers. racecheck then
/// overlooks this one, so in its build they meet twice.
__device__ __forceinline__ void rejoin(int id, int threads) {
  named_barrier(id, threads);
  if constexpr (kArrival > 1) named_barrier(id, threads);
}

/// Counts as having reached a barrier, and goes on.
__device__ __forceinline__ void pass_named_barrier(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// A whole warp waits for an mbarrier's phase. The branch is marked uniform, which lets the
/// compiler keep the loop around it in uniform registers.
__device__ __forceinline__ void mbarrier_wait(SharedAddress barrier, uint32_t phase) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier." NYBBLE_WAIT
      ".parity.shared.b64 done, [%0], %1;\n"
      "@!done bra.uni again; }" ::"r"(barrier),
      "r"(phase)
      : "memory");
}

__device__ __forceinline__ void mbarrier_init(SharedAddress barrier, int arrivals) {
  cuda::ptx::mbarrier_init(&shared_at<uint64_t>(barrier), kArrival * arrivals);
}

__device__ __forceinline__ bool mbarrier_done(SharedAddress barrier, uint32_t phase) {
  return cuda::ptx::mbarrier_test_wait_parity(&shared_at<uint64_t>(barrier), phase);
}

/// Goes before an instruction that arrives with a count of 1.
__device__ __forceinline__ void complete_arrival([[maybe_unused]] SharedAddress barrier) {
#ifdef NYBBLE_RACECHECK
  cuda::ptx::mbarrier_arrive(&shared_at<uint64_t>(barrier), kArrival - 1);
#endif
}

__device__ __forceinline__ void mbarrier_arrive(SharedAddress barrier) {
  complete_arrival(barrier);
  cuda::ptx::mbarrier_arrive(&shared_at<uint64_t>(barrier));
}

/// One lane of a converged warp arrives, if `wanted`. There is no branch: inside a run of wgmma,
/// one would make the compiler wait for every product in turn.
__device__ __forceinline__ void mbarrier_arrive_once(SharedAddress barrier, bool wanted) {
  if constexpr (kArrival > 1) {
    if (wanted) cuda::ptx::mbarrier_arrive(&shared_at<uint64_t>(barrier));
    return;
  }
  asm volatile("{ .reg .pred p; " NYBBLE_ELECT
               " setp.ne.and.b32 p, %1, 0, p;\n"
               "@p mbarrier.arrive.shared.b64 _, [%0]; }" ::"r"(barrier),
               "r"(int{wanted})
               : "memory");
}

/// Arrives, and makes the phase also wait for copies of `bytes` in all.
__device__ __forceinline__ void mbarrier_expect(SharedAddress barrier, uint32_t bytes) {
  complete_arrival(barrier);
  cuda::ptx::mbarrier_arrive_expect_tx(cuda::ptx::sem_release, cuda::ptx::scope_cta,
                                       cuda::ptx::space_shared, &shared_at<uint64_t>(barrier),
                                       bytes);
}

/// The same without an arrival.
__device__ __forceinline__ void mbarrier_add_bytes(SharedAddress barrier, uint32_t bytes) {
  asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

/// Orders this thread's accesses of shared memory with those of tensor copies and wgmma.
__device__ __forceinline__ void fence_async_proxy() {
#if __CUDA_ARCH__ == 900
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
#endif
}

/// A warpgroup gives up registers, down to `kCount` a thread.
template <int kCount>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

/// A warpgroup takes registers that others gave up, up to `kCount` a thread.
template <int kCount>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

/// True in one lane of a converged warp, always the same one. Unlike a test of the lane index, it
/// tells the compiler so, which spares each bulk copy a loop over the lanes.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; " NYBBLE_ELECT " selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

}  // namespace nybble::ptx

#undef NYBBLE_ELECT
#undef NYBBLE_WAIT
