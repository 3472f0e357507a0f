// How the batch kernel (batch_kernel.cuh) divides a problem. Planning makes no CUDA call.
#pragma once

#include <array>
#include <optional>
#include <ostream>

#include "device/ring_layout.h"
#include "device/slabs.h"
#include "gemm/problem.h"
#include "runtime/gpu.h"

namespace nybble::gemm {

/// The size of a patch, which makes an instance of the kernel.
struct PatchSize {
  int tokens = 0;
  int warps = 0;       ///< That multiply.
  int warp_tiles = 0;  ///< Each warp's, for all the tokens.

  unsigned schemes = 0;  ///< A bit for each Scheme that has it.

  /// With 2, so many warpgroups take patches in turn, and one's epilogue runs under the other's
  /// products.
  int crews = 1;

  NYBBLE_HD constexpr int tiles() const { return warps * warp_tiles; }
  NYBBLE_HD constexpr int sum_bytes() const { return tiles() * kTileRows * tokens * 4; }

  /// With 8-bit activations, a warpgroup finishes so many tokens at a time. Each of its two buffers
  /// holds those, or twice as many with one byte a sum.
  NYBBLE_HD constexpr int staged_tokens() const {
    return (tokens < 128 || warps > 8 ? 32 : 64) / warp_tiles;
  }
  NYBBLE_HD constexpr int boxed_tokens(bool is_narrow) const {
    return smaller(staged_tokens() * (is_narrow ? 2 : 1), tokens);
  }
  NYBBLE_HD constexpr int staged_bytes() const {
    return staged_tokens() * 4 * warp_tiles * kTileRows * 2;
  }

  /// Whether it has an instance for such a weight. A ring must hold three chunks.
  constexpr bool suits(Scheme scheme, int bits, bool small_groups) const {
    if ((schemes >> static_cast<int>(scheme) & 1) == 0) return false;
    if (scheme != Scheme::kWeightOnly)
      return !small_groups || (warps == 8 && warp_tiles == 1 && tokens <= 128);
    const int chunk_bytes = 2 * tokens * kSlabRowBytes + tiles() * block_code_bytes(bits);
    if (bits == 16) return tiles() == 8 && chunk_bytes <= 64 << 10;
    return small_groups ? warps == 8 && tokens <= 128 : chunk_bytes <= 72 << 10;
  }

  /// 8-bit products use up their operands faster than L2 can bring them to every SM.
  constexpr bool may_pair(Scheme scheme) const {
    return scheme != Scheme::kWeightOnly && tokens >= 64;
  }

  bool operator==(const PatchSize&) const = default;
};

/// By rising tokens.
inline constexpr auto kPatchSizes = [] {
  const auto bit = [](Scheme scheme) { return 1U << static_cast<int>(scheme); };
  const unsigned half = bit(Scheme::kWeightOnly);
  const unsigned int8 = bit(Scheme::kW8A8) | bit(Scheme::kSparse);
  const unsigned fp8 = bit(Scheme::kFp8);
  const unsigned w4a8 = bit(Scheme::kW4A8);
  return std::to_array<PatchSize>({
      {32, 8, 1, half | int8 | fp8 | w4a8},
      {64, 8, 1, half | int8 | fp8 | w4a8},
      {64, 12, 1, half | w4a8},
      {64, 8, 2, half},
      {96, 8, 1, half},
      {128, 8, 1, half | int8 | fp8 | w4a8},
      {128, 4, 2, int8, 2},
      {128, 12, 1, half | int8 | fp8},
      {128, 8, 2, half | int8 | fp8},
      {256, 8, 1, half | int8},
  });
}();
inline constexpr int kMaxBatchTokens = kPatchSizes.back().tokens;
inline constexpr int kMaxHelpers = 4;

/// The operand that a pair of blocks, with adjacent patches, copies only once.
enum class Sharing { kNone, kX, kWeights };

/// The free choices in a plan. The last two exclude a split.
struct BatchChoice {
  PatchSize patch;
  int split_k = 1;  ///< Blocks in a cluster, which divide one patch's chunks.
  int helpers = 0;  ///< For each patch of the last wave, at most.
  Sharing sharing = Sharing::kNone;

  NYBBLE_HD constexpr int sides() const { return sharing == Sharing::kNone ? 1 : 2; }
  NYBBLE_HD constexpr int cluster() const { return split_k * sides(); }
};

/// The last wave of patches, if it would leave SMs idle. Each patch then has an owner, which leaves
/// its last chunks to the other blocks. Those help one patch after another, and hand their sums to
/// its owner through the workspace.
struct LastWave {
  int helpers = 0;  ///< The first blocks of the grid.
  int owners = 0;   ///< The blocks after them.
  int tail = 0;     ///< Chunks of each patch that its owner leaves.
  int share = 0;    ///< Chunks that each helper takes.

  /// Helper h puts its sums for patch p in place h + p.
  constexpr int places() const { return helpers + owners; }
};

struct BatchDivisors {
  Divisor cluster;
  Divisor tail;
  Divisor share;
  Divisor band_patches;
  Divisor last_band;  ///< Its token ranges.
};

struct BatchPlan {
  /// Patches go in bands of this many token ranges, so that those running together share both their
  /// weights and their x in L2.
  static constexpr int kBand = 8;
  static constexpr int kBoxTiles = 4;  ///< In one copy of an unquantized weight.

  BatchChoice choice;
  int clusters = 0;

  // A pair's two patches count as one.
  int patch_rows = 0;         ///< Patches along n.
  int token_ranges = 0;       ///< Patches along m.
  int64_t whole_patches = 0;  ///< Those before `last_wave`. Clusters take them in turn.
  EvenSplit block_chunks;
  LastWave last_wave;
  BatchDivisors divisors;  ///< Set by `prepare`, once the plan is chosen.

  RingLayout scales;  ///< With 8-bit activations, a slot for each crew's patch.
  RingLayout ring;    ///< A slot holds one chunk of a patch: slabs of x, codes, then params.
  Slabs slabs;
  RingLayout handover;  ///< One slot without data, which a helper fills for each of its patches.
  RingLayout inboxes;   ///< With split_k, a slot for each warp.
  int staging = 0;      ///< Where the buffers for results are, if there are any.
  int shared_bytes = 0;

  float cost = 0;  ///< Roughly microseconds.

  /// The workspace holds the places' signals, then their sums.
  NYBBLE_HD int signal_bytes() const {
    return round_up(8 * last_wave.places() * choice.sides(), kCopyAlignment);
  }
  int64_t workspace_bytes() const {
    return signal_bytes() + int64_t{last_wave.places()} * choice.sides() * choice.patch.sum_bytes();
  }

  NYBBLE_HD bool inboxes_cover_ring() const { return inboxes.data == ring.data; }

  /// The blocks that each copy a part of a slot's x.
  int x_sharers() const { return choice.sharing == Sharing::kX ? 2 : 1; }

  void prepare();
  void print(std::ostream& stream) const;
};

/// Works out a choice, if it suits the problem.
std::optional<BatchPlan> make_batch_plan(BatchChoice choice, const WeightForm& weight, int64_t m,
                                         const GpuInfo& gpu);

/// No plan for `m` tokens or fewer needs more.
int64_t batch_workspace_bytes(const Layout& layout, int64_t m, const GpuInfo& gpu);

}  // namespace nybble::gemm
