#include "layers/norm.h"

#include "nybble/decoder.h"
#include "nybble/linear.h"
#include "runtime/dispatch.h"

namespace nybble {
namespace {

constexpr int kFewRows = 16;  // Up to which a call's time is latency.

}  // namespace

void rms_norm(const TensorView& x, const TensorView& weight, float epsilon,
              const MutableTensorView& out, Stream stream) {
  constexpr Checker kCheck("rms_norm");
  kCheck.matrix("x", x, kMaxTokens, WeightSpec::kMaxExtent);
  const int64_t m = x.shape[0];
  const auto k = static_cast<int>(x.shape[1]);
  kCheck.rows("weight", weight, {k}, {x.dtype}, x.device);
  kCheck.rows("out", out, Shape(x), {x.dtype}, x.device);
  layers::check_epsilon(kCheck, epsilon);
  kCheck.results({{"out", out}}, {{"x", x}, {"weight", weight}});
  require_backend(kCheck.op(), x.device);

  const int width = layers::has_vector_rows({x, weight, out}) ? layers::kRowWidth : 1;
  const bool is_few = m <= kFewRows && x.device.is_cuda();
  const int threads =
      std::min(static_cast<int>(std::bit_ceil(ceil_div(k / width + 0U, 4))), is_few ? 128 : 1024);
  const int parts = is_few ? std::min(ceil_div(k / width, threads), 8) : 1;
  const layers::NormRows rows{x, weight.data, out, epsilon, Divisor(parts)};
  dispatch<1, layers::kRowWidth>(width, [&](auto chosen) {
    dispatch_float(x.dtype, [&]<class T>() {
      for_each_team(x.device, stream, m * parts, threads,
                    layers::Norm<T, decltype(chosen)::value>{rows});
    });
  });
}

}  // namespace nybble
