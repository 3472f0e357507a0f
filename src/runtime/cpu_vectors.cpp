#include "runtime/cpu_vectors.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "runtime/check.h"

namespace nybble::cpu {
namespace {

Instructions best_present() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq"))
    return Instructions::kAvx512;
  // Every processor with these two has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return Instructions::kAvx2;
#endif
  return Instructions::kPlain;
}

Instructions best_allowed() {
  const char* variable = std::getenv("NYBBLE_CPU");
  const std::string_view wish = variable != nullptr ? variable : "";
  if (wish.empty()) return Instructions::kAvx512;
  if (wish == "avx2") return Instructions::kAvx2;
  if (wish == "plain") return Instructions::kPlain;
  throw InvalidArgument(
      concat("NYBBLE_CPU is '", wish, "', but must be 'avx2', 'plain' or not set"));
}

}  // namespace

Instructions instructions() {
  static const Instructions chosen = std::min(best_present(), best_allowed());
  return chosen;
}

}  // namespace nybble::cpu
