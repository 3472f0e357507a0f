// Merges the parts of units that were cut (shares.h), in a fixed order.
//
// A part's blocks merge an equal slice of its unit. A thread takes four columns of a row, over all
// parts or, where there are many, over every few of them.
#include "attention/params.h"
#include "ptx/sync.cuh"
#include "runtime/launch.cuh"

namespace nybble::attn {
namespace {

// A small merge waits on latency, so its blocks fit beside the decode kernel's. One of many or
// large parts needs many loads in flight.
template <bool kLarge_>
struct MergeSizes {
  static constexpr bool kLarge = kLarge_;
  static constexpr int kThreads = kLarge ? 256 : 64;
  static constexpr int kRegisters = kLarge ? 64 : 40;
  static constexpr int kAtOnce = kLarge ? 6 : 2;  // Parts that a thread reads.

  // log2 of the adjacent lanes that read the same parts. Four always hold one NVFP4 block.
  __device__ static int lane_shift(int parts) {
    if (!kLarge) return parts > 8 ? 2 : parts > 4 ? 3 : 5;
    return 5 - (parts > kAtOnce) - (parts > 2 * kAtOnce) - (parts > 4 * kAtOnce);
  }
};

struct MergeParams {
  Output output;
  PartStore store;
  Divisor group;
  Divisor row_quads;
  int part_step;  // In places.
};

// One past the last has no keys. A small merge is quicker if it reads the last one in its place.
template <bool kBranches>
__device__ __forceinline__ Partial read_part(const MergeParams& params, const Part& own, int index,
                                             int row, int col) {
  if (kBranches && index >= own.count) return {};
  const int wanted = min(index, own.count - 1);
  const int last = params.store.block_places - 1;  // A first part has its block's last place.
  const int place =
      (blockIdx.x & ~last) + (wanted - own.index) * params.part_step + (wanted == 0 ? last : 0);
  const Partial part = params.store.get(place, row, col);
  return index == wanted ? part : Partial{};
}

// Over the lanes that are a multiple of `nearest` apart, which is 4, 8 or 16.
__device__ __forceinline__ Partial sum_over_lanes(Partial own, int nearest) {
  const auto reduce = [&](float value, const auto& combine) {
    for (const int distance : {16, 8, 4}) {
      const float further = combine(value, __shfl_xor_sync(~0U, value, distance));
      value = distance >= nearest ? further : value;
    }
    return value;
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

template <class Sizes>
__global__ void __maxnreg__(Sizes::kRegisters)
    merge_parts(const __grid_constant__ MergeParams params) {
  ptx::start_next_kernel();
  ptx::wait_for_previous_kernel();
  const Part part = params.store.parts()[blockIdx.x];
  if (part.count == 0) return;

  const int lane_shift = Sizes::lane_shift(part.count);
  const int ways = 32 >> lane_shift;
  const int lane = threadIdx.x % 32;
  const int quads = part.rows.count * params.row_quads.value();
  const int warp = (threadIdx.x / 32 * gridDim.y + blockIdx.y) * part.count + part.index;
#pragma unroll 1
  for (int first = warp << lane_shift; first < quads;
       first += Sizes::kThreads / 32 * gridDim.y * part.count << lane_shift) {
    const int quad = first + (lane & (1 << lane_shift) - 1);
    const int row = min(quad, quads - 1) / params.row_quads;
    const int col = 4 * (min(quad, quads - 1) % params.row_quads);
    Partial all;
#pragma unroll 1
    for (int index = lane >> lane_shift; index < part.count; index += Sizes::kAtOnce * ways) {
      Partial parts[1 + Sizes::kAtOnce] = {all};
#pragma unroll
      for (int i = 0; i < Sizes::kAtOnce; ++i)
        parts[1 + i] = read_part<Sizes::kLarge>(params, part, index + i * ways, row, col);
      all = Partial::sum(parts);
    }
    if (ways > 1) all = sum_over_lanes(all, 1 << lane_shift);
    if (quad >= quads || lane >> lane_shift != 0) continue;

    const int unit_row = part.rows.first + row;
    const Query query{part.sequence, part.first_token + unit_row / params.group,
                      part.kv_head * params.group.value() + unit_row % params.group};
    params.output.finish(query, col, all, LaneBlockMax{});
  }
}

// From a guess at a unit's parts. The bounds are measured on an H100.
bool is_large(const Problem& problem, const PartStore& store, int quads) {
  constexpr double kLeastPartKeys = 32;
  const Sequences& sequences = problem.sequences;
  const double units = static_cast<double>(sequences.count) * problem.kv_heads *
                       ceil_div(std::max(problem.typical_rows(), 1), store.rows);
  const double parts = std::min(store.places / units / store.block_places,
                                std::min(sequences.kv_room, sequences.window) / kLeastPartKeys);
  return parts > (quads > 2048 ? 2.5 : quads > 512 ? 4.5 : 64);
}

}  // namespace

void launch_merge(const Problem& problem, const PartStore& store, int team_size, bool overlaps,
                  Stream stream) {
  const int row_quads = problem.dv / 4;
  const int quads = std::min(store.rows, problem.typical_rows()) * row_quads;
  const MergeParams params{problem.output, store, problem.group, Divisor(row_quads),
                           team_size * store.block_places};
  const auto launch = [&]<class Sizes>(Sizes, int blocks) {
    launch_kernel<merge_parts<Sizes>>(
        {.grid = dim3(store.places, blocks), .threads = Sizes::kThreads, .overlaps = overlaps},
        params, problem.device, stream);
  };
  is_large(problem, store, quads) ? launch(MergeSizes<true>{}, std::min(ceil_div(quads, 1024), 4))
                                  : launch(MergeSizes<false>{}, std::min(ceil_div(quads, 256), 16));
}

}  // namespace nybble::attn
