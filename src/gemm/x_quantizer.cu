// A block takes one row after another, and holds what it can of it in registers.
//
// For the decode kernel's few rows, blocks are small enough to fit beside two of that kernel's.
// Several then share a row: all of them find its scale, and each converts a part.
#include "formats/quad.h"
#include "gemm/teams.h"
#include "gemm/x_quantizer.h"
#include "ptx/sync.cuh"
#include "runtime/launch.cuh"

namespace nybble::gemm {
namespace {

constexpr int kFewThreads = 128;
constexpr int kMostThreads = 1024;
constexpr int kMostHeld = 4;

struct QuantizerParams {
  XQuantizer job;
  int read_vectors;     // Of 16 bytes, at the start of each row of x.
  int written_vectors;  // Those of them that are converted whole.
};

template <class T, int kHeld>
class Row {
  static constexpr int kWidth = 16 / sizeof(T);

 public:
  __device__ Row(const QuantizerParams& params, unsigned token)
      : params_(params),
        values_(job_.x.rows.at<T>(token, 0)),
        target_(job_.target.at<uint8_t>(token, 0)) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      held_[i] = own(i) < params.read_vectors ? vector(own(i)) : uint4{};
  }

  // Without signs, floats are in the order of their bits, and NaN is last.
  __device__ float largest(uint32_t* exchange) const {
    constexpr bool kPairs = sizeof(T) == 2;
    uint32_t bits = 0;
    const auto add = [&](uint4 words) {
      for (const uint32_t word : {words.x, words.y, words.z, words.w})
        bits = kPairs ? __vmaxu2(bits, word & 0x7fff7fff) : max(bits, word & 0x7fffffff);
    };
#pragma unroll 4
    for (int i = (gridDim.y > 1 ? 0 : kHeld * blockDim.x) + threadIdx.x; i < params_.read_vectors;
         i += blockDim.x)
      add(vector(i));
#pragma unroll 1
    for (int col = params_.read_vectors * kWidth + threadIdx.x; col < job_.x.source_k;
         col += blockDim.x)
      add({values_[col].bits});
    for (const uint4 words : held_) add(words);
    exchange[threadIdx.x / 32] =
        __reduce_max_sync(~0U, kPairs ? max(bits >> 16, bits & 0xffff) : bits);
    __syncthreads();
    bits = __reduce_max_sync(~0U, exchange[min(threadIdx.x % 32, blockDim.x / 32 - 1)]);
    return T{static_cast<decltype(T::bits)>(bits)}.value();
  }

  __device__ void convert(const Steps& steps) const {
    if constexpr (sizeof(T) > 1)
      job_.target.dtype == DType::kInt8 ? convert_vectors<Int8>(steps)
                                        : convert_vectors<E4M3>(steps);
#pragma unroll 1
    for (int col = params_.written_vectors * kWidth + own(0); col < job_.x.k;
         col += gridDim.y * blockDim.x)
      target_[col] = job_.code(values_, col, steps);
  }

 private:
  __device__ static int own(int turn) {
    return (turn * gridDim.y + blockIdx.y) * blockDim.x + threadIdx.x;
  }
  __device__ uint4 vector(int index) const {
    return reinterpret_cast<const uint4*>(values_)[index];
  }

  template <class Code>
  __device__ void convert_vectors(const Steps& steps) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (own(i) < params_.written_vectors) convert<Code>(own(i), held_[i], steps);
    }
#pragma unroll 1
    for (int i = kHeld; own(i) < params_.written_vectors; ++i)
      convert<Code>(own(i), vector(own(i)), steps);
  }

  template <class Code>
  __device__ void convert(int index, uint4 words, const Steps& steps) const {
    struct alignas(kWidth) Codes {
      uint32_t words[kWidth / 4];
    } codes;
    const auto quads = std::bit_cast<std::array<Quad<T>, kWidth / 4>>(words);
    for (int i = 0; i < kWidth / 4; ++i) {
      const Quad<T>& four = quads[i];
      codes.words[i] = Code::quad({steps(four[0]), steps(four[1]), steps(four[2]), steps(four[3])});
    }
    reinterpret_cast<Codes*>(target_)[index] = codes;
  }

  const QuantizerParams& params_;
  const XQuantizer& job_ = params_.job;
  const T* values_;
  uint8_t* target_;
  uint4 held_[kHeld];
};

template <class T, int kHeld>
__global__ void __maxnreg__(kHeld == 1 ? 32 : 48)
    quantize_kernel(const __grid_constant__ QuantizerParams params) {
  extern __shared__ uint32_t exchange[];  // A word for each warp, for two rows in turn.
  const XQuantizer& job = params.job;
  ptx::start_next_kernel();
  ptx::wait_for_previous_kernel();
  int turn = 0;
#pragma unroll 1
  for (unsigned token = blockIdx.x; token < job.m; token += gridDim.x, turn ^= 1) {
    const Row<T, kHeld> row(params, token);
    const bool finds = sizeof(T) > 1 && job.finds_scales;
    const float scale = finds ? job.scale_for(row.largest(exchange + turn * blockDim.x / 32))
                              : job.given_scale(token);
    if (finds && threadIdx.x + blockIdx.y == 0) *job.scale.rows.at<float>(token, 0) = scale;
    row.convert(Steps(scale));
  }
}

}  // namespace

void XQuantizer::launch(const GpuInfo& gpu, Device device, Stream stream) const {
  const int size = size_of(x.rows.dtype);
  const int width = 16 / size;
  const int vectors = size > 1 && x.rows.is_aligned(width) ? x.source_k / width : 0;
  const QuantizerParams params{*this, vectors,
                               x.columns == nullptr && target.is_aligned(width) ? vectors : 0};

  const int items = params.written_vectors > 0 ? vectors : x.k;
  const bool is_few = m <= kTeamedTokens;
  const int held = m > gpu.sms ? kMostHeld : 1;  // With SMs to spare, more threads are quicker.
  const int threads =
      is_few ? kFewThreads : std::min(round_up(ceil_div(items, held), 32), kMostThreads);
  const int blocks = static_cast<int>(gpu.is_capped ? std::min<int64_t>(m, gpu.sms) : m);
  const LaunchShape shape{
      .grid = dim3(blocks, is_few ? std::clamp(gpu.sms / blocks, 1, ceil_div(items, threads)) : 1),
      .threads = threads,
      .shared_bytes = 2 * 4 * threads / 32,
      .overlaps = gpu.backend == Backend::kHopper};
  const DeviceGuard guard(device);
  dispatch([&]<class T>() {
    is_few ? launch_kernel<quantize_kernel<T, 1>>(shape, params, device, stream)
           : launch_kernel<quantize_kernel<T, kMostHeld>>(shape, params, device, stream);
  });
}

}  // namespace nybble::gemm
