// Runs a job of team.h on either kind of device.
#pragma once

#include "device/team.h"
#include "runtime/cpu_vectors.h"
#include "runtime/gpu.h"

namespace nybble {

/// On a GPU a team has `threads` members: a power of two.
template <class Job>
void for_each_team(Device device, [[maybe_unused]] Stream stream, int64_t count, int threads,
                   const Job& job) {
  if (count == 0) return;
  if constexpr (kBuiltWithCuda) {
    if (device.is_cuda()) return cuda_for_each_team(device, stream, count, threads, job);
  }
  cpu::for_each_job(count, ceil_div(1024, threads),
                    [&]<class Set>(int64_t index) { job(SoloTeam{}, index); });
}

}  // namespace nybble
