// Runs a host-and-device job in which several threads work on each index, on either kind of device.
//
// A job has `operator()(team, index)`, and `prefetch(team, index)`, which runs before the previous
// kernel has ended. It states its `kRegisters` and `kScratchWords`. On the CPU a team is one
// thread.
#pragma once

#include <array>

#include "runtime/gpu.h"
#include "runtime/host_device.h"

namespace nybble {

class SoloTeam {
 public:
  explicit SoloTeam(uint32_t* scratch) : scratch_(scratch) {}

  static int rank() { return 0; }
  static int size() { return 1; }
  static void sync() {}

  /// Combines the members' values in a fixed order, and gives each the result.
  template <class Value, class Combine>
  static Value reduce(Value value, const Combine& /*combine*/) {
    return value;
  }

  uint32_t& scratch(int index) const { return scratch_[index]; }
  void add_to_scratch(int index, uint32_t value) const { scratch_[index] += value; }

 private:
  uint32_t* scratch_;
};

struct Plus {
  template <class Value>
  NYBBLE_HD Value operator()(Value a, Value b) const {
    return a + b;
  }
};

// Defined in team.cuh, and instantiated for each job in a .cu file.
template <class Job>
void cuda_for_each_team(Device device, Stream stream, int64_t count, int threads, const Job& job);

/// On a GPU a team has `threads` members: a power of two, and over 32 if there is scratch.
template <class Job>
void for_each_team(Device device, [[maybe_unused]] Stream stream, int64_t count,
                   [[maybe_unused]] int threads, const Job& job) {
  if (count == 0) return;
  if constexpr (kBuiltWithCuda) {
    if (device.is_cuda()) return cuda_for_each_team(device, stream, count, threads, job);
  }
#pragma omp parallel for schedule(static) if (count > 1 && count * threads >= 1024)
  for (int64_t index = 0; index < count; ++index) {
    std::array<uint32_t, Job::kScratchWords> scratch;
    job(SoloTeam(scratch.data()), index);
  }
}

}  // namespace nybble
