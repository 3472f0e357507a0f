#include "ffn/checks.h"
#include "formats/scans.h"
#include "runtime/profile_range.h"

namespace nybble {

FeedForwardRanges calibrate(const FloatFeedForward& layer, const TensorView& x,
                            const Allocator& allocator, Stream stream) {
  using ffn::kCheck;
  constexpr int64_t kTokensAtOnce = 2048;
  const ProfileRange range("Int8FeedForward: calibration");
  const auto& [w1, b1, w2, b2, activation] = layer;
  kCheck.that(w1.rank == 2 && w2.rank == 2 && x.rank == 2,
              "w1, w2 and the calibration data must each have 2 dimensions");
  const int64_t m = x.shape[0];
  const int64_t intermediate = w1.shape[0];
  kCheck.that(m > 0, "the calibration data has ", m, " rows, but must have at least 1");
  kCheck.tensor("the calibration data", x, {m, w1.shape[1]},
                {DType::kFloat32, DType::kFloat16, DType::kBFloat16}, w1.device);
  kCheck.tensor("w1", w1, Shape(w1), {x.dtype}, x.device);
  kCheck.tensor("w2", w2, {w2.shape[0], intermediate}, {x.dtype}, x.device);
  if (b1) kCheck.tensor("b1", *b1, {intermediate}, {x.dtype}, x.device);

  FeedForwardRanges ranges{.x = largest_magnitude(x, stream),
                           .w1 = largest_magnitude(w1, stream),
                           .w2 = largest_magnitude(w2, stream)};
  const int64_t row_bytes = (intermediate + w2.shape[0]) * size_of(x.dtype);
  const auto memory = ffn::allocate(allocator, std::min(m, kTokensAtOnce) * row_bytes, stream);
  const auto measure = [&](float& largest, const TensorView& in, const TensorView& w,
                           const MutableTensorView& out, const LinearOptions& options) {
    linear(in, w, out, options, stream);
    largest = std::max(largest, largest_magnitude(out, stream));
  };
  for (int64_t first = 0; first < m; first += kTokensAtOnce) {
    TensorView part = x;
    part.data = static_cast<const char*>(x.data) + first * x.strides[0] * size_of(x.dtype);
    const int64_t rows = part.shape[0] = std::min(m - first, kTokensAtOnce);
    char* after = static_cast<char*>(memory.get()) + rows * intermediate * size_of(x.dtype);
    const auto hidden =
        MutableTensorView::matrix(memory.get(), x.dtype, x.device, rows, intermediate);
    measure(ranges.first, part, w1, hidden, {});
    measure(ranges.hidden, part, w1, hidden, {.bias = b1, .activation = activation});
    measure(ranges.second, hidden, w2,
            MutableTensorView::matrix(after, x.dtype, x.device, rows, w2.shape[0]), {});
  }
  return ranges;
}

}  // namespace nybble
