#include <utility>

#include "ffn/checks.h"
#include "formats/scans.h"
#include "runtime/for_each.h"
#include "runtime/profile_range.h"

namespace nybble {
namespace {

using ffn::kCheck;

constexpr int64_t kTokensAtOnce = 1024;

// Of the error, what clipping must bring it down to. On normal data it does not get there.
constexpr double kWorthwhile = 0.6;

class Calibration {
 public:
  Calibration(const FloatFeedForward& source, const TensorView& x, const Allocator& allocator,
              Stream stream)
      : source_(source), x_(x), allocator_(allocator), stream_(stream) {}

  FeedForwardRanges maxima() const {
    FeedForwardRanges ranges{.x = largest_magnitude(x_, stream_),
                             .w1 = largest_magnitude(source_.w1, stream_),
                             .w2 = largest_magnitude(source_.w2, stream_)};
    const auto cover = [&](float& range, const TensorView& values) {
      range = std::max(range, largest_magnitude(values, stream_));
    };
    for (int64_t first = 0; first < x_.shape[0]; first += kTokensAtOnce) {
      const TensorView part = rows(first, 1);
      linear(part, source_.w1, hidden(part), {}, stream_);
      cover(ranges.first, hidden(part));
      run_source(part);
      cover(ranges.hidden, hidden(part));
      cover(ranges.second, result(part));
    }
    return ranges;
  }

  /// Narrows one range after another, for as long as the error on a sample of the tokens falls.
  FeedForwardRanges clipped(FeedForwardLayer layer) const {
    // An odd step does not keep meeting the same place in sequences.
    const TensorView sample = rows(0, ceil_div(x_.shape[0], kTokensAtOnce) | 1);
    run_source(sample);
    const std::vector<float> expected = read(result(sample));
    layer.b2.reset();
    const int64_t bytes = feed_forward_scratch_bytes(sample, layer, result(sample));
    const auto memory = ffn::allocate(allocator_, bytes, stream_);
    const auto error = [&] {
      feed_forward(sample, layer, result(sample),
                   MutableTensorView::vector(memory.get(), DType::kUInt8, x_.device, bytes),
                   stream_);
      return relative_error(read(result(sample)), expected);
    };

    FeedForwardRanges& ranges = layer.ranges;
    const FeedForwardRanges widest = ranges;
    const double widest_error = error();
    double least = widest_error;
    std::vector<float*> searched{&ranges.hidden, &ranges.x};
    if (layer.mode != 1) searched = {&ranges.second, &ranges.hidden, &ranges.first, &ranges.x};
    for (int round = 0; round < 2; ++round) {
      for (float* range : searched) {
        for (int step = 0; step < 8; ++step) {
          const float before = std::exchange(*range, *range * 0.75F);
          const double found = error();
          if (!(found < least)) {
            *range = before;
            break;
          }
          least = found;
        }
      }
    }
    return least <= kWorthwhile * widest_error ? ranges : widest;
  }

 private:
  TensorView rows(int64_t first, int64_t step) const {
    TensorView part = x_;
    part.data = static_cast<const char*>(x_.data) + first * x_.strides[0] * size_of(x_.dtype);
    part.shape[0] = std::min(ceil_div(x_.shape[0] - first, step), kTokensAtOnce);
    part.strides[0] *= step;
    return part;
  }

  std::shared_ptr<void> allocate(int64_t cols) const {
    return ffn::allocate(allocator_,
                         std::min(x_.shape[0], kTokensAtOnce) * cols * size_of(x_.dtype), stream_);
  }

  MutableTensorView hidden(const TensorView& part) const {
    return MutableTensorView::matrix(hidden_.get(), x_.dtype, x_.device, part.shape[0],
                                     source_.w1.shape[0]);
  }

  MutableTensorView result(const TensorView& part) const {
    return MutableTensorView::matrix(result_.get(), x_.dtype, x_.device, part.shape[0], outputs_);
  }

  void run_source(const TensorView& part) const {
    linear(part, source_.w1, hidden(part), {.bias = source_.b1, .activation = source_.activation},
           stream_);
    linear(hidden(part), source_.w2, result(part), {}, stream_);
  }

  std::vector<float> read(const TensorView& matrix) const {
    std::vector<float> stored(matrix.shape[0] * outputs_);
    copy_bytes(x_.device, stream_, stored.data(), matrix.data, stored.size() * size_of(x_.dtype));
    std::vector<float> values(stored.size());
    for (int64_t i = 0; i < std::ssize(values); ++i)
      values[i] = load_as_float(stored.data(), x_.dtype, i);
    return values;
  }

  // Summed over the tokens, so that each counts the same however large it is.
  double relative_error(const std::vector<float>& values,
                        const std::vector<float>& expected) const {
    double total = 0;
    for (int64_t first = 0; first < std::ssize(values); first += outputs_) {
      double error = 0;
      double size = 0;
      for (int64_t i = first; i < first + outputs_; ++i) {
        error += std::pow(double{values[i]} - expected[i], 2);
        size += std::pow(double{expected[i]}, 2);
      }
      if (size > 0) total += error / size;
    }
    return total;
  }

  const FloatFeedForward& source_;
  const TensorView& x_;
  const Allocator& allocator_;
  Stream stream_;
  int64_t outputs_ = source_.w2.shape[0];
  std::shared_ptr<void> hidden_ = allocate(source_.w1.shape[0]);
  std::shared_ptr<void> result_ = allocate(outputs_);
};

}  // namespace

FeedForwardRanges calibrate(const FeedForwardLayer& layer, const FloatFeedForward& source,
                            const TensorView& x, bool clip, const Allocator& allocator,
                            Stream stream) {
  const ProfileRange range("Int8FeedForward: calibration");
  const WeightSpec& first = layer.w1.spec;
  const int64_t m = x.rank == 2 ? x.shape[0] : 1;
  kCheck.that(m > 0, "the calibration data has ", m, " rows, but must have at least 1");
  kCheck.tensor("the calibration data", x, {m, first.k},
                {DType::kFloat32, DType::kFloat16, DType::kBFloat16}, layer.w1.device);
  kCheck.tensor("w1", source.w1, {first.n, first.k}, {x.dtype}, x.device);
  kCheck.tensor("w2", source.w2, {layer.w2.spec.n, first.n}, {x.dtype}, x.device);
  if (source.b1) kCheck.tensor("b1", *source.b1, {first.n}, {x.dtype}, x.device);

  const Calibration calibration(source, x, allocator, stream);
  FeedForwardLayer measured = layer;
  measured.ranges = calibration.maxima();
  return clip ? calibration.clipped(measured) : measured.ranges;
}

}  // namespace nybble
