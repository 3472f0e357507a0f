// Instructions for two blocks of a cluster that share their copies.
#pragma once

#include <cuda/ptx>

#include "ptx/sync.cuh"

namespace nybble::ptx {

/// Arrives, if `wanted`, on the barrier at the same address in block `rank`. There is no branch.
__device__ __forceinline__ void arrive_at_block(int rank, SharedAddress barrier,
                                                bool wanted = true) {
  asm volatile(
      "{ .reg .pred p; .reg .b32 barrier; setp.ne.b32 p, %2, 0;\n"
      "mapa.shared::cluster.u32 barrier, %1, %0;\n"
      "@p mbarrier.arrive.shared::cluster.b64 _, [barrier], %3; }" ::"r"(rank),
      "r"(barrier), "r"(int{wanted}), "n"(kArrival)
      : "memory");
}

/// As `cp_async_tensor`, to the same addresses in both blocks.
__device__ __forceinline__ void cp_async_tensor_to_pair(SharedAddress target, const void* map,
                                                        const int32_t (&corner)[4],
                                                        SharedAddress barrier, uint64_t l2_policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::"
      "cluster.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7, %8;" ::"r"(target),
      "l"(map), "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(corner[3]), "r"(barrier),
      "h"(uint16_t{3}), "l"(l2_policy)
      : "memory");
}

__device__ __forceinline__ void cp_async_tensor_to_pair(SharedAddress target, const void* map,
                                                        const int32_t (&corner)[3],
                                                        SharedAddress barrier) {
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_cluster, cuda::ptx::space_global,
                                  &shared_at<char>(target), map, corner,
                                  &shared_at<uint64_t>(barrier), uint16_t{3});
}

/// As `cp_async_bulk`, likewise.
__device__ __forceinline__ void cp_async_bulk_to_pair(SharedAddress target, const void* source,
                                                      int bytes, SharedAddress barrier,
                                                      uint64_t l2_policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      ".L2::cache_hint [%0], [%1], %2, [%3], %4, %5;" ::"r"(target),
      "l"(source), "r"(bytes), "r"(barrier), "h"(uint16_t{3}), "l"(l2_policy)
      : "memory");
}

}  // namespace nybble::ptx
