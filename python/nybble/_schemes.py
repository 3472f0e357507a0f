"""The quantization schemes, and a weight's format as the compiled operators take it."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch

from nybble._arguments import check_choice
from nybble._native import ops

GroupSize = int | Literal["default"] | None

DTYPES = (torch.float16, torch.bfloat16)
GROUP_SIZES = (32, 64, 128, None)

# In the order of the C++ enums.
FLOAT_DTYPES = (*DTYPES, torch.float32)
INPUTS = (None, torch.int8, torch.float8_e4m3fn)


class Spec(NamedTuple):
    n: int
    k: int
    bits: int
    group_size: int  # 0 is per channel
    has_zeros: int
    dtype: int  # in FLOAT_DTYPES
    paired: int
    sorted_k: int  # 0 unless the columns are reordered
    inputs: int  # in INPUTS
    sparse: int

    def allocate(self, device: torch.device) -> torch.Tensor:
        return torch.empty(ops.packed_bytes(self), dtype=torch.uint8, device=device)


@dataclass(frozen=True)
class Scheme:
    bits: int
    group_size: int | None
    symmetric: bool
    inputs: torch.dtype | None = None  # None is the weight's dtype
    sparse: bool = False

    @staticmethod
    def named(
        name: str,
        group_size: GroupSize = "default",
        symmetric: bool | None = None,
        sparse: bool = False,
    ) -> "Scheme":
        """A scheme from `SCHEMES`, with the given changes to its defaults."""
        check_choice("the quantization scheme", name, SCHEMES)
        check_choice("group_size", group_size, (*GROUP_SIZES, "default"))
        check_choice("symmetric", symmetric, (True, False, None))
        check_choice("sparse", sparse, (True, False))
        defaults = SCHEMES[name]
        scheme = replace(
            defaults,
            group_size=defaults.group_size if group_size == "default" else group_size,
            symmetric=defaults.symmetric if symmetric is None else symmetric,
            sparse=sparse,
        )
        ops.packed_bytes(scheme.spec((1, 1), torch.bfloat16))  # Refuses what does not go together.
        return scheme

    @staticmethod
    def of(spec: Spec) -> "Scheme":
        group_size, inputs = spec.group_size or None, INPUTS[spec.inputs]
        return Scheme(spec.bits, group_size, not spec.has_zeros, inputs, bool(spec.sparse))

    @property
    def name(self) -> str:
        form = self.bits, self.inputs
        return next(name for name, known in SCHEMES.items() if (known.bits, known.inputs) == form)

    @property
    def dtypes(self) -> tuple[torch.dtype, ...]:
        """Those that its scales may have."""
        return FLOAT_DTYPES if self.bits == 8 and self.inputs else DTYPES

    def spec(self, shape: tuple[int, ...], dtype: torch.dtype) -> Spec:
        n, k = shape
        return Spec(
            n,
            k,
            self.bits,
            self.group_size or 0,
            has_zeros=int(not self.symmetric),
            dtype=self.dtypes.index(dtype if dtype in self.dtypes else torch.bfloat16),
            paired=0,
            sorted_k=0,
            inputs=INPUTS.index(self.inputs),
            sparse=int(self.sparse),
        )


SCHEMES = {
    "w4a16": Scheme(bits=4, group_size=128, symmetric=False),
    "w8a16": Scheme(bits=8, group_size=None, symmetric=True),
    "w8a8": Scheme(bits=8, group_size=None, symmetric=True, inputs=torch.int8),
    "fp8": Scheme(bits=8, group_size=None, symmetric=True, inputs=torch.float8_e4m3fn),
    "w4a8": Scheme(bits=4, group_size=128, symmetric=True, inputs=torch.int8),
}
