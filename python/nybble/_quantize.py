"""Rounds weights and activations to a scheme."""

import torch

from nybble._arguments import check_choice, check_number, check_tensor
from nybble._native import ops
from nybble._schemes import DTYPES, FLOAT_DTYPES, SCHEMES, GroupSize, Scheme
from nybble._weight import Weight

_BYTE_SCHEMES = [name for name, scheme in SCHEMES.items() if scheme.inputs]


def quantize(
    weight: torch.Tensor,
    scheme: str = "w4a16",
    group_size: GroupSize = "default",
    symmetric: bool | None = None,
    dtype: torch.dtype | None = None,
    *,
    sparse: bool = False,
    per_tensor: bool = False,
) -> Weight:
    """Rounds `weight`, `[n, k]` as in `nn.Linear`, to the nearest codes, on its own device.

    4-bit schemes default to groups of 128, and 8-bit ones to a group for each row
    (`group_size=None`). Only "w4a16" defaults to zero points.

    Args:
        dtype: of the scales and results. By default the weight's, or bfloat16 for a float32 weight.
        sparse: for "w8a8", keeps the two largest magnitudes of each four adjacent values.
        per_tensor: gives all rows one scale.
    """
    chosen = Scheme.named(scheme, group_size, symmetric, sparse)
    return quantize_to(chosen, weight, dtype, per_tensor)


def quantize_to(
    scheme: Scheme, weight: torch.Tensor, dtype: torch.dtype | None = None, per_tensor: bool = False
) -> Weight:
    check_tensor("weight", weight, dims=2)
    check_choice("the dtype of weight", weight.dtype, FLOAT_DTYPES)
    check_choice("dtype", dtype, (*scheme.dtypes, None))
    check_choice("per_tensor", per_tensor, (True, False))
    default_dtype = weight.dtype if weight.dtype in DTYPES else torch.bfloat16
    spec = scheme.spec(weight.shape, dtype or default_dtype)
    packed = spec.allocate(weight.device)
    ops.quantize(weight.detach(), spec, per_tensor, packed)
    return Weight(packed, spec)


def quantize_activations(
    x: torch.Tensor, scheme: str = "w8a8", scale: float | torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """`x`, `[..., k]`, in the scheme's int8 or e4m3, and the float32 scale that multiplies it.

    By default each token gets a scale of its own, in a tensor of shape `[..., 1]`. With a given
    `scale`, one for all tokens or one for each, values beyond its range saturate.
    """
    check_choice("the quantization scheme", scheme, _BYTE_SCHEMES)
    check_tensor("x", x)
    is_fp8 = SCHEMES[scheme].inputs != torch.int8
    if scale is None:
        codes, scales = ops.quantize_rows(x, is_fp8)
        return codes, scales
    if not isinstance(scale, torch.Tensor):
        number, limits = check_number("scale", scale), torch.finfo(torch.float32)
        if not limits.tiny <= abs(number) <= limits.max:
            raise ValueError(f"scale is {number}, but must be finite and not 0")
        scale = x.new_full((), number, dtype=torch.float32)
    return ops.quantize_with_scale(x, is_fp8, scale), scale
