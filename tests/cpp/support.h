// Memory on either device, and a random problem with its fp64 answer.
#pragma once

#include <gtest/gtest.h>

#include <cstring>
#include <memory>
#include <random>
#include <vector>

#include "nybble/nybble.h"

namespace nybble::test {

/// Why GPU tests cannot run here, or an empty string.
std::string why_no_gpu();

#define NYBBLE_REQUIRE_GPU() \
  if (const auto why = ::nybble::test::why_no_gpu(); !why.empty()) GTEST_SKIP() << why

/// Runs a test on the CPU and on the GPU.
class DeviceTest : public testing::TestWithParam<Device> {
 protected:
  void SetUp() override {
    if (GetParam().is_cuda()) {
      NYBBLE_REQUIRE_GPU();
    }
  }
};

#define NYBBLE_TEST_ON_DEVICES(suite)                                                      \
  INSTANTIATE_TEST_SUITE_P(Devices, suite, testing::Values(Device::cpu(), Device::cuda()), \
                           [](const auto& test) { return test.param.is_cuda() ? "gpu" : "cpu"; })

class Buffer {
 public:
  Buffer(Device device, const void* bytes, size_t size);

  template <class T>
  Buffer(Device device, const std::vector<T>& values)
      : Buffer(device, values.data(), values.size() * sizeof(T)) {}

  template <class T>
  T* as() const {
    return static_cast<T*>(data_.get());
  }

  template <class T>
  std::vector<T> read() const {
    std::vector<T> values(size_ / sizeof(T));
    copy(values.data(), data_.get());
    return values;
  }

  MutableTensorView bytes() const {
    return MutableTensorView::vector(data_.get(), DType::kUInt8, device_,
                                     static_cast<int64_t>(size_));
  }

 private:
  void copy(void* to, const void* from) const;

  Device device_;
  size_t size_;
  std::shared_ptr<void> data_;
};

/// Random codes, scales of both signs and zero points, and their packed form.
struct RandomWeight {
  RandomWeight(const WeightSpec& spec, Device device, std::mt19937& random);

  double value(int64_t row, int64_t col) const;

  WeightSpec spec;
  std::vector<uint8_t> codes;
  std::vector<uint16_t> scales;
  std::vector<uint8_t> zeros;
  Buffer storage;
  Weight packed;
};

struct Operands {
  int64_t m = 1;
  bool bias = false;
  int offset = 0;   ///< Elements before x, out and the bias.
  int padding = 0;  ///< Elements between rows.
};

/// The operands of one `linear`, with NaN all around them and in the output.
class RandomCall {
 public:
  RandomCall(const RandomWeight& weight, const Operands& operands, std::mt19937& random);

  TensorView x() const { return matrix(x_, weight_.spec.k); }
  MutableTensorView out() const { return matrix(out_, weight_.spec.n); }
  LinearOptions options() const;
  std::vector<uint16_t> result() const { return out_.read<uint16_t>(); }

  /// Each result is its fp64 value within one rounding, and nothing else was written.
  /// On a GPU, that may be the value for weights rounded to the dtype.
  testing::AssertionResult is_right() const;

 private:
  testing::AssertionResult matches(bool round_weights) const;
  Buffer fill(int64_t rows, int64_t cols, std::mt19937* random) const;
  MutableTensorView matrix(const Buffer& buffer, int64_t cols) const;

  const RandomWeight& weight_;
  Operands operands_;
  Buffer x_;
  Buffer bias_;
  Buffer out_;
};

/// Every format of an `[n, k]` weight.
std::vector<WeightSpec> all_formats(int64_t n, int64_t k);

/// Those for 8-bit activations, in bf16.
std::vector<WeightSpec> byte_formats(int64_t n, int64_t k);

std::string describe(const WeightSpec& spec);

}  // namespace nybble::test
