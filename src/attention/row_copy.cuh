// Copies rows from anywhere into slabs, with cp.async. Used by a whole warp.
#pragma once

#include "attention/tile_copy.h"
#include "ptx/copy.cuh"
#include "ptx/sync.cuh"

namespace nybble::attn {

/// Each lane arrives once its copies have landed. wgmma sees them only after a fence, which takes a
/// wait.
template <bool kForWgmma>
__device__ __forceinline__ void arrive_after_copies(ptx::SharedAddress barrier) {
  if constexpr (kForWgmma) {
    ptx::cp_async_wait_all();
    ptx::fence_async_proxy();
    ptx::mbarrier_arrive(barrier);
  } else {
    ptx::cp_async_arrive(barrier);
  }
}

/// Each lane finds one of up to 32 rows. Eight lanes then copy a row's part of each slab.
template <int kSlabs, int kSlabRows>
struct RowCopy {
  int row_bytes;  ///< What follows them in the slabs becomes zeros.
  int piece_bytes;

  /// Lane i gives row i, which becomes zeros unless it is `wanted`. Its address must be good
  /// anyway.
  __device__ __forceinline__ void operator()(const char* own, bool wanted, int rows,
                                             ptx::SharedAddress first) const {
    piece_bytes == 16 ? copy<16>(own, wanted, rows, first) : copy<8>(own, wanted, rows, first);
  }

 private:
  template <int kPiece>
  __device__ __forceinline__ void copy(const char* own, bool wanted, int rows,
                                       ptx::SharedAddress first) const {
    const unsigned all_wanted = __ballot_sync(~0U, wanted);
    const int lane = threadIdx.x % 32;
#pragma unroll(kPiece == 16 && kSlabs <= 2 ? 4 : 1)
    for (int base = 0; base < rows; base += 4) {
      const int row = base + lane / 8;
      const auto* source =
          reinterpret_cast<const char*>(__shfl_sync(~0U, reinterpret_cast<uintptr_t>(own), row));
      const bool is_wanted = (all_wanted >> row & 1) != 0;
      const ptx::SharedAddress target = first + slab_offset(row, lane % 8 * 16);
#pragma unroll
      for (int i = 0; i < kSlabs * 16 / kPiece; ++i) {
        const int slab = i * kPiece / 16;
        const int byte = slab * kSlabRowBytes + lane % 8 * 16 + i * kPiece % 16;
        ptx::cp_async_or_zero<kPiece>(target + slab * kSlabRows * kSlabRowBytes + i * kPiece % 16,
                                      source + (byte < row_bytes ? byte : 0),
                                      is_wanted && byte < row_bytes);
      }
    }
  }
};

/// Copies some rows of one KV head's queries, in groups of kSlabRows. Later rows get anything.
/// `arrive_after_copies` must follow, on `barrier`.
template <int kSlabs, int kSlabRows>
__device__ __forceinline__ void copy_queries(const Problem& problem, const QueryCopy& how,
                                             const Sequence& sequence, int kv_head, Range rows,
                                             ptx::SharedAddress target,
                                             ptx::SharedAddress barrier) {
  if constexpr (kSlabRows == 64) {
    if (how.has_map && rows.count > 0) {
      const Query first = problem.query(sequence, kv_head, rows.first);
      const int slab_cols = kSlabRowBytes / size_of(problem.q_dtype);
      if (ptx::elect_one()) {
        ptx::mbarrier_add_bytes(barrier, kSlabs * kSlabRows * kSlabRowBytes);
#pragma unroll 1
        for (int slab = 0; slab < kSlabs; ++slab) {
          ptx::cp_async_tensor(target + slab * kSlabRows * kSlabRowBytes, &how.map,
                               {slab * slab_cols, first.head, first.token,
                                problem.q.outer_stride == 0 ? 0 : sequence.index},
                               barrier, ptx::l2_policy(true));
        }
      }
      return __syncwarp();
    }
  }
  constexpr int kStep = smaller(kSlabRows, 32);
  const RowCopy<kSlabs, kSlabRows> copy{problem.d * size_of(problem.q_dtype), how.piece_bytes};
#pragma unroll 1
  for (int done = 0; done < rows.count; done += kStep) {
    const int row = min(done + static_cast<int>(threadIdx.x % 32), rows.count - 1);
    copy(problem.q_row(problem.query(sequence, kv_head, rows.first + row)), true,
         min(kStep, rows.count - done),
         target + (done / kSlabRows * kSlabs * kSlabRows + done % kSlabRows) * kSlabRowBytes);
  }
}

}  // namespace nybble::attn
