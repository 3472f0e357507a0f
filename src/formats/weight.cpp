#include "nybble/weight.h"

#include <algorithm>
#include <numeric>

#include "formats/column_order.h"
#include "formats/scans.h"
#include "formats/validate.h"
#include "runtime/for_each.h"

namespace nybble {
namespace {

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

void check_magnitudes(const Checker& check, const char* name, const TensorView& matrix,
                      Stream stream) {
  constexpr float kLimit = WeightSpec::kMaxValue;
  check_range(check, name, matrix, kLimit, concat("finite, and at most ", kLimit, " in magnitude"),
              stream);
}

// Checks the storage of a weight about to be made, and returns that weight.
Weight weight_in(const Checker& check, const WeightSpec& spec, const MutableTensorView& storage) {
  const Weight weight{spec, storage.data, storage.device};
  validate(check, weight);
  check.rows("storage", storage, {packed_bytes(spec)}, {DType::kUInt8}, storage.device);
  return weight;
}

template <class Source>
void write_packed(const WeightSpec& spec, const Source& source, const MutableTensorView& storage,
                  Stream stream) {
  const Pack<Source> pack{
      {spec, column_map(spec, storage.data)}, source, static_cast<uint8_t*>(storage.data)};
  for_each(storage.device, stream, pack.pieces.count(), pack);
  synchronize(storage.device, stream);
}

void check_g_idx(const Checker& check, std::span<const int32_t> g_idx, int64_t k, int64_t groups) {
  check.that(std::ssize(g_idx) == k, "g_idx has ", g_idx.size(), " entries, but must have ", k);
  for (size_t col = 0; col < g_idx.size(); ++col) {
    check.that(g_idx[col] >= 0 && g_idx[col] < groups, "g_idx[", col, "] is ", g_idx[col],
               ", but must be from 0 to ", groups - 1);
  }
}

int32_t plain_group(const WeightSpec& spec, int64_t col) {
  return static_cast<int32_t>(spec.group_size == WeightSpec::kPerChannel ? 0
                                                                         : col / spec.group_size);
}

bool is_in_order(const WeightSpec& spec, std::span<const int32_t> g_idx) {
  int64_t col = 0;
  return std::ranges::all_of(g_idx,
                             [&](int32_t group) { return group == plain_group(spec, col++); });
}

void check_pattern(const Checker& check, const TensorView& codes, Stream stream) {
  const BrokenPattern search{codes};
  const int64_t fours = search.row_fours();
  if (const auto found = find_first(codes.device, stream, codes.shape[0] * fours, search)) {
    const int64_t col = found->index % fours * 4;
    check.fail("the weight breaks the 2:4 pattern: row ", found->index / fours, " has ",
               found->value, " values that are not zero in columns ", col, " to ", col + 3,
               ", but a sparse weight must have at most 2");
  }
}

void check_scheme(const Checker& check, const WeightSpec& spec) {
  check.choice("inputs", spec.inputs, Inputs::kE4M3);
  const Scheme scheme = scheme_of(spec);
  check.that(!spec.sparse || scheme == Scheme::kSparse, "sparse is set, but only w8a8 takes it");
  check.that(spec.inputs != Inputs::kInt8 || spec.packed_k() <= WeightSpec::kMaxInt8K,
             "the weight has ", spec.packed_k(),
             " columns, but with int8 activations must have at most ", WeightSpec::kMaxInt8K);
  const bool is_half = spec.dtype == DType::kFloat16 || spec.dtype == DType::kBFloat16;
  if (!is_in_cores(scheme)) {
    return check.that(is_half, "the dtype of the scales is ", spec.dtype,
                      ", but must be float16 or bfloat16");
  }
  const char* name = scheme == Scheme::kFp8 ? "fp8" : "w8a8";
  check.that(is_half || spec.dtype == DType::kFloat32, "the dtype of the scales is ", spec.dtype,
             ", but must be float16, bfloat16 or float32");
  check.that(spec.bits == 8, "bits is ", spec.bits, ", but ", name, " must have 8");
  check.that(spec.group_size == WeightSpec::kPerChannel, "group_size is ", spec.group_size,
             ", but ", name, " must be per channel");
  check.that(!spec.has_zeros, "the weight has zero points, but ", name, " must be symmetric");
}

Weight round_and_pack(const WeightSpec& spec, const TensorView& weight, bool per_tensor,
                      const MutableTensorView& storage, Stream stream) {
  const Checker check("quantize");
  const Weight packed = weight_in(check, spec, storage);
  check.tensor("weight", weight, {spec.n, spec.k},
               {DType::kFloat32, DType::kFloat16, DType::kBFloat16}, packed.device);
  check.that(spec.sorted_k == 0, "the spec is reordered, but only pack takes g_idx");
  check.that(!per_tensor || (!spec.has_zeros && spec.group_size == WeightSpec::kPerChannel),
             "a weight with one scale must be symmetric and have no groups");
  check_magnitudes(check, "weight", weight, stream);
  const float range = per_tensor ? largest_magnitude(weight, stream) : 0;
  write_packed(spec, RoundedValues{weight, range}, storage, stream);
  return packed;
}

}  // namespace

float largest_magnitude(const TensorView& matrix, Stream stream) {
  const Magnitudes magnitudes{matrix};
  return find_max(matrix.device, stream, matrix.shape[0] * magnitudes.row_runs(), magnitudes);
}

void validate(const Checker& check, const WeightSpec& spec) {
  check.that(std::min(spec.n, spec.k) >= 1 && std::max(spec.n, spec.k) <= WeightSpec::kMaxExtent,
             "the weight has shape [", spec.n, ", ", spec.k, "], but each side must be from 1 to ",
             WeightSpec::kMaxExtent);
  check.that(spec.bits == 4 || spec.bits == 8, "bits is ", spec.bits, ", but must be 4 or 8");
  const int group = spec.group_size;
  check.that(group == 32 || group == 64 || group == 128 || group == WeightSpec::kPerChannel,
             "group_size is ", group, ", but must be 32, 64, 128 or per channel");
  check_scheme(check, spec);
  check.that(!spec.paired || spec.n % 2 == 0, "the weight has ", spec.n,
             " rows, but pairing needs an even number");
  check.that(
      spec.sorted_k == 0 || (spec.sorted_k >= spec.k && spec.sorted_k <= WeightSpec::kMaxExtent &&
                             group > 0 && spec.sorted_k % group == 0),
      "g_idx gives ", spec.sorted_k, " columns in whole groups, but must give from k to ",
      WeightSpec::kMaxExtent);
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
  const int64_t table_entries = spec.sorted_k > 0 ? spec.sorted_k + spec.groups() : 0;
  return Layout::of(spec).total_bytes() + 4 * table_entries;
}

WeightSpec reordered(WeightSpec spec, std::span<const int32_t> g_idx) {
  const Checker check("reordered");
  spec.sorted_k = 0;
  validate(check, spec);
  const bool per_channel = spec.group_size == WeightSpec::kPerChannel;
  check_g_idx(check, g_idx, spec.k, per_channel ? 1 : WeightSpec::kMaxExtent);
  if (is_in_order(spec, g_idx)) return spec;

  WeightSpec best = spec;
  for (; spec.group_size >= kSpanCols; spec.group_size /= 2) {
    spec.sorted_k = count_sorted_columns(g_idx, spec.group_size);
    // A smaller group is slower to decode, so it has to save a tenth of the columns.
    if (best.sorted_k == 0 || spec.sorted_k < best.sorted_k - best.sorted_k / 10) best = spec;
  }
  validate(check, best);
  return best;
}

Weight pack(const WeightSpec& spec, const Codes& source, const MutableTensorView& storage,
            Stream stream) {
  const Checker check("pack");
  const auto& [codes, scales, zeros, g_idx] = source;
  const Weight weight = weight_in(check, spec, storage);
  const bool sorted = spec.sorted_k > 0;
  const int64_t groups = !g_idx.empty() && scales.rank == 2 ? scales.shape[1] : spec.groups();
  const DType own = spec.inputs == Inputs::kE4M3 ? DType::kFloat8E4M3 : DType::kInt8;
  is_in_cores(scheme_of(spec))
      ? check.tensor("codes", codes, {spec.n, spec.k}, {own, DType::kUInt8}, weight.device)
      : check.tensor("codes", codes, {spec.n, spec.k}, {DType::kUInt8}, weight.device);
  check.tensor("scales", scales, {spec.n, groups}, {spec.dtype}, weight.device);
  check.that(zeros.has_value() == spec.has_zeros, "zeros is ", zeros ? "given" : "missing",
             ", but has_zeros is ", spec.has_zeros ? "true" : "false");
  if (zeros) check.tensor("zeros", *zeros, {spec.n, groups}, {DType::kUInt8}, weight.device);
  if (sorted || !g_idx.empty()) {
    check_g_idx(check, g_idx, spec.k, groups);
    check.that(sorted ? count_sorted_columns(g_idx, spec.group_size) == spec.sorted_k
                      : is_in_order(spec, g_idx),
               "the spec does not suit g_idx: it must come from `reordered`");
  }

  check_magnitudes(check, "scales", scales, stream);
  if (spec.bits == 4) {
    const std::string allowed = "from 0 to 15 with 4 bits";
    check_range(check, "codes", codes, 15, allowed, stream);
    if (zeros) check_range(check, "zeros", *zeros, 15, allowed, stream);
  }
  if (spec.inputs == Inputs::kE4M3) {
    TensorView values = codes;
    values.dtype = own;
    check_range(check, "codes", values, E4M3::kMax, "finite", stream);
  }
  if (spec.sparse) check_pattern(check, codes, stream);
  if (sorted) {
    const std::vector<int32_t> tables = sort_columns(g_idx, spec.group_size);
    copy_bytes(weight.device, stream, const_cast<int32_t*>(column_map(spec, storage.data)),
               tables.data(), 4 * tables.size());
  }
  write_packed(spec, GivenCodes{codes, scales, zeros.value_or(TensorView{})}, storage, stream);
  return weight;
}

Weight quantize(const WeightSpec& spec, const TensorView& weight, const MutableTensorView& storage,
                Stream stream) {
  return round_and_pack(spec, weight, false, storage, stream);
}

Weight quantize_per_tensor(const WeightSpec& spec, const TensorView& weight,
                           const MutableTensorView& storage, Stream stream) {
  return round_and_pack(spec, weight, true, storage, stream);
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

  const Unpack read{.pieces = {spec, column_map(spec, weight.data)},
                    .packed = static_cast<const uint8_t*>(weight.data),
                    .codes = codes,
                    .scales = scales,
                    .zeros = zeros.value_or(MutableTensorView{})};
  for_each(weight.device, stream, read.pieces.count(), read);
}

std::vector<int32_t> group_index(const Weight& weight, Stream stream) {
  validate(Checker("group_index"), weight);
  const WeightSpec& spec = weight.spec;
  std::vector<int32_t> columns(spec.packed_k());
  if (spec.sorted_k > 0) {
    copy_bytes(weight.device, stream, columns.data(), column_map(spec, weight.data),
               4 * columns.size());
  } else {
    std::iota(columns.begin(), columns.end(), 0);
  }
  std::vector<int32_t> g_idx(spec.k);
  for (int64_t col = 0; col < spec.packed_k(); ++col) {
    if (columns[col] >= 0) g_idx.at(columns[col]) = plain_group(spec, col);
  }
  return g_idx;
}

void dequantize(const Weight& weight, const MutableTensorView& out, Stream stream) {
  const Checker check("dequantize");
  validate(check, weight);
  check.tensor("out", out, {weight.spec.n, weight.spec.k},
               {DType::kFloat32, DType::kFloat16, DType::kBFloat16}, weight.device);
  check.writable("out", out);

  const Unpack read{.pieces = {weight.spec, column_map(weight.spec, weight.data)},
                    .packed = static_cast<const uint8_t*>(weight.data),
                    .values = out};
  for_each(weight.device, stream, read.pieces.count(), read);
}

}  // namespace nybble
