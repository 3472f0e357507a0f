"""AutoAWQ's GEMM layout."""

import torch
from torch import Tensor

from nybble._codes import Codes
from nybble._schemes import FLOAT_DTYPES
from nybble.checkpoints.files import LayerTensors
from nybble.checkpoints.stored import Settings, StoredLayer, count_groups, unpack_fields


class Awq:
    marks: tuple[str, ...] = ("qweight", "qzeros")
    suffixes: tuple[str, ...] = (*marks, "scales")

    def __init__(self, settings: Settings) -> None:
        settings.choice("version", "format", allowed=["gemm"], default="gemm")
        settings.choice("bits", "w_bit", allowed=[4], default=4)
        settings.choice("zero_point", allowed=[True], default=True)
        if settings.get("backend") == "llm-awq":
            settings.refuse("backend", "llm-awq", "nybble reads only AutoAWQ's layout")
        self._group_size = settings.group_size("group_size", "q_group_size")

    def read(self, tensors: LayerTensors) -> StoredLayer:
        rows, words = tensors.peek("qweight", dims=2).shape
        n, k = tensors.shape or (8 * words, rows)
        groups, words = count_groups(k, self._group_size), -(-n // 8)
        codes = _unpack(tensors.get("qweight", (k, words), (torch.int32,)))
        zeros = _unpack(tensors.get("qzeros", (groups, words), (torch.int32,)))
        scales = tensors.get("scales", (groups, n), FLOAT_DTYPES)
        return StoredLayer(Codes(codes.T[:n], scales.T, zeros.T[:n], 4, self._group_size, None))


def _unpack(words: Tensor) -> Tensor:
    """A word holds the even ones of eight outputs, then the odd ones."""
    return unpack_fields(words, 4).view(len(words), -1, 2, 4).mT.flatten(1)
