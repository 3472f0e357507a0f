#include "support.h"

#include <algorithm>
#include <cmath>

#include "numbers/number.h"
#include "runtime/check.h"
#if NYBBLE_WITH_CUDA
#include "runtime/cuda.h"
#endif

namespace nybble::test {
namespace {

constexpr uint16_t kPoison = 0xffff;  // NaN in both formats.

uint16_t round_to(DType dtype, float value) {
  return dtype == DType::kFloat16 ? Float16::from(value).bits : BFloat16::from(value).bits;
}

double value_of(DType dtype, uint16_t bits) {
  return dtype == DType::kFloat16 ? Float16{bits}.value() : BFloat16{bits}.value();
}

std::vector<uint8_t> random_codes(int64_t count, int bits, std::mt19937& random) {
  std::vector<uint8_t> codes(count);
  for (uint8_t& code : codes) code = random() % (1U << bits);
  return codes;
}

}  // namespace

std::string why_no_gpu() {
  if (!built_with_cuda()) return "built without nvcc";
  try {
    return backend_for(Device::cuda()) == Backend::kNone ? "no back end for this GPU" : "";
  } catch (const DeviceError& error) {
    return concat("no GPU: ", error.what());
  }
}

Buffer::Buffer(Device device, const void* bytes, size_t size) : device_(device), size_(size) {
#if NYBBLE_WITH_CUDA
  if (device.is_cuda()) {
    void* memory = nullptr;
    check_cuda(cudaMalloc(&memory, size), "allocating");
    data_.reset(memory, cudaFree);
  }
#endif
  if (!device.is_cuda())
    data_.reset(::operator new(size), [](void* memory) { ::operator delete(memory); });
  copy(data_.get(), bytes);
}

void Buffer::copy(void* to, const void* from) const {
  if (size_ == 0) return;
#if NYBBLE_WITH_CUDA
  if (device_.is_cuda()) {
    check_cuda(cudaMemcpy(to, from, size_, cudaMemcpyDefault), "copying");
    return check_cuda(cudaDeviceSynchronize(), "copying");
  }
#endif
  std::memcpy(to, from, size_);
}

RandomWeight::RandomWeight(const WeightSpec& spec, Device device, std::mt19937& random)
    : spec(spec),
      codes(random_codes(spec.n * spec.k, spec.bits, random)),
      scales(spec.n * spec.groups()),
      zeros(random_codes(spec.n * spec.groups(), spec.bits, random)),
      storage(device, std::vector<uint8_t>(packed_bytes(spec), 0xff)) {
  // Products keep the size of their inputs.
  const float size = 4 / std::sqrt(static_cast<float>(spec.k)) / static_cast<float>(1 << spec.bits);
  std::uniform_real_distribution<float> uniform(-size, size);
  for (uint16_t& scale : scales) scale = round_to(spec.dtype, uniform(random));
  if (!spec.has_zeros) std::ranges::fill(zeros, 1 << (spec.bits - 1));

  const Buffer code_buffer(device, codes);
  const Buffer scale_buffer(device, scales);
  const Buffer zero_buffer(device, zeros);
  const auto matrix = [&](const Buffer& buffer, DType dtype, int64_t cols) {
    return TensorView::matrix(buffer.as<void>(), dtype, device, spec.n, cols);
  };
  std::optional<TensorView> zero_view;
  if (spec.has_zeros) zero_view = matrix(zero_buffer, DType::kUInt8, spec.groups());
  packed = pack(spec,
                {matrix(code_buffer, DType::kUInt8, spec.k),
                 matrix(scale_buffer, spec.dtype, spec.groups()), zero_view},
                storage.bytes());
}

double RandomWeight::value(int64_t row, int64_t col) const {
  const int64_t group = row * spec.groups() + (spec.group_size == 0 ? 0 : col / spec.group_size);
  return (codes[row * spec.k + col] - zeros[group]) * value_of(spec.dtype, scales[group]);
}

RandomCall::RandomCall(const RandomWeight& weight, const Operands& operands, std::mt19937& random)
    : weight_(weight),
      operands_(operands),
      x_(fill(operands.m, weight.spec.k, &random)),
      bias_(fill(1, weight.spec.n, &random)),
      out_(fill(operands.m, weight.spec.n, nullptr)) {}

Buffer RandomCall::fill(int64_t rows, int64_t cols, std::mt19937* random) const {
  const int64_t stride = cols + operands_.padding;
  std::vector<uint16_t> values(operands_.offset + rows * stride, kPoison);
  std::normal_distribution<float> normal;
  for (int64_t i = 0; random != nullptr && i < rows * cols; ++i) {
    values[operands_.offset + i / cols * stride + i % cols] =
        round_to(weight_.spec.dtype, normal(*random));
  }
  return {weight_.packed.device, values};
}

MutableTensorView RandomCall::matrix(const Buffer& buffer, int64_t cols) const {
  return MutableTensorView::matrix(buffer.as<uint16_t>() + operands_.offset, weight_.spec.dtype,
                                   weight_.packed.device, operands_.m, cols,
                                   cols + operands_.padding);
}

LinearOptions RandomCall::options() const {
  if (!operands_.bias) return {};
  return {.bias = TensorView::vector(bias_.as<uint16_t>() + operands_.offset, weight_.spec.dtype,
                                     weight_.packed.device, weight_.spec.n)};
}

testing::AssertionResult RandomCall::is_right() const {
  const auto exact = matches(false);
  return exact || !weight_.packed.device.is_cuda() ? exact : matches(true);
}

testing::AssertionResult RandomCall::matches(bool round_weights) const {
  const WeightSpec& spec = weight_.spec;
  const auto read = [&](const Buffer& buffer) {
    std::vector<double> values;
    for (const uint16_t bits : buffer.read<uint16_t>())
      values.push_back(value_of(spec.dtype, bits));
    return values;
  };
  const auto x = read(x_);
  const auto bias = read(bias_);
  auto out = out_.read<uint16_t>();
  const double rounding = spec.dtype == DType::kFloat16 ? 0x1p-11 : 0x1p-8;

  std::vector<double> weights(spec.k);
  for (int64_t row = 0; row < spec.n; ++row) {
    for (int64_t col = 0; col < spec.k; ++col) {
      weights[col] = weight_.value(row, col);
      if (round_weights)
        weights[col] = value_of(spec.dtype, round_to(spec.dtype, static_cast<float>(weights[col])));
    }
    for (int64_t token = 0; token < operands_.m; ++token) {
      const double* inputs = &x[operands_.offset + token * (spec.k + operands_.padding)];
      double sum = operands_.bias ? bias[operands_.offset + row] : 0;
      double size = 1;
      for (int64_t col = 0; col < spec.k; ++col) {
        sum += inputs[col] * weights[col];
        size += std::abs(inputs[col] * weights[col]);
      }
      uint16_t& bits = out[operands_.offset + token * (spec.n + operands_.padding) + row];
      const double result = value_of(spec.dtype, bits);
      if (!(std::abs(result - sum) <= rounding * std::abs(sum) + 0x1p-20 * size)) {
        return testing::AssertionFailure()
               << "out[" << token << ", " << row << "] is " << result << ", not " << sum;
      }
      bits = kPoison;
    }
  }
  if (out != std::vector<uint16_t>(out.size(), kPoison)) {
    return testing::AssertionFailure() << "memory around out was written";
  }
  return testing::AssertionSuccess();
}

std::vector<WeightSpec> all_formats(int64_t n, int64_t k) {
  std::vector<WeightSpec> specs;
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    for (const int bits : {4, 8}) {
      for (const int group_size : {32, 64, 128, WeightSpec::kPerChannel}) {
        for (const bool has_zeros : {false, true}) {
          specs.push_back({n, k, bits, group_size, has_zeros, dtype});
        }
      }
    }
  }
  return specs;
}

std::vector<WeightSpec> byte_formats(int64_t n, int64_t k) {
  constexpr int kWhole = WeightSpec::kPerChannel;
  return {
      {.n = n, .k = k, .bits = 8, .group_size = kWhole, .inputs = Inputs::kInt8},
      {.n = n, .k = k, .bits = 8, .group_size = kWhole, .inputs = Inputs::kInt8, .sparse = true},
      {.n = n, .k = k, .bits = 8, .group_size = kWhole, .inputs = Inputs::kE4M3},
      {.n = n, .k = k, .bits = 4, .group_size = 128, .inputs = Inputs::kInt8},
      {.n = n, .k = k, .bits = 4, .group_size = 32, .inputs = Inputs::kInt8}};
}

std::string describe(const WeightSpec& spec) {
  return concat(spec.n, " x ", spec.k, ", ", spec.bits, " bits, group ", spec.group_size,
                spec.has_zeros ? ", zeros, " : ", ", spec.dtype);
}

}  // namespace nybble::test
