// GEMM on a packed weight for sm_80 and newer, on mma.sync and cp.async alone.
//
//   block   one patch after another: a run of tiles by up to 16 tokens, over all of k
//   team    the patch over every `teams`-th chunk, in a pipeline of its own
//   warp    up to four of the patch's tiles
//
// A wide patch has up to 64 tokens, one team, and two tiles a warp.
#pragma once

#include "gemm/block_product.cuh"
#include "gemm/gather.cuh"
#include "gemm/params.h"
#include "gemm/team_sums.cuh"
#include "gemm/wide_product.cuh"
#include "ptx/copy.cuh"
#include "ptx/sync.cuh"

namespace nybble::gemm {

/// A team's threads copy its chunks of a patch, each call the next one, as one group of copies.
template <int kSlabs>
class TeamCopier {
 public:
  __device__ TeamCopier(const Params<PortablePlan>& params, Range tiles, Range tokens, int warp)
      : params_(params),
        tokens_(tokens),
        chunk_(plan_.teams.team_of(warp)),
        first_byte_(ptx::pinned(16 * (32 * plan_.teams.place_of(warp) + threadIdx.x % 32))) {
    const Layout& layout = params.problem.weight.layout;
    const int teams = plan_.teams.count;
    codes_ = {layout.codes_at(chunk_, tiles.first), ptx::pinned(layout.codes_at(teams, 0)),
              ptx::pinned(tiles.count * layout.code_bytes())};
    tile_params_ = {layout.params_at(chunk_, tiles.first),
                    ptx::pinned(layout.params_at(teams, 0) - layout.params_at(0, 0)),
                    ptx::pinned(tiles.count * layout.param_bytes())};

    const Activations& x = params.problem.x;
    const int token = first_byte_ / kChunkBytes;
    const int byte = first_byte_ % kChunkBytes;
    whole_chunks_ = ptx::pinned(params.x_copy == XCopy::kGather ? 0 : x.k / kChunkCols);
    x_source_ =
        ptx::pinned(reinterpret_cast<uintptr_t>(x.rows.address(tokens.first + token, 0) + byte));
    x_row_ = ptx::pinned(byte / kSlabRowBytes * plan_.slabs.rows + token);
    x_rows_end_ = ptx::pinned(x_row_ - token + tokens.count);
  }

  __device__ __forceinline__ void copy_next(ptx::SharedAddress stage) {
    if (chunk_ < params_.problem.weight.layout.chunks) {
      copy_run(stage + plan_.codes_offset, codes_);
      copy_run(stage + plan_.params_offset, tile_params_);
      chunk_ < whole_chunks_ ? copy_x(stage) : kSlabs == 1 ? copy_end_of_x(stage) : gather_x(stage);
      chunk_ += plan_.teams.count;
    }
    ptx::cp_async_commit();
  }

 private:
  static constexpr int kChunkBytes = kSlabs * kSlabRowBytes;

  // The next bytes of the weight to copy, and how far on the ones after them are.
  struct Run {
    int64_t offset;
    int64_t step;
    int bytes;
  };

  __device__ int team_bytes() const { return 16 * 32 * plan_.teams.warps; }

  __device__ void copy_run(ptx::SharedAddress target, Run& run) const {
    const uint8_t* source = params_.problem.weight.data + run.offset;
#pragma unroll 1
    for (int byte = first_byte_; byte < run.bytes; byte += 2 * team_bytes()) {
      ptx::cp_async_16(target + byte, source + byte);
      const int second = byte + team_bytes();
      if (second < run.bytes) ptx::cp_async_16(target + second, source + second);
    }
    run.offset += run.step;
  }

  // Eight threads take a token in each slab.
  __device__ void copy_x(ptx::SharedAddress target) const {
    const int step = team_bytes() / kChunkBytes;
    const int64_t stride = kSlabs * step * params_.problem.x.rows.stride;
    const char* source = reinterpret_cast<const char*>(x_source_) + chunk_ * kChunkBytes;
    const int byte = first_byte_ % kSlabRowBytes;
#pragma unroll 1
    for (int row = x_row_; row < x_rows_end_; row += 2 * step, source += 2 * stride) {
      ptx::cp_async_16(target + slab_offset(row, byte), source);
      if (row + step < x_rows_end_)
        ptx::cp_async_16(target + slab_offset(row + step, byte), source + stride);
    }
  }

  // In these two, columns past k become zeros. 8-bit x is always direct.
  __device__ void copy_end_of_x(ptx::SharedAddress target) const {
    const Activations& x = params_.problem.x;
    const int byte = first_byte_ % kChunkBytes;
    const int col = chunk_ * kChunkCols + byte;
    const int bytes = min(max(x.k - col, 0), 16);
#pragma unroll 1
    for (int token = first_byte_ / kChunkBytes; token < tokens_.count;
         token += team_bytes() / kChunkBytes) {
      ptx::cp_async_16(target + slab_offset(token, byte),
                       x.rows.at<char>(tokens_.first + token, bytes > 0 ? col : 0), bytes);
    }
  }

  __device__ void gather_x(ptx::SharedAddress target) const {
    const int first_col = first_byte_ % kChunkBytes / 2;
#pragma unroll 1
    for (int col = first_col; col < first_col + 8; col += 2) {
      const ColumnGather gather(params_.problem.x, chunk_ * kChunkCols + col);
#pragma unroll 2
      for (int token = first_byte_ / kChunkBytes; token < tokens_.count;
           token += team_bytes() / kChunkBytes)
        ptx::shared_at<uint32_t>(target + plan_.slabs.offset(token, col)) =
            gather(tokens_.first + token);
    }
  }

  const Params<PortablePlan>& params_;
  const PortablePlan& plan_ = params_.plan;
  Range tokens_;
  int chunk_;
  int first_byte_;
  Run codes_;
  Run tile_params_;

  // Of x: the chunks that need no gathering, and this thread's first piece in the first one.
  int whole_chunks_;
  uintptr_t x_source_;
  int x_row_;
  int x_rows_end_;
};

/// Calls `multiply(stage)` for each of the team's chunks of a patch. A warp that `copies_last` does
/// its part of the next copies after that.
template <int kSlabs, class Multiply>
__device__ __forceinline__ void for_each_chunk(const Params<PortablePlan>& params,
                                               ptx::SharedAddress shared, Range tiles, Range tokens,
                                               int warp, bool copies_last,
                                               const Multiply& multiply) {
  const PortablePlan& plan = params.plan;
  const int team = plan.teams.team_of(warp);
  const auto stage = [&](unsigned step) {
    return shared + (step % kPortableStages * plan.teams.count + team) * plan.team_bytes;
  };
  TeamCopier<kSlabs> copier(params, tiles, tokens, warp);
  const int steps =
      (params.problem.weight.layout.chunks - team + plan.teams.count - 1) >> plan.teams.log2_count;
#pragma unroll 1
  for (int step = 1 - kPortableStages; step < steps; ++step) {
    // Past the barrier, this step's copies have landed, and the team has left the last step's
    // stage.
    ptx::cp_async_wait<kPortableStages - 2>();
    ptx::named_barrier(1 + team, 32 * plan.teams.warps);
    if (!copies_last) copier.copy_next(stage(step + kPortableStages - 1));
    if (step >= 0) multiply(stage(step));
    if (copies_last) copier.copy_next(stage(step + kPortableStages - 1));
  }
  __syncwarp();
}

template <class Product>
concept IsWide = Product::kTokenTiles * kMmaTokens > kTeamedTokens;

/// Where in its first stage a team leaves a tile's sums.
template <class Product>
__device__ int sums_offset(const PortablePlan& plan, int tile) {
  constexpr int kBytes = TeamSums<Product>::kTileBytes;
  if constexpr (IsWide<Product>) {
    return tile * kBytes;
  } else {
    static_assert(kBytes <= Product::kCodeBytes);
    return plan.codes_offset + tile * Product::kCodeBytes;
  }
}

template <class Product>
__device__ __forceinline__ void multiply_patch(const Params<PortablePlan>& params,
                                               ptx::SharedAddress shared, Range tiles, Range tokens,
                                               int warp) {
  const PortablePlan& plan = params.plan;
  const Layout& layout = params.problem.weight.layout;
  const Range mine = plan.teams.share(warp, tiles.count);
  const int first_codes = plan.codes_offset + mine.first * Product::kCodeBytes;
  Product product(plan.slabs, 0, params.problem.weight);
  typename Product::Sums sums[kMaxWarpTiles] = {};
  for_each_chunk<Product::kSlabs>(
      params, shared, tiles, tokens, warp, false, [&](ptx::SharedAddress stage) {
        product.load_x(stage);
#pragma unroll
        for (int tile = 0; tile < kMaxWarpTiles; ++tile) {
          if (tile >= mine.count) break;
          product.accumulate(
              sums[tile], stage + first_codes + tile * Product::kCodeBytes,
              stage + plan.params_offset + (mine.first + tile) * layout.param_bytes());
        }
      });

  shared += plan.teams.team_of(warp) * plan.team_bytes;
#pragma unroll
  for (int tile = 0; tile < kMaxWarpTiles; ++tile) {
    if (tile < mine.count)
      TeamSums<Product>::put(shared + sums_offset<Product>(plan, mine.first + tile), sums[tile]);
  }
}

/// Of a scheduler's two warps, one copies while the other multiplies.
template <IsWide Product>
__device__ __forceinline__ void multiply_patch(const Params<PortablePlan>& params,
                                               ptx::SharedAddress shared, Range tiles, Range tokens,
                                               int warp) {
  const int first = warp * Product::kTiles;
  Product product(params.plan, params.problem.weight, warp);
  typename Product::Sums sums[Product::kTiles] = {};
  for_each_chunk<Product::kSlabs>(params, shared, tiles, tokens, warp, warp < kTeamedWarps / 2,
                                  [&](ptx::SharedAddress stage) {
                                    if (first < tiles.count) product.accumulate(sums, stage);
                                  });

  __syncthreads();
  if (first >= tiles.count) return;
#pragma unroll
  for (int tile = 0; tile < Product::kTiles; ++tile)
    TeamSums<Product>::put(shared + sums_offset<Product>(params.plan, first + tile), sums[tile]);
}

template <class Product>
__global__ void __launch_bounds__(32 * kTeamedWarps, 1)
    portable_kernel(const __grid_constant__ Params<PortablePlan> params) {
  constexpr int kTokens = IsWide<Product> ? PortablePlan::kWideTokens : kTeamedTokens;
  extern __shared__ __align__(1024) char portable_memory[];
  const ptx::SharedAddress shared = ptx::shared_address(portable_memory);
  const PortablePlan& plan = params.plan;
  const int warp = ptx::warp_uniform(threadIdx.x / 32);
  const TeamSums<Product> sums(warp);

  // Blocks that run together share their weights in L2.
  const int64_t ranges = ceil_div(params.problem.m, kTokens);
#pragma unroll 1
  for (int64_t patch = blockIdx.x; patch < ranges * plan.patch_rows; patch += gridDim.x) {
    const Range tiles = plan.patch_tiles[patch / ranges];
    const int first_token = patch % ranges * kTokens;
    const Range tokens{first_token, min(static_cast<int>(params.problem.m) - first_token, kTokens)};
    if (patch != blockIdx.x) __syncthreads();  // The last patch's sums have been read.
    multiply_patch<Product>(params, shared, tiles, tokens, warp);
    __syncthreads();
    if (!sums.has_tokens(tokens.count)) continue;
#pragma unroll 1
    for (int tile = sums.first_tile(); tile < tiles.count; tile += sums.kTileStep) {
      const ptx::SharedAddress parts = shared + sums_offset<Product>(plan, tile) + sums.offset();
      sums.store(params.problem.epilogue, tokens, tiles.first + tile,
                 sums.add_up(parts, plan.teams.count, plan.team_bytes));
    }
  }
}

}  // namespace nybble::gemm
