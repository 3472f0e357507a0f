// What the CPU back end has in place of the GPU's instructions. NYBBLE_CPU chooses the vectors.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "numbers/cpu_floats.h"
#include "numbers/quick_math.h"

namespace nybble::test {
namespace {

// Each value goes through each lane, and through the loop after the last whole vector.
template <class T>
void check_runs() {
  constexpr int kRun = 37;
  std::vector<T> all((1 << (8 * sizeof(T))) + kRun);
  for (size_t i = 0; i < all.size(); ++i) all[i].bits = static_cast<decltype(T::bits)>(i);
  std::vector<int> wrong(all.size() - kRun);
  cpu::for_each_job(std::ssize(wrong), 256, [&]<class Set>(int64_t first) {
    alignas(64) float values[kRun];
    cpu::to_floats<Set>(values, &all[first], kRun);
    for (int i = 0; i < kRun; ++i) {
      const float wanted = all[first + i].value();
      wrong[first] += std::isnan(wanted)
                          ? !std::isnan(values[i])
                          : std::bit_cast<int>(values[i]) != std::bit_cast<int>(wanted);
    }
  });
  EXPECT_EQ(std::ranges::count(wrong, 0), std::ssize(wrong));
}

TEST(Cpu, RunsConvertAsSingleValuesDo) {
  check_runs<Float16>();
  check_runs<BFloat16>();
  check_runs<E4M3>();
  check_runs<Int8>();
}

TEST(Cpu, Exp2IsGoodTo21Bits) {
  for (int step = -125000; step < 127000; ++step) {
    const float x = static_cast<float>(step) / 1000;
    ASSERT_NEAR(quick_exp2(x) / std::exp2(static_cast<double>(x)), 1, 0x1p-21) << x;
  }
  EXPECT_EQ(quick_exp2(0), 1);
  for (const float x : {-127.0F, -1e9F, -INFINITY}) EXPECT_EQ(quick_exp2(x), 0);
  for (const float x : {128.0F, 1e9F, INFINITY}) EXPECT_EQ(quick_exp2(x), INFINITY);
  EXPECT_TRUE(std::isnan(quick_exp2(NAN)));
}

}  // namespace
}  // namespace nybble::test
