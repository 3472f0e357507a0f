// A block takes one row after another. With few rows, several blocks share each: all of them find
// its scale, and each converts a part. Blocks are small enough to fit beside two of the decode
// kernel's.
#include "formats/quad.h"
#include "gemm/x_quantizer.h"
#include "ptx/sync.cuh"
#include "runtime/launch.cuh"

namespace nybble::gemm {
namespace {

constexpr int kThreads = 128;

struct QuantizerParams {
  XQuantizer job;
  int read_vectors;     // Of 16 bytes, at the start of each row of x.
  int written_vectors;  // Those of them that are converted whole.
};

// Without signs, floats are in the order of their bits, and NaN is last.
template <class T>
__device__ float largest_in_row(const QuantizerParams& params, const T* row, uint32_t* exchange) {
  constexpr bool kPairs = sizeof(T) == 2;
  uint32_t bits = 0;
  const auto add = [&](uint32_t word) {
    bits = kPairs ? __vmaxu2(bits, word & 0x7fff7fff) : max(bits, word & 0x7fffffff);
  };
#pragma unroll 4
  for (int i = threadIdx.x; i < params.read_vectors; i += kThreads) {
    const uint4 words = reinterpret_cast<const uint4*>(row)[i];
    for (const uint32_t word : {words.x, words.y, words.z, words.w}) add(word);
  }
#pragma unroll 1
  for (int col = params.read_vectors * (16 / sizeof(T)) + threadIdx.x; col < params.job.x.source_k;
       col += kThreads)
    add(row[col].bits);
  exchange[threadIdx.x / 32] =
      __reduce_max_sync(~0U, kPairs ? max(bits >> 16, bits & 0xffff) : bits);
  __syncthreads();
  bits = max(max(exchange[0], exchange[1]), max(exchange[2], exchange[3]));
  return T{static_cast<decltype(T::bits)>(bits)}.value();
}

template <class T>
__device__ void convert_vectors(const QuantizerParams& params, const T* row, uint8_t* target,
                                const Steps& steps) {
  constexpr int kQuads = 4 / sizeof(T);
  struct alignas(16) Values {
    Quad<T> quads[kQuads];
  };
  struct alignas(4 * kQuads) Codes {
    uint32_t words[kQuads];
  };
#pragma unroll 1
  for (int i = blockIdx.y * kThreads + threadIdx.x; i < params.written_vectors;
       i += gridDim.y * kThreads) {
    const Values values = reinterpret_cast<const Values*>(row)[i];
    Codes codes;
    for (int j = 0; j < kQuads; ++j) {
      const Quad<T>& four = values.quads[j];
      codes.words[j] =
          params.job.codes({steps(four[0]), steps(four[1]), steps(four[2]), steps(four[3])});
    }
    reinterpret_cast<Codes*>(target)[i] = codes;
  }
}

template <class T>
__global__ void __maxnreg__(32) quantize_kernel(const __grid_constant__ QuantizerParams params) {
  extern __shared__ uint32_t exchange[];  // A word for each warp, for two rows in turn.
  const XQuantizer& job = params.job;
  ptx::start_next_kernel();
  ptx::wait_for_previous_kernel();
  int turn = 0;
#pragma unroll 1
  for (unsigned token = blockIdx.x; token < job.m; token += gridDim.x, turn ^= kThreads / 32) {
    const T* row = job.x.rows.at<T>(token, 0);
    float scale = 1;
    if constexpr (sizeof(T) > 1) {
      if (job.finds_scales) {
        scale = job.scale_for(largest_in_row(params, row, exchange + turn));
        if (threadIdx.x + blockIdx.y == 0) *job.scale.rows.at<float>(token, 0) = scale;
      } else {
        scale = job.given_scale(token);
      }
    }
    const Steps steps(scale);
    uint8_t* target = job.target.at<uint8_t>(token, 0);
    if constexpr (sizeof(T) > 1) convert_vectors(params, row, target, steps);
#pragma unroll 1
    for (int col = params.written_vectors * (16 / sizeof(T)) + blockIdx.y * kThreads + threadIdx.x;
         col < job.x.k; col += gridDim.y * kThreads)
      target[col] = job.code(row, col, steps);
  }
}

}  // namespace

void XQuantizer::launch(const GpuInfo& gpu, Device device, Stream stream) const {
  const int size = size_of(x.rows.dtype);
  const int width = 16 / size;
  const int vectors = size > 1 && x.rows.is_aligned(width) ? x.source_k / width : 0;
  const QuantizerParams params{*this, vectors,
                               x.columns == nullptr && target.is_aligned(width) ? vectors : 0};

  const int blocks = static_cast<int>(std::min<int64_t>(m, gpu.is_capped ? gpu.sms : 16 * gpu.sms));
  const int steps = ceil_div(params.written_vectors > 0 ? vectors : x.k, kThreads);
  const LaunchShape shape{.grid = dim3(blocks, std::clamp(gpu.sms / blocks, 1, steps)),
                          .threads = kThreads,
                          .shared_bytes = 2 * 4 * kThreads / 32,
                          .overlaps = gpu.backend == Backend::kHopper};
  const DeviceGuard guard(device);
  dispatch([&]<class T>() { launch_kernel<quantize_kernel<T>>(shape, params, device, stream); });
}

}  // namespace nybble::gemm
