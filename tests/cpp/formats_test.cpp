#include <cmath>

#include "numbers/narrow.h"
#include "numbers/number.h"
#include "support.h"

namespace nybble::test {
namespace {

// Checks every value of a format against its definition, and rounding on both sides of each tie.
template <class T>
void check_number_format(int mantissa_bits, int bias) {
  const int infinity = (0x7fff >> mantissa_bits) << mantissa_bits;
  const auto exact = [&](int bits) {
    const int exponent = bits >> mantissa_bits;
    const int fraction = bits & ((1 << mantissa_bits) - 1);
    return std::ldexp(fraction + (exponent > 0 ? 1 << mantissa_bits : 0),
                      std::max(exponent, 1) - bias - mantissa_bits);
  };
  for (int bits = 0; bits < infinity; ++bits) {
    ASSERT_EQ(T{static_cast<uint16_t>(bits)}.value(), exact(bits));
    ASSERT_EQ(T{static_cast<uint16_t>(bits | 0x8000)}.value(), -exact(bits));
    const auto tie = static_cast<float>((exact(bits) + exact(bits + 1)) / 2);
    ASSERT_EQ(T::from(tie).bits, bits + bits % 2);
    ASSERT_EQ(T::from(std::nextafter(tie, 0.0F)).bits, bits);
    ASSERT_EQ(T::from(-std::nextafter(tie, INFINITY)).bits, (bits + 1) | 0x8000);
  }
  EXPECT_EQ(T::from(INFINITY).value(), INFINITY);
  EXPECT_TRUE(std::isnan(T::from(NAN).value()));
}

TEST(Number, Float16) { check_number_format<Float16>(10, 15); }
TEST(Number, BFloat16) { check_number_format<BFloat16>(7, 127); }

TEST(Number, E4M3) {
  const auto exact = [](int bits) {
    return std::ldexp(static_cast<float>(bits % 8 + (bits >= 8 ? 8 : 0)),
                      std::max(bits / 8, 1) - 10);
  };
  for (int bits = 0; bits < 0x7f; ++bits) {
    ASSERT_EQ(E4M3{static_cast<uint8_t>(bits | 0x80)}.value(), -exact(bits));
    const float tie = (exact(bits) + exact(bits + 1)) / 2;
    ASSERT_EQ(E4M3::from(tie).bits, bits + bits % 2);
    ASSERT_EQ(E4M3::from(std::nextafter(tie, 0.0F)).bits, bits);
    ASSERT_EQ(E4M3::from(-std::nextafter(tie, INFINITY)).bits, std::min(bits + 1, 0x7e) | 0x80);
  }
  EXPECT_EQ(E4M3::from(INFINITY).value(), 448);
  EXPECT_TRUE(std::isnan(E4M3::from(NAN).value()));
}

TEST(Number, E2M1TiesGoToEvenCodes) {
  const std::array sizes{0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
  for (unsigned code = 0; code < 7; ++code) {
    const float tie = (sizes[code] + sizes[code + 1]) / 2;
    EXPECT_EQ(to_e2m1(tie), code + code % 2);
    EXPECT_EQ(to_e2m1(std::nextafter(tie, 0.0F)), code);
    EXPECT_EQ(to_e2m1(-std::nextafter(tie, INFINITY)), code + 9);
  }
  EXPECT_EQ(to_e2m1(1e9F), 7);
}

TEST(Divisor, IsExactUpTo31Bits) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 100000; ++trial) {
    const int value = std::max(1, static_cast<int>(random() >> (1 + trial % 31)));
    const int multiple = static_cast<int>(random() >> 1) / value * value;
    for (const int number : {multiple, std::max(multiple - 1, 0), INT32_MAX})
      ASSERT_EQ(number / Divisor(value), number / value) << number << " / " << value;
  }
}

TEST(Layout, AddsUnderThreePercentAtModelSizes) {
  for (const WeightSpec& spec : all_formats(4096, 14336)) {
    const int64_t group_bits = 16 + (spec.has_zeros ? spec.bits : 0);
    const int64_t bytes = spec.n * (spec.k * spec.bits + spec.groups() * group_bits) / 8;
    EXPECT_LE(packed_bytes(spec), bytes * 103 / 100) << describe(spec);
  }
}

using Packing = DeviceTest;
NYBBLE_TEST_ON_DEVICES(Packing);

TEST_P(Packing, UnpackAndDequantizeGiveBackWhatWasPacked) {
  const Device device = GetParam();
  std::mt19937 random(1);
  for (const WeightSpec& spec : all_formats(37, 300)) {
    SCOPED_TRACE(describe(spec));
    const RandomWeight weight(spec, device, random);
    const Buffer codes(device, std::vector<uint8_t>(weight.codes.size(), 0xff));
    const Buffer scales(device, std::vector<uint16_t>(weight.scales.size(), 0xffff));
    const Buffer zeros(device, std::vector<uint8_t>(weight.zeros.size(), 0xff));
    const Buffer values(device, std::vector<float>(weight.codes.size(), NAN));
    const auto matrix = [&](const Buffer& buffer, DType dtype, int64_t cols) {
      return MutableTensorView::matrix(buffer.as<void>(), dtype, device, spec.n, cols);
    };
    unpack(weight.packed, matrix(codes, DType::kUInt8, spec.k),
           matrix(scales, spec.dtype, spec.groups()), matrix(zeros, DType::kUInt8, spec.groups()));
    dequantize(weight.packed, matrix(values, DType::kFloat32, spec.k));

    EXPECT_EQ(codes.read<uint8_t>(), weight.codes);
    EXPECT_EQ(scales.read<uint16_t>(), weight.scales);
    EXPECT_EQ(zeros.read<uint8_t>(), weight.zeros);
    int64_t index = 0;
    for (const float value : values.read<float>()) {
      ASSERT_EQ(value, weight.value(index / spec.k, index % spec.k)) << index;
      ++index;
    }
  }
}

TEST_P(Packing, ARefusedWeightLeavesItsStorageAlone) {
  const Device device = GetParam();
  const WeightSpec spec{.n = 3, .k = 40};
  std::vector<float> values(120, 1);
  values[47] = values[100] = NAN;
  const Buffer weight(device, values);
  const std::vector<uint8_t> before(packed_bytes(spec), 0x5a);
  const Buffer storage(device, before);
  try {
    quantize(spec, TensorView::matrix(weight.as<void>(), DType::kFloat32, device, 3, 40),
             storage.bytes());
    FAIL() << "NaN was accepted";
  } catch (const InvalidArgument& error) {
    EXPECT_EQ(std::string(error.what()).rfind("quantize: weight[1, 7] is nan", 0), 0)
        << error.what();
  }
  EXPECT_EQ(storage.read<uint8_t>(), before);
}

}  // namespace
}  // namespace nybble::test
