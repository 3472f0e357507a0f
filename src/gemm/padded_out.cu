#include "device/team.cuh"
#include "gemm/padded_out.h"
#include "gemm/teams.h"

namespace nybble::gemm {
namespace {

constexpr int64_t kMostBytes = 28 << 20;  // They stay in L2, and leave a plan its workspace.
constexpr int kTokenStep = 128;

// With fewer results, the second launch costs more than it saves.
bool may_pay(const Problem& problem, const GpuInfo& gpu) {
  const WeightOperand& weight = problem.weight;
  return gpu.backend == Backend::kHopper && !gpu.is_capped && weight.is_direct &&
         weight.layout.bits <= 16 && problem.m > kTeamedTokens && problem.m * weight.n >= 400'000;
}

// A warp takes a stretch of a row.
template <class Element>
struct CopyRows {
  static constexpr int kRegisters = 32;
  static constexpr int kHeld = 16;
  static constexpr int kCols = 32 * kHeld;

  Rows source;
  Rows target;
  int cols;
  Divisor stretches;

  __device__ void prefetch(const ThreadTeam& /*team*/, int64_t /*index*/) const {}

  __device__ void operator()(const ThreadTeam& team, int index) const {
    const int col = index % stretches * kCols + team.rank();
    const Element* from = source.at<Element>(index / stretches, col);
    Element* to = target.at<Element>(index / stretches, col);
    Element held[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held[i] = 32 * i < cols - col ? from[32 * i] : 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (32 * i < cols - col) to[32 * i] = held[i];
    }
  }
};

}  // namespace

int64_t PaddedOut::most_bytes(const Problem& problem, const GpuInfo& gpu) {
  const bool takes_bytes = problem.weight.layout.takes_bytes();
  if (problem.weight.n % (takes_bytes ? 16 : 8) == 0 || !may_pay(problem, gpu)) return 0;
  const int64_t row_bytes = round_up(problem.weight.n, kTileRows) * int64_t{2};
  return std::min((1 + problem.m) * row_bytes, kMostBytes);
}

PaddedOut::PaddedOut(const Problem& problem, const GpuInfo& gpu, std::span<char> workspace,
                     int64_t other_bytes, Stream stream)
    : problem_(problem), workspace_(workspace), stream_(stream) {
  const Epilogue& epilogue = problem.epilogue;
  const Rows& out = epilogue.out;
  const int size = size_of(out.dtype);
  if (size > 2) return;  // Copying those costs more than it saves.
  const bool takes_bytes = problem.weight.layout.takes_bytes();
  // The quick epilogue of 8-bit products needs rows that a tensor copy can write.
  const bool is_aligned = takes_bytes && !epilogue.has_operands()
                              ? epilogue.n * size % 16 == 0 && out.is_aligned(16 / size)
                              : epilogue.vectors;
  // There is room for one row of biases, and the residual shares the results' rows.
  const bool has_room = !epilogue.has_bias_rows(takes_bytes) &&
                        (epilogue.residual.data == nullptr || epilogue.residual.dtype == out.dtype);
  if (is_aligned || !has_room || epilogue.gate != Gate::kNone || !may_pay(problem, gpu)) return;
  row_bytes_ = int64_t{round_up(epilogue.n, kTileRows)} * size;
  const int64_t fit = std::min(kMostBytes / row_bytes_ - 1,
                               (std::ssize(workspace) - row_bytes_) / (row_bytes_ + other_bytes));
  if (fit >= problem.m) {
    tokens_ = problem.m;
  } else if (fit >= kTokenStep && fit * row_bytes_ >= kMostBytes / 2) {  // Short rounds would lose.
    const int64_t rounds = ceil_div(problem.m, fit - fit % kTokenStep);
    tokens_ = round_up(ceil_div(problem.m, rounds), kTokenStep);
  }
}

Problem PaddedOut::pad(Problem part) const {
  Epilogue& epilogue = part.epilogue;
  epilogue.n = round_up(epilogue.n, kTileRows);
  epilogue.out = {workspace_.data() + row_bytes_, epilogue.n, epilogue.out.dtype};
  const auto move = [&](Rows& operand, const Rows& target, int64_t rows) {
    if (operand.data == nullptr) return;
    copy(operand, target, rows);
    operand = target;
  };
  move(epilogue.bias, {workspace_.data(), 0, epilogue.bias.dtype}, 1);
  move(epilogue.residual, epilogue.out, part.m);
  epilogue.vectors = true;
  epilogue.plain = epilogue.only_bias;
  return part;
}

void PaddedOut::copy(const Rows& source, const Rows& target, int64_t rows) const {
  const int cols = problem_.epilogue.n;
  const auto launch = [&]<class Element>(Element) {
    const int stretches = ceil_div(cols, CopyRows<Element>::kCols);
    cuda_for_each_team(problem_.weight.device, stream_, rows * stretches, 32,
                       CopyRows<Element>{source, target, cols, Divisor(stretches)});
  };
  size_of(source.dtype) == 1 ? launch(uint8_t{}) : launch(uint16_t{});
}

}  // namespace nybble::gemm
