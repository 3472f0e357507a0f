#include "attention/token_plan.h"

#include <algorithm>

#include "device/signals.h"

namespace nybble::attn {
namespace {

// Up to so many tiles a block, unequal lengths and idle SMs cost less than the decode kernel's
// second launch. Each of two things doubles that: using most SMs, and sparing the launch that
// appends.
constexpr int kShortTiles = 4;
static_assert(4 * kShortTiles <= 32, "a lane looks after each tile");

// Larger heads have room for half the rows, and for the scores of a 16-bit step.
bool fits(const Problem& problem) {
  if (problem.d <= 128) return problem.group.value() <= kWarpRows;
  return problem.d <= kMaxHeadSize && problem.group.value() <= kWarpRows / 2 &&
         size_of(problem.kv_dtype) == 2;
}

}  // namespace

std::optional<TokenPlan> TokenPlan::of(const Problem& problem, const GpuInfo& gpu, bool may_split,
                                       bool appends) {
  const Sequences& sequences = problem.sequences;
  const int64_t units = int64_t{sequences.count} * problem.kv_heads;
  if (gpu.backend != Backend::kHopper || size_of(problem.q_dtype) != 2 || !fits(problem) ||
      sequences.q_starts || sequences.q_room != 1 || sequences.kv_starts || sequences.tree ||
      problem.k.table.data != problem.v.table.data ||
      (problem.k.heads.outer_stride == 0) != (problem.v.heads.outer_stride == 0) || units > gpu.sms)
    return std::nullopt;

  const int tile_keys = DecodeSizes::of(problem.d, size_of(problem.kv_dtype)).tile_keys();
  const int tiles =
      std::min(ceil_div(sequences.kv_room, tile_keys), sequences.window / tile_keys + 2);
  may_split = may_split && workspace_bytes(problem.dv, gpu) >=
                               int64_t{gpu.sms} * kPlaces * 3 * Signals::kLetterBytes;
  const int parts =
      std::clamp(std::min(gpu.sms / static_cast<int>(units), tiles), 1, may_split ? kMaxParts : 1);
  const bool fills = 2 * units * parts > gpu.sms;
  if (ceil_div(tiles, parts) > kShortTiles << (int{fills} + int{appends})) return std::nullopt;
  return TokenPlan{gpu.sms, static_cast<int>(units), Divisor(parts), Divisor(problem.kv_heads),
                   gpu.half_sm_bytes()};
}

}  // namespace nybble::attn
