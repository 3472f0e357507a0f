// `merge_attention`, on either kind of device.
#pragma once

#include "attention/output.h"

namespace nybble::attn {

/// Merges four columns of one head of one token.
struct MergeResults {
  Heads parts;  ///< Its outer dimension counts the parts.
  Heads lses;
  DType dtype = DType::kFloat32;
  int count = 0;
  int heads = 0;
  int row_quads = 0;
  Output output;

  NYBBLE_HD void operator()(int64_t index) const {
    const auto row = static_cast<int>(index / row_quads);
    const int col = 4 * static_cast<int>(index % row_quads);
    const Query query{0, row / heads, row % heads};
    Partial all;
    for (int i = 0; i < count; ++i) {
      const float lse = *reinterpret_cast<const float*>(lses.at(i, query.token, query.head));
      if (lse == -INFINITY) continue;  // Without keys, its values may be anything.
      Partial part{{lse, 1}};
      for (int j = 0; j < 4; ++j)
        part.values[j] = load_as_float(parts.at(i, query.token, query.head), dtype, col + j);
      all = Partial::sum<2>({all, part});
    }
    output.finish(query, col, all, [](int /*col*/, float top) { return top; });
  }
};

}  // namespace nybble::attn
