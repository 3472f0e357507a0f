// Takes a warp's sums through shared memory, which turns them so that a lane has four adjacent
// outputs, adds those of the cluster's blocks in a fixed order, and runs the epilogue.
#pragma once

#include "device/vector.cuh"
#include "formats/decode.cuh"
#include "gemm/batch_block.cuh"
#include "ptx/copy.cuh"
#include "ptx/sync.cuh"

namespace nybble::gemm {

template <class Shape>
class BatchStore {
  using T = typename Shape::Number;
  static constexpr int kTokenBytes = staged_token_bytes(Shape::kWarpTiles);
  static constexpr int kTokenLanes = Shape::kWarpTiles * kTileRows / Epilogue::kWidth;
  static constexpr int kTurnTokens = 32 / kTokenLanes;  // What the warp finishes at once.
  static constexpr int kPieceTokens = kStagedTokens / Shape::kWarpTiles;
  static constexpr int kTurns = kPieceTokens / kTurnTokens;

 public:
  __device__ BatchStore(const BatchBlock<Shape>& block, int warp) : block_(block), warp_(warp) {}

  /// Asks L2 for what the epilogue will read, so that it does not wait for memory.
  __device__ void prefetch(const Patch& patch) const {
    const Epilogue& epilogue = block_.problem.epilogue;
    const int col = first_col(patch);
    if (col >= epilogue.n || (epilogue.bias.data == nullptr && epilogue.residual.data == nullptr))
      return;
#pragma unroll 1
    for (int token = block_.lane; token < patch.tokens.count; token += 32) {
      epilogue.for_each_operand(patch.tokens.first + token, col,
                                [](const void* address) { ptx::prefetch_l2(address); });
    }
  }

  __device__ void store(const Patch& patch, const typename Shape::Sums& sums) const {
    const int split_k = block_.plan.choice.split_k;
    const bool split = split_k > 1;
    const ptx::SharedAddress staging =
        block_.shared + block_.plan.staging_offset +
        warp_ * (split ? Shape::kTokens : kPieceTokens) * kTokenBytes;
    if (split) {
      ptx::named_barrier(1, 32 * kBatchWarps);  // The other warps have left the ring.
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece)
        stage(staging + piece * kPieceTokens * kTokenBytes, sums, piece);
      cuda::ptx::barrier_cluster_arrive();
      cuda::ptx::barrier_cluster_wait();
    }

    // With split_k, the blocks of a cluster take turns.
#pragma unroll 1
    for (int piece = 0; piece * split_k * kPieceTokens < patch.tokens.count; ++piece) {
      if (!split) {
        __syncwarp();
#pragma unroll
        for (int i = 0; i < kPieces; ++i) {
          if (i == piece) stage(staging, sums, i);
        }
        __syncwarp();
      }
      const int token =
          (piece * kTurns * split_k + block_.rank) * kTurnTokens + block_.lane / kTokenLanes;
      const int staged_token = split ? token : block_.lane / kTokenLanes;
      const ptx::SharedAddress first =
          staging + staged_token * kTokenBytes + block_.lane % kTokenLanes * 16;
      if (block_.problem.epilogue.plain) {
        finish_piece<true>(patch, token, first);
      } else {
        finish_piece<false>(patch, token, first);
      }
    }

    if (split) {  // Others may still be reading this block's sums.
      cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed);
      cuda::ptx::barrier_cluster_wait();
    }
  }

 private:
  static constexpr int kPieces = Shape::kTokens / kPieceTokens;

  __device__ int first_col(const Patch& patch) const {
    return (patch.tiles.first + warp_ * Shape::kWarpTiles) * kTileRows;
  }

  __device__ __forceinline__ void stage(ptx::SharedAddress target, const typename Shape::Sums& sums,
                                        int piece) const {
    target +=
        block_.lane % kPairLanes * 2 * kTokenBytes + block_.lane / kPairLanes * sizeof(float2);
#pragma unroll
    for (int tile = 0; tile < Shape::kWarpTiles; ++tile) {
#pragma unroll
      for (int token = 0; token < kPieceTokens; token += 8) {
        const float* four = &sums[tile][(piece * kPieceTokens + token) / 2];
        const ptx::SharedAddress address =
            target + token * kTokenBytes + tile * kTileRows * sizeof(float);
        ptx::shared_at<float2>(address) = {four[0], four[2]};
        ptx::shared_at<float2>(address + kTokenBytes) = {four[1], four[3]};
      }
    }
  }

  // All of a piece's loads are in flight before the first result is needed.
  template <bool kPlain>
  __device__ __forceinline__ void finish_piece(const Patch& patch, int first_token,
                                               ptx::SharedAddress first) const {
    const Epilogue& epilogue = block_.problem.epilogue;
    const int split_k = block_.plan.choice.split_k;
    const int step = split_k * kTurnTokens;
    const int col = first_col(patch) + block_.lane % kTokenLanes * Epilogue::kWidth;
    const int tokens = col < epilogue.n ? patch.tokens.count - first_token : 0;
    const int64_t row = patch.tokens.first + first_token;

    Epilogue::Operands operands[kTurns];
    float4 totals[kTurns] = {};
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (turn * step < tokens) operands[turn] = epilogue.load<kPlain>(row + turn * step, col);
    }
    if (split_k == 1) {
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn)
        totals[turn] = ptx::shared_at<float4>(first + turn * kTurnTokens * kTokenBytes);
    } else {
#pragma unroll 2
      for (int rank = 0; rank < split_k; ++rank) {
        float4 parts[kTurns] = {};
#pragma unroll
        for (int turn = 0; turn < kTurns; ++turn) {
          if (turn * step < tokens)
            parts[turn] = ptx::load_from_block(rank, first + turn * step * kTokenBytes);
        }
#pragma unroll
        for (int turn = 0; turn < kTurns; ++turn) totals[turn] = add(totals[turn], parts[turn]);
      }
    }
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      constexpr float kFactor = ScalingDecoder<T, Shape::kBits>::kFactor;
      const float4 sum = totals[turn];
      if (turn * step >= tokens) continue;
      epilogue.store<T, kPlain>(
          row + turn * step, col,
          {sum.x * kFactor, sum.y * kFactor, sum.z * kFactor, sum.w * kFactor}, operands[turn]);
    }
  }

  const BatchBlock<Shape>& block_;
  int warp_;
};

}  // namespace nybble::gemm
