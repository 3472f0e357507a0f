"""A quantized weight in the packed layout."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from nybble._arguments import check_choice, check_tensor
from nybble._native import DeviceLike, ops, resolve_device

DTYPES = (torch.float16, torch.bfloat16)
GROUP_SIZES = (32, 64, 128, None)


class Spec(NamedTuple):
    """A weight's shape and format, as the compiled operators take it."""

    n: int
    k: int
    bits: int
    group_size: int  # 0 is per channel
    has_zeros: int
    is_bfloat16: int

    @classmethod
    def of(
        cls,
        shape: torch.Size,
        bits: int,
        group_size: int | None,
        has_zeros: bool,
        dtype: torch.dtype,
    ) -> "Spec":
        check_choice("bits", bits, (4, 8))
        check_choice("group_size", group_size, GROUP_SIZES)
        n, k = shape
        return cls(n, k, bits, group_size or 0, int(has_zeros), int(dtype == torch.bfloat16))

    def allocate(self, device: torch.device) -> torch.Tensor:
        return torch.empty(ops.packed_bytes(self), dtype=torch.uint8, device=device)


class Weight:
    """An `[n, k]` weight worth `(code - zero) * scale`, made by `quantize` or `from_codes`.

    It never changes. Pickling stores its codes, scales and zero points, not its packed bytes.
    """

    def __init__(self, packed: torch.Tensor, spec: Spec) -> None:
        self._packed = packed
        self._spec = spec
        self._fields = tuple(spec)  # torch takes a plain tuple a microsecond sooner.

    @staticmethod
    def from_codes(
        codes: torch.Tensor,
        scales: torch.Tensor,
        zeros: torch.Tensor | None = None,
        bits: int = 4,
        group_size: int | None = 128,
    ) -> "Weight":
        """Packs uint8 `codes` `[n, k]` with `scales` and `zeros` `[n, groups]`.

        `zeros=None` means `2**(bits - 1)`, and `group_size=None` one group for each row.
        The weight has the dtype of `scales`, float16 or bfloat16.
        """
        check_tensor("codes", codes, dims=2)
        check_choice("the dtype of scales", check_tensor("scales", scales).dtype, DTYPES)
        spec = Spec.of(codes.shape, bits, group_size, zeros is not None, scales.dtype)
        packed = spec.allocate(codes.device)
        ops.pack(
            codes, scales, None if zeros is None else _zeros_as_bytes(zeros, bits), spec, packed
        )
        return Weight(packed, spec)

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._spec[:2])

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self._spec.is_bfloat16 else torch.float16

    @property
    def device(self) -> torch.device:
        return self._packed.device

    @property
    def nbytes(self) -> int:
        return self._packed.nbytes

    @property
    def bits(self) -> int:
        return self._spec.bits

    @property
    def group_size(self) -> int | None:
        return self._spec.group_size or None

    @property
    def symmetric(self) -> bool:
        return not self._spec.has_zeros

    def to(self, device: DeviceLike) -> "Weight":
        """This weight on `device`: itself if it is there already, else a copy."""
        if isinstance(device, torch.dtype):
            raise TypeError(f"device is {device}, but a Weight keeps the dtype of its scales")
        target = resolve_device(device)
        return self if target == self.device else self._copy_to(target)

    def clone(self) -> "Weight":
        return self._copy_to(self.device)

    def _copy_to(self, device: torch.device) -> "Weight":
        packed = self._packed.to(device, copy=True)
        if device.type == "cuda":
            # Kernels read a weight before earlier work on their stream has ended.
            torch.cuda.current_stream(device).synchronize()
        return Weight(packed, self._spec)

    def unpack(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """The codes, scales and zero points that `from_codes` takes."""
        n, k = self.shape
        groups = -(-k // (self.group_size or k))
        codes, zeros = self._packed.new_empty(n, k), self._packed.new_empty(n, groups)
        scales = torch.empty_like(zeros, dtype=self.dtype)
        ops.unpack(self._packed, self._spec, codes, scales, zeros)
        return codes, scales, None if self.symmetric else zeros

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The weight's values, rounded to its own dtype by default. float32 is exact."""
        check_choice("dtype", dtype, (*DTYPES, torch.float32, None))
        values = self._packed.new_empty(self.shape, dtype=dtype or self.dtype)
        ops.dequantize(self._packed, self._spec, values)
        return values

    def __reduce__(self) -> tuple[Callable[..., "Weight"], tuple[object, ...]]:
        return Weight.from_codes, (*self.unpack(), self.bits, self.group_size)

    def __deepcopy__(self, memo: object) -> "Weight":
        return self.clone()

    def __repr__(self) -> str:
        return (
            f"Weight(shape={list(self.shape)}, bits={self.bits}, group_size={self.group_size}, "
            f"symmetric={self.symmetric}, dtype={self.dtype}, device='{self.device}')"
        )


def _zeros_as_bytes(zeros: torch.Tensor, bits: int) -> torch.Tensor:
    """Checkpoints hold zero points in all kinds of dtypes. Any will do if the values are codes."""
    if check_tensor("zeros", zeros).dtype == torch.uint8:
        return zeros
    as_bytes = zeros.to(torch.uint8)
    wrong = (as_bytes.double() != zeros.double()).nonzero()
    if len(wrong):
        index = wrong[0].tolist()
        raise ValueError(
            f"zeros{index} is {zeros[tuple(index)].item()}, "
            f"but must be a whole number from 0 to {2**bits - 1}"
        )
    return as_bytes
