// torch.ops.nybble.attention, its support query, and merge_attention.
#include <torch/csrc/stable/ops.h>

#include "convert.h"

namespace nybble::ops {
namespace {

using Tensors = std::vector<Tensor>;
using Integers = std::vector<int64_t>;
using Numbers = std::vector<double>;

// Each argument costs host time, so the optional tensors cross in lists. _attention.py gives their
// order, and a bit for each one says whether it is there.
class Arguments {
 public:
  Arguments(const Tensors& inputs, const Tensors& results, const Integers& integers,
            const Numbers& numbers)
      : present_(integers.at(0)) {
    AttentionBatch& batch = options.batch;
    AttentionMask& mask = options.mask;
    mask.causal = integers.at(1) != 0;
    mask.window = integers.at(2);
    mask.chunk = integers.at(3);
    batch.max_q_len = integers.at(4);
    options.batch_invariant = integers.at(7) != 0;

    Reader input{inputs, present_};
    q = operand("attention: q", input);
    k = operand("attention: k", input);
    v = operand("attention: v", input);
    batch.kv_lens = input.view("attention: kv_lens");
    batch.page_table = input.view("attention: page_table");
    batch.v_page_table = input.view("attention: v_page_table");
    batch.q_starts = input.view("attention: q_starts");
    batch.kv_starts = input.view("attention: kv_starts");
    mask.tree = input.view("attention: tree_mask");
    mask.tree_offsets = input.view("attention: tree_offsets");
    options.sinks = input.view("attention: sinks");

    size_t number = 0;
    const auto scale = [&](const char* name) {
      return Scale{static_cast<float>(numbers.at(number++)), input.view(name)};
    };
    const Scale score_scale = scale("attention: scale");
    if (integers.at(6) != 0) options.scale = score_scale;
    options.q_scale = scale("attention: q_scale");
    options.k_scale = scale("attention: k_scale");
    options.v_scale = scale("attention: v_scale");
    options.out_scale = scale("attention: out_scale");
    const Scale global_scale = scale("attention: global_scale");
    options.softcap = static_cast<float>(numbers.at(number));

    Reader result{results, present_};
    out = result.view("attention: out").value();
    options.lse = result.view("attention: lse");
    options.stats = result.view("attention: stats");
    if (const auto scales = result.view("attention: block_scales"))
      options.nvfp4 = Nvfp4Output{*scales, integers.at(5), global_scale};
  }

  TensorView q;
  TensorView k;
  TensorView v;
  MutableTensorView out;
  AttentionOptions options;

 private:
  struct Reader {
    const Tensors& tensors;
    int64_t& present;
    size_t index = 0;

    const Tensor* next() {
      const bool is_there = present % 2 != 0;
      present /= 2;
      return is_there ? &tensors.at(index++) : nullptr;
    }

    std::optional<MutableTensorView> view(const char* name) {
      const Tensor* tensor = next();
      return tensor != nullptr ? std::optional(to_view(name, *tensor)) : std::nullopt;
    }
  };

  TensorView operand(const char* name, Reader& reader) {
    const Tensor* tensor = reader.next();
    if (tensor == nullptr) fail(name, " is None, but must be a tensor");
    return to_view(name, owners_.emplace_back(with_aligned_heads(*tensor)));
  }

  int64_t present_;
  Tensors owners_;
};

void attention_op(const Tensors& inputs, const Tensors& results, const Integers& integers,
                  const Numbers& numbers) {
  Arguments call(inputs, results, integers, numbers);
  const auto workspace = allocate_workspace(attention_workspace_bytes(call.v), call.v.device);
  if (call.v.device == call.q.device)
    call.options.workspace = to_view("attention: workspace", workspace);
  attention(call.q, call.k, call.v, call.out, call.options, current_stream(call.q.device));
}

std::string why_unsupported_op(const Tensors& inputs, const Tensors& results,
                               const Integers& integers, const Numbers& numbers) {
  try {
    const Arguments call(inputs, results, integers, numbers);
    return why_attention_is_unsupported(call.q, call.k, call.v, call.out, call.options);
  } catch (const InvalidArgument& error) {
    return error.what();
  }
}

void merge_attention_op(const Tensor& parts, const Tensor& lses, const Tensor& out,
                        const Tensor& lse) {
  const TensorView view = to_view("merge_attention: parts", parts);
  merge_attention(view, to_view("merge_attention: lses", lses),
                  to_view("merge_attention: out", out), to_view("merge_attention: lse", lse),
                  current_stream(view.device));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(nybble, library) {
  library.def(
      "attention(Tensor[] inputs, Tensor(a!)[] results, int[] integers, float[] numbers) -> ()");
  library.def(
      "why_attention_is_unsupported(Tensor[] inputs, Tensor[] results, int[] integers, float[] "
      "numbers) -> str");
  library.def("merge_attention(Tensor parts, Tensor lses, Tensor(a!) out, Tensor(b!) lse) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(nybble, CompositeExplicitAutograd, library) {
  library.impl("attention", TORCH_BOX(&attention_op));
  library.impl("why_attention_is_unsupported", TORCH_BOX(&why_unsupported_op));
  library.impl("merge_attention", TORCH_BOX(&merge_attention_op));
}

}  // namespace nybble::ops
