// 8-bit activations and the feed-forward layer, through the C++ API.
#include <numeric>

#include "numbers/number.h"
#include "support.h"

namespace nybble::test {
namespace {

using Bytes = DeviceTest;
NYBBLE_TEST_ON_DEVICES(Bytes);

using enum DType;

template <class T, class Draw>
std::vector<T> drawn(int64_t count, Draw draw) {
  std::vector<T> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = static_cast<T>(draw(i));
  return values;
}

// Small whole numbers are exact in every scheme, and so are their sums.
struct WholeNumbers {
  WholeNumbers(const WeightSpec& spec, int64_t m, Device device, std::mt19937& random)
      : spec(spec),
        m(m),
        device(device),
        codes(drawn<int>(spec.n * spec.k,
                         [&](int64_t i) {
                           return spec.sparse && i % spec.k % 4 % 3 == 0
                                      ? 0
                                      : 1 - static_cast<int>(random() % 3);
                         })),
        values(drawn<float>(m * spec.k,
                            [&](int64_t /*i*/) { return static_cast<int>(random() % 7) - 3; })) {
    const bool is_fp8 = spec.inputs == Inputs::kE4M3;
    const Buffer stored(device, drawn<uint8_t>(spec.n * spec.k, [&](int64_t i) {
                          return is_fp8 ? std::array{0xb8, 0, 0x38}[codes[i] + 1]
                                        : codes[i] + (1 << (spec.bits - 1));
                        }));
    const Buffer one(device, std::vector<uint16_t>{0x3f80});
    weight = pack(spec,
                  {TensorView::matrix(stored.as<void>(), kUInt8, device, spec.n, spec.k),
                   {one.as<void>(), kBFloat16, device, 2, {spec.n, spec.groups()}, {0, 0}}},
                  storage.bytes());
  }

  TensorView x() const {
    return TensorView::matrix(x_buffer.as<void>(), kFloat32, device, m, spec.k);
  }

  void check(LinearOptions options) const {
    const Buffer out(device, std::vector<uint16_t>(m * spec.n, 0xffff));
    options.x_scale = Scale{1};
    linear(x(), weight, MutableTensorView::matrix(out.as<void>(), kFloat16, device, m, spec.n),
           options);
    const auto results = out.read<Float16>();
    for (int64_t i = 0; i < m * spec.n; ++i) {
      double sum = 0;
      for (int64_t col = 0; col < spec.k; ++col)
        sum += double{values[i / spec.n * spec.k + col]} * codes[i % spec.n * spec.k + col];
      ASSERT_EQ(results[i].value(), sum)
          << describe(spec) << ", m " << m << ", plan " << options.tuning.plan;
    }
  }

  WeightSpec spec;
  int64_t m;
  Device device;
  std::vector<int> codes;
  std::vector<float> values;
  Buffer x_buffer{device, values};
  Buffer storage{device, std::vector<uint8_t>(packed_bytes(spec), 0xff)};
  Weight weight;
};

TEST_P(Bytes, PlansOfEveryScheme) {
  std::mt19937 random(1);
  const Buffer dirty(GetParam(), std::vector<uint8_t>(8 << 20, 0xff));
  for (const WeightSpec& spec : byte_formats(248, 391)) {
    for (const int m : {3, 50, 200}) {
      const WholeNumbers numbers(spec, m, GetParam(), random);
      const int max_sms = m == 200 ? 2 : 0;
      const auto plans = static_cast<int>(linear_plans(m, numbers.weight, max_sms).size());
      for (int plan = 0; plan < plans; ++plan)
        numbers.check({.tuning = {plan, max_sms}, .workspace = dirty.bytes()});
    }
  }
}

TEST_P(Bytes, XIsQuantizedInAsManyPartsAsTheWorkspaceNeeds) {
  std::mt19937 random(2);
  const WholeNumbers numbers(byte_formats(40, 100).front(), 600, GetParam(), random);
  for (const int rows : {1, 7, 300})
    numbers.check({.workspace = Buffer(GetParam(), std::vector<uint8_t>(rows * 128)).bytes()});
  EXPECT_THROW(numbers.check({}), InvalidArgument);
}

class Layer {
 public:
  static constexpr int kHidden = 48;
  static constexpr int kInner = 100;
  static constexpr int kTokens = 60;

  explicit Layer(Device device) : device_(device) {}

  Int8FeedForward make(FromFloatOptions how, ScratchOptions options = {}) {
    const auto allocator = [this](int64_t bytes, Stream /*stream*/) {
      sizes.push_back(bytes);
      const auto buffer = std::make_shared<Buffer>(device_, std::vector<uint8_t>(bytes, 0xff));
      return std::shared_ptr<void>(buffer, buffer->as<void>());
    };
    auto layer = Int8FeedForward::from_float({.w1 = matrix(w1_, kInner, kHidden),
                                              .w2 = matrix(w2_, kHidden, kInner),
                                              .activation = Activation::kRelu},
                                             matrix(x_, kTokens, kHidden), how, allocator, options);
    sizes.clear();
    return layer;
  }

  /// The relative error against fp64.
  double run(Int8FeedForward& layer, int m) const {
    const Buffer out(device_, std::vector<float>(m * kHidden, NAN));
    layer(matrix(x_, m, kHidden), matrix(out, m, kHidden));
    const auto x = x_.read<float>();
    const auto w1 = w1_.read<float>();
    const auto w2 = w2_.read<float>();
    const auto results = out.read<float>();
    double error = 0;
    double size = 0;
    for (int i = 0; i < m * kHidden; ++i) {
      double exact = 0;
      for (int j = 0; j < kInner; ++j) {
        const float* row = &x[i - i % kHidden];
        exact += w2[i % kHidden * kInner + j] *
                 std::max(0.0, std::inner_product(row, row + kHidden, &w1[j * kHidden], 0.0));
      }
      error += std::pow(results[i] - exact, 2);
      size += exact * exact;
    }
    return std::sqrt(error / size);
  }

  std::vector<int64_t> sizes;  ///< That were allocated.

 private:
  // They are 2:4 already.
  Buffer normal(int64_t count, bool sparse) {
    return {device_, drawn<float>(count, [&](int64_t i) {
              return sparse && i % 2 == 0 ? 0 : std::normal_distribution<float>()(random_);
            })};
  }

  MutableTensorView matrix(const Buffer& buffer, int rows, int cols) const {
    return MutableTensorView::matrix(buffer.as<void>(), kFloat32, device_, rows, cols);
  }

  Device device_;
  std::mt19937 random_{3};
  Buffer w1_ = normal(kInner * kHidden, true);
  Buffer w2_ = normal(kHidden * kInner, true);
  Buffer x_ = normal(kTokens * kHidden, false);
};

TEST_P(Bytes, AFeedForwardLayerFromFloats) {
  Layer source(GetParam());
  for (const FromFloatOptions how : {FromFloatOptions{1}, {2}, {3, true}}) {
    Int8FeedForward layer = source.make(how);
    const double error = source.run(layer, Layer::kTokens);
    EXPECT_LT(error, 0.04);
    EXPECT_GT(error, 0.005);
  }
  EXPECT_THROW(source.make({4}), InvalidArgument);
  EXPECT_THROW(source.make({1, true}), InvalidArgument);
}

TEST_P(Bytes, ScratchIsFreedKeptOrLimited) {
  constexpr int64_t kRow = 112;
  Layer source(GetParam());
  const auto sizes_with = [&](ScratchOptions options) {
    Int8FeedForward layer = source.make({}, options);
    for (const int m : {10, 30, 20}) EXPECT_LT(source.run(layer, m), 0.04);
    EXPECT_EQ(layer.scratch_bytes(), options.keep ? source.sizes.back() : 0);
    EXPECT_EQ(Int8FeedForward(layer).scratch_bytes(), 0);
    return source.sizes;
  };
  EXPECT_EQ(sizes_with({}), (std::vector{10 * kRow, 30 * kRow, 20 * kRow}));
  EXPECT_EQ(sizes_with({.keep = true}), (std::vector{10 * kRow, 30 * kRow}));
  EXPECT_EQ(sizes_with({.max_tokens = 40, .keep = true}), std::vector{40 * kRow});
  Int8FeedForward limited = source.make({}, {.max_tokens = 5});
  EXPECT_THROW(source.run(limited, 6), InvalidArgument);
}

}  // namespace
}  // namespace nybble::test
