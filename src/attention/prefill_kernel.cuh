// Attention for many queries a sequence, on Hopper.
//
//   block       one unit after another: 128 rows of one KV head, over the keys that they see
//   warpgroup   64 of the rows
//
// A warpgroup starts one tile's scores together with the last tile's values. The other one keeps
// the tensor cores busy while it makes its weights.
#pragma once

#include "attention/prefill_feed.cuh"
#include "attention/queries.cuh"
#include "runtime/launch.cuh"

namespace nybble::attn {

inline constexpr int kPrefillThreads = 128 * (PrefillPlan::kGroups + 1);

template <class Kv_, int kD_, int kDv>
struct PrefillShape {
  using Kv = Kv_;
  static constexpr bool kNarrow = sizeof(Kv) == 1;
  using T = std::conditional_t<kNarrow, Float16, Kv>;  ///< In the products.

  static constexpr int kD = kD_;
  static constexpr int kCols = kDv;
  static constexpr int kTileKeys = PrefillSizes{kD, kDv}.tile_keys();
  static constexpr int kTileShift = std::countr_zero(unsigned{kTileKeys});
  static constexpr int kKSlabs = kD / kSlabCols;
};

template <class Shape>
class PrefillGroup {
  using T = typename Shape::T;
  static constexpr int kKeys = Shape::kTileKeys;
  using Sums = float[Shape::kCols / 2];
  using Rounded = uint32_t[kKeys / 16][4];

 public:
  __device__ PrefillGroup(const Params<PrefillPlan>& params, ptx::SharedAddress shared, int group)
      : params_(params), shared_(shared), group_(group) {}

  __device__ __forceinline__ void run() {
    for_each_unit(shared_, params_.plan, [&](const Unit& unit, int tiles) { attend(unit, tiles); });
  }

 private:
  // Each warp converts its own rows, four at a time.
  __device__ __forceinline__ void convert_queries(RingSlot queries, float (&scales)[2]) const {
    if (problem_.q_dtype == DType::kFloat16) return;
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = lane_row(0) / kWarpRows * kWarpRows + 4 * i + lane / 8;
      const float factor = convert_query<Shape::kKSlabs, kGroupRows>(
          problem_.q_dtype, queries.data, row, [&](int col, uint4 eight) {
            ptx::shared_at<uint4>(queries.data + Slabs{kGroupRows}.offset(row, col)) = eight;
          });
      const float own = __shfl_sync(~0U, factor, lane / 4 % 4 * 8);
      if (lane / 16 == i % 2) scales[i / 2] = own;
    }
    ptx::fence_async_proxy();
    ptx::named_barrier(1 + group_, 128);
  }

  __device__ __forceinline__ static void start_values(Sums& sums, Rounded& weights,
                                                      RingSlot values) {
    const uint64_t b = ptx::swizzled_slabs(values.data, kKeys * kSlabRowBytes);
    ptx::wgmma_hold(sums);
    for (auto& step : weights) ptx::wgmma_hold(step);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step)
      ptx::wgmma<T, 1, 1>(sums, weights[step], b + step * kSlabRowBytes);
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void attend(const Unit& unit, int tiles) {
    float scores[kKeys / 2];
    const RingSlot queries = queries_.take_full();
    float scales[] = {1, 1};
    if constexpr (Shape::kNarrow) convert_queries(queries, scales);
    RingSlot keys = keys_.take_full();
    start_scores<T, Shape::kKSlabs>(scores, queries.data, keys.data);

    const Range rows = unit.rows_of(group_);
    const WarpMask mask(problem_, unit.run.sequence,
                        rows.first + lane_row(0) / kWarpRows * kWarpRows, unit.rows.last() + 1);
    const float scale = problem_.scoring.scale();
    Softmax<T> softmax(problem_.scoring, scale * scales[0], scale * scales[1],
                       unit.run.sequence.is_bad);
    int key = unit.run.first_key;
    Rounded weights;
    const auto round = [&] {
#pragma unroll
      for (int step = 0; step < kKeys / 16; ++step) round_weights<T>(weights[step], scores, step);
    };
    ptx::wgmma_wait<0>();
    ptx::wgmma_hold(scores);
    keys.release();
    queries.release(tiles == 1);
    softmax.observe(scores, mask, key);
    softmax.weigh(scores, [](const float(&/*kept*/)[2]) {});
    round();

    Sums sums = {};
#pragma unroll 1
    for (int left = tiles - 1; left > 0; --left) {
      key += kKeys;
      keys = keys_.take_full();
      const RingSlot values = values_.take_full();
      start_scores<T, Shape::kKSlabs>(scores, queries.data, keys.data);
      start_values(sums, weights, values);
      ptx::wgmma_wait<1>();
      ptx::wgmma_hold(scores);
      keys.release();
      queries.release(left == 1);

      softmax.observe(scores, mask, key);
      ptx::wgmma_wait<0>();
      ptx::wgmma_hold(sums);
      values.release();
      softmax.weigh(scores, [&](const float(&kept)[2]) { rescale(sums, kept); });
      round();
    }

    const RingSlot values = values_.take_full();
    start_values(sums, weights, values);
    const RowTotals totals[] = {softmax.totals(0), softmax.totals(1)};
    ptx::wgmma_wait<0>();
    ptx::wgmma_hold(sums);
    values.release();
    for_each_row(sums, [&](int r) {
      const int row = group_ * kGroupRows + lane_row(r);
      const Query query = problem_.query(unit.run.sequence, unit.run.kv_head,
                                         unit.rows.first + min(row, unit.rows.count - 1));
      store_row<T>(problem_, sums, query, row < unit.rows.count, r == 0 ? totals[0] : totals[1], 0);
    });
  }

  const Params<PrefillPlan>& params_;
  const Problem& problem_ = params_.problem;
  ptx::SharedAddress shared_;
  int group_;
  RingCursor queries_{shared_, params_.plan.queries[group_]};
  RingCursor keys_{shared_, params_.plan.keys};
  RingCursor values_{shared_, params_.plan.values};
};

template <class Shape>
__global__ void __launch_bounds__(kPrefillThreads, 1)
    prefill_kernel(const __grid_constant__ Params<PrefillPlan> params) {
  constexpr int kWarps = 4 * PrefillPlan::kGroups;
  extern __shared__ __align__(1024) char prefill_memory[];
  ptx::start_next_kernel();
  const PrefillPlan& plan = params.plan;
  const ptx::SharedAddress shared = ptx::shared_address(prefill_memory);
  const int warp = ptx::warp_uniform(threadIdx.x / 32);
  if (warp == 0) init_ring(shared, plan.keys, 32, kWarps, 0, 1);
  if (warp == 1) init_ring(shared, plan.values, 32, kWarps, 0, 1);
  if (warp == 2) init_ring(shared, plan.units, 1, kWarps + 3, 0, 1);
  if (warp == 3 || warp == 4) init_ring(shared, plan.queries[warp - 3], 32, 4, 0, 1);
  if (warp == 5 || warp == 6) init_ring(shared, plan.landings[warp - 5], 32, 1, 0, 1);
  __syncthreads();

  if (warp < kWarps) {
    ptx::grow_registers<Shape::kCols <= 128 ? 216 : 232>();
    return PrefillGroup<Shape>(params, shared, warp / 4).run();
  }
  ptx::shrink_registers<Shape::kCols <= 128 ? 72 : 40>();
  if (warp == kWarps) {
    feed_tiles<Shape, Shape::kD>(params, shared, params.problem.k, params.k_copy, plan.keys,
                                 plan.landings[0]);
  } else if (warp == kWarps + 1) {
    feed_tiles<Shape, Shape::kCols>(params, shared, params.problem.v, params.v_copy, plan.values,
                                    plan.landings[1]);
  } else {
    feed_queries<Shape>(params, shared, warp - kWarps - 2);
  }
}

template <class T, int kD, int kDv>
void launch_prefill(const Params<PrefillPlan>& params, Stream stream) {
  launch_kernel<prefill_kernel<PrefillShape<T, kD, kDv>>>(
      {dim3(params.plan.blocks), kPrefillThreads, params.plan.shared_bytes()}, params,
      params.problem.device, stream);
}

template <class T>
void launch_instance(const Params<PrefillPlan>& params, Stream stream) {
  const int d = PrefillSizes::of(params.problem).d;
  if (d == 64) return launch_prefill<T, 64, 64>(params, stream);
  if (d == 128) return launch_prefill<T, 128, 128>(params, stream);
  if constexpr (sizeof(T) == 2) {
    if (d == 192) return launch_prefill<T, 192, 128>(params, stream);
  }
  launch_prefill<T, 256, 256>(params, stream);
}

}  // namespace nybble::attn
