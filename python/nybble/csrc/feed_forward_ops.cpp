// torch.ops.nybble: the int8 feed-forward layer.
#include "convert.h"

namespace nybble::ops {
namespace {

using Integers = std::vector<int64_t>;
using Numbers = std::vector<double>;  // The ranges, in the order of FeedForwardRanges.

constexpr int kSpecFields = 10;

// `integers` has the mode, the activation, and the specs of w1 and w2.
FeedForwardLayer to_layer(const Tensor& w1, const std::optional<Tensor>& b1, const Tensor& w2,
                          const std::optional<Tensor>& b2, const Integers& integers,
                          const Numbers& ranges) {
  if (integers.size() != 2 + 2 * kSpecFields)
    fail("Int8FeedForward: the layer has ", integers.size(), " fields");
  const auto second = integers.end() - kSpecFields;
  const auto range = [&](int index) { return static_cast<float>(ranges.at(index)); };
  return {static_cast<int>(integers[0]),
          static_cast<Activation>(integers[1]),
          to_weight(w1, {second - kSpecFields, second}),
          to_weight(w2, {second, integers.end()}),
          to_view("b1", b1),
          to_view("b2", b2),
          {range(0), range(1), range(2), range(3), range(4), range(5)}};
}

void check_layer_op(const Tensor& w1, const std::optional<Tensor>& b1, const Tensor& w2,
                    const std::optional<Tensor>& b2, const Integers& integers,
                    const Numbers& ranges) {
  validate(to_layer(w1, b1, w2, b2, integers, ranges));
}

// Without `kept`, or if that is too small, scratch is allocated for this call.
Tensor feed_forward_op(const Tensor& x, const Tensor& w1, const std::optional<Tensor>& b1,
                       const Tensor& w2, const std::optional<Tensor>& b2, const Integers& integers,
                       const Numbers& ranges, const std::optional<Tensor>& kept) {
  const FeedForwardLayer layer = to_layer(w1, b1, w2, b2, integers, ranges);
  const Device device = layer.w1.device;
  const Input input = Input::of("Int8FeedForward: x", x);
  const DType dtype =
      input.view.dtype == DType::kInt8 && layer.mode == 1 ? DType::kInt32 : input.view.dtype;
  Tensor out = allocate(shape_like("x", x, layer.w2.spec.n), dtype, device);
  const MutableTensorView rows = result_rows("out", out);
  const int64_t bytes = feed_forward_scratch_bytes(input.view, layer, rows);
  const Tensor scratch =
      kept && kept->numel() >= bytes ? *kept : allocate({bytes}, DType::kUInt8, device);
  feed_forward(input.view, layer, rows, to_view("scratch", scratch), current_stream(device));
  return out;
}

// All but the packed weights are float32.
Numbers calibrate_op(const Tensor& x, const Tensor& values1, const Tensor& values2,
                     const Tensor& w1, const std::optional<Tensor>& b1, const Tensor& w2,
                     const Integers& integers, bool clip) {
  const FeedForwardLayer layer = to_layer(w1, b1, w2, std::nullopt, integers, Numbers(6));
  const Input input = Input::of("Int8FeedForward: calibration", x);
  const Device device = input.view.device;
  const auto allocator = [device](int64_t bytes, Stream /*stream*/) {
    const auto tensor = std::make_shared<Tensor>(allocate({bytes}, DType::kUInt8, device));
    return std::shared_ptr<void>(tensor, tensor->data_ptr());
  };
  const FloatFeedForward source{
      to_view("w1", values1), layer.b1, to_view("w2", values2), {}, layer.activation};
  const FeedForwardRanges ranges =
      calibrate(layer, source, input.view, clip, allocator, current_stream(device));
  return {ranges.x, ranges.hidden, ranges.first, ranges.second, ranges.w1, ranges.w2};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(nybble, library) {
  library.def(
      "check_feed_forward(Tensor w1, Tensor? b1, Tensor w2, Tensor? b2, int[] integers, float[] "
      "ranges) -> ()");
  library.def(
      "feed_forward(Tensor x, Tensor w1, Tensor? b1, Tensor w2, Tensor? b2, int[] integers, "
      "float[] ranges, Tensor(a!)? scratch) -> Tensor");
  library.def(
      "calibrate(Tensor x, Tensor values1, Tensor values2, Tensor w1, Tensor? b1, Tensor w2, int[] "
      "integers, bool clip) -> float[]");
}

STABLE_TORCH_LIBRARY_IMPL(nybble, CompositeExplicitAutograd, library) {
  library.impl("check_feed_forward", TORCH_BOX(&check_layer_op));
  library.impl("feed_forward", TORCH_BOX(&feed_forward_op));
  library.impl("calibrate", TORCH_BOX(&calibrate_op));
}

}  // namespace nybble::ops
