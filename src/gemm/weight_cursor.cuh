// Copies a run of tiles to shared memory, chunk after chunk. Used by a whole warp.
#pragma once

#include "gemm/dense_tile.cuh"
#include "gemm/params.h"
#include "ptx/copy.cuh"
#include "ptx/pair.cuh"
#include "ptx/sync.cuh"

namespace nybble::gemm {

template <bool kHasParams>
class PackedCursor {
 public:
  template <class Plan>
  __device__ PackedCursor(const Params<Plan>& params, Range tiles, int first_chunk, int chunk_step,
                          bool read_once)
      : policy_(ptx::l2_policy(read_once)) {
    const WeightOperand& weight = params.problem.weight;
    const Layout& layout = weight.layout;
    codes_ = weight.data + layout.codes_at(first_chunk, tiles.first);
    params_ = weight.data + layout.params_at(first_chunk, tiles.first);
    code_bytes_ = ptx::warp_uniform(tiles.count * layout.code_bytes());
    param_bytes_ = ptx::warp_uniform(tiles.count * layout.param_bytes());
    code_step_ = ptx::warp_uniform(layout.codes_at(chunk_step, 0));
    param_step_ = ptx::warp_uniform(layout.params_at(chunk_step, 0) - layout.params_at(0, 0));
  }

  __device__ int code_bytes() const { return code_bytes_; }

  /// A packed weight may be copied at once.
  __device__ void start(int /*chunks*/) const {}

  /// Brings the next chunk into L2.
  __device__ void prefetch() {
    if (ptx::elect_one()) {
      ptx::prefetch_bulk(codes_, code_bytes_);
      if constexpr (kHasParams) ptx::prefetch_bulk(params_, param_bytes_);
    }
    advance();
  }

  /// Copies the next chunk, as one arrival on `barrier`. Two blocks that want the same chunk pass
  /// their `side`, 0 or 1, and each copies half of the codes for both.
  __device__ void copy(ptx::SharedAddress codes, ptx::SharedAddress params,
                       ptx::SharedAddress barrier, int side = -1) {
    if (ptx::elect_one()) {
      ptx::mbarrier_expect(barrier, code_bytes_ + param_bytes_);
      const int half = code_bytes_ / 2;
      side < 0 ? ptx::cp_async_bulk(codes, codes_, code_bytes_, barrier, policy_)
               : ptx::cp_async_bulk_to_pair(codes + side * half, codes_ + side * half, half,
                                            barrier, policy_);
      if constexpr (kHasParams) ptx::cp_async_bulk(params, params_, param_bytes_, barrier, policy_);
    }
    advance();
  }

 private:
  __device__ void advance() {
    codes_ += code_step_;
    params_ += param_step_;
  }

  const uint8_t* codes_;
  const uint8_t* params_;
  int code_bytes_;
  int param_bytes_;
  uint64_t code_step_;
  uint64_t param_step_;
  uint64_t policy_;
};

/// The weight's map is [k][2][n / 2] if it is paired, and else [k][1][n].
template <int kBoxTiles>
class DenseCursor {
  static constexpr int kBoxBytes = kBoxTiles * kTileRows * kSlabRowBytes;

 public:
  template <class Plan>
  __device__ DenseCursor(const Params<Plan>& params, Range tiles, int first_chunk, int chunk_step,
                         bool read_once)
      : map_(&params.weight_map),
        tile_rows_(params.problem.weight.paired ? kTilePairs : kTileRows),
        first_row_(tiles.first * tile_rows_),
        boxes_(ceil_div(tiles.count, kBoxTiles) * kChunkSlabs),
        col_(first_chunk * kChunkCols),
        col_step_(chunk_step * kChunkCols),
        policy_(ptx::l2_policy(read_once)) {}

  __device__ int code_bytes() const { return boxes_ * kBoxBytes; }

  /// Waits for the previous kernel, which may be writing the weight. L2 gets some chunks meanwhile.
  __device__ void start(int chunks) const {
    if (ptx::elect_one()) {
#pragma unroll 1
      for (int chunk = 0; chunk < chunks; ++chunk) {
        for_each_box(col_ + chunk * col_step_, [&](int /*box*/, const int32_t (&corner)[3]) {
          ptx::prefetch_tensor(map_, corner, policy_);
        });
      }
    }
    __syncwarp();
    ptx::wait_for_previous_kernel();
  }

  __device__ void copy(ptx::SharedAddress codes, ptx::SharedAddress /*params*/,
                       ptx::SharedAddress barrier, int /*side*/ = -1) {
    if (ptx::elect_one()) {
      ptx::mbarrier_expect(barrier, code_bytes());
      for_each_box(col_, [&](int box, const int32_t (&corner)[3]) {
        ptx::cp_async_tensor(codes + box * kBoxBytes, map_, corner, barrier, policy_);
      });
    }
    col_ += col_step_;
  }

 private:
  template <class Function>
  __device__ void for_each_box(int col, const Function& function) const {
    int row = first_row_;
#pragma unroll 1
    for (int box = 0; box < boxes_; box += kChunkSlabs, row += kBoxTiles * tile_rows_) {
#pragma unroll
      for (int slab = 0; slab < kChunkSlabs; ++slab)
        function(box + slab, {col + slab * kSlabCols, 0, row});
    }
  }

  const CUtensorMap* map_;
  int tile_rows_;
  int first_row_;
  int boxes_;
  int col_;
  int col_step_;
  uint64_t policy_;
};

template <int kBits, bool kHasParams, int kBoxTiles>
using WeightCursor =
    std::conditional_t<kBits == 16, DenseCursor<kBoxTiles>, PackedCursor<kHasParams>>;

}  // namespace nybble::gemm
