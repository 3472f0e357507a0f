"""The shapes and dtypes of the operators' results, for `torch.compile` and `torch.export`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.library import register_fake

from nybble._schemes import FLOAT_DTYPES, Spec

# These only write to their arguments.
for _name in ("linear_into", "attention", "merge_attention", "append_kv", "sample"):
    register_fake(f"nybble::{_name}", lambda *_: None)
for _name in ("pack", "quantize", "unpack", "dequantize"):
    register_fake(f"nybble::{_name}", lambda *_: None)


def _product(x: Tensor, w: Tensor, fields: Sequence[int], is_gated: bool) -> Tensor:
    n, dtype = (fields[0], FLOAT_DTYPES[Spec(*fields).dtype]) if fields else (w.shape[0], w.dtype)
    return x.new_empty((*x.shape[:-1], n // 2 if is_gated else n), dtype=dtype)


@register_fake("nybble::linear")
def _linear(x: Tensor, w: Tensor, spec: Sequence[int], _bias: object) -> Tensor:
    return _product(x, w, spec, False)


@register_fake("nybble::fused_linear")
def _fused_linear(
    x: Tensor,
    w: Tensor,
    spec: Sequence[int],
    _bias: object,
    _residual: object,
    choices: Sequence[int],
    *_: object,
) -> Tensor:
    return _product(x, w, spec, choices[1] != 0)


@register_fake("nybble::quantize_with_scale")
def _quantize_with_scale(x: Tensor, is_fp8: bool, _scale: object) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.float8_e4m3fn if is_fp8 else torch.int8)


@register_fake("nybble::quantize_rows")
def _quantize_rows(x: Tensor, is_fp8: bool) -> tuple[Tensor, Tensor]:
    scales = x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
    return _quantize_with_scale(x, is_fp8, scales), scales


@register_fake("nybble::feed_forward")
def _feed_forward(
    x: Tensor, _w1: object, _b1: object, _w2: object, _b2: object, integers: Sequence[int], *_: object
) -> Tensor:
    mode, second = integers[0], Spec(*integers[-len(Spec._fields) :])
    dtype = torch.int32 if x.dtype == torch.int8 and mode == 1 else x.dtype
    return x.new_empty((*x.shape[:-1], second.n), dtype=dtype)


@register_fake("nybble::rms_norm")
def _rms_norm(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)
