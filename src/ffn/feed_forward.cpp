// The layer is two calls of `linear`, with the factors of its formulas in their epilogues.
#include "ffn/checks.h"
#include "formats/validate.h"
#include "gemm/call.h"
#include "runtime/profile_range.h"

namespace nybble {
namespace {

using ffn::kCheck;
using enum DType;

constexpr double kSteps = Int8::kMax;

void check_range(const char* name, float range) {
  kCheck.that(range > 0 && std::isnormal(range / Int8::kMax), "the range of ", name, " is ", range,
              ", but must be finite and above 0");
}

void check_weight(const char* name, const Weight& weight, const char* bias_name,
                  const std::optional<TensorView>& bias, Device device) {
  validate(kCheck, weight);
  kCheck.that(sums_integers(scheme_of(weight.spec)) && !weight.spec.paired, name,
              " must be a w8a8 weight that is not paired");
  kCheck.that(weight.device == device, name, " is on ", weight.device, ", but must be on ", device);
  if (!bias) return;
  kCheck.rows(bias_name, *bias, {weight.spec.n}, {kFloat32, kFloat16, kBFloat16}, device);
}

bool is_integer(DType dtype) { return dtype == kInt8 || dtype == kInt32; }

// Where a call keeps what. Converted x lies in `out` if it can: only the second product writes
// there.
struct Memory {
  Memory(const TensorView& x, const FeedForwardLayer& layer, const MutableTensorView& out) {
    validate(layer);
    const Device device = layer.w1.device;
    const int64_t m = x.rank == 2 ? x.shape[0] : 0;
    kCheck.tensor("x", x, {m, layer.w1.spec.k}, {kInt8, kFloat16, kBFloat16, kFloat32}, device);
    kCheck.tensor("out", out, {m, layer.w2.spec.n},
                  {layer.mode == 1 ? kInt32 : kInt8, kFloat16, kBFloat16, kFloat32}, device);
    kCheck.contiguous_rows("x", x);
    kCheck.contiguous_rows("out", out);
    hidden_stride = round_up(layer.w1.spec.n, 16);
    hidden_bytes = m * hidden_stride;
    staged_bytes = gemm::staging_bytes(gemm::make_product(x, layer.w1));
    stages_in_out = reinterpret_cast<uintptr_t>(out.data) % 16 == 0 &&
                    (m == 1 || out.strides[0] == out.shape[1]) &&
                    m * out.shape[1] * size_of(out.dtype) >= staged_bytes;
  }

  int64_t scratch_bytes() const { return hidden_bytes + (stages_in_out ? 0 : staged_bytes); }

  int64_t hidden_stride;
  int64_t hidden_bytes;
  int64_t staged_bytes;
  bool stages_in_out;
};

float step_of(float range) { return static_cast<float>(range / kSteps); }

// Makes a product's sums count steps of `range`. The factor is rounded once, so that ties stay
// ties.
void count_steps(gemm::Scaling& scaling, double x_range, double w_range, float range) {
  scaling.weight_scales = nullptr;
  scaling.step = step_of(range);
  scaling.factor = static_cast<float>(x_range * w_range / (kSteps * range));
}

gemm::Problem first_product(const TensorView& x, const FeedForwardLayer& layer,
                            const MutableTensorView& hidden) {
  const FeedForwardRanges& ranges = layer.ranges;
  gemm::Problem problem = gemm::make_problem(x, layer.w1, hidden,
                                             {.bias = layer.b1,
                                              .activation = layer.activation,
                                              .x_scale = Scale{step_of(ranges.x)},
                                              .out_scale = 1});
  problem.weight.has_long_epilogue = true;
  problem.epilogue.out_factor = static_cast<float>(kSteps / ranges.hidden);
  if (layer.mode != 1) {
    count_steps(problem.epilogue.scaling, ranges.x, ranges.w1, ranges.first);
    problem.epilogue.scaling.rounds = true;
  }
  return problem;
}

gemm::Problem second_product(const TensorView& hidden, const FeedForwardLayer& layer,
                             const MutableTensorView& out) {
  const FeedForwardRanges& ranges = layer.ranges;
  LinearOptions options{.x_scale = Scale{step_of(ranges.hidden)}};
  if (out.dtype == kInt8) options.out_scale = 1;
  if (!is_integer(out.dtype)) options.bias = layer.b2;
  gemm::Problem problem = gemm::make_problem(hidden, layer.w2, out, options);
  if (layer.mode != 1) {
    count_steps(problem.epilogue.scaling, ranges.hidden, ranges.w2, ranges.second);
    problem.epilogue.scaling.rounds = !is_integer(out.dtype);
  }
  return problem;
}

}  // namespace

void validate(const FeedForwardLayer& layer) {
  const auto& [mode, activation, w1, w2, b1, b2, ranges] = layer;
  ffn::check_mode(mode, w1.spec.sparse || w2.spec.sparse);
  kCheck.choice("activation", activation, Activation::kGeluTanh);
  check_weight("w1", w1, "b1", b1, w1.device);
  check_weight("w2", w2, "b2", b2, w1.device);
  kCheck.that(w2.spec.k == w1.spec.n, "w2 has ", w2.spec.k, " columns, but w1 has ", w1.spec.n,
              " rows");
  check_range("x", ranges.x);
  if (mode != 1) {
    check_range("w1", ranges.w1);
    check_range("w2", ranges.w2);
    check_range("the first product", ranges.first);
  }
  check_range("the hidden values", ranges.hidden);
  if (mode != 1) check_range("the second product", ranges.second);
}

int64_t feed_forward_scratch_bytes(const TensorView& x, const FeedForwardLayer& layer,
                                   const MutableTensorView& out) {
  return Memory(x, layer, out).scratch_bytes();
}

void feed_forward(const TensorView& x, const FeedForwardLayer& layer, const MutableTensorView& out,
                  const MutableTensorView& scratch, Stream stream) {
  const Memory memory(x, layer, out);
  const int64_t m = x.shape[0];
  kCheck.results({{"out", out}}, {{"x", x}, {"b1", layer.b1}});
  kCheck.workspace(scratch, x.device, {{"x", x}, {"out", out}, {"b1", layer.b1}, {"b2", layer.b2}});
  kCheck.that(scratch.shape[0] >= memory.scratch_bytes(), "scratch has ", scratch.shape[0],
              " bytes, but ", m, " tokens need ", memory.scratch_bytes());

  const auto hidden = MutableTensorView::matrix(scratch.data, kInt8, x.device, m, layer.w1.spec.n,
                                                memory.hidden_stride);
  char* staged = memory.stages_in_out ? static_cast<char*>(out.data)
                                      : static_cast<char*>(scratch.data) + memory.hidden_bytes;
  const gemm::Problem first = first_product(x, layer, hidden);
  const gemm::Problem second = second_product(hidden, layer, out);
  {
    const ProfileRange range("Int8FeedForward: first product, bias and activation");
    gemm::run(first, {}, {staged, static_cast<size_t>(memory.staged_bytes)}, stream);
  }
  const ProfileRange range("Int8FeedForward: second product");
  gemm::run(second, {}, {}, stream);
}

}  // namespace nybble
