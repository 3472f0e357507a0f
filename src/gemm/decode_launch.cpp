#include <algorithm>

#include "formats/number.h"
#include "gemm/decode_params.h"
#include "runtime/cuda.h"

namespace nybble::gemm {

void launch_decode(const DecodePlan& plan, const Problem& problem, Device device, Stream stream) {
  constexpr int64_t kGridTokens = int64_t{65535} * kDecodeTokens;
  const DeviceGuard guard(device);
  for (int64_t first = 0; first < problem.m; first += kGridTokens) {
    DecodeParams params{problem.rows(first, std::min(kGridTokens, problem.m - first)), plan};
    const WordMatrix x{.data = params.problem.x,
                       .rows = params.problem.m,
                       .row_bytes = int64_t{2} * problem.k,
                       .stride_bytes = 2 * problem.x_stride,
                       .box_rows = plan.tokens,
                       .box_row_bytes = plan.x_row_bytes};
    params.x_mapped = x.can_map();
    if (params.x_mapped) params.x_map = make_tensor_map(x);
    if (problem.dtype == DType::kFloat16) {
      launch_decode_as<Float16>(params, device, stream);
    } else {
      launch_decode_as<BFloat16>(params, device, stream);
    }
  }
}

}  // namespace nybble::gemm
