#include "support.h"

namespace nybble::test {
namespace {

class Validation : public testing::Test {
 protected:
  std::string error() {
    try {
      linear(x, packed, out, options);
    } catch (const InvalidArgument& thrown) {
      EXPECT_EQ(memory, std::vector<uint16_t>(memory.size(), kOne)) << "something was written";
      return thrown.what();
    }
    return "";
  }

  MutableTensorView matrix(int offset, int cols, int stride) {
    return MutableTensorView::matrix(&memory[offset], DType::kBFloat16, Device::cpu(), 2, cols,
                                     stride);
  }

  static constexpr uint16_t kOne = 0x3f80;
  std::mt19937 random{1};
  RandomWeight weight{{.n = 8, .k = 32}, Device::cpu(), random};
  Weight packed = weight.packed;
  std::vector<uint16_t> memory = std::vector<uint16_t>(200, kOne);
  TensorView x = matrix(0, 32, 32);
  MutableTensorView out = matrix(100, 8, 8);
  LinearOptions options;
};

TEST_F(Validation, Columns) {
  x.shape[1] = 33;
  EXPECT_EQ(error(), "linear: x has 33 columns, but the weight has 32");
}

TEST_F(Validation, OutputShape) {
  out.shape[0] = 3;
  EXPECT_EQ(error(), "linear: out has shape [3, 8], but must have [2, 8]");
}

TEST_F(Validation, DType) {
  x.dtype = DType::kFloat16;
  EXPECT_EQ(error(), "linear: x has dtype float16, but must be bfloat16");
}

TEST_F(Validation, Device) {
  x.device = Device::cuda(1);
  EXPECT_EQ(error(), "linear: x is on cuda:1, but must be on cpu");
}

TEST_F(Validation, NullData) {
  x.data = nullptr;
  EXPECT_EQ(error(), "linear: x has a null data pointer");
}

TEST_F(Validation, ColumnStride) {
  x.strides[1] = 2;
  EXPECT_EQ(error(), "linear: x has stride 2 in its last dimension, but must have 1");
}

TEST_F(Validation, Bias) {
  options.bias = TensorView::vector(memory.data(), DType::kBFloat16, Device::cpu(), 7);
  EXPECT_EQ(error(), "linear: bias has shape [7], but must have [8]");
}

TEST_F(Validation, GroupSize) {
  packed.spec.group_size = 16;
  EXPECT_EQ(error(), "linear: group_size is 16, but must be 32, 64, 128 or per channel");
}

TEST_F(Validation, OutputRowsThatOverlap) {
  out.strides[0] = 7;
  EXPECT_EQ(error(), "linear: out has strides [7, 1], so its elements overlap");
}

TEST_F(Validation, OutputOverInput) {
  x = matrix(0, 32, 40);
  out = matrix(33, 8, 40);
  EXPECT_EQ(error(), "linear: out shares memory with x, but must not");
}

TEST_F(Validation, OutputBetweenTheRowsOfTheInputIsFine) {
  x = matrix(0, 32, 40);
  out = matrix(32, 8, 40);
  EXPECT_EQ(error(), "");
}

}  // namespace
}  // namespace nybble::test
