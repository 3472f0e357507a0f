#include "ffn/checks.h"
#include "runtime/host_device.h"

namespace nybble {

using ffn::kCheck;

Int8FeedForward::Int8FeedForward(const FeedForwardLayer& layer, Allocator allocator,
                                 ScratchOptions options)
    : layer_(layer), allocator_(std::move(allocator)), options_(options) {
  validate(layer);
  kCheck.that(options.max_tokens >= 0 && options.max_tokens <= kMaxTokens, "max_tokens is ",
              options.max_tokens, ", but must be from 0 to ", kMaxTokens);
}

Int8FeedForward Int8FeedForward::from_float(const FloatFeedForward& layer,
                                            const TensorView& calibration, FromFloatOptions how,
                                            Allocator allocator, ScratchOptions options,
                                            Stream stream) {
  const int mode = how.mode;
  const bool sparse = how.sparse;
  ffn::check_mode(mode, sparse);
  std::vector<std::shared_ptr<void>> weights;
  std::vector<std::shared_ptr<void>> pruned;

  // A sparse layer is calibrated on the values that it keeps.
  const auto convert = [&](TensorView& values) {
    const WeightSpec spec{.n = values.shape[0],
                          .k = values.shape[1],
                          .bits = 8,
                          .group_size = WeightSpec::kPerChannel,
                          .dtype = DType::kFloat32,
                          .inputs = Inputs::kInt8,
                          .sparse = sparse};
    const int64_t bytes = packed_bytes(spec);
    void* data = weights.emplace_back(ffn::allocate(allocator, bytes, stream)).get();
    const Weight weight = (mode == 1 ? quantize : quantize_per_tensor)(
        spec, values, MutableTensorView::vector(data, DType::kUInt8, values.device, bytes), stream);
    if (sparse) {
      data = pruned
                 .emplace_back(
                     ffn::allocate(allocator, spec.n * spec.k * size_of(values.dtype), stream))
                 .get();
      const auto kept =
          MutableTensorView::matrix(data, values.dtype, values.device, spec.n, spec.k);
      dequantize(weight, kept, stream);
      values = kept;
    }
    return weight;
  };
  FloatFeedForward measured = layer;
  FeedForwardLayer result{mode,     layer.activation, convert(measured.w1), convert(measured.w2),
                          layer.b1, layer.b2};
  result.ranges = calibrate(result, measured, calibration, how.clip, allocator, stream);
  Int8FeedForward made(result, std::move(allocator), options);
  made.weights_ = std::move(weights);
  return made;
}

void Int8FeedForward::operator()(const TensorView& x, const MutableTensorView& out, Stream stream) {
  int64_t bytes = feed_forward_scratch_bytes(x, layer_, out);
  const int64_t m = x.shape[0];
  const int64_t limit = options_.max_tokens;
  kCheck.that(limit == 0 || m <= limit, "x has ", m, " tokens, but max_tokens is ", limit);
  if (m == 0) return;

  Scratch passing;
  Scratch& scratch = options_.keep ? scratch_ : passing;
  if (scratch.bytes < bytes) {
    if (options_.keep && limit > 0) bytes = ceil_div(bytes, m) * limit;
    scratch.release();
    scratch.memory = ffn::allocate(allocator_, bytes, stream);
    scratch.bytes = bytes;
  }
  feed_forward(
      x, layer_, out,
      MutableTensorView::vector(scratch.memory.get(), DType::kUInt8, x.device, scratch.bytes),
      stream);
}

}  // namespace nybble
