// The prefill kernel's producers, one warp each.
#pragma once

#include "attention/params.h"
#include "attention/prefill_order.cuh"
#include "attention/tile_converter.cuh"
#include "attention/tile_feed.cuh"
#include "attention/warpgroup.cuh"
#include "device/warp.cuh"

namespace nybble::attn {

/// A tile of rows of one KV head. It has at least one tile of keys, but the one after the last has
/// none.
struct Unit {
  KeyRun run;
  Range rows;
  Range certain;    ///< Keys that all the rows see.
  int is_part = 0;  ///< Whether other blocks have some of its keys.

  /// One warpgroup's rows. There may be none.
  __device__ Range rows_of(int group) const {
    return {rows.first + group * kGroupRows, min(rows.count - group * kGroupRows, kGroupRows)};
  }
};
static_assert(sizeof(Unit) <= PrefillPlan::kUnitBytes);

/// Calls `function(unit)` for each of the block's units, which stays in shared memory meanwhile.
template <class Function>
__device__ __forceinline__ void for_each_unit(ptx::SharedAddress shared, const PrefillPlan& plan,
                                              const Function& function) {
  RingCursor units(shared, plan.units);
#pragma unroll 1
  while (true) {
    const RingSlot slot = units.take_full();
    const Unit& unit = ptx::shared_at<Unit>(slot.data);
    const int tiles = ptx::warp_uniform(unit.run.tiles);
    if (tiles == 0) return;
    function(unit, tiles);
    slot.release();
  }
}

template <class Shape>
__device__ __forceinline__ Unit unit_of(const Problem& problem, const Sequence& sequence, int tile,
                                        int kv_head) {
  const int rows = problem.rows(sequence);
  const Range unit_rows{tile * Shape::kRows, min(Shape::kRows, rows - tile * Shape::kRows)};
  KeyRun run =
      KeyRun::of(sequence, kv_head, problem.keys_of(sequence, unit_rows), Shape::kTileShift);
  // What the sequence's other rows see is as good as zeros, and keeps most tiles whole.
  if (run.keys.count > 0) run.keys = problem.keys_of(sequence, {0, rows});
  return {run, unit_rows, problem.certain_keys_of(sequence, unit_rows)};
}

/// Keeps the block's share of a unit that `blocks` blocks have. Returns whether there is any.
template <class Shape>
__device__ __forceinline__ bool keep_part(Unit& unit, int blocks, const PartStore& store) {
  KeyRun& run = unit.run;
  const int count = min(blocks, ceil_div(run.tiles, PrefillPlan::kLeastPartTiles));
  const int index = blockIdx.x % blocks;
  if (count == 1 || index >= count) return index == 0;
  if (threadIdx.x % 32 == 0) {
    store.parts()[blockIdx.x] = {
        count, index, unit.rows, run.sequence.index, run.sequence.queries.first, run.kv_head};
  }
  __syncwarp();
  run.cut(index, index + 1, count, Shape::kTileShift);
  unit.is_part = 1;
  return true;
}

/// Finds the block's units and tells the other warps. Then it calls `function(unit)`.
/// The blocks take units forwards, then backwards.
template <class Shape, class Function>
__device__ __forceinline__ void find_units(const Params<PrefillPlan>& params,
                                           ptx::SharedAddress shared, const Function& function) {
  const Problem& problem = params.problem;
  const Sequences& sequences = problem.sequences;
  const PrefillPlan& plan = params.plan;
  const int lane = threadIdx.x % 32;
  RingCursor units = RingCursor::all_free(shared, plan.units);
  const auto announce = [&](const Unit& unit) {
    const RingSlot slot = units.take_released();
    if (lane == 0) ptx::shared_at<Unit>(slot.data) = unit;
    __syncwarp();
    ptx::mbarrier_arrive_once(slot.full(), true);
  };
  using Order = UnitOrder<Shape::kRows>;
  if (sequences.has_lengths() || plan.splits) ptx::wait_for_previous_kernel();

  int unit_blocks = 1;
  if (plan.splits) {
    if (lane == 0) params.store.parts()[blockIdx.x].count = 0;
    int total = 0;
#pragma unroll 1
    for (int first = 0; first < sequences.count; first += 32)
      total = min(Order(problem, plan, first, total).end(), int64_t{gridDim.x});
    unit_blocks = gridDim.x / max(total, 1);
  }
  int index = blockIdx.x / unit_blocks;
  int turn = unit_blocks > 1 ? gridDim.x : 2 * (gridDim.x - blockIdx.x) - 1;
  int64_t so_far = 0;
#pragma unroll 1
  for (int first = 0; first < sequences.count; first += 32) {
    const Order order(problem, plan, first, so_far);
    so_far = order.end();
#pragma unroll 1
    for (; index < min(so_far, int64_t{kMaxLength}); index += turn, turn = 2 * gridDim.x - turn) {
      const auto [source, tile, kv_head] = order[index];
      Unit unit = unit_of<Shape>(problem, order.sequence(source), tile, kv_head);
      if (unit_blocks > 1 && !keep_part<Shape>(unit, unit_blocks, params.store)) continue;
      announce(unit);
      function(unit);
    }
  }
  announce({});
}

/// This warp also finds the units.
template <class Shape>
__device__ __forceinline__ void feed_queries(const Params<PrefillPlan>& params,
                                             ptx::SharedAddress shared) {
  RingCursor ring = RingCursor::all_free(shared, params.plan.queries);
  find_units<Shape>(params, shared, [&](const Unit& unit) {
#pragma unroll 1
    for (int group = 0; group < Shape::kGroups; ++group) {
      const RingSlot slot = ring.take_released();
      ptx::wait_for_previous_kernel();
      copy_queries<Shape::kKSlabs, kGroupRows>(params.problem, params.q_copy, unit.run.sequence,
                                               unit.run.kv_head, from_lane(unit.rows_of(group), 0),
                                               slot.data, slot.full());
      arrive_after_copies<true>(slot.full());
    }
  });
  ptx::wait_for_previous_kernel();
}

/// Copies the keys' tiles or the values', from last to first.
template <class Shape, bool kValues>
class PrefillFeed {
  using Kv = typename Shape::Kv;
  static constexpr int kKeys = Shape::kTileKeys;
  static constexpr int kCols = kValues ? Shape::kCols : Shape::kD;
  static constexpr bool kLands = kValues ? Shape::kNarrow : Shape::kWidensKeys;

 public:
  __device__ PrefillFeed(const Params<PrefillPlan>& params, ptx::SharedAddress shared)
      : feed_(shared, kValues ? params.problem.v : params.problem.k,
              kValues ? params.v_copy : params.k_copy, false),
        ring_(RingCursor::all_free(shared, layout(params.plan))),
        to_barrier_(kLands ? params.plan.landings[kValues].barriers - layout(params.plan).barriers
                           : 0) {
    feed_.start();
  }

  __device__ void open(const KeyRun& run, int last_key) {
    feed_.open(run);
    page_ = feed_.look_up(run, last_key);
  }

  __device__ __forceinline__ void copy(const KeyRun& run, int key) {
    const int next_page = feed_.look_up(run, key - kKeys);
    const RingSlot slot = ring_.take_released();
    feed_.copy(run, key, 0, page_, slot.data + (kLands ? kLandingOffset<kKeys, kCols> : 0),
               slot.full() + to_barrier_);
    page_ = next_page;
  }

 private:
  __device__ static const RingLayout& layout(const PrefillPlan& plan) {
    return kValues ? plan.values : plan.keys;
  }

  TileFeed<Kv, kKeys, kCols * sizeof(Kv), !kLands, kValues ? Edges::kMended : Edges::kAsIs> feed_;
  RingCursor ring_;
  int to_barrier_;
  int page_ = 0;
};

template <class Shape, class... Feeds>
__device__ __forceinline__ void feed_tiles(const PrefillPlan& plan, ptx::SharedAddress shared,
                                           Feeds... feeds) {
  for_each_unit(shared, plan, [&](const Unit& unit, int tiles) {
    const KeyRun run = unit.run;
    int key = run.first_key + (tiles - 1) * Shape::kTileKeys;
    ptx::wait_for_previous_kernel();
    (feeds.open(run, key), ...);
#pragma unroll 1
    for (; tiles > 0; --tiles, key -= Shape::kTileKeys) (feeds.copy(run, key), ...);
  });
}

/// `warp` is one of two. The second takes the keys if they need it, or else half the values.
template <class Shape>
__device__ __forceinline__ void convert_tiles(const PrefillPlan& plan, ptx::SharedAddress shared,
                                              int warp) {
  static_assert(Shape::kD == Shape::kCols);
  constexpr int kWarps = Shape::kValueWarps;
  const bool has_values = warp < kWarps;
  TileConverter<typename Shape::T, Shape::kTileKeys, Shape::kCols, kWarps> converter(
      shared, has_values ? plan.values : plan.keys, plan.landings[has_values], warp % kWarps);
  for_each_unit(shared, plan, [&](const Unit& /*unit*/, int tiles) {
#pragma unroll 1
    for (; tiles > 0; --tiles) converter.convert_next();
  });
}

}  // namespace nybble::attn
