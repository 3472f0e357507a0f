// Passes teams' sums through shared memory, in fragments of one tile by eight tokens. A warp then
// adds up one fragment at a time, each lane taking four adjacent outputs of one token.
#pragma once

#include "device/vector.cuh"
#include "gemm/problem.h"
#include "gemm/teams.h"
#include "ptx/shared.cuh"

namespace nybble::gemm {

template <class Product>
class TeamSums {
 public:
  using Sum = typename Product::Sum;
  static constexpr int kTokenTiles = Product::kTokenTiles;
  static constexpr int kTileBytes = kTokenTiles * kFragmentBytes;

  /// A warp adds up the tiles `first_tile()`, `first_tile() + kTileStep` and so on.
  static constexpr int kTileStep = kTeamedWarps / kTokenTiles;

  __device__ explicit TeamSums(unsigned warp) : warp_(warp) {}

  __device__ int first_tile() const { return warp_ / kTokenTiles; }

  /// Whether any of this warp's eight tokens exists.
  __device__ bool has_tokens(int tokens) const { return warp_ % kTokenTiles * kMmaTokens < tokens; }

  /// Where in a tile's sums this lane reads.
  __device__ int offset() const { return warp_ % kTokenTiles * kFragmentBytes + 16 * lane(); }

  /// Writes a warp's sums for one tile.
  __device__ static void put(ptx::SharedAddress tile, const typename Product::Sums& sums) {
    const unsigned pair = lane() / kPairLanes;
    const ptx::SharedAddress first = tile + pair / 2 * 64 + lane() % 4 * 16 + pair % 2 * 8;
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        ptx::shared_at<Two>(first + i * kFragmentBytes + j * 256) = {sums[i][j], sums[i][2 + j]};
      }
    }
  }

  /// Adds 1, 2, 4 or 8 values that lie `stride` bytes apart. This code runs once, from a cold
  /// instruction cache, so it is kept short.
  __device__ static Four<Sum> add_up(ptx::SharedAddress first, int count, int stride) {
    Four<Sum> sum = ptx::shared_at<Four<Sum>>(first);
    Four<Sum> second{};
    if (count > 1) second = ptx::shared_at<Four<Sum>>(first + stride);
#pragma unroll 1
    for (int i = 2; i < count; i += 2) {
      first += 2 * stride;
      sum = add(sum, ptx::shared_at<Four<Sum>>(first));
      second = add(second, ptx::shared_at<Four<Sum>>(first + stride));
    }
    return add(sum, second);
  }

  /// Runs the epilogue on this lane's totals for one of the weight's tiles.
  __device__ void store(const Epilogue& epilogue, Range tokens, int tile, Four<Sum> sum) const {
    const int token = warp_ % kTokenTiles * kMmaTokens + lane() % 4 * 2 + lane() / 16;
    if (token >= tokens.count) return;
    const int col = tile * kTileRows + lane() / 4 % 4 * Epilogue::kWidth;
    if constexpr (std::is_same_v<typename Product::Number, AnyFormat>) {
      epilogue.finish_scaled<Sum>(tokens.first + token, col, {sum.x, sum.y, sum.z, sum.w});
    } else {
      constexpr float kEven = Product::kEvenFactor;
      constexpr float kOdd = Product::kOddFactor;
      epilogue.finish<typename Product::Number>(
          tokens.first + token, col, {sum.x * kEven, sum.y * kOdd, sum.z * kEven, sum.w * kOdd});
    }
  }

 private:
  struct alignas(8) Two {
    Sum even, odd;
  };

  __device__ static unsigned lane() { return threadIdx.x % 32; }

  unsigned warp_;
};

}  // namespace nybble::gemm
