// Attention on mma.sync, for sm_80 and newer. It is at the memory's limit for a few queries a
// sequence, and right for any number.
//
//   block   one piece after another (shares.h): up to 64 rows, over some tiles of keys
//   warp    16 of the rows, up to 128 columns, and some steps of each tile
//
// Four warps multiply, and two bring them their data. Two blocks share an SM.
#pragma once

#include "attention/feed.cuh"
#include "attention/queries.cuh"
#include "attention/warp_sums.cuh"
#include "runtime/dispatch.h"
#include "runtime/launch.cuh"

namespace nybble::attn {

inline constexpr int kDecodeThreads = 32 * (kDecodeWarps + 2);

template <class Shape>
class DecodeWarp {
  using Product = StepProduct<Shape>;
  static constexpr int kThreads = 32 * kDecodeWarps;
  static constexpr int kStepKeys = Shape::kStepKeys;

 public:
  __device__ DecodeWarp(const Params<DecodePlan>& params, ptx::SharedAddress shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run() {
    consume_pieces(
        shared_, plan_, [&](const Piece& piece) { return prepare(piece); },
        [&](const Prepared& prepared, const Piece& piece, RingSlot queries) {
          const RingSlot last = attend(prepared, piece, queries.data);
          finish(piece, last.data);
          last.release();
          queries.release();
        });
  }

 private:
  struct Prepared {
    WarpMask mask;
    Product product;
    int rows;       // From the warp's first on.
    int first_key;  // Of the warp's first step.
    Range keys;     // Those that any of its rows sees.
  };

  __device__ static void sync() { ptx::rejoin(1, kThreads); }
  __device__ int row_warp() const { return (warp_ >> plan_.key_shift) / Shape::kColWarps; }
  __device__ int first_step() const { return (warp_ & ((1 << plan_.key_shift) - 1)) * kStepKeys; }

  __device__ __forceinline__ Prepared prepare(const Piece& piece) const {
    const KeyRun& run = piece.run;
    const int rows = piece.rows.count - row_warp() * kWarpRows;
    const WarpMask mask(problem_, run.sequence, piece.rows.first + row_warp() * kWarpRows,
                        piece.rows.last() + 1);
    return {
        mask, Product(plan_.v_offset, rows, warp_, plan_.key_shift, shared_ + plan_.trades_offset),
        rows, run.first_key + first_step(), rows > 0 && run.keys.count > 0 ? mask.any() : Range{}};
  }

  __device__ float& scale_of(int row) const {
    return ptx::shared_at<float>(shared_ + plan_.scales_offset + 4 * row);
  }

  __device__ WarpSums<Shape> sums_in(ptx::SharedAddress slot) const {
    return {slot, shared_ + plan_.totals_offset};
  }

  __device__ __forceinline__ void convert_queries(int rows, ptx::SharedAddress queries) const {
#pragma unroll 1
    for (int first = 4 * warp_; first < rows; first += kWarpRows) {
      const int row = first + threadIdx.x % 32 / 8;
      const int offset = first / kWarpRows * Shape::kQBytes;
      scale_of(row) = convert_query<Shape::kQSlabs, kWarpRows>(
          problem_.q_dtype, queries + offset, row % kWarpRows, [&](int col, uint4 eight) {
            Product::put_query(shared_ + plan_.q_offset + offset, row % kWarpRows, col, eight);
          });
    }
    sync();
  }

  // Leaves the warps' sums in the piece's last slot, which it returns unreleased.
  __device__ __forceinline__ RingSlot attend(const Prepared& prepared, const Piece& piece,
                                             ptx::SharedAddress queries) {
    const auto& [mask, product, rows, first_key, keys] = prepared;
    const int row = threadIdx.x % 32 / 4;
    float scales[] = {problem_.scoring.scale(), 0};
    scales[1] = scales[0];
    if constexpr (Shape::kNarrow) {
      convert_queries(piece.rows.count, queries);
      queries = shared_ + plan_.q_offset;
      for (int r = 0; r < 2; ++r)
        scales[r] *= scale_of(row_warp() * kWarpRows + min(row + 8 * r, rows - 1));
    }
    queries = ptx::pinned(queries + row_warp() * Shape::kQBytes);
    Softmax<typename Shape::T> softmax(problem_.scoring, scales[0], scales[1],
                                       piece.run.sequence.is_bad);
    typename Product::Sums sums = {};

    const int stride = ptx::warp_uniform(kStepKeys << plan_.key_shift);
    const int first_byte = ptx::warp_uniform(first_step() * kSlabRowBytes);
    int key = first_key;
    RingSlot slot;
#pragma unroll 1
    for (int left = ptx::warp_uniform(piece.run.tiles); left > 0; --left) {
      slot = tiles_.take_full();
#pragma unroll 1
      for (int byte = first_byte; byte < Shape::kTileKeys * kSlabRowBytes;
           byte += stride * kSlabRowBytes, key += stride) {
        if (key > keys.last() || key + kStepKeys <= keys.first) continue;
        float scores[kStepKeys / 2];
        product.score(scores, queries, slot.data + byte);
        softmax.observe(scores, mask, key);
        softmax.weigh(scores, [&](const float (&kept)[2]) { rescale(sums, kept); });
        product.add_values(sums, scores, slot.data + byte);
      }
      slot.release(left > 1);
    }

    const RowTotals totals[] = {softmax.totals(0), softmax.totals(1)};
    sync();
    sums_in(slot.data).put(warp_, rows, sums, totals);
    sync();
    return slot;
  }

  // Each thread adds up four columns of a row at a time, over the warps that divided the keys.
  __device__ __forceinline__ void finish(const Piece& piece, ptx::SharedAddress sums) const {
    constexpr int kQuads = Shape::kColWarps * Shape::kCols / 4;
    const unsigned col = threadIdx.x % kQuads * 4;
    const int rows = col < problem_.dv ? piece.rows.count : 0;
    const int place = piece.place;
#pragma unroll 1
    for (unsigned row = threadIdx.x / kQuads; row < rows; row += kThreads / kQuads) {
      const Partial all = sums_in(sums).add_up(row, col, plan_.key_shift);
      if (place >= 0) {
        params_.store.put(place, row, col, all);
      } else {
        const Query query =
            problem_.query(piece.run.sequence, piece.run.kv_head, piece.rows.first + row);
        problem_.output.finish(query, col, all, LaneBlockMax{});
      }
    }
  }

  const Params<DecodePlan>& params_;
  const Problem& problem_ = params_.problem;
  const DecodePlan& plan_ = params_.plan;
  ptx::SharedAddress shared_;
  int warp_;
  RingCursor tiles_{shared_, plan_.tiles};
};

// Two blocks leave an SM the registers for the merging kernel.
template <class Shape>
__global__ void __maxnreg__(Shape::kD > kMaxHeadSize ? 168 : 144)
    decode_kernel(const __grid_constant__ Params<DecodePlan> params) {
  extern __shared__ __align__(1024) char decode_memory[];
  const ptx::SharedAddress shared = ptx::shared_address(decode_memory);
  const int warp = ptx::warp_uniform(threadIdx.x / 32);
  init_rings(shared, params.plan, params.problem.v_is_k ? 1 : 2, kDecodeWarps, kDecodeWarps, warp);
  __syncthreads();
  if (warp < kDecodeWarps) {
    DecodeWarp<Shape>(params, shared, warp).run();
  } else {
    Feed<Shape, DecodePlan>(params, shared, warp == kDecodeWarps).run();
  }
}

template <class Kv, int kD>
void launch_decode(const Params<DecodePlan>& params, Stream stream) {
  const LaunchShape shape{.grid = dim3(params.plan.shares.blocks),
                          .threads = kDecodeThreads,
                          .shared_bytes = params.plan.shared_bytes,
                          .overlaps = params.overlaps};
  launch_kernel<decode_kernel<DecodeShape<Kv, kD>>>(shape, params, params.problem.device, stream);
}

template <class Kv>
void launch_instance(const Params<DecodePlan>& params, Stream stream) {
  dispatch<64, 128, kMaxHeadSize, kMlaKeySize>(
      DecodeSizes::of(params.problem.d, sizeof(Kv)).d,
      [&](auto d) { launch_decode<Kv, decltype(d)::value>(params, stream); });
}

}  // namespace nybble::attn
