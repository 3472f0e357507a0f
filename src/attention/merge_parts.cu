// Merges the parts of units that were cut (shares.h), in a fixed order.
//
// A part's blocks merge an equal slice of its unit. A thread takes four columns of a row, over all
// parts or, where there are many, over every few of them.
#include "attention/params.h"
#include "ptx/sync.cuh"
#include "runtime/launch.cuh"

namespace nybble::attn {
namespace {

constexpr int kThreads = 64;

struct MergeParams {
  Output output;
  PartStore store;
  Divisor group;
  Divisor row_quads;
  int team_size;
};

__device__ __forceinline__ Partial read_part(const MergeParams& params, const Part& own, int index,
                                             int row, int col) {
  const int wanted = min(index, own.count - 1);
  const int place = 2 * (blockIdx.x / 2 + (wanted - own.index) * params.team_size) + (wanted == 0);
  const Partial part = params.store.get(place, row, col);
  return index == wanted ? part : Partial{};
}

// Over the lanes that are a multiple of `nearest` apart, which is 4 or 8.
__device__ __forceinline__ Partial sum_over_lanes(Partial own, int nearest) {
  const auto reduce = [&](float value, const auto& combine) {
    for (const int distance : {16, 8})
      value = combine(value, __shfl_xor_sync(~0U, value, distance));
    const float further = combine(value, __shfl_xor_sync(~0U, value, 4));
    return nearest == 4 ? further : value;
  };
  const float top = reduce(own.weights.top, [](float a, float b) { return fmaxf(a, b); });
  const float factor = Weights::shift(own.weights.top, top);
  const auto sum = [&](float value) {
    return reduce(value * factor, [](float a, float b) { return a + b; });
  };
  const float* values = own.values;
  return {{top, sum(own.weights.sum)},
          {sum(values[0]), sum(values[1]), sum(values[2]), sum(values[3])}};
}

__global__ void __maxnreg__(40) merge_parts(const __grid_constant__ MergeParams params) {
  ptx::start_next_kernel();
  ptx::wait_for_previous_kernel();
  const Part part = params.store.parts()[blockIdx.x];
  if (part.count == 0) return;

  // Four adjacent lanes always hold one NVFP4 block.
  const int lane_shift = part.count > 8 ? 2 : part.count > 4 ? 3 : 5;
  const int ways = 32 >> lane_shift;
  const int lane = threadIdx.x % 32;
  const int quads = part.rows.count * params.row_quads.value();
  const int warp = (threadIdx.x / 32 * gridDim.y + blockIdx.y) * part.count + part.index;
#pragma unroll 1
  for (int first = warp << lane_shift; first < quads;
       first += kThreads / 32 * gridDim.y * part.count << lane_shift) {
    const int quad = first + (lane & (1 << lane_shift) - 1);
    const int row = min(quad, quads - 1) / params.row_quads;
    const int col = 4 * (min(quad, quads - 1) % params.row_quads);
    Partial all;
#pragma unroll 1
    for (int index = lane >> lane_shift; index < part.count; index += 2 * ways) {
      all = Partial::sum<3>({all, read_part(params, part, index, row, col),
                             read_part(params, part, index + ways, row, col)});
    }
    if (ways > 1) all = sum_over_lanes(all, 1 << lane_shift);
    if (quad >= quads || lane >> lane_shift != 0) continue;

    const int unit_row = part.rows.first + row;
    const Query query{part.sequence, part.first_token + unit_row / params.group,
                      part.kv_head * params.group.value() + unit_row % params.group};
    params.output.finish(query, col, all, LaneBlockMax{});
  }
}

}  // namespace

void launch_merge(const Problem& problem, const Shares& shares, const PartStore& store,
                  bool overlaps, Stream stream) {
  const int row_quads = problem.dv / 4;
  const int quads = std::min(store.rows, problem.typical_rows()) * row_quads;
  const MergeParams params{problem.output, store, problem.group, Divisor(row_quads),
                           shares.team_size.value()};
  const dim3 grid(store.places, std::min(ceil_div(quads, 4 * kThreads), 16));
  launch_kernel<merge_parts>({.grid = grid, .threads = kThreads, .overlaps = overlaps}, params,
                             problem.device, stream);
}

}  // namespace nybble::attn
