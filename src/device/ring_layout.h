// Where a ring (ring.cuh) lies in shared memory. Planners fill this in.
#pragma once

#include "runtime/host_device.h"

namespace nybble {

struct RingLayout {
  /// A slot starts with its two barriers.
  static constexpr int kHeaderBytes = 16;

  int offset = 0;
  int slots = 0;
  int slot_bytes = 0;  ///< With the header. A multiple of 16.

  NYBBLE_HD constexpr int end() const { return offset + slots * slot_bytes; }
};

}  // namespace nybble
