// The quick epilogue of an 8-bit product: for results of one or two bytes a sum. It takes a
// residual only in the results' 16-bit format, and with no other step but a bias.
//
// Sums are finished where the tensor cores left them: a set is a lane's pair of rows for one token,
// then for the next. A warpgroup puts some tokens' results in shared memory, and goes on while a
// tensor copy takes them away.
#pragma once

#include "gemm/batch_scales.cuh"

namespace nybble::gemm {

template <class Shape>
class StagedStore {
  static constexpr int kWarpTiles = Shape::kWarpTiles;
  static constexpr int kGroups = Shape::kTokens / kMmaTokens;
  static constexpr int kTokens = Shape::kPatch.staged_tokens();
  static constexpr int kStep = kTokens / kMmaTokens;
  static constexpr int kSets = kStep * kWarpTiles;
  static constexpr int kCols = 4 * kWarpTiles * kTileRows;  // A warpgroup's.
  static constexpr int kBufferBytes = Shape::kPatch.staged_bytes();
  static constexpr int kNarrowPasses = Shape::kPatch.boxed_tokens(true) / kTokens;
  using Sums = typename Shape::Sums;
  using Values = float[kSets][Epilogue::kWidth];
  using Residuals = uint32_t[2 * kSets];  // The same, in pairs.

 public:
  /// `turn` counts the buffers that the warpgroup has filled.
  __device__ StagedStore(const BatchBlock<Shape>& block, const Task& task, int block_warp,
                         unsigned& turn)
      : block_(block),
        task_(task),
        warp_(block_warp % Shape::kWarps),
        warpgroup_(block_warp / 4),
        turn_(turn) {}

  /// A lone warp takes as long to test the options as to do the work. So the usual ones get loops
  /// of their own, from a copy of the epilogue whose options the compiler knows.
  __device__ __forceinline__ void store(const Sums& sums, const PatchScales<Shape>& scales) {
    const Epilogue& given = block_.problem.epilogue;
    const auto run_as = [&](DType dtype, Activation activation, bool rounds, bool adds = false)
                            NYBBLE_INLINED {
                              Epilogue known = given;
                              known.out.dtype = dtype;
                              known.activation = activation;
                              known.only_bias = activation == Activation::kIdentity;
                              known.scaling.rounds = rounds;
                              known.gate = Gate::kNone;
                              known.final_relu = false;
                              known.clamp = INFINITY;
                              if (!known.only_bias) known.scaling.x.rows.data = nullptr;
                              run(known, sums, scales, adds);
                            };
    switch (block_.params.staging) {
      case Staging::kFloat16: return run_as(DType::kFloat16, Activation::kIdentity, false);
      case Staging::kBFloat16: return run_as(DType::kBFloat16, Activation::kIdentity, false);
      case Staging::kResidual:
        return given.out.dtype == DType::kFloat16
                   ? run_as(DType::kFloat16, Activation::kIdentity, false, true)
                   : run_as(DType::kBFloat16, Activation::kIdentity, false, true);
      case Staging::kFeedForward:
        if constexpr (sums_integers(Shape::kScheme)) {
          const auto with = [&](Activation activation) NYBBLE_INLINED {
            given.scaling.rounds ? run_as(DType::kInt8, activation, true)
                                 : run_as(DType::kInt8, activation, false);
          };
          return given.activation == Activation::kGelu ? with(Activation::kGelu)
                                                       : with(Activation::kGeluTanh);
        }
      default: return run(given, sums, scales, false);
    }
  }

  /// Comes last: shared memory must outlast the copies.
  __device__ static void drain() {
    cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<0>{});
  }

 private:
  __device__ __forceinline__ void run(const Epilogue& epilogue, const Sums& sums,
                                      const PatchScales<Shape>& scales, bool adds_residual) {
    Residuals residuals = {};
    if (adds_residual) load(residuals, 0);
    Scaling::Columns columns[kWarpTiles];
#pragma unroll
    for (int tile = 0; tile < kWarpTiles; ++tile) {
      const Scaling::Columns& four = scales.columns[(warp_ * kWarpTiles + tile) * 4 + lane_ / 8];
      for (int i = 0; i < Epilogue::kWidth; ++i) {
        columns[tile].scales[i] = four.scales[lane_ / 4 % 2 * 2 + i % 2];
        columns[tile].biases[i] = four.biases[lane_ / 4 % 2 * 2 + i % 2];
      }
    }
    const bool is_narrow = epilogue.out.dtype == DType::kInt8 || epilogue.gate != Gate::kNone;
    const int offset = is_narrow ? narrow_offset() : wide_offset();
    const auto* varying = reinterpret_cast<const float2*>(scales.varying) + lane_ % 4;
#pragma unroll 1
    for (unsigned token = 0; token < task_.tokens.count; token += kTokens) {
      const int passes_before = is_narrow ? token / kTokens % kNarrowPasses : 0;
      if (is_narrow && passes_before == 0) take_buffer();
      Values values;
      select(values, sums, token);
      epilogue.scaling.apply(
          values, [&](int set) { return columns[set % kWarpTiles]; },
          [&](int set, int i) {
            const float2 two = varying[token / 2 + set / kWarpTiles * 4];
            return i < 2 ? two.x : two.y;
          });
      if (!epilogue.only_bias) {
        epilogue.activate(values);
        epilogue.bound(values);
      }
      if (adds_residual) {
        add(values, residuals, epilogue.out.dtype);
        load(residuals, token + kTokens);
      }
      if (!is_narrow) take_buffer();
      put(epilogue, values, buffer() + passes_before * kBufferBytes / 2 + offset, is_narrow);
      if (!is_narrow || passes_before == kNarrowPasses - 1 || token + kTokens >= task_.tokens.count)
        send(token - passes_before * kTokens, is_narrow);
    }
  }

  __device__ __forceinline__ static void add(Values& values, const Residuals& pairs, DType dtype) {
    dispatch_half(dtype, [&]<class T>() {
#pragma unroll
      for (int i = 0; i < 4 * kSets; ++i)
        values[i / 4][i % 4] += T{static_cast<uint16_t>(pairs[i / 2] >> i % 2 * 16)}.value();
    });
  }

  __device__ __forceinline__ void load(Residuals& pairs, int first_token) const {
    const Epilogue& epilogue = block_.problem.epilogue;
    const int token = first_token + lane_ % 4 * 2;
    const int col = (task_.tiles.first + warp_ * kWarpTiles) * kTileRows + lane_ / 4 * 2;
    const uint16_t* row = epilogue.residual.at(task_.tokens.first + token, col);
#pragma unroll
    for (int i = 0; i < 2 * kStep; ++i) {
#pragma unroll
      for (int tile = 0; tile < kWarpTiles; ++tile) {
        const bool exists = token + i / 2 * kMmaTokens + i % 2 < task_.tokens.count &&
                            col + tile * kTileRows < epilogue.n;
        ptx::load_if<4>(&pairs[2 * (i / 2 * kWarpTiles + tile) + i % 2], row + tile * kTileRows,
                        exists);
      }
      row = ptx::opaque(row + (i % 2 == 0 ? 1 : kMmaTokens - 1) * epilogue.residual.stride);
    }
  }

  // Registers cannot be indexed, so each place is tested for in turn.
  template <int kFirst = 0, int kCount = kGroups / kStep>
  __device__ __forceinline__ static void select(Values& values, const Sums& sums, int token) {
    if constexpr (kCount > 1) {
      constexpr int kMiddle = kFirst + kCount / 2;
      token < kMiddle* kTokens ? select<kFirst, kCount / 2>(values, sums, token)
                               : select<kMiddle, kCount - kCount / 2>(values, sums, token);
    } else {
#pragma unroll
      for (int i = 0; i < 4 * kSets; ++i) {
        const int set = i / 4;
        values[set][i % 4] = ptx::to_float_here(Shape::sum(
            sums, set % kWarpTiles, kFirst * kStep + set / kWarpTiles, i % 2, i / 2 % 2));
      }
    }
  }

  // A buffer has a row for each token, in swizzled slabs. With one byte a sum, a lane names the row
  // of one of four sets. With two, it has a word of its own in each row.

  __device__ int narrow_offset() const {
    const unsigned set = lane_ / 8;
    const unsigned offset = (set / kWarpTiles * kMmaTokens + lane_ % 8) * kCols +
                            (warp_ % 4 * kWarpTiles + set % kWarpTiles) * 16;
    return offset ^ offset / kSlabRowBytes % (kCols / 16) * 16;
  }

  __device__ int wide_offset() const {
    const unsigned byte = warp_ % 4 * kWarpTiles * 32 + lane_ / 4 * 4;
    return slab_offset(byte / kSlabRowBytes * kTokens + lane_ % 4 * 2, byte % kSlabRowBytes);
  }

  template <class WordOf>
  __device__ __forceinline__ static void put_narrow(ptx::SharedAddress first, const WordOf& word) {
#pragma unroll
    for (int set = 0; set < kSets; set += 4)
      ptx::stmatrix_x4_transposed(first + set / kWarpTiles * kMmaTokens * kCols,
                                  {word(set), word(set + 1), word(set + 2), word(set + 3)});
  }

  __device__ __forceinline__ void put(const Epilogue& epilogue, Values& values,
                                      ptx::SharedAddress first, bool is_narrow) const {
    if (epilogue.out.dtype == DType::kInt8) {
      epilogue.to_steps(values);
      return put_narrow(first, [&](int set) { return Int8::quad(values[set]); });
    }
    dispatch_half(epilogue.out.dtype, [&]<class T>() {
      if (is_narrow)
        return put_narrow(first, [&](int set) { return T::pair(values[set][0], values[set][1]); });
#pragma unroll
      for (int i = 0; i < 2 * kSets; ++i) {
        const int set = i / 2;
        const int odd = i % 2;
        const int rows_on = set / kWarpTiles * kMmaTokens + odd;
        ptx::shared_at<uint32_t>((first ^ (set % kWarpTiles * 32 + odd * 16)) +
                                 rows_on * kSlabRowBytes) =
            T::pair(values[set][2 * odd], values[set][2 * odd + 1]);
      }
    });
  }

  __device__ ptx::SharedAddress buffer() const {
    return block_.shared + block_.plan.staging + (2 * warpgroup_ + turn_ % 2) * kBufferBytes;
  }

  __device__ void meet() const { ptx::named_barrier(1 + Shape::kCrews + warpgroup_, 128); }

  // A copy may wait long behind those that fill the ring, so the last one need not have ended.
  __device__ __forceinline__ void take_buffer() {
    ++turn_;
    cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<1>{});
    meet();
  }

  __device__ __forceinline__ void send(int token, bool is_narrow) const {
    ptx::fence_async_proxy();
    meet();
    if (warp_ % 4 == 0 && ptx::elect_one()) {
      const CUtensorMap* map =
          &block_.params.out_maps[task_.tokens.first + task_.tokens.count == block_.problem.m];
      const int col = task_.tiles.first * kTileRows + warp_ / 4 * kCols;
      const int row = task_.tokens.first + token;
      ptx::store_tensor(map, {is_narrow ? col : 2 * col, row}, buffer());
      if (kWarpTiles == 2 && !is_narrow)
        ptx::store_tensor(map, {2 * col + kSlabRowBytes, row}, buffer() + kBufferBytes / 2);
      cuda::ptx::cp_async_bulk_commit_group();
    }
    __syncwarp();
  }

  const BatchBlock<Shape>& block_;
  const Task& task_;
  unsigned warp_;
  int warpgroup_;
  unsigned& turn_;
  unsigned lane_ = ptx::fresh_lane();
};

}  // namespace nybble::gemm
