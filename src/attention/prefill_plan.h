// How the prefill kernel (prefill_kernel.cuh) divides a batch. Planning makes no CUDA call.
#pragma once

#include "attention/problem.h"
#include "device/ring_layout.h"
#include "device/slabs.h"
#include "runtime/gpu.h"

namespace nybble::attn {

/// The sizes in an instance of the kernel. Smaller heads are padded with zeros.
struct PrefillSizes {
  int d = 0;
  int dv = 0;

  static constexpr PrefillSizes of(const Problem& problem) {
    const int d = problem.d;
    if (d <= 128) return d <= 64 ? PrefillSizes{64, 64} : PrefillSizes{128, 128};
    return d <= 192 && problem.dv <= 128 && size_of(problem.kv_dtype) == 2 ? PrefillSizes{192, 128}
                                                                           : PrefillSizes{256, 256};
  }

  constexpr int tile_keys() const { return dv <= 128 ? 128 : 64; }
};

struct PrefillPlan {
  static constexpr int kGroups = 2;  ///< Warpgroups that multiply.
  static constexpr int kRows = 64 * kGroups;
  static constexpr int kUnitBytes = 64;

  int blocks = 0;
  int fewest_rows = 0;  ///< Sequences with fewer are left to the decode kernel.

  /// A section is some KV heads of one sequence, whose keys and values L2 can hold.
  Divisor section_heads;
  int sections = 0;  ///< Of a sequence.

  RingLayout keys;
  RingLayout values;
  RingLayout queries[kGroups];
  RingLayout units;
  RingLayout landings[2];  ///< For e4m3: the slots of `keys` and `values`, with other barriers.

  int shared_bytes() const { return units.end(); }

  static bool suits(const Problem& problem, const GpuInfo& gpu);
  static PrefillPlan of(const Problem& problem, const GpuInfo& gpu, int fewest_rows);
};

}  // namespace nybble::attn
