// Asynchronous copies that cuda::ptx lacks.
#pragma once

#include <bit>
#include <cstdint>
#include <cuda/ptx>

#include "ptx/global.h"
#include "ptx/shared.cuh"
#include "ptx/sync.cuh"

namespace nybble::ptx {

/// Copies 16 bytes, past L1.
__device__ __forceinline__ void cp_async_16(SharedAddress target, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
}

/// Copies the first `bytes` of 16, and writes zeros for the others. The source must exist anyway.
__device__ __forceinline__ void cp_async_16(SharedAddress target, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(bytes)
               : "memory");
}

/// Copies 4, 8 or 16 bytes if they are `wanted`, and else writes zeros. The source must exist
/// anyway.
template <int kBytes>
__device__ __forceinline__ void cp_async_or_zero(SharedAddress target, const void* source,
                                                 bool wanted) {
  const int bytes = wanted ? kBytes : 0;
  if constexpr (kBytes == 16) {
    cp_async_16(target, source, bytes);
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(target), "l"(source),
                 "n"(kBytes), "r"(bytes)
                 : "memory");
  }
}

/// Makes this thread arrive once its copies so far have landed.
__device__ __forceinline__ void cp_async_arrive(SharedAddress barrier) {
  complete_arrival(barrier);
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

__device__ __forceinline__ void cp_async_wait_all() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

__device__ __forceinline__ void cp_async_commit() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Waits until at most `kPending` of this thread's committed groups are unfinished.
template <int kPending>
__device__ __forceinline__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// Copies the box of a tensor map that starts at `corner`.
__device__ __forceinline__ void cp_async_tensor(SharedAddress target, const void* map,
                                                const int32_t (&corner)[3], SharedAddress barrier) {
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_cluster, cuda::ptx::space_global,
                                  &shared_at<char>(target), map, corner,
                                  &shared_at<uint64_t>(barrier));
}

__device__ __forceinline__ void cp_async_tensor(SharedAddress target, const void* map,
                                                const int32_t (&corner)[3], SharedAddress barrier,
                                                uint64_t l2_policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(target),
      "l"(map), "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(barrier), "l"(l2_policy)
      : "memory");
}

__device__ __forceinline__ void cp_async_tensor(SharedAddress target, const void* map,
                                                const int32_t (&corner)[4], SharedAddress barrier,
                                                uint64_t l2_policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(target),
      "l"(map), "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(corner[3]), "r"(barrier),
      "l"(l2_policy)
      : "memory");
}

/// The other way, as part of this thread's next bulk group. What lies outside the tensor is left
/// out.
__device__ __forceinline__ void store_tensor(const void* map, const int32_t (&corner)[2],
                                             SharedAddress source) {
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_global, cuda::ptx::space_shared, map, corner,
                                  &shared_at<char>(source));
}

/// Brings that box into L2.
__device__ __forceinline__ void prefetch_tensor(const void* map, const int32_t (&corner)[4],
                                                uint64_t l2_policy) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.4d.L2.global.L2::cache_hint [%0, {%1, %2, %3, %4}], %5;" ::"l"(
          map),
      "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(corner[3]), "l"(l2_policy)
      : "memory");
}

__device__ __forceinline__ void prefetch_tensor(const void* map, const int32_t (&corner)[3],
                                                uint64_t l2_policy) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint [%0, {%1, %2, %3}], %4;" ::"l"(
          map),
      "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "l"(l2_policy)
      : "memory");
}

__device__ __forceinline__ void prefetch_bulk(const void* source, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes) : "memory");
}

__device__ __forceinline__ void prefetch_tensor_map(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

/// Sends 16 bytes to the same address in block `rank` of the cluster, and counts them on its
/// barrier.
template <class Four>
__device__ __forceinline__ void send_to_block(int rank, SharedAddress target, Four four,
                                              SharedAddress barrier) {
  const auto value = std::bit_cast<uint4>(four);
  asm volatile(
      "{ .reg .b32 target, barrier;\n"
      "mapa.shared::cluster.u32 target, %1, %0;\n"
      "mapa.shared::cluster.u32 barrier, %2, %0;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
      " [target], {%3, %4, %5, %6}, [barrier]; }" ::"r"(rank),
      "r"(target), "r"(barrier), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w)
      : "memory");
}

/// An L2 policy. Data that is read once should make way first.
__device__ __forceinline__ uint64_t l2_policy(bool read_once) {
  uint64_t policy;
  if (read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  return policy;
}

__device__ __forceinline__ void cp_async_bulk(SharedAddress target, const void* source, int bytes,
                                              SharedAddress barrier, uint64_t l2_policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(target),
      "l"(source), "r"(bytes), "r"(barrier), "l"(l2_policy)
      : "memory");
}

}  // namespace nybble::ptx
