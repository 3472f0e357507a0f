#include "gemm/blas_plan.h"
#include "runtime/blas.h"
#include "runtime/for_each.cuh"

namespace nybble::gemm {
namespace {

// The sums are in the order of the weight's rows.
template <class T>
struct FinishSums {
  Epilogue epilogue;
  Rows sums;

  __device__ void operator()(int64_t index) const {
    const auto sets = static_cast<unsigned>(sums.stride / Epilogue::kWidth);
    const int token = static_cast<unsigned>(index) / sets;
    const int col = static_cast<unsigned>(index) % sets * Epilogue::kWidth;
    float4 four;
    if (epilogue.gate == Gate::kHalves) {
      const float* gates = sums.at<float>(token, col / 2);
      const float* ups = gates + epilogue.n / 2;
      four = {gates[0], ups[0], gates[1], ups[1]};
    } else {
      four = *reinterpret_cast<const float4*>(sums.at<float>(token, col));
    }
    epilogue.finish<T>(token, col, {four.x, four.y, four.z, four.w});
  }
};

BlasProduct product_of(const Problem& problem, const Rows& out, DType out_dtype) {
  const WeightOperand& w = problem.weight;
  return {TensorView::matrix(problem.x.rows.data, w.dtype, w.device, problem.m, w.k,
                             problem.x.rows.stride),
          {w.data, w.dtype, w.device, 2, {w.n, w.k}, {w.row_stride, w.col_stride}},
          MutableTensorView::matrix(out.data, out_dtype, w.device, problem.m, w.n, out.stride)};
}

// cuBLASLt's kernels for unaligned operands round the sums before they add a bias.
bool may_add_bias(const Problem& problem) {
  const WeightOperand& w = problem.weight;
  const Rows weight{const_cast<uint8_t*>(w.data), std::max(w.row_stride, w.col_stride), w.dtype};
  const Epilogue& epilogue = problem.epilogue;
  const auto operands = {problem.x.rows, weight, epilogue.out, epilogue.bias};
  return (w.n | w.k) % 8 == 0 &&
         std::all_of(operands.begin(), operands.end(),
                     [](const Rows& rows) { return rows.is_aligned(16 / size_of(rows.dtype)); });
}

}  // namespace

int64_t run_blas(const Problem& problem, std::span<char> workspace, Stream stream) {
  const WeightOperand& weight = problem.weight;
  const Epilogue& epilogue = problem.epilogue;
  const int64_t x_stride = problem.x.rows.stride;
  if (x_stride < weight.k || std::max(x_stride, epilogue.out.stride) > INT32_MAX) return 0;
  const DeviceGuard guard(weight.device);
  if (epilogue.only_bias && (epilogue.bias.data == nullptr || may_add_bias(problem))) {
    BlasProduct product = product_of(problem, epilogue.out, weight.dtype);
    product.bias = epilogue.bias.data;
    product.workspace = workspace;
    if (blas_multiply(product, stream)) return problem.m;
  }

  if (std::ssize(workspace) < BlasPlan::kOwnBytes) return 0;
  const Rows sums{workspace.data() + BlasPlan::kOwnBytes, round_up(weight.n, Epilogue::kWidth)};
  const int64_t room = (std::ssize(workspace) - BlasPlan::kOwnBytes) / (4 * sums.stride);
  if (room == 0) return 0;
  const int64_t round = room < 128 ? room : room - room % 128;
  for (int64_t first = 0; first < problem.m;) {
    const Problem part = problem.rows(first, problem.m - first <= room ? problem.m - first : round);
    BlasProduct product = product_of(part, sums, DType::kFloat32);
    product.workspace = workspace.first(BlasPlan::kOwnBytes);
    if (!blas_multiply(product, stream)) return first;
    dispatch_float(weight.dtype, [&]<class T>() {
      cuda_for_each(weight.device, stream, part.m * sums.stride / Epilogue::kWidth,
                    FinishSums<T>{part.epilogue, sums});
    });
    first += part.m;
  }
  return problem.m;
}

}  // namespace nybble::gemm
