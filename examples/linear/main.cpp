// Quantizes a weight and multiplies by it, on the CPU. For a GPU, give the views device memory and
// `Device::cuda()`, and pass a stream.
#include <bit>
#include <cstdint>
#include <iostream>
#include <vector>

#include "nybble/nybble.h"

int main() {
  using nybble::DType;
  using nybble::MutableTensorView;
  using nybble::TensorView;
  constexpr auto kDevice = nybble::Device::cpu();
  constexpr int kOutputs = 4;
  constexpr int kInputs = 256;
  constexpr uint16_t kOne = 0x3f80;  // In bfloat16.

  std::vector<float> values;
  for (const float value : {-1.0F, 0.5F, 1.0F, 2.0F}) values.insert(values.end(), kInputs, value);
  const std::vector<uint16_t> x(kInputs, kOne);
  std::vector<uint16_t> y(kOutputs);

  try {
    const nybble::WeightSpec spec{.n = kOutputs, .k = kInputs, .bits = 4, .has_zeros = true};
    const int64_t bytes = nybble::packed_bytes(spec);
    std::vector<uint8_t> storage(bytes);
    const nybble::Weight weight = nybble::quantize(
        spec, TensorView::matrix(values.data(), DType::kFloat32, kDevice, kOutputs, kInputs),
        MutableTensorView::vector(storage.data(), DType::kUInt8, kDevice, bytes));

    nybble::linear(TensorView::matrix(x.data(), spec.dtype, kDevice, 1, kInputs), weight,
                   MutableTensorView::matrix(y.data(), spec.dtype, kDevice, 1, kOutputs),
                   {.activation = nybble::Activation::kRelu});
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
  for (const uint16_t bits : y) std::cout << std::bit_cast<float>(uint32_t{bits} << 16) << '\n';
}
