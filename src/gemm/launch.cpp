#include "gemm/launch.h"

#include "formats/number.h"
#include "gemm/params.h"
#include "runtime/cuda.h"

namespace nybble::gemm {
namespace {

CUtensorMap map_x(const Problem& problem, const Slabs& slabs, XCopy copy) {
  const int64_t k = problem.x.k;
  const bool all = copy == XCopy::kAllSlabs;
  return make_tensor_map(problem.x.rows.data, 2,
                         {{all ? kSlabCols : k, 2, kSlabCols},
                          {problem.m, 2 * problem.x.rows.stride, slabs.rows},
                          {all ? k / kSlabCols : 1, kSlabRowBytes, all ? slabs.count : 1}});
}

CUtensorMap map_weight(const WeightOperand& weight, int box_tiles) {
  const int halves = weight.paired ? 2 : 1;
  const int64_t row_bytes = 2 * weight.row_stride;
  return make_tensor_map(weight.data, 2,
                         {{weight.k, 2, kSlabCols},
                          {halves, weight.paired ? weight.n / 2 * row_bytes : row_bytes, halves},
                          {weight.n / halves, row_bytes, box_tiles * kTileRows / halves}});
}

template <class KernelPlan>
void launch_params(Params<KernelPlan> params, Stream stream) {
  const Problem& problem = params.problem;
  const WeightOperand& weight = problem.weight;
  if (problem.x.is_direct)
    params.x_copy = problem.x.k % kSlabCols == 0 ? XCopy::kAllSlabs : XCopy::kEachSlab;
  if constexpr (requires { KernelPlan::kBoxTiles; }) {
    if (problem.x.is_direct) params.x_map = map_x(problem, params.plan.slabs, params.x_copy);
    if (weight.layout.is_dense()) params.weight_map = map_weight(weight, KernelPlan::kBoxTiles);
  }
  if constexpr (std::is_same_v<KernelPlan, BatchPlan>) params.plan.prepare();
  const auto run = [&]<class T>() { launch_instance<T>(params, weight.device, stream); };
  if constexpr (std::is_same_v<KernelPlan, StripPlan>) {
    dispatch_float(weight.dtype, run);
  } else {
    dispatch_half(weight.dtype, run);
  }
}

}  // namespace

void launch(const Plan& plan, const Problem& problem, char* workspace, bool follows_gather,
            Stream stream) {
  const DeviceGuard guard(problem.weight.device);
  const Signals signals = needed_bytes(plan) > 0 ? Signals::at(workspace) : Signals{};
  std::visit(
      [&]<class KernelPlan>(const KernelPlan& chosen) {
        if constexpr (!std::is_same_v<KernelPlan, BlasPlan>) {
          launch_params<KernelPlan>(
              {problem, chosen, XCopy::kGather, follows_gather, workspace, signals}, stream);
        }
      },
      plan);
}

}  // namespace nybble::gemm
