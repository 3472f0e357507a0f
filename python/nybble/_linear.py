"""The matrix product."""

import torch

from nybble._arguments import check_tensor
from nybble._native import ops
from nybble._weight import Weight

_linear = ops.linear.default
_linear_into = ops.linear_into.default


def linear(
    x: torch.Tensor,
    w: Weight,
    bias: torch.Tensor | None = None,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`x @ w.T + bias` for `x` of shape `[..., k]`, summed in float32 and rounded once.

    All tensors have the weight's dtype and device. `out` may be a view with any row stride.
    """
    if not isinstance(w, Weight):
        raise TypeError(f"w is a {type(w).__name__}, but must be a nybble.Weight")
    try:
        if out is None:
            out = _linear(x, w._packed, w._fields, bias)
        else:
            _linear_into(x, w._packed, w._fields, bias, out)
    except (RuntimeError, ValueError):
        # Checked only now, to keep the cost off calls that succeed.
        for name, value in {"bias": bias, "out": out}.items():
            if value is not None:
                check_tensor(name, value)
        check_tensor("x", x)
        raise
    return out
