"""torch's own kernels on the same weight, for `nybble bench`."""

from collections.abc import Callable, Container
from functools import partial
from typing import NamedTuple

import torch

from nybble._weight import Weight
from nybble.timing import copies

_ANY = range(1, 2**31)


class Peer(NamedTuple):
    kernels: list[Callable[[torch.Tensor], torch.Tensor]]  # One for each copy of the weight.
    tokens: Container[int] = _ANY
    takes_bytes: bool = False


def of(weight: Weight | torch.Tensor, dense: torch.Tensor) -> dict[str, Peer]:
    """Those that take the weight, by their column in the table."""
    found = {
        "torch_dense_us": Peer(
            [partial(torch.nn.functional.linear, weight=w) for w in copies(dense)]
        )
    }
    if isinstance(weight, Weight) and weight.device.type == "cuda":
        others = {"torch_int4_us": _int4(weight), "torch_8_bits_us": _bytes(weight)}
        found |= {column: peer for column, peer in others.items() if peer}
    return found


def _int4(weight: Weight) -> Peer | None:
    n, k = weight.shape
    group = weight.group_size
    if weight.dtype != torch.bfloat16 or weight.bits != 4 or group is None or n % 8 or k % 128:
        return None
    codes, scales, zeros, *_ = weight.unpack()
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    # It computes (code - 8) * scale + offset.
    offsets = scales * 0 if zeros is None else scales * (8 - zeros.int())
    params = torch.stack([scales.T, offsets.T], dim=-1).contiguous()
    product = partial(torch._weight_int4pack_mm, qGroupSize=group)
    # It is for few tokens, and slow to time with more.
    return Peer(
        [partial(product, mat2=w, qScaleAndZeros=params.clone()) for w in copies(packed)], range(65)
    )


def _bytes(weight: Weight) -> Peer | None:
    """With one scale for e4m3, and with int32 results for int8: both are easier than our job."""
    if weight.scheme not in ("w8a8", "fp8") or any(size % 32 for size in weight.shape):
        return None
    codes = weight.unpack().codes
    if weight.scheme == "fp8":
        if torch.cuda.get_device_capability(weight.device) < (8, 9):
            return None
        one = torch.ones((), device=weight.device)
        product = partial(torch._scaled_mm, scale_a=one, scale_b=one, out_dtype=weight.dtype)
        return Peer(
            [partial(product, mat2=w.T) for w in copies(codes.view(torch.float8_e4m3fn))],
            _ANY,
            True,
        )
    signed = (codes ^ 0x80).view(torch.int8)
    if not weight.sparse:
        return Peer([partial(torch._int_mm, mat2=w.T) for w in copies(signed)], _ANY[16:], True)
    if not torch.backends.cusparselt.is_available():
        return None
    return Peer(
        [partial(_sparse_product, w) for w in copies(torch._cslt_compress(signed))],
        range(32, 2**31, 32),
        True,
    )


def _sparse_product(compressed: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return torch._cslt_sparse_mm(compressed, x.T, out_dtype=torch.bfloat16)
