// Attention for many queries a sequence, on Hopper.
//
//   block       one unit after another: 128 or 192 rows of one KV head, over the keys that they
//   see.
//               Where there are few units, just a part of one's keys.
//   warpgroup   64 of the rows
//
// A warpgroup starts one tile's scores together with the last tile's values, and makes its weights
// while the others have their turns. Tiles go from last to first, so that the one which must find a
// base is also the one that a causal mask cuts.
#pragma once

#include "attention/prefill_feed.cuh"
#include "attention/stash.cuh"
#include "device/turns.cuh"
#include "runtime/dispatch.h"
#include "runtime/launch.cuh"

namespace nybble::attn {

/// Key is the format of queries and keys in their product.
template <class Kv_, class Key_, int kD_, int kDv, int kGroups_>
struct PrefillShape {
  static constexpr PrefillSizes kSizes{kD_, kDv, kGroups_};
  using Kv = Kv_;
  using Key = Key_;
  static constexpr bool kNarrow = sizeof(Kv) == 1;
  static constexpr bool kWidensKeys = !std::is_same_v<Kv, Key>;

  /// The format of weights and values in theirs.
  using T = std::conditional_t<sizeof(Key) == 1 && !kSizes.has_fp8_weights(), Float16, Key>;

  static constexpr int kD = kD_;
  static constexpr int kCols = kDv;
  static constexpr int kGroups = kGroups_;
  static constexpr int kRows = kSizes.rows();
  static constexpr int kTileKeys = kSizes.tile_keys();
  static constexpr int kTileShift = std::countr_zero(unsigned{kTileKeys});
  static constexpr int kKSlabs = ceil_div<int>(kD * sizeof(Key), kSlabRowBytes);

  // One more warpgroup has the producers.
  static constexpr int kThreads = 128 * (kGroups + 1);
  static constexpr int kValueWarps = kNarrow && !kWidensKeys ? 2 : 1;  ///< That fill a slot.
  static constexpr int kRegisters = kGroups == 3 ? 152 : kCols > 128 ? 232 : 216;
  static constexpr int kProducerRegisters = (512 - kGroups * kRegisters) - (kGroups == 2 ? 8 : 0);
};

template <class Shape>
class PrefillGroup {
  using T = typename Shape::T;
  static constexpr int kKeys = Shape::kTileKeys;
  static constexpr bool kFp8 = sizeof(T) == 1;
  static constexpr int kSteps = kKeys * sizeof(T) / 32;
  static constexpr int kRunTiles = 2048 / kKeys;  // Between two visits to the stash.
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
  __device__ __forceinline__ static void start(Scores& scores, RingSlot queries, RingSlot keys) {
    start_scores<typename Shape::Key, Shape::kD>(scores, queries.data, keys.data);
  }

  __device__ __forceinline__ RingSlot start_values(Sums& sums, Rounded& weights) {
    const RingSlot values = values_.take_full();
    const uint64_t b = kFp8 ? ptx::cores(values.data, 8 * kKeys)
                            : ptx::swizzled_slabs(values.data, kKeys * kSlabRowBytes);
    constexpr int kStepBytes = kFp8 ? 8 * 32 : 16 * kSlabRowBytes;
    ptx::wgmma_hold(sums);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) ptx::wgmma_hold(weights[step]);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      ptx::wgmma<T, 1, !kFp8>(sums, weights[step], b + step * kStepBytes / 16);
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

  __device__ __forceinline__ static void end_run(Softmax<T>& softmax, Sums& sums,
                                                 Stash<Shape::kCols / 2>& stash, bool is_stashed) {
    RowTotals totals[] = {softmax.totals(0), softmax.totals(1)};
    finish_values(sums);
    if (is_stashed) stash.add_to(sums, totals);
    stash.put(sums, totals);
    for_each_score(sums, [](float& sum, int /*r*/) { sum = 0; });
    ptx::wgmma_hold(sums);
    softmax.restart();
  }

  __device__ __forceinline__ void attend(const Unit& unit, int tiles) {
    Scores scores;
    RingSlot queries = queries_.take_full();
    queries.data = ptx::warp_uniform(queries.data);
    const float scale = problem_.scoring.scale();
    float scales[] = {scale, scale};
    if (Shape::kWidensKeys && problem_.q_dtype == DType::kBFloat16)
      convert_queries<Shape::kKSlabs>(DType::kBFloat16, queries.data, scales,
                                      1 + Shape::kGroups + group_);
    RingSlot keys = keys_.take_full();
    start(scores, queries, keys);

    Softmax<T> softmax(problem_.scoring, scales[0], scales[1], unit.run.sequence.is_bad);
    const int first_key = ptx::warp_uniform(unit.run.first_key);
    int key = first_key + (tiles - 1) * kKeys;
    // Statistics need the top score.
    const bool has_plain =
        !softmax.scales_first() && (kFp8 || problem_.output.stats.data == nullptr);
    const int first_plain = ptx::warp_uniform(unit.certain.first);
    const int last_plain = ptx::warp_uniform(has_plain ? unit.certain.last() + 1 - kKeys : -1);
    const auto is_plain = [&] { return key >= first_plain && key <= last_plain; };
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
    weigh(softmax, scores, weights, [](const float (& /*kept*/)[2]) {});

    Stash<Shape::kCols / 2> stash(ring_slot(shared_, params_.plan.stashes, group_).data);
    bool is_stashed = false;
    [[maybe_unused]] int run_left = kRunTiles;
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
      if constexpr (kFp8) {
        if (__builtin_expect(--run_left == 0, false)) {
          end_run(softmax, sums, stash, is_stashed);
          run_left = kRunTiles;
          is_stashed = true;
        }
      } else if (__builtin_expect(is_plain(), true)) {
        const bool is_done =
            softmax.template try_to_weigh<kSteps * 3 / 8>(scores, weights, [&](float sum) {
              ptx::wgmma_wait_after(sum);
              finish_values(sums);
            });
        values.release(is_done);
        if (__builtin_expect(is_done, true)) continue;
      } else {
        finish_values(sums);  // Not below: the warps of a group must wait the same number of times.
      }
      if (!kFp8 || __builtin_expect(!is_plain(), false)) softmax.mask(scores, mask_of(unit), key);
      softmax.find_tops(scores);
      if constexpr (kFp8) finish_values(sums);
      values.release();
      weigh(softmax, scores, weights, [&](const float (&kept)[2]) { rescale(sums, kept); });
    }

    turns_.wait();
    const RingSlot values = start_values(sums, weights);
    turns_.pass();
    RowTotals totals[] = {softmax.totals(0), softmax.totals(1)};
    if (is_stashed) {
      finish_values(sums);
      stash.add_to(sums, totals);
    }
    if (__builtin_expect(ptx::warp_uniform(unit.is_part), false)) {
      finish_values(sums);
      values.release();
      return for_each_row(sums, [&](int r) {
        const int row = group_ * kGroupRows + lane_row(r);
        store_part(params_.store, blockIdx.x, row, {0, row < unit.rows.count ? problem_.dv : 0},
                   sums, r == 0 ? totals[0] : totals[1]);
      });
    }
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
    store(sums, rows);
  }

  __device__ __forceinline__ void store(Sums& sums, OutputRow (&rows)[2]) const {
    if constexpr (Shape::kNarrow) {
      if (store_as<BFloat16>(sums, rows) || store_as<Float16>(sums, rows)) return;
    } else {
      if (store_as<T>(sums, rows)) return;
    }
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
  RingCursor queries_{shared_, params_.plan.queries, group_, Shape::kGroups};
  RingCursor keys_{shared_, params_.plan.keys};
  RingCursor values_{shared_, params_.plan.values};
  Turns<Shape::kGroups> turns_{group_};
};

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    prefill_kernel(const __grid_constant__ Params<PrefillPlan> params) {
  constexpr int kWarps = 4 * Shape::kGroups;
  extern __shared__ __align__(1024) char prefill_memory[];
  ptx::start_next_kernel();
  const PrefillPlan& plan = params.plan;
  const ptx::SharedAddress shared = ptx::shared_address(prefill_memory);
  const int warp = ptx::warp_uniform(threadIdx.x / 32);
  if (warp == 0) init_ring(shared, plan.keys, 32, kWarps, 0, 1);
  if (warp == 1) init_ring(shared, plan.values, 32 * Shape::kValueWarps, kWarps, 0, 1);
  if (warp == 2) init_ring(shared, plan.units, 1, kWarps + (Shape::kNarrow ? 3 : 2), 0, 1);
  if (warp == 3) init_ring(shared, plan.queries, 32, 4, 0, 1);
  if (Shape::kNarrow && warp / 2 == 2) init_ring(shared, plan.landings[warp % 2], 32, 1, 0, 1);
  __syncthreads();

  if (warp < kWarps) {
    ptx::grow_registers<Shape::kRegisters>();
    return PrefillGroup<Shape>(params, shared, warp / 4).run();
  }
  ptx::shrink_registers<Shape::kProducerRegisters>();
  const int role = warp - kWarps;
  if (role == 3) return feed_queries<Shape>(params, shared);
  using Keys = PrefillFeed<Shape, false>;
  using Values = PrefillFeed<Shape, true>;
  if constexpr (Shape::kNarrow) {
    if (role < 2) return convert_tiles<Shape>(plan, shared, role);
    feed_tiles<Shape>(plan, shared, Keys(params, shared), Values(params, shared));
  } else if (role == 0) {
    feed_tiles<Shape>(plan, shared, Keys(params, shared));
  } else if (role == 1) {
    feed_tiles<Shape>(plan, shared, Values(params, shared));
  }
}

template <class Kv, int kD, int kDv, int kGroups>
void launch_prefill(const Params<PrefillPlan>& params, Stream stream) {
  const auto launch = [&]<class Key>() {
    using Shape = PrefillShape<Kv, Key, kD, kDv, kGroups>;
    launch_kernel<prefill_kernel<Shape>>(
        {dim3(params.plan.blocks), Shape::kThreads, params.plan.shared_bytes()}, params,
        params.problem.device, stream);
  };
  if constexpr (sizeof(Kv) == 1) {
    if (size_of(params.problem.q_dtype) == 2) return launch.template operator()<Float16>();
  }
  launch.template operator()<Kv>();
}

template <class Kv>
void launch_instance(const Params<PrefillPlan>& params, Stream stream) {
  const PrefillSizes& sizes = params.plan.sizes;
  if constexpr (sizeof(Kv) == 2) {
    if (sizes.d == 192) return launch_prefill<Kv, 192, 128, 2>(params, stream);
  }
  if (sizes.d == 256) return launch_prefill<Kv, 256, 256, 2>(params, stream);
  dispatch<64, 128>(sizes.d, [&](auto d) {
    dispatch<2, 3>(sizes.groups, [&](auto groups) {
      launch_prefill<Kv, d.value, d.value, groups.value>(params, stream);
    });
  });
}

}  // namespace nybble::attn
