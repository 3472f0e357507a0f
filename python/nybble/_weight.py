"""A quantized weight in the packed layout."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from nybble._arguments import check_choice, check_tensor
from nybble._codes import Codes
from nybble._native import DeviceLike, ops, resolve_device
from nybble._schemes import FLOAT_DTYPES, GroupSize, Scheme, Spec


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
        bits: int | None = None,
        group_size: GroupSize = "default",
        g_idx: torch.Tensor | None = None,
        scheme: str | None = None,
        sparse: bool = False,
    ) -> "Weight":
        """Packs uint8 `codes` `[n, k]` with `scales` and `zeros` `[n, groups]`.

        `zeros=None` means `2**(bits - 1)`, and `group_size=None` one group for each row.
        `g_idx` `[k]` gives each column's group, for act-order weights. The weight has the dtype
        of `scales`.

        Without a `scheme`, the weight is for 16-bit activations, and defaults to 4 bits in groups
        of 128. "w8a8" also takes int8 codes, and "fp8" takes e4m3 or its bits. `sparse` codes must
        be 2:4.
        """
        check_choice("bits", 4 if bits is None else bits, (4, 8))
        if scheme is None:
            scheme, group_size = f"w{bits or 4}a16", 128 if group_size == "default" else group_size
        chosen = Scheme.named(scheme, group_size, zeros is None, sparse)
        if bits not in (None, chosen.bits):
            raise ValueError(f"bits is {bits}, but the scheme {scheme!r} has {chosen.bits}")
        return pack(Codes(codes, scales, zeros, chosen.bits, chosen.group_size, g_idx), chosen)

    @staticmethod
    def join(weights: Sequence["Weight"]) -> "Weight":
        """Stacks weights with the same inputs along n, as for a fused QKV projection."""
        if not weights:
            raise ValueError("weights is empty, but must hold at least one Weight")
        for index, weight in enumerate(weights):
            if not isinstance(weight, Weight):
                raise TypeError(f"weights[{index}] is a {type(weight).__name__}, not a Weight")
            if weight._format() != weights[0]._format():
                raise ValueError(
                    f"weights[{index}] is {weight}, but must have the k, scheme, group size, dtype "
                    f"and device of {weights[0]}"
                )
        return pack(Codes.join([weight.unpack() for weight in weights]), weights[0]._scheme)

    def _format(self) -> tuple[object, ...]:
        return self.shape[1], self.scheme, self.sparse, self.group_size, self.dtype, self.device

    def _groups(self) -> list[int]:
        """Each column's group, if they are not in order."""
        return ops.group_index(self._packed, self._spec) if self._spec.sorted_k else []

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._spec[:2])

    @property
    def dtype(self) -> torch.dtype:
        return FLOAT_DTYPES[self._spec.dtype]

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

    @property
    def scheme(self) -> str:
        return self._scheme.name

    @property
    def sparse(self) -> bool:
        return bool(self._spec.sparse)

    @property
    def _scheme(self) -> Scheme:
        return Scheme.of(self._spec)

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

    def paired(self) -> "Weight":
        """This weight packed for `linear(..., gate="halves")`, which is then its only use."""
        return self if self._spec.paired else pack(self.unpack(), self._scheme, paired=True)

    def shard(self, rank: int, world: int, dim: int) -> "Weight":
        """Part `rank` of `torch.tensor_split(weight, world, dim)`.

        Along dim 0, a paired weight gives that part of each of its halves.
        """
        check_choice("dim", dim, (0, 1))
        paired = bool(self._spec.paired)
        size = self.shape[dim] // (2 if paired and dim == 0 else 1)
        if not 1 <= world <= size:
            raise ValueError(f"world is {world}, but must be from 1 to {size}")
        if not 0 <= rank < world:
            raise ValueError(f"rank is {rank}, but must be from 0 to {world - 1}")
        start, stop = (r * (size // world) + min(r, size % world) for r in (rank, rank + 1))
        if dim == 1:
            if self.sparse and start % 4:
                raise ValueError(
                    f"the shard starts at column {start}, "
                    "but a sparse one must start at a multiple of 4"
                )
            return pack(self.unpack().columns(start, stop), self._scheme, paired)
        rows = torch.arange(start, stop, device=self.device)
        return pack(
            self.unpack().rows(torch.cat([rows, rows + size]) if paired else rows),
            self._scheme,
            paired,
        )

    def unpack(self) -> Codes:
        """The arguments that `from_codes` would make this weight from, up to `g_idx`, by name."""
        n, k = self.shape
        groups = -(-(self._spec.sorted_k or k) // (self.group_size or k))
        codes, zeros = self._packed.new_empty(n, k), self._packed.new_empty(n, groups)
        scales = torch.empty_like(zeros, dtype=self.dtype)
        ops.unpack(self._packed, self._spec, codes, scales, zeros)
        g_idx = codes.new_tensor(self._groups(), dtype=torch.int32) if self._spec.sorted_k else None
        given_zeros = None if self.symmetric else zeros
        return Codes(codes, scales, given_zeros, self.bits, self.group_size, g_idx)

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The weight's values, rounded to its own dtype by default. float32 is exact."""
        check_choice("dtype", dtype, (*FLOAT_DTYPES, None))
        values = self._packed.new_empty(self.shape, dtype=dtype or self.dtype)
        ops.dequantize(self._packed, self._spec, values)
        return values

    def __reduce__(self) -> tuple[Callable[..., "Weight"], tuple[object, ...]]:
        if self._spec.paired:
            return Weight.paired, (pack(self.unpack(), self._scheme),)
        return Weight.from_codes, (*self.unpack(), self.scheme, self.sparse)

    def __deepcopy__(self, memo: object) -> "Weight":
        return self.clone()

    def __repr__(self) -> str:
        flags = ", reordered" * bool(self._spec.sorted_k) + ", paired" * self._spec.paired
        flags += ", sparse" * self.sparse
        return (
            f"Weight(shape={list(self.shape)}, scheme={self.scheme!r}, "
            f"group_size={self.group_size}, symmetric={self.symmetric}{flags}, "
            f"dtype={self.dtype}, device='{self.device}')"
        )


def pack(source: Codes, scheme: Scheme, paired: bool = False) -> Weight:
    """Takes the group size and the zero points from `source`, and the rest from `scheme`."""
    codes, scales, zeros, bits, group_size, g_idx = source
    check_tensor("codes", codes, dims=2)
    check_choice("the dtype of scales", check_tensor("scales", scales).dtype, scheme.dtypes)
    if group_size is None and (scales.numel() == 1 or scales.shape == codes.shape[:1]):
        scales = scales.reshape(-1, 1).expand(len(codes), 1)
    scheme = replace(scheme, group_size=group_size, symmetric=zeros is None)
    spec = scheme.spec(codes.shape, scales.dtype)._replace(paired=int(paired))
    groups = []
    if g_idx is not None:
        check_tensor("g_idx", g_idx, dims=1)
        check_choice("the dtype of g_idx", g_idx.dtype, (torch.int32, torch.int64))
        groups = g_idx.tolist()
        packed_group_size, sorted_k = ops.reordered(spec, groups)
        spec = spec._replace(group_size=packed_group_size, sorted_k=sorted_k)
    if zeros is not None:
        zeros = _zeros_as_bytes(zeros, bits)
    packed = spec.allocate(codes.device)
    ops.pack(codes, scales, zeros, groups, spec, packed)
    return Weight(packed, spec)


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
