// Where a ring (ring.cuh) lies in shared memory. Planners fill this in.
#pragma once

#include "runtime/host_device.h"

namespace nybble {

/// A block's barriers all lie in its first bytes, which keeps the data after them aligned.
inline constexpr int kBarrierAreaBytes = 1024;

/// A bulk copy to an address that is not a multiple of this makes more requests to L2, and is
/// slower.
inline constexpr int kCopyAlignment = 128;

struct RingLayout {
  static constexpr int kBarrierBytes = 16;  ///< A slot has two barriers.

  int barriers = 0;
  int data = kBarrierAreaBytes;
  int slots = 0;
  int slot_bytes = 0;

  NYBBLE_HD constexpr int end() const { return data + slots * slot_bytes; }

  /// A ring that lies right after this one.
  constexpr RingLayout next(int next_slots, int next_slot_bytes) const {
    return {barriers + slots * kBarrierBytes, end(), next_slots, next_slot_bytes};
  }
};

}  // namespace nybble
