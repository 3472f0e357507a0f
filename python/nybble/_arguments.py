"""Checks that must come before an argument can be handed to the compiled operators."""

from collections.abc import Collection

import torch


def check_tensor(name: str, value: object, dims: int | None = None) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a torch.Tensor")
    if dims is not None and value.dim() != dims:
        raise ValueError(f"{name} has shape {list(value.shape)}, but must have {dims} dimensions")
    if value.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{name} is on {value.device}, but must be on the CPU or a CUDA device")
    return value


def check_choice(name: str, value: object, allowed: Collection[object]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in allowed):
        *others, last = map(repr, allowed)
        raise ValueError(f"{name} is {value!r}, but must be {', '.join(others)} or {last}")
