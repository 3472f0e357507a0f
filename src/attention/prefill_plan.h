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
  int groups = 2;  ///< Warpgroups that multiply. With heads of up to 128 there may be three.

  constexpr int rows() const { return 64 * groups; }
  constexpr int tile_keys() const { return dv <= 128 && groups == 2 ? 128 : 64; }

  /// Whether e4m3 queries get e4m3 weights. Smaller heads would not gain, and larger ones have no
  /// room for a stash.
  constexpr bool has_fp8_weights() const { return d == 128; }
};

struct PrefillPlan {
  static constexpr int kUnitBytes = 80;
  static constexpr int kLeastPartTiles = 2;

  PrefillSizes sizes;
  int blocks = 0;
  int fewest_rows = 0;  ///< Sequences with fewer are left to the decode kernel.

  /// Whether blocks share a unit's keys if there are at least two for each. A second kernel then
  /// merges their parts (shares.h).
  bool splits = false;

  /// Whether a band is 32 sequences, whose units are sorted together, rather than one.
  bool has_bands = false;

  /// A section is some KV heads of a band, whose keys and values L2 can hold.
  Divisor section_heads;
  int sections = 0;  ///< Of a band.

  RingLayout keys;
  RingLayout values;
  RingLayout queries;  ///< The warpgroups take its slots in turn.
  RingLayout stashes;  ///< For e4m3 weights: a slot for each warpgroup, without barriers.
  RingLayout units;
  RingLayout landings[2];  ///< For e4m3: the slots of `keys` and `values`, with other barriers.

  int shared_bytes() const { return units.end(); }

  static bool suits(const Problem& problem, const GpuInfo& gpu);

  /// Whether some sequences may have few rows and many keys, which the decode kernel divides
  /// better.
  static bool needs_help(const Problem& problem);

  static PrefillPlan of(const Problem& problem, const GpuInfo& gpu, int fewest_rows,
                        bool may_split);
};

}  // namespace nybble::attn
