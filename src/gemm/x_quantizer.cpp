#include "gemm/x_quantizer.h"

#include "nybble/activations.h"
#include "runtime/cpu_vectors.h"

namespace nybble {
namespace gemm {
namespace {

constexpr int kGrainValues = 1 << 15;  // So many are worth a thread of the CPU.

template <class T>
void quantize_row(const XQuantizer& job, int64_t token) {
  const T* row = job.x.rows.at<T>(token, 0);
  if (job.finds_scales) {
    // Without signs, floats are in the order of their bits, and NaN is last.
    int32_t largest = 0;
    for (int col = 0; col < job.x.source_k; ++col)
      largest = larger(largest, std::bit_cast<int32_t>(fabsf(row[col].value())));
    *job.scale.rows.at<float>(token, 0) = job.scale_for(std::bit_cast<float>(largest));
  }
  const Steps steps(job.given_scale(token));
  uint8_t* target = job.target.at<uint8_t>(token, 0);
  const int k = job.x.k;
  if (sizeof(T) > 1 && job.x.columns == nullptr && job.target.dtype == DType::kInt8) {
    for (int col = 0; col < k; ++col) target[col] = Int8::from(steps(row[col].value())).bits;
  } else {
    for (int col = 0; col < k; ++col) target[col] = job.code(row, col, steps);
  }
}

constexpr Checker kCheck("quantize_activations");

void quantize(const TensorView& x, const MutableTensorView& out, const Scale& scale,
              bool finds_scales, Stream stream) {
  kCheck.matrix("x", x, kMaxTokens, WeightSpec::kMaxExtent);
  kCheck.rows("out", out, Shape(x), {DType::kInt8, DType::kFloat8E4M3}, x.device);
  const int64_t m = x.shape[0];
  const XQuantizer quantizer{Activations::of(x), m, Rows::of(out),
                             make_x_scale(kCheck, "scale", scale, m, x.device), finds_scales};
  finds_scales ? kCheck.results({{"out", out}, {"scales", scale.tensor}}, {{"x", x}})
               : kCheck.results({{"out", out}}, {{"x", x}, {"scale", scale.tensor}});
  require_backend(kCheck.op(), x.device);
  const GpuInfo* gpu = nullptr;
  if constexpr (kBuiltWithCuda) {
    if (x.device.is_cuda()) gpu = &gpu_info(x.device);
  }
  if (m > 0) quantizer.run(gpu, x.device, stream);
}

}  // namespace

void XQuantizer::run([[maybe_unused]] const GpuInfo* gpu, [[maybe_unused]] Device device,
                     [[maybe_unused]] Stream stream) const {
  if constexpr (kBuiltWithCuda) {
    if (gpu != nullptr) return launch(*gpu, device, stream);
  }
  dispatch([&]<class T>() {
    cpu::for_each_job(m, ceil_div(kGrainValues, x.k),
                      [&]<class Set>(int64_t token) { quantize_row<T>(*this, token); });
  });
}

}  // namespace gemm

void quantize_activations(const TensorView& x, const MutableTensorView& out,
                          const MutableTensorView& scales, Stream stream) {
  if (x.rank == 2) gemm::kCheck.tensor("scales", scales, {x.shape[0]}, {DType::kFloat32}, x.device);
  gemm::quantize(x, out, {.tensor = scales}, true, stream);
}

void quantize_activations(const TensorView& x, const MutableTensorView& out, const Scale& scale,
                          Stream stream) {
  gemm::quantize(x, out, scale, false, stream);
}

}  // namespace nybble
