"""torch modules on nybble's operators."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn

from nybble._linear import linear
from nybble._quantize import quantize_to
from nybble._weight import Weight


def moved(weight: Weight, fn: Callable[[torch.Tensor], torch.Tensor]) -> Weight:
    """For `Module._apply`, where `to` and its relatives end up. A Weight takes only the device."""
    return weight.to(fn(torch.empty(0, dtype=torch.uint8, device=weight.device)).device)


class QuantizedLinear(nn.Module):
    """`nn.Linear` on a `Weight`. The result has the dtype of the input.

    Its state dict holds the dequantized weight, on the CPU, as the layer it replaced would:
    `[k, n]` if `transposed`. Loading a state dict quantizes the weight in it.
    """

    def __init__(
        self, weight: Weight, bias: torch.Tensor | None = None, transposed: bool = False
    ) -> None:
        super().__init__()
        self.weight = weight
        self.bias = (
            None if bias is None else nn.Parameter(bias.detach().clone(), requires_grad=False)
        )
        self.transposed = transposed
        self.out_features, self.in_features = weight.shape

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weight = self.weight
        bias: torch.Tensor | None = self.bias
        dtype = weight.dtype
        if weight._spec.inputs:
            return linear(x, weight, bias, out_dtype=None if x.dtype == dtype else x.dtype)
        if bias is not None and bias.dtype != dtype:
            bias = bias.to(dtype)
        if x.dtype == dtype or not x.is_floating_point():
            return linear(x, weight, bias)
        return linear(x.to(dtype), weight, bias).to(x.dtype)

    def extra_repr(self) -> str:
        return f"{self.weight}, bias={self.bias is not None}"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self.weight = moved(self.weight, fn)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        values = self.weight.dequantize().cpu()
        destination[prefix + "weight"] = values.T.contiguous() if self.transposed else values
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        key, old = prefix + "weight", self.weight
        values = state_dict.pop(key, None)
        shape = list(old.shape[::-1] if self.transposed else old.shape)
        if values is None:
            missing_keys.append(key)
        elif list(values.shape) != shape:
            error_msgs.append(f"{key} has shape {list(values.shape)}, but must have {shape}")
        else:
            values = (values.T if self.transposed else values).to(old.device)
            # Rounding a weight's own values again could move them.
            if not torch.equal(values, old.dequantize().to(values.dtype)):
                self.weight = quantize_to(old._scheme, values, old.dtype)
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
