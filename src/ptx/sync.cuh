// Synchronising instructions that cuda::ptx lacks.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "ptx/shared.cuh"

namespace nybble::ptx {

/// Waits until `threads` threads have reached barrier `id`. `__syncthreads` uses barrier 0.
__device__ __forceinline__ void named_barrier(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// A whole warp waits for an mbarrier's phase. The branch is marked uniform, which lets the
/// compiler keep the loop around it in uniform registers.
__device__ __forceinline__ void mbarrier_wait(SharedAddress barrier, uint32_t phase) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
      "@!done bra.uni again; }" ::"r"(barrier),
      "r"(phase)
      : "memory");
}

__device__ __forceinline__ void mbarrier_init(SharedAddress barrier, int arrivals) {
  cuda::ptx::mbarrier_init(&shared_at<uint64_t>(barrier), arrivals);
}

__device__ __forceinline__ bool mbarrier_done(SharedAddress barrier, uint32_t phase) {
  return cuda::ptx::mbarrier_test_wait_parity(&shared_at<uint64_t>(barrier), phase);
}

__device__ __forceinline__ void mbarrier_arrive(SharedAddress barrier) {
  cuda::ptx::mbarrier_arrive(&shared_at<uint64_t>(barrier));
}

/// One lane of a converged warp arrives, if `wanted`. There is no branch: inside a run of wgmma,
/// one would make the compiler wait for every product in turn.
__device__ __forceinline__ void mbarrier_arrive_once(SharedAddress barrier, bool wanted) {
  asm volatile(
      "{ .reg .pred p; elect.sync _|p, 0xffffffff; setp.ne.and.b32 p, %1, 0, p;\n"
      "@p mbarrier.arrive.shared.b64 _, [%0]; }" ::"r"(barrier),
      "r"(int{wanted})
      : "memory");
}

/// Arrives, and makes the phase also wait for copies of `bytes` in all.
__device__ __forceinline__ void mbarrier_expect(SharedAddress barrier, uint32_t bytes) {
  cuda::ptx::mbarrier_arrive_expect_tx(cuda::ptx::sem_release, cuda::ptx::scope_cta,
                                       cuda::ptx::space_shared, &shared_at<uint64_t>(barrier),
                                       bytes);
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
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

}  // namespace nybble::ptx
