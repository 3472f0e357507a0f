#include "gemm/launch.h"

#include "formats/number.h"
#include "gemm/params.h"
#include "runtime/cuda.h"

namespace nybble::gemm {
namespace {

MappedMatrix x_box(const DecodePlan& plan) {
  return {.word_bytes = kXWordBytes, .box_rows = plan.tokens, .box_row_bytes = plan.x_row_bytes};
}

MappedMatrix x_box(const BatchPlan& plan) {
  return {.box_rows = plan.choice.tokens, .box_row_bytes = kSlabRowBytes, .swizzled = true};
}

template <class KernelPlan>
void launch_kernel(const KernelPlan& plan, const Problem& problem, Device device, Stream stream) {
  MappedMatrix x = x_box(plan);
  x.data = problem.x.rows.data;
  x.rows = problem.m;
  x.row_bytes = int64_t{2} * problem.x.k;
  x.stride_bytes = 2 * problem.x.rows.stride;
  Params<KernelPlan> params{problem, plan, problem.x.is_direct() && x.can_map()};
  if (params.x_mapped) params.x_map = make_tensor_map(x);
  if (problem.dtype == DType::kFloat16) {
    launch_instance<Float16>(params, device, stream);
  } else {
    launch_instance<BFloat16>(params, device, stream);
  }
}

}  // namespace

void launch(const Plan& plan, const Problem& problem, Device device, Stream stream) {
  const DeviceGuard guard(device);
  std::visit([&](const auto& chosen) { launch_kernel(chosen, problem, device, stream); }, plan);
}

}  // namespace nybble::gemm
