#include "layers/sample.h"

#include <cfloat>

#include "nybble/linear.h"
#include "runtime/check.h"
#include "runtime/cpu_vectors.h"
#include "runtime/gpu.h"

namespace nybble {
namespace layers {
namespace {

struct SoloSampler : SoloTeam {
  template <class Value>
  static Value gather(const Value& value) {
    return value;
  }

  template <class Fill>
  static Crossing find_crossing(uint32_t wanted, const Fill& fill) {
    std::array<uint32_t, kDigits> amounts{};
    fill([&](uint32_t digit) { ++amounts[digit]; });
    Crossing crossing{kDigits - 1, 0};
    while (crossing.digit > 0 && crossing.above + amounts[crossing.digit] < wanted)
      crossing.above += amounts[crossing.digit--];
    return crossing;
  }
};

void sample_on_cpu(const SampleRows& rows) {
  dispatch_float(rows.logits.dtype, [&]<class T>() {
    cpu::for_each_job(rows.logits.shape[0], 1, [&]<class Set>(int64_t row) {
      RowSampler<T, 64, SoloSampler>(rows, SoloSampler{}, row).run();
    });
  });
}

}  // namespace
}  // namespace layers

void sample(const TensorView& logits, const MutableTensorView& tokens, const SampleOptions& options,
            Stream stream) {
  constexpr Checker kCheck("sample");
  const auto& [marks, penalty, noise, temperature, top_k, top_p] = options;
  const Device device = logits.device;
  kCheck.matrix("logits", logits, kMaxTokens, WeightSpec::kMaxExtent);
  kCheck.tensor("tokens", tokens, {logits.shape[0]}, {DType::kInt32}, device);
  if (marks) kCheck.rows("marks", *marks, Shape(logits), {DType::kUInt8}, device);
  if (noise) kCheck.rows("noise", *noise, Shape(logits), {DType::kFloat32}, device);
  for (const auto& [name, value] :
       {std::pair("repetition_penalty", penalty), std::pair("temperature", temperature)}) {
    kCheck.that(value > 0 && std::isnormal(value), name, " is ", value,
                ", but must be finite and above 0");
  }
  kCheck.that(marks || penalty == 1, "repetition_penalty is ", penalty, ", but there are no marks");
  kCheck.that(top_k >= 0, "top_k is ", top_k, ", but must be at least 0");
  kCheck.that(top_p >= 0 && top_p <= 1, "top_p is ", top_p, ", but must be from 0 to 1");
  kCheck.results({{"tokens", tokens}}, {{"logits", logits}, {"marks", marks}, {"noise", noise}});
  require_backend(kCheck.op(), device);

  const layers::SampleRows rows{logits,
                                marks.value_or(TensorView{}),
                                noise.value_or(TensorView{}),
                                tokens,
                                penalty,
                                1 / penalty,
                                std::min(kLog2E / temperature, FLT_MAX),
                                static_cast<uint32_t>(top_k < logits.shape[1] ? top_k : 0),
                                top_p};
  if (logits.shape[0] == 0) return;
  if constexpr (kBuiltWithCuda) {
    if (device.is_cuda()) return layers::launch_sample(rows, stream);
  }
  layers::sample_on_cpu(rows);
}

}  // namespace nybble
