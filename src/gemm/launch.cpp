#include "gemm/launch.h"

#include "gemm/params.h"
#include "numbers/number.h"
#include "runtime/cuda.h"

namespace nybble::gemm {
namespace {

template <class KernelPlan>
void map_x(Params<KernelPlan>& params) {
  const Problem& problem = params.problem;
  const Slabs& slabs = params.plan.slabs;
  const Rows& rows = problem.x.rows;
  const int64_t bytes = int64_t{problem.x.k} * size_of(rows.dtype);
  const auto tokens = static_cast<int>(std::min<int64_t>(problem.m, slabs.rows));
  const bool all = bytes % kSlabRowBytes == 0 && (tokens == slabs.rows || slabs.count == 1);
  if (all) params.x_copy = XCopy::kAllSlabs;
  params.x_rows = ceil_div(tokens, params.plan.x_sharers());
  params.x_map =
      make_tensor_map(rows.data, 1,
                      {{all ? kSlabRowBytes : bytes, 1, kSlabRowBytes},
                       {problem.m, rows.stride * size_of(rows.dtype), params.x_rows},
                       {all ? bytes / kSlabRowBytes : 1, kSlabRowBytes, all ? slabs.count : 1}});
}

CUtensorMap map_weight(const WeightOperand& weight, int box_tiles) {
  const int halves = weight.paired ? 2 : 1;
  const int64_t row_bytes = 2 * weight.row_stride;
  return make_tensor_map(weight.data, 2,
                         {{weight.k, 2, kSlabCols},
                          {halves, weight.paired ? weight.n / 2 * row_bytes : row_bytes, halves},
                          {weight.n / halves, row_bytes, box_tiles * kTileRows / halves}});
}

Staging staging_of(const Epilogue& epilogue) {
  const DType dtype = epilogue.out.dtype;
  const bool is_bounded = epilogue.final_relu || epilogue.clamp < INFINITY;
  if (epilogue.has_operands()) {
    const bool only_adds = epilogue.residual_op == ResidualOp::kAdd && !is_bounded &&
                           epilogue.activation == Activation::kIdentity &&
                           epilogue.gate == Gate::kNone && !epilogue.scaling.rounds;
    return only_adds && epilogue.vectors && epilogue.residual.dtype == dtype &&
                   epilogue.bias.data == nullptr
               ? Staging::kResidual
               : Staging::kNone;
  }
  if (dtype != DType::kInt8) {
    if (!epilogue.only_bias || epilogue.scaling.rounds) return Staging::kGeneral;
    return dtype == DType::kFloat16 ? Staging::kFloat16 : Staging::kBFloat16;
  }
  const bool is_gelu =
      epilogue.activation == Activation::kGelu || epilogue.activation == Activation::kGeluTanh;
  return is_gelu && !is_bounded && !epilogue.scaling.x.varies() ? Staging::kFeedForward
                                                                : Staging::kGeneral;
}

void prepare_batch(Params<BatchPlan>& params) {
  params.plan.prepare();
  const Epilogue& epilogue = params.problem.epilogue;
  const PatchSize& patch = params.plan.choice.patch;
  const Rows& out = epilogue.out;
  const int size = size_of(out.dtype);
  const int sum_bytes = size / (epilogue.gate == Gate::kNone ? 1 : 2);
  const int64_t row_bytes = int64_t{epilogue.n} * sum_bytes;
  if (params.plan.staging == 0 || size > 2 || sum_bytes == 0 || row_bytes % 16 != 0 ||
      !suits_copies(out.data, size * out.stride, row_bytes))
    return;

  params.staging = staging_of(epilogue);
  if (params.staging == Staging::kNone) return;
  const int box_bytes = std::min(4 * patch.warp_tiles * kTileRows * sum_bytes, kSlabRowBytes);
  const auto map = [&](int64_t rows) {
    return make_tensor_map(
        out.data, 1,
        {{row_bytes, 1, box_bytes}, {rows, size * out.stride, patch.boxed_tokens(sum_bytes == 1)}});
  };
  const int64_t m = params.problem.m;
  params.out_maps[1] = map(m);
  params.out_maps[0] =
      m > patch.tokens && m % patch.tokens != 0 ? map(m - patch.tokens) : params.out_maps[1];
}

template <class KernelPlan>
void launch_params(Params<KernelPlan> params, Stream stream) {
  const Problem& problem = params.problem;
  const WeightOperand& weight = problem.weight;
  if (problem.x.is_direct) params.x_copy = XCopy::kEachSlab;
  if constexpr (requires { KernelPlan::kBoxTiles; }) {
    if (problem.x.is_direct) map_x(params);
    if (weight.layout.is_dense()) params.weight_map = map_weight(weight, KernelPlan::kBoxTiles);
  }
  if constexpr (std::is_same_v<KernelPlan, BatchPlan>) prepare_batch(params);
  const auto run = [&]<class T>() { launch_instance<T>(params, weight.device, stream); };
  if constexpr (std::is_same_v<KernelPlan, StripPlan>) {
    dispatch_float(weight.dtype, run);
  } else if (!weight.layout.takes_bytes()) {
    dispatch_half(weight.dtype, run);
  } else if constexpr (std::is_same_v<KernelPlan, BatchPlan>) {
    dispatch_byte_scheme(weight.layout.scheme, [&]<Scheme kScheme>() {
      launch_byte_batch<kScheme>(params, weight.device, stream);
    });
  } else {
    run.template operator()<AnyFormat>();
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
              {{problem, chosen, XCopy::kGather, follows_gather, workspace, signals}}, stream);
        }
      },
      plan);
}

}  // namespace nybble::gemm
