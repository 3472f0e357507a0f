// MLA decode on Hopper, where a key's first 512 columns are its value.
//
//   block   one piece after another (shares.h): up to 64 rows, over some tiles of keys
//
// The sums of values fill two warpgroups, so a third makes the scores and weights. It leaves the
// weights in the tile's last slab, which no value needs, and goes on to the next tile. Two of
// the producers' warps widen e4m3 tiles to fp16.
#pragma once

#include "attention/feed.cuh"
#include "attention/tile_converter.cuh"
#include "attention/warpgroup.cuh"
#include "runtime/launch.cuh"

namespace nybble::attn {

template <class Kv_>
struct MlaShape {
  using Kv = Kv_;
  static constexpr bool kLands = sizeof(Kv) == 1;
  using T = std::conditional_t<kLands, Float16, Kv>;  ///< In the products.

  static constexpr int kD = kMlaKeySize;
  static constexpr int kTileKeys = MlaPlan::kKeys;
  static constexpr int kQSlabs = MlaPlan::kSlabs;
  static constexpr int kQSlabRows = kGroupRows;
  static constexpr bool kForWgmma = true;
  static constexpr int kTileSlots = MlaPlan::kTileSlots;
};

inline constexpr int kMlaThreads = 4 * 128;
inline constexpr int kMlaSlabBytes = MlaPlan::kKeys * kSlabRowBytes;

/// Where in a tile the lane's weights for a step lie. The same lane of each warpgroup reads them.
__device__ inline uint4& weights_in(RingSlot tile, int step) {
  return ptx::shared_at<uint4>(tile.data + (MlaPlan::kSlabs - 1) * kMlaSlabBytes +
                               16 * (128 * step + threadIdx.x % 128));
}

__device__ inline RowTotals& totals_in(RingSlot slot, int r) {
  return ptx::shared_at<RowTotals>(slot.data + 16 * lane_row(r));
}

__device__ inline float& kept_in(RingSlot slot, int r) {
  return ptx::shared_at<float>(slot.data + 16 * kGroupRows + 4 * lane_row(r));
}

template <class Shape>
__device__ __forceinline__ void make_weights(const Params<MlaPlan>& params,
                                             ptx::SharedAddress shared) {
  using T = typename Shape::T;
  const Problem& problem = params.problem;
  const int first_row = threadIdx.x % 128 / 32 * kWarpRows;
  RingCursor tiles(shared, params.plan.tiles);
  RingCursor weights(shared, params.plan.weights);
  const auto prepare = [&](const Piece& piece) {
    return WarpMask(problem, piece.run.sequence, piece.rows.first + first_row,
                    piece.rows.last() + 1)
        .unless(piece.run.keys.count == 0);
  };
  consume_pieces(
      shared, params.plan, prepare,
      [&](const WarpMask& mask, const Piece& piece, RingSlot queries) {
        const float scale = problem.scoring.scale();
        float scales[] = {scale, scale};
        if (Shape::kLands && problem.q_dtype != DType::kFloat16)
          convert_queries<MlaPlan::kSlabs>(problem.q_dtype, queries.data, scales, 1);
        Softmax<T> softmax(problem.scoring, scales[0], scales[1], piece.run.sequence.is_bad);
        int key = piece.run.first_key;
#pragma unroll 1
        for (int left = ptx::warp_uniform(piece.run.tiles); left > 0;
             --left, key += MlaPlan::kKeys) {
          constexpr int kSlabs = MlaPlan::kSlabs / MlaPlan::kTileSlots;
          float scores[MlaPlan::kKeys / 2];
          const RingSlot tile = tiles.take_full();
          start_scores<T, kSlabs * kSlabCols>(scores, queries.data, tile.data);
#pragma unroll
          for (int i = 1; i < MlaPlan::kTileSlots; ++i)
            start_scores<T, kSlabs * kSlabCols, 1>(
                scores, queries.data + i * kSlabs * kGroupSlabBytes, tiles.take_full().data);
          ptx::wgmma_wait<0>();
          ptx::wgmma_hold(scores);
          queries.release(left == 1);

          float kept[] = {1, 1};
          softmax.observe(scores, mask, key);
          softmax.weigh(scores,
                        [&](const float (&factors)[2]) { memcpy(kept, factors, sizeof kept); });
          ptx::named_barrier(1, 128);  // Every warp has read the last slab.
#pragma unroll
          for (int i = 0; i < MlaPlan::kKeys / 16; ++i) {
            uint32_t rounded[4];
            round_weights<T>(rounded, scores, i);
            weights_in(tile, i) = {rounded[0], rounded[1], rounded[2], rounded[3]};
          }
          const RingSlot made = weights.take();
          for (int r = 0; r < 2; ++r) kept_in(made, r) = kept[r];
          if (left == 1) {
            for (int r = 0; r < 2; ++r) totals_in(made, r) = softmax.totals(r);
          }
          __syncwarp();
          ptx::mbarrier_arrive_once(made.full(), true);
        }
      });
}

template <class Shape>
__device__ __forceinline__ void add_values(const Params<MlaPlan>& params, ptx::SharedAddress shared,
                                           int half) {
  using T = typename Shape::T;
  using Out = std::conditional_t<Shape::kLands, BFloat16, T>;  // The usual format.
  constexpr int kCols = kMlaValueSize / 2;
  constexpr int kSteps = MlaPlan::kKeys / 16;
  RingCursor tiles(shared, params.plan.tiles, 0, MlaPlan::kTileSlots);
  RingCursor weights(shared, params.plan.weights);
  const auto release = [](RingSlot tile, bool wanted) {
#pragma unroll
    for (int i = 0; i < MlaPlan::kTileSlots; ++i)
      RingSlot{tile.barriers + i * RingLayout::kBarrierBytes}.release(wanted);
  };
  const auto prepare = [](const Piece& /*piece*/) { return 0; };
  consume_pieces(
      shared, params.plan, prepare, [&](int /*prepared*/, const Piece& piece, RingSlot queries) {
        float sums[kCols / 2] = {};
        RingSlot tile;
        RingSlot made;
#pragma unroll 1
        for (int left = ptx::warp_uniform(piece.run.tiles); left > 0; --left) {
          tile = tiles.take();
          made = weights.take_full();
          const float kept[] = {kept_in(made, 0), kept_in(made, 1)};
          if (__any_sync(~0U, kept[0] != 1 || kept[1] != 1)) rescale(sums, kept);
          uint32_t a[kSteps][4];
#pragma unroll
          for (int step = 0; step < kSteps; ++step)
            *reinterpret_cast<uint4*>(a[step]) = weights_in(tile, step);
          const uint64_t b = ptx::swizzled_slabs(
              tile.data + half * kCols / kSlabCols * kMlaSlabBytes, kMlaSlabBytes);
          ptx::wgmma_hold(sums);
          ptx::wgmma_fence();
          // ptxas takes no instruction that needs more registers than the kernel starts with.
          auto* quarters = reinterpret_cast<float (*)[kCols / 4]>(sums);
#pragma unroll
          for (int i = 0; i < 2 * kSteps; ++i)
            ptx::wgmma<T, 1, 1>(quarters[i % 2], a[i / 2],
                                b + (i / 2 * 16 * kSlabRowBytes + i % 2 * 2 * kMlaSlabBytes) / 16);
          ptx::wgmma_commit();
          ptx::wgmma_wait<0>();
          ptx::wgmma_hold(sums);
          release(tile, left > 1);
        }

        const RowTotals totals[] = {totals_in(made, 0), totals_in(made, 1)};
        const int place = ptx::warp_uniform(piece.place);
        const Range rows = piece.rows;
        const int kv_head = piece.run.kv_head;
        Sequence sequence;
        sequence.index = piece.run.sequence.index;
        sequence.queries = piece.run.sequence.queries;
        release(tile, true);
        queries.release();
        if (__all_sync(~0U, lane_row(0) >= rows.count)) return;
        for_each_row(sums, [&](int r) {
          const RowTotals own = r == 0 ? totals[0] : totals[1];
          const int row = lane_row(r);
          if (place < 0) {
            const Query query =
                params.problem.query(sequence, kv_head, rows.first + min(row, rows.count - 1));
            const Output& output = params.problem.output;
            const OutputRow target(params.problem, query, row < rows.count, own, half * kCols);
            return OutputRow::has_format<Out>(output) ? target.store_as<Out>(output, sums)
                                                      : target.store(output, sums);
          }
          store_part(params.store, place, row, {half * kCols, kCols}, sums, own);
        });
      });
}

__device__ __forceinline__ void widen_tiles(const MlaPlan& plan, ptx::SharedAddress shared,
                                            int warp) {
  TileConverter<Float16, MlaPlan::kKeys, kMlaKeySize / MlaPlan::kTileSlots, 2> converter(
      shared, plan.tiles, plan.landings, warp);
  consume_pieces(
      shared, plan, [](const Piece& /*piece*/) { return 0; },
      [&](int /*prepared*/, const Piece& piece, RingSlot queries) {
        int left = ptx::warp_uniform(piece.run.tiles) * MlaPlan::kTileSlots;
        queries.release();
#pragma unroll 1
        for (; left > 0; --left) converter.convert_next();
      });
}

template <class Shape>
__global__ void __launch_bounds__(kMlaThreads, 1)
    mla_kernel(const __grid_constant__ Params<MlaPlan> params) {
  extern __shared__ __align__(1024) char mla_memory[];
  const ptx::SharedAddress shared = ptx::shared_address(mla_memory);
  const int warp = ptx::warp_uniform(threadIdx.x / 32);
  init_rings(shared, params.plan, Shape::kLands ? 2 : 1, 8, Shape::kLands ? 14 : 12, warp);
  if (warp == 2) init_ring(shared, params.plan.weights, 4, 1, 0, 1);
  if (warp == 3) init_ring(shared, params.plan.peers, 1, 1, 0, 1);
  if (Shape::kLands && warp == 4) init_ring(shared, params.plan.landings, 32, 1, 0, 1);
  __syncthreads();
  if (params.plan.peers.slots > 0) {
    cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed);
    cuda::ptx::barrier_cluster_wait();
  }
  if (warp < 8) {
    ptx::grow_registers<176>();
    add_values<Shape>(params, shared, warp / 4);
  } else if (warp < 12) {
    ptx::shrink_registers<80>();
    make_weights<Shape>(params, shared);
  } else {
    ptx::shrink_registers<80>();
    if (warp < 14) return Feed<Shape, MlaPlan>(params, shared, warp == 12).run();
    if constexpr (Shape::kLands) widen_tiles(params.plan, shared, warp - 14);
  }
}

template <class Kv>
void launch_instance(const Params<MlaPlan>& params, Stream stream) {
  launch_kernel<mla_kernel<MlaShape<Kv>>>(
      {dim3(params.plan.shares.blocks), kMlaThreads, params.plan.shared_bytes,
       params.plan.peers.slots > 0 ? 2 : 1},
      params, params.problem.device, stream);
}

}  // namespace nybble::attn
