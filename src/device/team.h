// Host-and-device jobs in which several threads work on each index. for_each_team.h runs them.
//
// A job has `operator()(team, index)`, and `prefetch(team, index)`, which runs before the previous
// kernel has ended. It states its `kRegisters`. On the CPU a team is one
// thread.
#pragma once

#include "nybble/device.h"
#include "runtime/host_device.h"

namespace nybble {

class SoloTeam {
 public:
  static int rank() { return 0; }
  static int size() { return 1; }

  /// Combines the members' values in a fixed order, and gives each the result.
  template <class Value, class Combine>
  static Value reduce(Value value, const Combine& /*combine*/) {
    return value;
  }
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

}  // namespace nybble
