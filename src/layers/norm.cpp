#include "layers/norm.h"

#include "device/for_each_team.h"
#include "nybble/decoder.h"
#include "nybble/linear.h"
#include "runtime/dispatch.h"

namespace nybble {

void layers::check_norm(const Checker& check, const TensorView& x, const TensorView& weight,
                        float epsilon, const TensorView& out) {
  check.matrix("x", x, kMaxTokens, WeightSpec::kMaxExtent);
  check.rows("the norm's weight", weight, {x.shape[1]}, {x.dtype}, x.device);
  check.rows("the norm's result", out, Shape(x), {x.dtype}, x.device);
  check_epsilon(check, epsilon);
  check.results({{"the norm's result", out}}, {{"x", x}, {"the norm's weight", weight}});
  require_backend(check.op(), x.device);
}

void rms_norm(const TensorView& x, const TensorView& weight, float epsilon,
              const MutableTensorView& out, const std::optional<TensorView>& residual,
              Stream stream) {
  constexpr Checker kCheck("rms_norm");
  layers::check_norm(kCheck, x, weight, epsilon, out);
  if (residual) {
    kCheck.rows("residual", *residual, Shape(x), {x.dtype}, x.device);
    kCheck.disjoint("out", out, "residual", *residual);
  }
  const int64_t m = x.shape[0];
  const auto k = static_cast<int>(x.shape[1]);
  const int width = layers::has_vector_rows({x, weight, out, residual}) ? layers::kRowWidth : 1;
  const int threads = std::min(static_cast<int>(std::bit_ceil(ceil_div(k / width + 0U, 4))), 256);
  const layers::NormRows rows{x, weight.data, out, epsilon, residual.value_or(TensorView{})};
  dispatch<1, layers::kRowWidth>(width, [&](auto chosen) {
    dispatch_float(x.dtype, [&]<class T>() {
      constexpr int kWidth = decltype(chosen)::value;
      residual ? for_each_team(x.device, stream, m, threads, layers::Norm<T, kWidth, true>{rows})
               : for_each_team(x.device, stream, m, threads, layers::Norm<T, kWidth, false>{rows});
    });
  });
}

}  // namespace nybble
