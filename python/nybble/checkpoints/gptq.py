"""The layout of AutoGPTQ and GPTQModel."""

import re

import torch
from torch import Tensor

from nybble._codes import Codes
from nybble._schemes import FLOAT_DTYPES
from nybble.checkpoints.files import LayerTensors
from nybble.checkpoints.stored import INTEGERS, Settings, StoredLayer, count_groups, unpack_fields

_WORDS = {"int32": torch.int32, "int16": torch.int16, "int8": torch.int8, "int64": torch.int64}


class Gptq:
    marks: tuple[str, ...] = ("qweight", "qzeros")
    suffixes: tuple[str, ...] = (*marks, "scales", "g_idx")

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._label = settings.choice(
            "checkpoint_format", "format", allowed=["gptq", "gptq_v2"], default="gptq"
        )
        settings.choice("is_marlin_format", allowed=[False], default=False)
        settings.choice("bits", allowed=[4, 8])
        self._word = _WORDS[settings.choice("pack_dtype", allowed=_WORDS, default="int32")]
        self._overrides = Settings(settings.file, settings.get("dynamic", default={})).values

    def _settings_of(self, name: str) -> Settings:
        for pattern, changes in self._overrides.items():
            if not pattern.startswith("-:") and re.match(pattern.removeprefix("+:"), name):
                changes = Settings(self._settings.file, changes).values
                return Settings(self._settings.file, self._settings.values | changes)
        return self._settings

    def read(self, tensors: LayerTensors) -> StoredLayer:
        settings = self._settings_of(tensors.name)
        bits, group_size = (
            settings.choice("bits", allowed=[4, 8]),
            settings.group_size("group_size"),
        )
        per_word = 8 * self._word.itemsize // bits
        rows, cols = tensors.peek("qweight", dims=2).shape
        n, k = tensors.shape or (cols, rows * per_word)
        groups = count_groups(k, group_size)
        words = tensors.get("qweight", (-(-k // per_word), n), (self._word,))
        codes = unpack_fields(words.T, bits)[:, :k]
        words = tensors.get("qzeros", (groups, -(-n // per_word)), (self._word,))
        zeros = self._zeros(tensors, words, bits)[:, :n].T
        middle = 2 ** (bits - 1)
        if settings.get("sym") and (zeros != middle).any():
            tensors.fail(
                "qzeros",
                f"gives the zero point {zeros[zeros != middle][0]} as {self._label!r}, "
                f"but {settings.file} says sym, which means {middle}",
            )
        is_shuffled = settings.get("desc_act") and not settings.get("static_groups") and groups > 1
        g_idx = tensors.get("g_idx", (k,), INTEGERS) if is_shuffled or "g_idx" in tensors else None
        scales = tensors.get("scales", (groups, n), FLOAT_DTYPES).T
        return StoredLayer(Codes(codes, scales, zeros, bits, group_size, g_idx))

    def _zeros(self, tensors: LayerTensors, words: Tensor, bits: int) -> Tensor:
        """Version 1 stores one less. For 0, GPTQModel borrows from the next field of the word."""
        if self._label == "gptq_v2":
            return unpack_fields(words, bits)
        is_full = unpack_fields(words, bits).view(*words.shape, -1) == 2**bits - 1
        lower, higher = is_full[..., :-1], is_full[..., 1:]
        # AutoGPTQ fills all higher fields with ones instead.
        borrows = "gptqmodel" in str(self._settings.get("meta")).lower() or (lower & ~higher).any()
        if lower.any() and not borrows:
            tensors.fail("qzeros", "has lost zero points: AutoGPTQ overwrites those beside a 0")
        ones = sum(1 << shift for shift in range(0, 8 * words.element_size(), bits))
        return unpack_fields(words + ones, bits)
