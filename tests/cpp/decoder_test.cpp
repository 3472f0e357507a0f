// The operators are compared with fp64 in tests/python. These tests cover the C++ interface.
#include <algorithm>
#include <cmath>

#include "numbers/number.h"
#include "support.h"

namespace nybble::test {
namespace {

class Decoder : public DeviceTest {
 protected:
  static Buffer halves(const std::vector<float>& values) {
    std::vector<Float16> rounded(values.size());
    std::ranges::transform(values, rounded.begin(),
                           [](float value) { return Float16::from(value); });
    return {GetParam(), rounded};
  }

  static std::vector<float> floats(const Buffer& buffer) {
    std::vector<float> values;
    for (const Float16 value : buffer.read<Float16>()) values.push_back(value.value());
    return values;
  }

  static MutableTensorView view(const Buffer& buffer, std::initializer_list<int64_t> shape,
                                DType dtype = DType::kFloat16) {
    return MutableTensorView::contiguous(buffer.as<void>(), dtype, GetParam(), shape);
  }
};

TEST_P(Decoder, LinearNormalizesItsInput) {
  const Buffer x = halves({4, -4, 4, 4, -4, 4, 4, 4});
  const Buffer norm = halves({1, 2, 3, 4, 5, 6, 7, 8});
  const Buffer weight = halves(std::vector<float>(8, 1));
  const Buffer scratch = halves(std::vector<float>(8, NAN));
  const Buffer out = halves({NAN});
  linear(view(x, {1, 8}), TensorView(view(weight, {1, 8})), view(out, {1, 1}),
         {.norm = InputNorm{view(norm, {8}), 0, view(scratch, {1, 8})}});
  EXPECT_EQ(floats(out), std::vector<float>{22});
  rms_norm(view(x, {1, 8}), view(norm, {8}), 0, view(scratch, {1, 8}));
  EXPECT_EQ(floats(scratch), (std::vector<float>{1, -2, 3, 4, -5, 6, 7, 8}));
  EXPECT_THROW(rms_norm(view(x, {1, 8}), view(norm, {8}), 0, view(x, {1, 8})), InvalidArgument);
}

TEST_P(Decoder, AFirstTokenIsTurnedAndSeesItself) {
  constexpr int64_t kRoom = 32;
  const std::vector<float> values{1, 2, 3, 4, 5, 6, 7, 8};
  const Buffer q = halves(values);
  const Buffer kv = halves(values);
  const Buffer k_cache = halves(std::vector<float>(8 * kRoom, NAN));
  const Buffer v_cache = halves(std::vector<float>(8 * kRoom, NAN));
  const Buffer out = halves(std::vector<float>(8, NAN));
  const Buffer quarter_turn(GetParam(), std::vector<float>{0, 0, 0, 0, 1, 1, 1, 1});
  const Buffer slot(GetParam(), std::vector<int32_t>{0});
  const Buffer length(GetParam(), std::vector<int32_t>{1});
  append_and_attend(
      view(kv, {1, 1, 8}), view(kv, {1, 1, 8}), view(k_cache, {1, kRoom, 1, 8}),
      view(v_cache, {1, kRoom, 1, 8}), view(slot, {1}, DType::kInt32),
      {.q = view(q, {1, 1, 8}), .rotations = view(quarter_turn, {1, 8}, DType::kFloat32)},
      view(out, {1, 1, 8}), {.batch = {.kv_lens = view(length, {1}, DType::kInt32)}});
  EXPECT_EQ(floats(out), values);
  std::vector<float> keys = floats(k_cache);
  EXPECT_TRUE(std::isnan(keys[8]));
  keys.resize(8);
  EXPECT_EQ(keys, (std::vector<float>{-5, -6, -7, -8, 1, 2, 3, 4}));
}

TEST_P(Decoder, SamplingKeepsToTheTopTokens) {
  const Buffer logits = halves({0, 3, 2, 1, 9});
  const Buffer noise(GetParam(), std::vector<float>{1e-9F, 1, 0.1F, 1e-3F, 1});
  const Buffer marks(GetParam(), std::vector<uint8_t>{0, 0, 0, 0, SampleOptions::kBanned});
  const Buffer token(GetParam(), std::vector<int32_t>{-1});
  for (const auto& [top_k, expected] : {std::pair(1, 1), {2, 2}, {3, 3}, {0, 0}}) {
    sample(view(logits, {1, 5}), view(token, {1}, DType::kInt32),
           {.marks = view(marks, {1, 5}, DType::kUInt8),
            .noise = view(noise, {1, 5}, DType::kFloat32),
            .top_k = top_k});
    EXPECT_EQ(token.read<int32_t>()[0], expected);
  }
}

NYBBLE_TEST_ON_DEVICES(Decoder);

}  // namespace
}  // namespace nybble::test
