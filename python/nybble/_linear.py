"""The matrix product."""

from collections.abc import Sequence
from functools import lru_cache

import torch

from nybble._arguments import check_choice, check_tensor
from nybble._native import ops
from nybble._weight import Weight

# In the order of the C++ enums.
_ACTIVATIONS = (None, "relu", "silu", "gelu", "gelu_tanh")
_GATES = (None, "interleaved", "halves")
_RESIDUAL_OPS = ("add", "multiply")

_linear = ops.linear.default
_fused_linear = ops.fused_linear.default
_linear_into = ops.linear_into.default
_PLAIN = (None, None, "add", False, None, None)


def linear(
    x: torch.Tensor,
    w: Weight | torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    residual: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    *,
    gate: str | None = None,
    residual_op: str = "add",
    final_relu: bool = False,
    clamp: float | None = None,
    plan: int | None = None,
    max_sms: int | None = None,
) -> torch.Tensor:
    """`activation(x @ w.T + bias) + residual` for `x` of shape `[..., k]`, rounded once.

    All tensors have the weight's dtype and device. docs/api.md has the details.

    Args:
        w: a `Weight`, or an `[n, k]` tensor in float16, bfloat16 or float32 with any strides.
        bias: `[n]`, or `[..., n]` with a row for each token.
        activation: "relu", "silu", "gelu" (the erf form) or "gelu_tanh".
        residual: shaped like the result. It may be `out`, which then accumulates.
        out: where to write. It may be a view with any row stride.
        gate: "interleaved" or "halves" gives `activation(gate) * up`, with `n / 2` columns.
        residual_op: "add" or "multiply".
        final_relu: applies a ReLU after the residual.
        clamp: bounds the result's magnitude.
        plan: an index into `linear_plans`.
        max_sms: the most SMs to occupy.
    """
    data, spec = _operand(w)
    choices = (activation, gate, residual_op, final_relu, plan, max_sms)
    try:
        if out is not None:
            _linear_into(x, data, spec, bias, residual, _encode(*choices), clamp, out)
        elif choices == _PLAIN and residual is None and clamp is None:
            out = _linear(x, data, spec, bias)
        else:
            out = _fused_linear(x, data, spec, bias, residual, _encode(*choices), clamp)
    except (RuntimeError, ValueError):
        # Checked only now, to keep the cost off calls that succeed.
        for name, value in {"bias": bias, "residual": residual, "out": out}.items():
            if value is not None:
                check_tensor(name, value)
        check_tensor("x", x)
        check_tensor("w", data)
        raise
    return out


def linear_plans(m: int, w: Weight | torch.Tensor, max_sms: int | None = None) -> list[str]:
    """Describes the plans that `linear` has for `m` tokens, its own choice first."""
    return str(ops.linear_plans(m, *_operand(w), max_sms or 0)).splitlines()


def _operand(w: object) -> tuple[torch.Tensor, Sequence[int]]:
    if isinstance(w, Weight):
        return w._packed, w._fields
    if isinstance(w, torch.Tensor):
        return w, ()
    raise TypeError(f"w is a {type(w).__name__}, but must be a nybble.Weight or a torch.Tensor")


@lru_cache(maxsize=256)
def _encode(
    activation: str | None,
    gate: str | None,
    residual_op: str,
    final_relu: bool,
    plan: int | None,
    max_sms: int | None,
) -> tuple[int, ...]:
    check_choice("activation", activation, _ACTIVATIONS)
    check_choice("gate", gate, _GATES)
    check_choice("residual_op", residual_op, _RESIDUAL_OPS)
    return (
        _ACTIVATIONS.index(activation),
        _GATES.index(gate),
        _RESIDUAL_OPS.index(residual_op),
        int(final_relu),
        -1 if plan is None else plan,
        max_sms or 0,
    )
