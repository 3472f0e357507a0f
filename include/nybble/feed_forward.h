// A feed-forward layer in int8, `activation(x @ w1.T + b1) @ w2.T`. docs/int8.md has its formulas.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "nybble/linear.h"

namespace nybble {

/// The magnitudes that a stored 127 stands for. Those that a mode uses are finite and above 0.
struct FeedForwardRanges {
  float x = 0;
  float hidden = 0;  ///< After the activation.

  // For modes 2 and 3.
  float first = 0;   ///< Of the first product, before its bias.
  float second = 0;  ///< Of the second.
  float w1 = 0;      ///< Takes the place of the weight's own scales.
  float w2 = 0;
};

struct FeedForwardLayer {
  /// 1 has a scale for each row of a weight, and int32 results. 2 and 3 are the same: one scale a
  /// weight, and both products rounded to int8.
  int mode = 1;
  Activation activation = Activation::kGelu;
  Weight w1;  ///< w8a8, `[intermediate, hidden]`. In modes 2 and 3, either may be sparse.
  Weight w2;  ///< w8a8, `[outputs, intermediate]`.
  std::optional<TensorView> b1{};  ///< fp32, fp16 or bf16.
  std::optional<TensorView> b2{};  ///< Added to floating-point results only.
  FeedForwardRanges ranges{};
};

/// Throws if `feed_forward` would refuse the layer.
void validate(const FeedForwardLayer& layer);

/// Runs the layer on `x`, `[m, hidden]` in int8, fp16, bf16 or fp32. `out`, `[m, outputs]`, has one
/// of those floating-point dtypes or the mode's integer one. `scratch` is a uint8 vector, aligned
/// to 16.
///
/// That takes two kernels, and one more if `x` is not int8 in rows aligned to 16 bytes. The call
/// allocates nothing and does not wait for `stream`.
void feed_forward(const TensorView& x, const FeedForwardLayer& layer, const MutableTensorView& out,
                  const MutableTensorView& scratch, Stream stream = nullptr);

/// A byte for each token and intermediate column, of which there are a multiple of 16. If `x` has
/// to be converted and `out` cannot hold it meanwhile, that takes scratch too.
int64_t feed_forward_scratch_bytes(const TensorView& x, const FeedForwardLayer& layer,
                                   const MutableTensorView& out);

/// Gives memory on the layer's device, aligned to 16. The deleter may run while the stream still
/// has work on that memory, as `cudaFreeAsync` and `cudaFree` allow.
using Allocator = std::function<std::shared_ptr<void>(int64_t bytes, Stream stream)>;

/// A layer before quantizing. All have the dtype of the calibration data, but `b2` may have any.
struct FloatFeedForward {
  TensorView w1;
  std::optional<TensorView> b1{};
  TensorView w2;
  std::optional<TensorView> b2{};
  Activation activation = Activation::kGelu;
};

/// Finds the ranges for `layer`, whose weights were quantized from `source`, on `x`, `[m, hidden]`.
/// Waits for `stream`.
///
/// They are the largest magnitudes there. With `clip` they are narrower where that takes 40% off
/// the mean over the tokens of the relative squared error, as it does when a few tokens have
/// outliers.
FeedForwardRanges calibrate(const FeedForwardLayer& layer, const FloatFeedForward& source,
                            const TensorView& x, bool clip, const Allocator& allocator,
                            Stream stream = nullptr);

struct FromFloatOptions {
  int mode = 1;
  bool sparse = false;  ///< Prunes by magnitude.
  bool clip = true;     ///< As for `calibrate`.
};

struct ScratchOptions {
  int64_t max_tokens = 0;  ///< If not 0, a call with more is refused.

  /// Whether scratch stays allocated between calls, for `max_tokens` if that is set. It then serves
  /// one stream at a time. Without a limit it is replaced as it grows, which a CUDA graph would
  /// miss.
  bool keep = false;
};

/// A layer that gets its own scratch. A copy has the same weights, but no scratch yet.
class Int8FeedForward {
 public:
  /// The weights and biases stay the caller's.
  Int8FeedForward(const FeedForwardLayer& layer, Allocator allocator, ScratchOptions options = {});

  /// Quantizes the weights, into memory from `allocator`, and calibrates. The biases stay the
  /// caller's. Waits for `stream`.
  static Int8FeedForward from_float(const FloatFeedForward& layer, const TensorView& calibration,
                                    FromFloatOptions how, Allocator allocator,
                                    ScratchOptions options = {}, Stream stream = nullptr);

  /// As `feed_forward`.
  void operator()(const TensorView& x, const MutableTensorView& out, Stream stream = nullptr);

  const FeedForwardLayer& layer() const { return layer_; }
  int64_t scratch_bytes() const { return scratch_.bytes; }  ///< That it holds now.

 private:
  struct Scratch {
    Scratch() = default;
    Scratch(const Scratch& /*other*/) {}
    Scratch& operator=(const Scratch& other) {
      if (this != &other) release();
      return *this;
    }
    ~Scratch() = default;

    void release() {
      memory.reset();
      bytes = 0;
    }

    std::shared_ptr<void> memory;
    int64_t bytes = 0;
  };

  FeedForwardLayer layer_;
  Allocator allocator_;
  ScratchOptions options_;
  std::vector<std::shared_ptr<void>> weights_;
  Scratch scratch_;
};

}  // namespace nybble
