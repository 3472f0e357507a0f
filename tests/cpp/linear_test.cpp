#include <thread>

#include "support.h"

namespace nybble::test {
namespace {

using Linear = DeviceTest;
NYBBLE_TEST_ON_DEVICES(Linear);

testing::AssertionResult computes(const RandomWeight& weight, const Operands& operands,
                                  std::mt19937& random) {
  const RandomCall call(weight, operands, random);
  linear(call.x(), weight.packed, call.out(), call.options());
  return call.is_right() << " for " << describe(weight.spec) << ", m " << operands.m << ", offset "
                         << operands.offset << ", padding " << operands.padding;
}

TEST_P(Linear, EveryFormat) {
  std::mt19937 random(1);
  for (const WeightSpec& spec : all_formats(200, 712)) {
    const RandomWeight weight(spec, GetParam(), random);
    for (const int m : {0, 1, 7, 16, 35}) {
      EXPECT_TRUE(computes(weight, {.m = m, .bias = m % 2 == 1}, random));
    }
  }
}

TEST_P(Linear, RandomShapesAndStrides) {
  std::mt19937 random(2);
  const auto below = [&](unsigned end) { return static_cast<int>(random() % end); };
  for (int trial = 0; trial < 150; ++trial) {
    const int unit = trial % 2 == 0 ? 1 : 8;  // Every other case has aligned rows.
    const int n = unit * (1 + below(1 + (1U << below(10)) / unit));
    const int k = unit * (1 + below(1 + (8U << below(10)) / unit));
    const auto formats = all_formats(n, k);
    const RandomWeight weight(formats[below(formats.size())], GetParam(), random);
    EXPECT_TRUE(
        computes(weight, {1 + below(20), below(2) == 1, unit * below(4), unit * below(4)}, random));
  }
}

TEST_P(Linear, ManyOutputs) {
  std::mt19937 random(3);
  for (const int bits : {4, 8}) {
    const RandomWeight weight({70001, 136, bits, 32, true}, GetParam(), random);
    EXPECT_TRUE(computes(weight, {.m = 9, .bias = true}, random));
  }
}

TEST_P(Linear, FromSeveralNewThreads) {
  std::mt19937 random(4);
  const RandomWeight weight({.n = 64, .k = 256}, GetParam(), random);
  std::vector<RandomCall> calls;
  for (int m = 1; m < 12; m += 3) calls.emplace_back(weight, Operands{.m = m}, random);
  {
    std::vector<std::jthread> threads;
    threads.reserve(calls.size());
    for (const RandomCall& call : calls) {
      threads.emplace_back([&] { linear(call.x(), weight.packed, call.out()); });
    }
  }
  for (const RandomCall& call : calls) EXPECT_TRUE(call.is_right());
}

}  // namespace
}  // namespace nybble::test
