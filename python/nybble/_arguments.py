"""Checks that must come before an argument can be handed to the compiled operators."""

import operator
from collections.abc import Collection
from numbers import Real
from typing import SupportsIndex, cast

import torch


def check_tensor(name: str, value: object, dims: int | None = None) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a torch.Tensor")
    if dims is not None and value.dim() != dims:
        raise ValueError(f"{name} has shape {list(value.shape)}, but must have {dims} dimensions")
    if not (value.is_cuda or value.is_cpu):
        raise ValueError(f"{name} is on {value.device}, but must be on the CPU or a CUDA device")
    if value.layout != torch.strided:
        raise ValueError(f"{name} has the layout {value.layout}, but must have torch.strided")
    return value


def check_optional_tensors(**values: object) -> None:
    for name, value in values.items():
        if value is not None:
            check_tensor(name, value)


def check_out(out: object, out_dtype: object) -> torch.Tensor:
    tensor = check_tensor("out", out)
    if out_dtype not in (None, tensor.dtype):
        raise ValueError(f"out has dtype {tensor.dtype}, but out_dtype is {out_dtype}")
    return tensor


def check_integer(name: str, value: object, least: int) -> int:
    try:
        number = operator.index(cast(SupportsIndex, value))
    except TypeError:
        raise TypeError(f"{name} is a {type(value).__name__}, but must be an int") from None
    if not least <= number < 2**63:
        raise ValueError(f"{name} is {number}, but must be from {least} to 2**63 - 1")
    return number


def check_number(name: str, value: object) -> float:
    if not isinstance(value, (float, Real)):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a number")
    return float(value)


def check_choice(name: str, value: object, allowed: Collection[object]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in allowed):
        *others, last = map(repr, allowed)
        choices = f"{', '.join(others)} or {last}" if others else last
        raise ValueError(f"{name} is {value!r}, but must be {choices}")
