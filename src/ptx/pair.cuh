// Instructions for two blocks of a cluster that share their copies.
#pragma once

#include "ptx/shared.cuh"

namespace nybble::ptx {

/// Arrives on the barrier at the same address in block `rank`.
__device__ __forceinline__ void arrive_at_block(int rank, SharedAddress barrier) {
  asm volatile(
      "{ .reg .b32 barrier; mapa.shared::cluster.u32 barrier, %1, %0;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [barrier]; }" ::"r"(rank),
      "r"(barrier)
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

}  // namespace nybble::ptx
