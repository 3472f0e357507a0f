// How the token kernel (token_kernel.cuh) divides a batch. Planning makes no CUDA call.
#pragma once

#include <optional>

#include "attention/decode_plan.h"

namespace nybble::attn {

struct TokenPlan {
  static constexpr int kSlots = 3;  ///< For tiles.
  static constexpr int kMaxParts = 16;
  static constexpr int kPlaces =
      kWarpRows * 128 / 4;  ///< For four columns each, in a block's results.

  int blocks = 0;
  int units = 0;
  Divisor parts;  ///< Blocks for each unit.
  Divisor kv_heads;
  int shared_bytes = 0;

  /// A plan, if the kernel takes the problem and is the quickest way. `appends` spares a launch.
  static std::optional<TokenPlan> of(const Problem& problem, const GpuInfo& gpu, bool may_split,
                                     bool appends);
};

}  // namespace nybble::attn
