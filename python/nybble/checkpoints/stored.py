"""What the formats have in common: settings, fields packed into words, and a layer once read."""

from collections.abc import Collection
from math import gcd
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor

from nybble._codes import Codes
from nybble._schemes import GROUP_SIZES, Scheme
from nybble._weight import Weight, pack
from nybble.checkpoints.files import LayerTensors

INTEGERS = (torch.int32, torch.int64)


class Settings:
    """Part of a JSON file. An error names the file and the key."""

    def __init__(self, file: str, values: object) -> None:
        if not isinstance(values, dict):
            raise ValueError(
                f"{file} has {values!r} where the quantization settings need an object"
            )
        self.file = file
        self.values: dict[str, Any] = values

    def get(self, *keys: str, default: Any = None) -> Any:
        """The value under the first of these names that has one."""
        return next((self.values[k] for k in keys if self.values.get(k) is not None), default)

    def choice(self, *keys: str, allowed: Collection[object], default: object = None) -> Any:
        value = self.get(*keys, default=default)
        value = value.lower() if isinstance(value, str) else value
        if value not in tuple(allowed):
            key = next((key for key in keys if key in self.values), keys[0])
            self.refuse(key, value, f"nybble reads only {', '.join(map(repr, allowed))}")
        return value

    def group_size(self, *keys: str) -> int | None:
        size = self.get(*keys, default=-1)
        if type(size) is not int or (size < 1 and size != -1):
            self.refuse(keys[0], size, "it must be a whole number above 0, or -1")
        return None if size == -1 else size

    def refuse(self, key: str, value: object, rule: str) -> NoReturn:
        raise ValueError(f"{self.file}: {key} is {value!r}, but {rule}")


class StoredLayer(NamedTuple):
    codes: Codes  # With groups of any size.
    inputs: torch.dtype | None = None  # Of 8-bit activations.
    x_scale: float | None = None

    def weight(self, dtype: torch.dtype) -> Weight:
        """For a model in `dtype`."""
        codes = _in_known_groups(self.codes)
        middle = 2 ** (codes.bits - 1)
        if codes.zeros is not None and bool((codes.zeros == middle).all()):
            codes = codes._replace(zeros=None)
        scheme = Scheme(codes.bits, codes.group_size, codes.zeros is None, self.inputs)
        own = codes.scales.dtype
        choices = (own, dtype) if self.inputs and codes.bits == 8 else (dtype, own)
        chosen = next((choice for choice in choices if choice in scheme.dtypes), torch.bfloat16)
        return pack(codes._replace(scales=codes.scales.to(chosen)), scheme)


class Format(Protocol):
    marks: tuple[str, ...]  # A layer with a tensor of one of these names is quantized.
    suffixes: tuple[str, ...]  # All that such a layer may have, but a bias.

    def read(self, tensors: LayerTensors) -> StoredLayer | Tensor:
        """A layer, or its values if no kernel takes it."""


def count_groups(k: int, group_size: int | None) -> int:
    return -(-k // (group_size or k))


def unpack_fields(words: Tensor, bits: int) -> Tensor:
    """The unsigned fields along the last dimension, lowest bits first, as uint8."""
    data = words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    if bits == 8:
        return data
    fields = data.new_empty(*data.shape, 2)
    torch.bitwise_and(data, 15, out=fields[..., 0])
    torch.bitwise_right_shift(data, 4, out=fields[..., 1])
    return fields.flatten(-2)


def pack_fields(fields: Tensor, bits: int) -> Tensor:
    """The inverse, into int32 words. The last one is filled up with zeros."""
    fields = torch.nn.functional.pad(fields, (0, -fields.shape[-1] % (32 // bits)))
    data = fields if bits == 8 else fields[..., 0::2] | fields[..., 1::2] << 4
    return data.flatten().view(torch.int32).view(*fields.shape[:-1], -1)


def _in_known_groups(codes: Codes) -> Codes:
    k, size = codes.codes.shape[1], codes.group_size
    if codes.scales.shape[1] == 1 and size not in GROUP_SIZES:
        return codes._replace(group_size=None)
    if size is None or size in GROUP_SIZES:
        return codes
    if codes.g_idx is None and gcd(size, 128) in GROUP_SIZES:
        return codes.in_groups_of(gcd(size, 128))
    g_idx = torch.arange(k, device="cpu") // size if codes.g_idx is None else codes.g_idx
    return codes._replace(group_size=128, g_idx=g_idx)
