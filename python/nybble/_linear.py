"""The matrix product."""

from collections.abc import Sequence
from functools import lru_cache

import torch

from nybble._arguments import (
    check_choice,
    check_number,
    check_optional_tensors,
    check_out,
    check_tensor,
)
from nybble._native import ops
from nybble._schemes import FLOAT_DTYPES
from nybble._weight import Weight

# In the order of the C++ enums.
ACTIVATIONS = (None, "relu", "silu", "gelu", "gelu_tanh")
_GATES = (None, "interleaved", "halves")
_RESIDUAL_OPS = ("add", "multiply")
_OUT_DTYPES = (*FLOAT_DTYPES, torch.int8, torch.int32)

_linear = ops.linear.default
_fused_linear = ops.fused_linear.default
_linear_into = ops.linear_into.default
_PLAIN = (None, None, "add", False, None, None, False)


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
    x_scale: float | torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out_scale: float | None = None,
    norm: torch.Tensor | None = None,
    epsilon: float = 1e-6,
    batch_invariant: bool = False,
) -> torch.Tensor:
    """`activation(x @ w.T + bias) + residual` for `x` of shape `[..., k]`, rounded once.

    All tensors have the weight's device and, unless it is for 8-bit activations, its dtype.
    docs/api.md and docs/int8.md have the details.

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
        x_scale: what a 1 in int8 or e4m3 `x` is worth, for all tokens or for each. Other `x` is
            quantized with it, or by default as `quantize_activations` does.
        out_dtype: with 8-bit activations, any float dtype, int8, or int32 for the exact sums.
        out_scale: what a 1 in an int8 result is worth.
        norm: `[k]`. Puts `rms_norm(x, norm, epsilon)` in place of `x`.
        batch_invariant: makes a row's bits independent of the other rows, at a cost in speed.
    """
    data, spec = _operand(w)
    choices = (activation, gate, residual_op, final_relu, plan, max_sms, batch_invariant)
    if out_dtype is not None or out_scale is not None:
        out = _result(x, w, gate, out, out_dtype)
        out_scale = None if out_scale is None else check_number("out_scale", out_scale)
    is_plain = choices == _PLAIN and residual is None and clamp is None and x_scale is None
    try:
        if out is None and is_plain and norm is None:
            return _linear(x, data, spec, bias)  # type: ignore[no-any-return]
        encode = _encode if torch.compiler.is_compiling() else _cached_encode
        steps = (bias, residual, encode(*choices), clamp, *_split(x_scale), norm, epsilon)
        if out is None:
            out = _fused_linear(x, data, spec, *steps)
        else:
            _linear_into(x, data, spec, *steps, out_scale, out)
    except (RuntimeError, ValueError):
        # Checked only now, to keep the cost off calls that succeed.
        check_optional_tensors(bias=bias, residual=residual, out=out, norm=norm)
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


def _split(x_scale: object) -> tuple[torch.Tensor | None, float | None]:
    if x_scale is None or isinstance(x_scale, torch.Tensor):
        return x_scale, None
    return None, check_number("x_scale", x_scale)


def _result(
    x: torch.Tensor,
    w: Weight | torch.Tensor,
    gate: str | None,
    out: torch.Tensor | None,
    dtype: torch.dtype | None,
) -> torch.Tensor:
    """The output for a call with `out_dtype` or `out_scale`. The second alone asks for int8."""
    check_choice("out_dtype", dtype, (*_OUT_DTYPES, None))
    if out is None:
        cols = w.shape[0] // (1 if gate is None else 2)
        return check_tensor("x", x).new_empty((*x.shape[:-1], cols), dtype=dtype or torch.int8)
    return check_out(out, dtype)


def _encode(
    activation: str | None,
    gate: str | None,
    residual_op: str,
    final_relu: bool,
    plan: int | None,
    max_sms: int | None,
    batch_invariant: bool,
) -> tuple[int, ...]:
    check_choice("activation", activation, ACTIVATIONS)
    check_choice("gate", gate, _GATES)
    check_choice("residual_op", residual_op, _RESIDUAL_OPS)
    return (
        ACTIVATIONS.index(activation),
        _GATES.index(gate),
        _RESIDUAL_OPS.index(residual_op),
        int(final_relu),
        -1 if plan is None else plan,
        max_sms or 0,
        int(batch_invariant),
    )


_cached_encode = lru_cache(maxsize=256)(_encode)  # torch.compile warns about such a cache.
