#include "nybble/weight.h"

#include <limits>

#include "formats/packing.h"
#include "formats/validate.h"
#include "runtime/for_each.h"

namespace nybble {
namespace {

constexpr float kMaxFloat = std::numeric_limits<float>::max();

// The largest weight whose group's scale, and whose own dequantized value, `dtype` still holds.
constexpr float max_weight(DType dtype) { return dtype == DType::kFloat16 ? 65504.0F : 1e38F; }

void check_range(const Checker& check, const char* name, const TensorView& matrix, float limit,
                 const std::string& allowed, Stream stream) {
  const int64_t cols = matrix.shape[1];
  const auto found =
      find_first(matrix.device, stream, matrix.shape[0] * cols, OutOfRange{matrix, limit});
  if (found) {
    check.fail(name, "[", found->index / cols, ", ", found->index % cols, "] is ", found->value,
               ", but must be ", allowed);
  }
}

// Checks the storage of a weight about to be made, and returns that weight.
Weight weight_in(const Checker& check, const WeightSpec& spec, const MutableTensorView& storage) {
  const Weight weight{spec, storage.data, storage.device};
  validate(check, weight);
  check.tensor("storage", storage, {packed_bytes(spec)}, {DType::kUInt8}, storage.device);
  check.contiguous_rows("storage", storage);
  return weight;
}

template <class Source>
void write_packed(const WeightSpec& spec, const Source& source, const MutableTensorView& storage,
                  Stream stream) {
  const Pack<Source> pack{{spec}, source, static_cast<uint8_t*>(storage.data)};
  for_each(storage.device, stream, pack.pieces.count(), pack);
  synchronize(storage.device, stream);
}

}  // namespace

void validate(const Checker& check, const WeightSpec& spec) {
  check.that(std::min(spec.n, spec.k) >= 1 && std::max(spec.n, spec.k) <= WeightSpec::kMaxExtent,
             "the weight has shape [", spec.n, ", ", spec.k, "], but each side must be from 1 to ",
             WeightSpec::kMaxExtent);
  check.that(spec.bits == 4 || spec.bits == 8, "bits is ", spec.bits, ", but must be 4 or 8");
  const int group = spec.group_size;
  check.that(group == 32 || group == 64 || group == 128 || group == WeightSpec::kPerChannel,
             "group_size is ", group, ", but must be 32, 64, 128 or per channel");
  check.that(spec.dtype == DType::kFloat16 || spec.dtype == DType::kBFloat16,
             "the dtype of the scales is ", spec.dtype, ", but must be float16 or bfloat16");
}

void validate(const Checker& check, const Weight& weight) {
  validate(check, weight.spec);
  check.that(
      weight.data != nullptr && reinterpret_cast<uintptr_t>(weight.data) % Weight::kAlignment == 0,
      "the packed weight is at ", weight.data, ", but must be at a multiple of ",
      Weight::kAlignment, " other than 0");
  require_backend(check.op(), weight.device);
}

int64_t packed_bytes(const WeightSpec& spec) {
  validate(Checker("packed_bytes"), spec);
  return Layout::of(spec).total_bytes();
}

Weight pack(const WeightSpec& spec, const TensorView& codes, const TensorView& scales,
            const std::optional<TensorView>& zeros, const MutableTensorView& storage,
            Stream stream) {
  const Checker check("pack");
  const Weight weight = weight_in(check, spec, storage);
  check.tensor("codes", codes, {spec.n, spec.k}, {DType::kUInt8}, weight.device);
  check.tensor("scales", scales, {spec.n, spec.groups()}, {spec.dtype}, weight.device);
  check.that(zeros.has_value() == spec.has_zeros, "zeros is ", zeros ? "given" : "missing",
             ", but has_zeros is ", spec.has_zeros ? "true" : "false");
  if (zeros) check.tensor("zeros", *zeros, {spec.n, spec.groups()}, {DType::kUInt8}, weight.device);

  check_range(check, "scales", scales, kMaxFloat, "finite", stream);
  if (spec.bits == 4) {
    const std::string allowed = "from 0 to 15 with 4 bits";
    check_range(check, "codes", codes, 15, allowed, stream);
    if (zeros) check_range(check, "zeros", *zeros, 15, allowed, stream);
  }
  write_packed(spec, GivenCodes{codes, scales, zeros.value_or(TensorView{})}, storage, stream);
  return weight;
}

Weight quantize(const WeightSpec& spec, const TensorView& weight, const MutableTensorView& storage,
                Stream stream) {
  const Checker check("quantize");
  const Weight packed = weight_in(check, spec, storage);
  check.tensor("weight", weight, {spec.n, spec.k},
               {DType::kFloat32, DType::kFloat16, DType::kBFloat16}, packed.device);
  const float limit = max_weight(spec.dtype);
  check_range(check, "weight", weight, limit,
              concat("finite, and at most ", limit, " in magnitude for ", spec.dtype), stream);
  write_packed(spec, RoundedValues{weight}, storage, stream);
  return packed;
}

void unpack(const Weight& weight, const MutableTensorView& codes, const MutableTensorView& scales,
            const std::optional<MutableTensorView>& zeros, Stream stream) {
  const Checker check("unpack");
  validate(check, weight);
  const WeightSpec& spec = weight.spec;
  const auto check_output = [&](const char* name, const TensorView& out, int64_t cols, DType type) {
    check.tensor(name, out, {spec.n, cols}, {type}, weight.device);
    check.writable(name, out);
  };
  check_output("codes", codes, spec.k, DType::kUInt8);
  check_output("scales", scales, spec.groups(), spec.dtype);
  if (zeros) check_output("zeros", *zeros, spec.groups(), DType::kUInt8);

  const Unpack read{.pieces = {spec},
                    .packed = static_cast<const uint8_t*>(weight.data),
                    .codes = codes,
                    .scales = scales,
                    .zeros = zeros.value_or(MutableTensorView{})};
  for_each(weight.device, stream, read.pieces.count(), read);
}

void dequantize(const Weight& weight, const MutableTensorView& out, Stream stream) {
  const Checker check("dequantize");
  validate(check, weight);
  check.tensor("out", out, {weight.spec.n, weight.spec.k},
               {DType::kFloat32, DType::kFloat16, DType::kBFloat16}, weight.device);
  check.writable("out", out);

  const Unpack read{
      .pieces = {weight.spec}, .packed = static_cast<const uint8_t*>(weight.data), .values = out};
  for_each(weight.device, stream, read.pieces.count(), read);
}

}  // namespace nybble
