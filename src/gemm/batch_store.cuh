// Adds a patch's sums over the cluster, in a fixed order, and runs the epilogue.
//
// Sums move in fragments of one tile by eight tokens, each lane holding four adjacent outputs of
// one token. With split_k, the blocks of a cluster take the patch's groups of eight tokens in turn,
// and each warp sends its fragments to the same warp of their owner.
#pragma once

#include "device/ring.cuh"
#include "device/vector.cuh"
#include "formats/decode.cuh"
#include "gemm/batch_block.cuh"
#include "ptx/copy.cuh"

namespace nybble::gemm {

template <class Shape>
class BatchStore {
  using T = typename Shape::Number;
  using Sums = typename Shape::Sums;
  static constexpr int kWarpTiles = Shape::kWarpTiles;
  static constexpr int kGroups = Shape::kTokens / kMmaTokens;
  static constexpr int kGroupBytes = kWarpTiles * kFragmentBytes;

  // A few fragments are finished together, so that their instructions overlap.
  static constexpr int kPieceFragments = 4;
  static constexpr int kPieceGroups = kPieceFragments / kWarpTiles;
  using Piece = float4[kPieceGroups][kWarpTiles];
  using Places = Epilogue::Place[kPieceFragments];
  using Operands = Epilogue::Operands[kPieceFragments];

 public:
  __device__ BatchStore(const BatchBlock<Shape>& block, const Patch& patch, int warp)
      : block_(block), patch_(patch), warp_(warp) {}

  /// Asks L2 for what the epilogue will read, so that it does not wait for memory.
  __device__ void prefetch() const {
    if (first_col() >= epilogue_.n || !epilogue_.has_operands()) return;
#pragma unroll 1
    for (int token = block_.lane; token < patch_.tokens.count; token += 32) {
      epilogue_.for_each_operand(patch_.tokens.first + token, first_col(),
                                 [](const void* address) { ptx::prefetch_l2(address); });
    }
  }

  __device__ __forceinline__ void store(const Sums& sums) const {
    if (split_k_ > 1) {
      send(sums);
    } else if (epilogue_.plain) {
      return store_plain(sums);
    }

    // Each piece's operands are on their way while the piece before it is finished.
    Operands next;
    load(next, block_.rank);
#pragma unroll 1
    for (int group = block_.rank; group * kMmaTokens < patch_.tokens.count;
         group += kPieceGroups * split_k_) {
      Operands operands;
      for (int i = 0; i < kPieceFragments; ++i) operands[i] = next[i];
      load(next, group + kPieceGroups * split_k_);
      Piece piece;
      if (split_k_ > 1) {
        receive(piece, group);
      } else {
        select(piece, sums, group);
      }
      finish(piece, operands, group);
    }
  }

 private:
  __device__ int first_col() const { return (patch_.tiles.first + warp_ * kWarpTiles) * kTileRows; }
  __device__ int col(int tile) const {
    return first_col() + tile * kTileRows + block_.lane / 8 * Epilogue::kWidth;
  }
  __device__ int token(int group) const {
    return group * kMmaTokens + block_.lane % 4 * 2 + block_.lane / 4 % 2;
  }
  __device__ bool exists(int group, int tile) const {
    return token(group) >= patch_.borrowed && token(group) < patch_.tokens.count &&
           col(tile) < epilogue_.n;
  }

  // Lanes of adjacent pairs of rows trade one token's sums for the other's.
  __device__ __forceinline__ float4 fragment(const Sums& sums, int group, int tile) const {
    constexpr float kFactor = ScalingDecoder<T, Shape::kBits>::kFactor;
    const float* four = &sums[tile][4 * group];
    const bool second = block_.lane / 4 % 2 == 1;
    const float even = __shfl_xor_sync(~0U, second ? four[0] : four[1], 4);
    const float odd = __shfl_xor_sync(~0U, second ? four[2] : four[3], 4);
    const float4 sum =
        second ? float4{even, odd, four[1], four[3]} : float4{four[0], four[2], even, odd};
    return {sum.x * kFactor, sum.y * kFactor, sum.z * kFactor, sum.w * kFactor};
  }

  // The common case, in straight-line code.
  __device__ __forceinline__ void store_plain(const Sums& sums) const {
    uint64_t biases[kWarpTiles] = {};
#pragma unroll
    for (int tile = 0; tile < kWarpTiles; ++tile) {
      if (col(tile) < epilogue_.n) biases[tile] = epilogue_.plain_bias(col(tile));
    }
    uint16_t* row = epilogue_.out.at(patch_.tokens.first + token(0), 0);
#pragma unroll
    for (int group = 0; group < kGroups; ++group, row += kMmaTokens * epilogue_.out.stride) {
#pragma unroll
      for (int tile = 0; tile < kWarpTiles; ++tile) {
        const float4 sum = fragment(sums, group, tile);
        const uint64_t results =
            Epilogue::plain_results<T>({sum.x, sum.y, sum.z, sum.w}, biases[tile]);
        if (exists(group, tile)) *reinterpret_cast<uint64_t*>(row + col(tile)) = results;
      }
    }
  }

  // Registers cannot be indexed, so each piece is tested for in turn.
  __device__ __forceinline__ void select(Piece& piece, const Sums& sums, int first_group) const {
#pragma unroll
    for (int first = 0; first < kGroups; first += kPieceGroups) {
      if (first != first_group) continue;
      for_each_fragment([&](int i, int tile) { piece[i][tile] = fragment(sums, first + i, tile); });
    }
  }

  __device__ RingSlot inbox() const { return ring_slot(block_.shared, block_.plan.inboxes, warp_); }

  // An inbox holds [turn][sender] groups.
  __device__ __forceinline__ void send(const Sums& sums) const {
    const int groups = ceil_div(patch_.tokens.count, kMmaTokens);
    if (ptx::elect_one()) {
      ptx::mbarrier_expect(inbox().full(), (groups - block_.rank + split_k_ - 1) / split_k_ *
                                               split_k_ * kGroupBytes);
    }
    __syncwarp();
    // The inboxes lie over the ring, which every warp of the cluster must have left.
    cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed);
    cuda::ptx::barrier_cluster_wait();

    ptx::SharedAddress target = inbox().data + block_.rank * kGroupBytes + 16 * block_.lane;
    int owner = 0;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int tile = 0; tile < kWarpTiles; ++tile) {
        const float4 sum = fragment(sums, group, tile);
        if (group < groups)
          ptx::send_to_block(owner, target + tile * kFragmentBytes, sum, inbox().full());
      }
      if (++owner == split_k_) {
        owner = 0;
        target += split_k_ * kGroupBytes;
      }
    }
    ptx::mbarrier_wait(inbox().full(), 0);
  }

  __device__ __forceinline__ void receive(Piece& piece, int first_group) const {
    const ptx::SharedAddress first =
        inbox().data + (first_group - block_.rank) * kGroupBytes + 16 * block_.lane;
    for_each_fragment([&](int i, int tile) { piece[i][tile] = {}; });
#pragma unroll 2
    for (int sender = 0; sender < split_k_; ++sender) {
      for_each_fragment([&](int i, int tile) {
        // Groups that do not exist read the first one again.
        const int turn = (first_group + i * split_k_) * kMmaTokens < patch_.tokens.count ? i : 0;
        const int offset = (turn * split_k_ + sender) * kGroupBytes + tile * kFragmentBytes;
        piece[i][tile] = add(piece[i][tile], ptx::shared_at<float4>(first + offset));
      });
    }
  }

  __device__ __forceinline__ void locate(Places& places, int first_group) const {
    for_each_fragment([&](int i, int tile) {
      const int group = first_group + i * split_k_;
      const bool real = exists(group, tile);
      places[i * kWarpTiles + tile] = {patch_.tokens.first + (real ? token(group) : 0),
                                       real ? col(tile) : 0, real};
    });
  }

  __device__ __forceinline__ void load(Operands& operands, int first_group) const {
    if (!epilogue_.has_operands()) return;
    Places places;
    locate(places, first_group);
    epilogue_.vectors ? epilogue_.load<true>(operands, places)
                      : epilogue_.load<false>(operands, places);
  }

  __device__ __forceinline__ void finish(const Piece& piece, const Operands& operands,
                                         int first_group) const {
    float values[kPieceFragments][Epilogue::kWidth];
    for_each_fragment([&](int i, int tile) {
      *reinterpret_cast<float4*>(values[i * kWarpTiles + tile]) = piece[i][tile];
    });
    epilogue_.compute<T>(values, operands);
    Places places;
    locate(places, first_group);
    epilogue_.vectors ? epilogue_.store<T, true>(values, places)
                      : epilogue_.store<T, false>(values, places);
  }

  template <class Function>
  __device__ __forceinline__ static void for_each_fragment(const Function& function) {
#pragma unroll
    for (int i = 0; i < kPieceFragments; ++i) function(i / kWarpTiles, i % kWarpTiles);
  }

  const BatchBlock<Shape>& block_;
  const Epilogue& epilogue_ = block_.problem.epilogue;
  const int split_k_ = block_.plan.choice.split_k;
  Patch patch_;
  int warp_;
};

}  // namespace nybble::gemm
