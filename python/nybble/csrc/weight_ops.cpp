// torch.ops.nybble: making and reading packed weights, and facts about the build.
#include <string>
#include <utility>

#include "convert.h"

namespace nybble::ops {
namespace {

int64_t packed_bytes_op(const SpecFields& spec) { return packed_bytes(to_spec(spec)); }

// g_idx crosses as a list. It is read once, when a weight is made.
using Integers = std::vector<int64_t>;

std::vector<int32_t> to_g_idx(const Integers& values) {
  std::vector<int32_t> g_idx(values.size());
  for (size_t col = 0; col < values.size(); ++col) {
    if (!std::in_range<int32_t>(values[col]))
      fail("g_idx[", col, "] is ", values[col], ", which is no group");
    g_idx[col] = static_cast<int32_t>(values[col]);
  }
  return g_idx;
}

// The new group size and sorted k.
Integers reordered_op(const SpecFields& fields, const Integers& g_idx) {
  const WeightSpec spec = reordered(to_spec(fields), to_g_idx(g_idx));
  return {spec.group_size, spec.sorted_k};
}

Integers group_index_op(const Tensor& packed, const SpecFields& spec) {
  const Weight weight = to_weight(packed, spec);
  const std::vector<int32_t> g_idx = group_index(weight, current_stream(weight.device));
  return {g_idx.begin(), g_idx.end()};
}

void pack_op(const Tensor& codes, const Tensor& scales, const std::optional<Tensor>& zeros,
             const Integers& g_idx, const SpecFields& spec, const Tensor& packed) {
  const MutableTensorView storage = to_view("packed", packed);
  pack(to_spec(spec),
       {to_view("codes", codes), to_view("scales", aligned(scales)), to_view("zeros", zeros),
        to_g_idx(g_idx)},
       storage, current_stream(storage.device));
}

void quantize_op(const Tensor& values, const SpecFields& spec, bool per_tensor,
                 const Tensor& packed) {
  const Tensor source = aligned(values);
  const TensorView weight = to_view("weight", source);
  (per_tensor ? quantize_per_tensor : quantize)(to_spec(spec), weight, to_view("packed", packed),
                                                current_stream(weight.device));
}

void unpack_op(const Tensor& packed, const SpecFields& spec, const Tensor& codes,
               const Tensor& scales, const Tensor& zeros) {
  const Weight weight = to_weight(packed, spec);
  unpack(weight, to_view("codes", codes), to_view("scales", scales), to_view("zeros", zeros),
         current_stream(weight.device));
}

void dequantize_op(const Tensor& packed, const SpecFields& spec, const Tensor& out) {
  const Weight weight = to_weight(packed, spec);
  dequantize(weight, to_view("the result", out), current_stream(weight.device));
}

std::string backend_op(int64_t cuda_index) {
  std::ostringstream name;
  name << backend_for(Device{static_cast<int>(cuda_index)});
  return name.str();
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(nybble, library) {
  library.def("packed_bytes(int[] spec) -> int");
  library.def(
      "pack(Tensor codes, Tensor scales, Tensor? zeros, int[] g_idx, int[] spec, Tensor(a!) "
      "packed) -> ()");
  library.def("quantize(Tensor weight, int[] spec, bool per_tensor, Tensor(a!) packed) -> ()");
  library.def(
      "unpack(Tensor packed, int[] spec, Tensor(a!) codes, Tensor(b!) scales, Tensor(c!) zeros) -> "
      "()");
  library.def("dequantize(Tensor packed, int[] spec, Tensor(a!) out) -> ()");
  library.def("reordered(int[] spec, int[] g_idx) -> int[]");
  library.def("group_index(Tensor packed, int[] spec) -> int[]");
  library.def("backend(int cuda_index) -> str");
  library.def("built_with_cuda() -> bool");
}

STABLE_TORCH_LIBRARY_IMPL(nybble, CompositeExplicitAutograd, library) {
  library.impl("packed_bytes", TORCH_BOX(&packed_bytes_op));
  library.impl("pack", TORCH_BOX(&pack_op));
  library.impl("quantize", TORCH_BOX(&quantize_op));
  library.impl("unpack", TORCH_BOX(&unpack_op));
  library.impl("dequantize", TORCH_BOX(&dequantize_op));
  library.impl("reordered", TORCH_BOX(&reordered_op));
  library.impl("group_index", TORCH_BOX(&group_index_op));
  library.impl("backend", TORCH_BOX(&backend_op));
  library.impl("built_with_cuda", TORCH_BOX(&built_with_cuda));
}

}  // namespace nybble::ops
