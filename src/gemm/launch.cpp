#include "gemm/launch.h"

#include "formats/number.h"
#include "gemm/params.h"
#include "runtime/cuda.h"

namespace nybble::gemm {
namespace {

CUtensorMap map_x(const Problem& problem, const Slabs& slabs, XCopy copy) {
  const auto k = static_cast<cuuint64_t>(problem.x.k);
  const auto m = static_cast<cuuint64_t>(problem.m);
  const bool all = copy == XCopy::kAllSlabs;
  return make_tensor_map(
      {.data = problem.x.rows.data,
       .shape = {all ? kSlabCols : k, m, all ? k / kSlabCols : 1},
       .stride_bytes = {static_cast<cuuint64_t>(2 * problem.x.rows.stride), kSlabRowBytes},
       .box = {kSlabCols, static_cast<cuuint32_t>(slabs.rows),
               static_cast<cuuint32_t>(all ? slabs.count : 1)}});
}

template <class KernelPlan>
void launch_plan(const KernelPlan& plan, const Problem& problem, Device device, Stream stream) {
  Params<KernelPlan> params{problem, plan};
  if (problem.x.is_direct()) {
    params.x_copy = problem.x.k % kSlabCols == 0 ? XCopy::kAllSlabs : XCopy::kEachSlab;
    if (!std::is_same_v<KernelPlan, PortablePlan>)
      params.x_map = map_x(problem, plan.slabs, params.x_copy);
  }
  if (problem.dtype == DType::kFloat16) {
    launch_instance<Float16>(params, device, stream);
  } else {
    launch_instance<BFloat16>(params, device, stream);
  }
}

}  // namespace

void launch(const Plan& plan, const Problem& problem, Device device, Stream stream) {
  const DeviceGuard guard(device);
  std::visit([&](const auto& chosen) { launch_plan(chosen, problem, device, stream); }, plan);
}

}  // namespace nybble::gemm
