// How the batch kernel (batch_kernel.cuh) divides a problem. Planning makes no CUDA call.
#pragma once

#include <array>
#include <optional>
#include <ostream>

#include "device/ring_layout.h"
#include "gemm/problem.h"
#include "gemm/x_slabs.h"
#include "runtime/gpu.h"

namespace nybble::gemm {

inline constexpr std::array kBatchTokenChoices{32, 64, 96, 128};
inline constexpr int kMaxBatchTokens = kBatchTokenChoices.back();
inline constexpr int kBatchWarps = 8;  ///< That multiply: two warpgroups.

/// The free choices in a plan. A patch is `kBatchWarps * warp_tiles` tiles by `tokens` tokens.
struct BatchChoice {
  int tokens = 0;      ///< One of kBatchTokenChoices.
  int warp_tiles = 0;  ///< 1 or 2.
  int split_k = 1;     ///< Blocks in a cluster, which divide one patch's chunks.
};

struct BatchPlan {
  BatchChoice choice;
  int clusters = 0;    ///< Without split_k, each takes patch after patch.
  int patch_rows = 0;  ///< Patches along n.
  EvenSplit block_chunks;

  RingLayout ring;  ///< A slot holds one chunk of a patch: two slabs of x, codes, then params.
  Slabs slabs;
  RingLayout inboxes;  ///< With split_k, a slot for each warp. They lie over the ring.
  int shared_bytes = 0;

  float cost = 0;  ///< Roughly microseconds.

  void print(std::ostream& stream) const;
};

/// Works out a choice, if it suits the problem.
std::optional<BatchPlan> make_batch_plan(BatchChoice choice, const Layout& layout, int64_t m,
                                         const GpuInfo& gpu);

}  // namespace nybble::gemm
