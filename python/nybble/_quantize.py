"""Quantization schemes, and rounding a weight to one."""

from dataclasses import dataclass
from typing import Literal

import torch

from nybble._arguments import check_choice, check_tensor
from nybble._native import ops
from nybble._weight import DTYPES, GROUP_SIZES, Spec, Weight

GroupSize = int | Literal["default"] | None


@dataclass(frozen=True)
class Scheme:
    bits: int
    group_size: int | None
    symmetric: bool

    @staticmethod
    def named(
        name: str, group_size: GroupSize = "default", symmetric: bool | None = None
    ) -> "Scheme":
        """A scheme from `SCHEMES`, with the given changes to its defaults."""
        check_choice("the quantization scheme", name, SCHEMES)
        check_choice("group_size", group_size, (*GROUP_SIZES, "default"))
        check_choice("symmetric", symmetric, (True, False, None))
        defaults = SCHEMES[name]
        return Scheme(
            defaults.bits,
            defaults.group_size if group_size == "default" else group_size,
            defaults.symmetric if symmetric is None else symmetric,
        )

    def spec(self, shape: torch.Size, dtype: torch.dtype) -> Spec:
        return Spec.of(shape, self.bits, self.group_size, not self.symmetric, dtype)

    def quantize(self, weight: torch.Tensor, dtype: torch.dtype | None = None) -> Weight:
        check_tensor("weight", weight, dims=2)
        check_choice("the dtype of weight", weight.dtype, (*DTYPES, torch.float32))
        check_choice("dtype", dtype, (*DTYPES, None))
        default_dtype = weight.dtype if weight.dtype in DTYPES else torch.bfloat16
        spec = self.spec(weight.shape, dtype or default_dtype)
        packed = spec.allocate(weight.device)
        ops.quantize(weight.detach(), spec, packed)
        return Weight(packed, spec)


SCHEMES = {
    "w4a16": Scheme(bits=4, group_size=128, symmetric=False),
    "w8a16": Scheme(bits=8, group_size=None, symmetric=True),
}


def quantize(
    weight: torch.Tensor,
    scheme: str = "w4a16",
    group_size: GroupSize = "default",
    symmetric: bool | None = None,
    dtype: torch.dtype | None = None,
) -> Weight:
    """Rounds `weight`, `[n, k]` as in `nn.Linear`, to the nearest codes, on its own device.

    "w4a16" defaults to groups of 128 with zero points, and "w8a16" to one symmetric group for each
    row (`group_size=None`). `dtype` is that of the scales, activations and results. It defaults
    to the weight's, or to bfloat16 for a float32 weight.
    """
    return Scheme.named(scheme, group_size, symmetric).quantize(weight, dtype)
