#include "layers/sample.h"

#include <cfloat>

#include "nybble/linear.h"
#include "runtime/check.h"
#include "runtime/dispatch.h"

namespace nybble {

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
  const int width = layers::has_vector_rows({logits, marks}) ? layers::kRowWidth : 1;
  dispatch<1, layers::kRowWidth>(width, [&](auto chosen) {
    dispatch_float(logits.dtype, [&]<class T>() {
      for_each_team(device, stream, logits.shape[0], 1024,
                    layers::Sample<T, decltype(chosen)::value>{rows});
    });
  });
}

}  // namespace nybble
