// A validated call of `linear`, in the form that planners and kernels take.
#pragma once

#include <cstdint>

#include "formats/layout.h"
#include "gemm/epilogue.h"
#include "nybble/linear.h"

namespace nybble::gemm {

struct Problem {
  int64_t m = 0;
  int k = 0;
  DType dtype = DType::kBFloat16;
  const void* x = nullptr;
  int64_t x_stride = 0;
  const uint8_t* weight = nullptr;
  Layout layout;
  Epilogue epilogue;

  /// The same problem for some of the tokens.
  Problem rows(int64_t first, int64_t count) const {
    Problem part = *this;
    part.m = count;
    part.x = static_cast<const uint16_t*>(x) + first * x_stride;
    part.epilogue.out = epilogue.row<uint16_t>(first);
    return part;
  }
};

/// Checks the arguments of `linear`.
Problem make_problem(const TensorView& x, const Weight& weight, const MutableTensorView& out,
                     const LinearOptions& options);

}  // namespace nybble::gemm
