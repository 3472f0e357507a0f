"""The shapes and dtypes of the operators' results, for `torch.compile` and `torch.export`."""

from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import torch
from torch import Tensor
from torch.library import register_fake
from torch.nn import Parameter

from nybble._schemes import FLOAT_DTYPES, Spec

Fake = TypeVar("Fake", bound=Callable[..., object])


def _fake_of(name: str) -> Callable[[Fake], Fake]:
    def register(fake: Fake) -> Fake:
        def checked(*arguments: object) -> object:
            # torch also comes here with a tensor that really is on the meta device.
            if any(type(a) in (Tensor, Parameter) and cast(Tensor, a).is_meta for a in arguments):
                raise RuntimeError(f"{name}: a tensor is on meta, and has no values")
            return fake(*arguments)

        register_fake(f"nybble::{name}", checked)
        return fake

    return register


# These only write to their arguments.
_WRITERS = ("linear_into", "attention", "merge_attention", "append_kv", "sample")
for _name in (*_WRITERS, "pack", "quantize", "unpack", "dequantize"):
    _fake_of(_name)(lambda *_: None)


def _product(x: Tensor, w: Tensor, fields: Sequence[int], is_gated: bool) -> Tensor:
    n, dtype = (fields[0], FLOAT_DTYPES[Spec(*fields).dtype]) if fields else (w.shape[0], w.dtype)
    return x.new_empty((*x.shape[:-1], n // 2 if is_gated else n), dtype=dtype)


@_fake_of("linear")
def _linear(x: Tensor, w: Tensor, spec: Sequence[int], _bias: object) -> Tensor:
    return _product(x, w, spec, False)


@_fake_of("fused_linear")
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


@_fake_of("quantize_with_scale")
def _quantize_with_scale(x: Tensor, is_fp8: bool, _scale: object) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.float8_e4m3fn if is_fp8 else torch.int8)


@_fake_of("quantize_rows")
def _quantize_rows(x: Tensor, is_fp8: bool) -> tuple[Tensor, Tensor]:
    scales = x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
    return _quantize_with_scale(x, is_fp8, scales), scales


@_fake_of("feed_forward")
def _feed_forward(
    x: Tensor,
    _w1: object,
    _b1: object,
    _w2: object,
    _b2: object,
    integers: Sequence[int],
    *_: object,
) -> Tensor:
    mode, second = integers[0], Spec(*integers[-len(Spec._fields) :])
    dtype = torch.int32 if x.dtype == torch.int8 and mode == 1 else x.dtype
    return x.new_empty((*x.shape[:-1], second.n), dtype=dtype)


@_fake_of("rms_norm")
def _rms_norm(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


@_fake_of("append_and_attend")
def _append_and_attend(*arguments: Tensor) -> Tensor:
    q = arguments[5]
    return q.new_empty(q.shape)
