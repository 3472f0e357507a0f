// Attention for many queries a sequence, on Hopper.
//
//   block       one unit after another: 128 rows of one KV head, over the keys that they see
//   warpgroup   64 of the rows
//
// A warpgroup starts one tile's scores together with the last tile's values, and makes its weights
// while the other one has its turn. Tiles go from last to first, so that the one which must find a
// base is also the one that a causal mask cuts.
#pragma once

#include <cfloat>

#include "attention/prefill_feed.cuh"
#include "attention/queries.cuh"
#include "device/turns.cuh"
#include "runtime/launch.cuh"

namespace nybble::attn {

/// Key is the format of queries and keys in their product.
template <class Kv_, class Key_, int kD_, int kDv>
struct PrefillShape {
  using Kv = Kv_;
  using Key = Key_;
  static constexpr bool kNarrow = sizeof(Kv) == 1;
  using T = std::conditional_t<kNarrow, Float16, Kv>;  ///< Of weights and values in theirs.

  static constexpr int kD = kD_;
  static constexpr int kCols = kDv;
  static constexpr int kTileKeys = PrefillSizes{kD, kDv}.tile_keys();
  static constexpr int kTileShift = std::countr_zero(unsigned{kTileKeys});
  static constexpr int kKSlabs = ceil_div<int>(kD * sizeof(Key), kSlabRowBytes);
  static constexpr bool kWidensKeys = !std::is_same_v<Kv, Key>;

  // After the warpgroups that multiply, one copies and, for e4m3, one widens.
  static constexpr int kThreads = 128 * (PrefillPlan::kGroups + 1 + kNarrow);
  static constexpr int kWidenersARing = kWidensKeys ? 2 : 4;
  static constexpr int kWidenerRegisters = 40;
  static constexpr int kCopierRegisters = kCols > 128 ? 40 : kNarrow ? 56 : 72;
  static constexpr int kRegisters =
      ((kNarrow ? 512 - kWidenerRegisters : 504) - kCopierRegisters) / PrefillPlan::kGroups;
};

template <class Shape>
class PrefillGroup {
  using T = typename Shape::T;
  static constexpr int kKeys = Shape::kTileKeys;
  static constexpr int kSteps = kKeys / 16;
  using Scores = float[kKeys / 2];
  using Rounded = uint32_t[kSteps][4];
  using Sums = float[Shape::kCols / 2];

 public:
  __device__ PrefillGroup(const Params<PrefillPlan>& params, ptx::SharedAddress shared, int group)
      : params_(params), shared_(shared), group_(group) {}

  __device__ __forceinline__ void run() {
    for_each_unit(shared_, params_.plan, [&](const Unit& unit, int tiles) { attend(unit, tiles); });
  }

 private:
  // Each warp converts its own rows, four at a time. A scale above 0 stays so, which keeps all
  // warps on one path.
  __device__ __forceinline__ void convert_queries(RingSlot queries, float (&scales)[2]) const {
    if (problem_.q_dtype == DType::kFloat16) return;
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = lane_row(0) / kWarpRows * kWarpRows + 4 * i + lane / 8;
      const float factor = convert_query<Shape::kKSlabs, kGroupRows>(
          DType::kBFloat16, queries.data, row, [&](int col, uint4 eight) {
            ptx::shared_at<uint4>(queries.data + Slabs{kGroupRows}.offset(row, col)) = eight;
          });
      const float own = __shfl_sync(~0U, factor, lane / 4 % 4 * 8);
      float& scale = scales[i / 2];
      if (lane / 16 == i % 2) scale = scale > 0 ? fmaxf(scale * own, FLT_MIN) : scale * own;
    }
    ptx::fence_async_proxy();
    ptx::named_barrier(1 + PrefillPlan::kGroups + group_, 128);
  }

  __device__ __forceinline__ static void start(Scores& scores, RingSlot queries, RingSlot keys) {
    start_scores<typename Shape::Key, Shape::kD>(scores, queries.data, keys.data);
  }

  __device__ __forceinline__ RingSlot start_values(Sums& sums, Rounded& weights) {
    const RingSlot values = values_.take_full();
    const uint64_t b = ptx::swizzled_slabs(values.data, kKeys * kSlabRowBytes);
    ptx::wgmma_hold(sums);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) ptx::wgmma_hold(weights[step]);
    ptx::wgmma_fence();
    // ptxas takes no instruction that needs more registers than the kernel starts with.
    constexpr int kParts = Shape::kNarrow && Shape::kCols > 128 ? 2 : 1;
    auto* parts = reinterpret_cast<float(*)[Shape::kCols / 2 / kParts]>(sums);
#pragma unroll
    for (int i = 0; i < kSteps * kParts; ++i)
      ptx::wgmma<T, 1, 1>(parts[i % kParts], weights[i / kParts],
                          b + (i / kParts * 16 + i % kParts * 2 * kKeys) * kSlabRowBytes / 16);
    ptx::wgmma_commit();
    return values;
  }

  __device__ __forceinline__ static void finish_values(Sums& sums) {
    ptx::wgmma_wait<0>();
    ptx::wgmma_hold(sums);
  }

  __device__ WarpMask mask_of(const Unit& unit) const {
    return WarpMask(problem_, unit.run.sequence,
                    unit.rows_of(group_).first + lane_row(0) / kWarpRows * kWarpRows,
                    unit.rows.last() + 1);
  }

  template <class Keep>
  __device__ __forceinline__ static void weigh(Softmax<T>& softmax, Scores& scores,
                                               Rounded& weights, const Keep& keep) {
    softmax.weigh(scores, keep);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) round_weights<T>(weights[step], scores, step);
  }

  __device__ __forceinline__ void attend(const Unit& unit, int tiles) {
    Scores scores;
    const RingSlot queries = queries_.take_full();
    const float scale = problem_.scoring.scale();
    float scales[] = {scale, scale};
    if constexpr (Shape::kWidensKeys) convert_queries(queries, scales);
    RingSlot keys = keys_.take_full();
    start(scores, queries, keys);

    Softmax<T> softmax(problem_.scoring, scales[0], scales[1], unit.run.sequence.is_bad);
    const int first_key = ptx::warp_uniform(unit.run.first_key);
    int key = first_key + (tiles - 1) * kKeys;
    // Statistics need the top score.
    const bool is_plain = !softmax.scales_first() && problem_.output.stats.data == nullptr;
    const int first_plain = ptx::warp_uniform(unit.certain.first);
    const int last_plain = ptx::warp_uniform(is_plain ? unit.certain.last() + 1 - kKeys : -1);
    const WarpMask mask = mask_of(unit);
    const auto finish_scores = [&] {
      ptx::wgmma_hold(scores);
      keys.release();
      queries.release(key == first_key);
    };
    ptx::wgmma_wait<0>();
    finish_scores();
    Rounded weights;
    softmax.observe(scores, mask, key);
    weigh(softmax, scores, weights, [](const float(&/*kept*/)[2]) {});

    Sums sums = {};
    ptx::wgmma_hold(sums);
#pragma unroll 1
    while (key > first_key) {
      key -= kKeys;
      keys = keys_.take_full();
      turns_.wait();
      start(scores, queries, keys);
      const RingSlot values = start_values(sums, weights);
      turns_.pass();
      ptx::wgmma_wait<1>();
      finish_scores();
      if (__builtin_expect(key >= first_plain && key <= last_plain, true)) {
        const bool is_done =
            softmax.template try_to_weigh<kSteps * 3 / 8>(scores, weights, [&](float sum) {
              ptx::wgmma_wait_after(sum);
              finish_values(sums);
            });
        values.release(is_done);
        if (__builtin_expect(is_done, true)) continue;
      }
      softmax.observe(scores, mask_of(unit), key);
      finish_values(sums);
      values.release();
      weigh(softmax, scores, weights, [&](const float(&kept)[2]) { rescale(sums, kept); });
    }

    turns_.wait();
    const RingSlot values = start_values(sums, weights);
    turns_.pass();
    const RowTotals totals[] = {softmax.totals(0), softmax.totals(1)};
    OutputRow rows[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = group_ * kGroupRows + lane_row(r);
      const Query query = problem_.query(unit.run.sequence, unit.run.kv_head,
                                         unit.rows.first + min(row, unit.rows.count - 1));
      rows[r] = OutputRow(problem_, query, row < unit.rows.count, totals[r], 0);
    }
    finish_values(sums);
    values.release();
    if (store_as<T>(sums, rows) || (Shape::kNarrow && store_as<BFloat16>(sums, rows))) return;
    for_each_row(sums, [&](int /*r*/) {
      rows[0].store(problem_.output, sums);
      rows[0] = rows[1];
    });
  }

  // Returns whether the results have that format.
  template <class Out>
  __device__ __forceinline__ bool store_as(const Sums& sums, const OutputRow (&rows)[2]) const {
    if (!OutputRow::has_format<Out>(problem_.output)) return false;
    rows[0].store_as<Out, 0>(problem_.output, sums);
    rows[1].store_as<Out, 1>(problem_.output, sums);
    return true;
  }

  const Params<PrefillPlan>& params_;
  const Problem& problem_ = params_.problem;
  ptx::SharedAddress shared_;
  int group_;
  RingCursor queries_{shared_, params_.plan.queries[group_]};
  RingCursor keys_{shared_, params_.plan.keys};
  RingCursor values_{shared_, params_.plan.values};
  Turns<PrefillPlan::kGroups> turns_{group_};
};

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    prefill_kernel(const __grid_constant__ Params<PrefillPlan> params) {
  constexpr int kWarps = 4 * PrefillPlan::kGroups;
  constexpr int kWideners = Shape::kWidenersARing;
  extern __shared__ __align__(1024) char prefill_memory[];
  ptx::start_next_kernel();
  const PrefillPlan& plan = params.plan;
  const ptx::SharedAddress shared = ptx::shared_address(prefill_memory);
  const int warp = ptx::warp_uniform(threadIdx.x / 32);
  if (warp == 0)
    init_ring(shared, plan.keys, Shape::kWidensKeys ? 32 * kWideners : 32, kWarps, 0, 1);
  if (warp == 1) init_ring(shared, plan.values, Shape::kNarrow ? 32 * kWideners : 32, kWarps, 0, 1);
  if (warp == 2) init_ring(shared, plan.units, 1, Shape::kThreads / 32 - 1, 0, 1);
  if (warp == 3 || warp == 4) init_ring(shared, plan.queries[warp - 3], 32, 4, 0, 1);
  if (warp == 5 || warp == 6) init_ring(shared, plan.landings[warp - 5], 32, 1, 0, 1);
  __syncthreads();

  if (warp < kWarps) {
    ptx::grow_registers<Shape::kRegisters>();
    return PrefillGroup<Shape>(params, shared, warp / 4).run();
  }
  if constexpr (Shape::kNarrow) {
    if (warp >= kWarps + 4) {
      ptx::shrink_registers<Shape::kWidenerRegisters>();
      return widen_tiles<Shape>(plan, shared, warp % 4);
    }
  }
  ptx::shrink_registers<Shape::kCopierRegisters>();
  if (warp == kWarps) {
    feed_tiles<Shape, Shape::kD, Shape::kWidensKeys>(params, shared, params.problem.k,
                                                     params.k_copy, plan.keys, plan.landings[0]);
  } else if (warp == kWarps + 1) {
    feed_tiles<Shape, Shape::kCols, Shape::kNarrow>(params, shared, params.problem.v, params.v_copy,
                                                    plan.values, plan.landings[1]);
  } else {
    feed_queries<Shape>(params, shared, warp - kWarps - 2);
  }
}

template <class Kv, int kD, int kDv>
void launch_prefill(const Params<PrefillPlan>& params, Stream stream) {
  const auto launch = [&]<class Key>() {
    using Shape = PrefillShape<Kv, Key, kD, kDv>;
    launch_kernel<prefill_kernel<Shape>>(
        {dim3(params.plan.blocks), Shape::kThreads, params.plan.shared_bytes()}, params,
        params.problem.device, stream);
  };
  if constexpr (sizeof(Kv) == 1) {
    if (size_of(params.problem.q_dtype) == 2) return launch.template operator()<Float16>();
  }
  launch.template operator()<Kv>();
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
