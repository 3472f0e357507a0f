// The order of the prefill kernel's units: by band, then by section. Within a section their cost
// rises or falls, in turn and falling at the end, so that it changes smoothly and ends low.
#pragma once

#include <bit>

#include "attention/prefill_plan.h"
#include "device/warp.cuh"

namespace nybble::attn {

/// The units of 32 sequences, one in each lane. A unit has kRows. Used by a whole warp.
template <int kRows>
class UnitOrder {
 public:
  struct Place {
    int lane;
    int tile;  ///< Of rows.
    int kv_head;
  };

  /// The sequences from `first` on, whose units come after `units_before`.
  __device__ UnitOrder(const Problem& problem, const PrefillPlan& plan, int first,
                       int64_t units_before)
      : problem_(problem), plan_(plan), later_(problem.sequences.count - 1 - first) {
    const int lane = threadIdx.x % 32;
    own_ = problem.sequences[first + min(lane, later_)];
    const int rows = problem.rows(own_);
    tiles_ = lane <= later_ && rows >= plan.fewest_rows ? ceil_div(rows, kRows) : 0;
    after_ = units_before + warp_scan(int64_t{tiles_} * problem.kv_heads);
  }

  __device__ int64_t end() const { return from_lane(after_, 31); }
  __device__ Sequence sequence(int lane) const { return from_lane(own_, lane); }

  __device__ __forceinline__ Place operator[](int index) const {
    const bool is_one_band = plan_.has_bands;
    const int last = is_one_band ? 31 : __ffs(__ballot_sync(~0U, after_ > index)) - 1;
    const int tiles = is_one_band ? __reduce_add_sync(~0U, tiles_) : from_lane(tiles_, last);
    const int later_bands = is_one_band ? later_ / 32 : later_ - last;
    const int in_band =
        from_lane(static_cast<int>(index - after_), last) + tiles * problem_.kv_heads;

    const unsigned step = in_band / plan_.section_heads;
    const int section = plan_.sections > 1 ? step / tiles : 0;
    const bool falls = ((later_bands + 1) * plan_.sections - section) % 2 != 0;
    const int rank = falls ? (section + 1) * tiles - 1 - step : step - section * tiles;
    const int kv_head = section * plan_.section_heads.value() + in_band % plan_.section_heads;
    return is_one_band ? by_cost(rank, kv_head) : Place{last, rank, kv_head};
  }

 private:
  // A tile costs as much as the keys that it sees, counted in a tile's queries.
  __device__ __forceinline__ Place by_cost(int rank, int kv_head) const {
    const bool rises = problem_.sequences.causal;
    const int first_cost =
        max(rises ? own_.position(0) : own_.keys.count, 0) / max(kRows / problem_.group, 1);
    const auto tiles_below = [&](int cost) {
      return cost <= first_cost ? 0 : rises ? min(cost - first_cost, tiles_) : tiles_;
    };
    const unsigned most = __reduce_max_sync(~0U, first_cost + tiles_);
    int cost = 0;
#pragma unroll 1
    for (unsigned bit = std::bit_floor(most); bit > 0; bit /= 2)
      cost += __reduce_add_sync(~0U, tiles_below(cost + bit)) <= rank ? bit : 0;
    rank -= __reduce_add_sync(~0U, tiles_below(cost));
    const int after = warp_scan(tiles_below(cost + 1) - tiles_below(cost));
    const int lane = __ffs(__ballot_sync(~0U, after > rank)) - 1;
    return {lane, from_lane(tiles_below(cost + 1) - (after - rank), lane), kv_head};
  }

  const Problem& problem_;
  const PrefillPlan& plan_;
  int later_;  // Sequences after the first.
  Sequence own_;
  int tiles_;
  int64_t after_;  // The index after the lane's units, if each sequence is a band.
};

}  // namespace nybble::attn
