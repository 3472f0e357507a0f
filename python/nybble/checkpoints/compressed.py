"""The layouts of compressed-tensors."""

import re

import torch
from torch import Tensor

from nybble._codes import Codes
from nybble._schemes import FLOAT_DTYPES
from nybble.checkpoints.files import LayerTensors
from nybble.checkpoints.stored import INTEGERS, Settings, StoredLayer, count_groups, unpack_fields

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_E4M3 = torch.float8_e4m3fn


class CompressedTensors:
    marks: tuple[str, ...] = ("weight_packed", "weight_scale")
    suffixes: tuple[str, ...] = (
        *marks,
        *("weight", "weight_shape", "weight_zero_point", "weight_g_idx"),
        *("input_scale", "input_zero_point", "output_scale", "output_zero_point"),
    )

    def __init__(self, settings: Settings) -> None:
        for key in ("sparsity_config", "transform_config", "kv_cache_scheme"):
            value = settings.get(key)
            if value and not (isinstance(value, dict) and value.get("format") == "dense"):
                settings.refuse(key, value, "nybble reads only checkpoints without one")
        settings.choice("format", allowed=(*_FORMATS, "mixed-precision"))
        groups = Settings(settings.file, settings.get("config_groups")).values.values()
        self._groups = [_Group(Settings(settings.file, group), settings) for group in groups]

    def read(self, tensors: LayerTensors) -> StoredLayer | Tensor:
        group = max(self._groups, key=lambda group: group.claim_on(tensors), default=None)
        if group is None or not group.claim_on(tensors):
            tensors.fail(
                "weight_scale", "belongs to a layer that no entry of config_groups targets"
            )
        return group.read(tensors)


class _Group:
    def __init__(self, group: Settings, whole: Settings) -> None:
        self._targets: list[str] = group.get("targets", default=[])
        self._format = group.choice("format", allowed=_FORMATS, default=whole.get("format"))
        weights = Settings(group.file, group.get("weights"))
        self._is_float = weights.choice("type", allowed=["int", "float"], default="int") == "float"
        self._bits = weights.choice(
            "num_bits", allowed=[8] if self._is_float else [4, 8], default=8
        )
        self._symmetric = weights.choice(
            "symmetric", allowed=[True] if self._is_float else [True, False], default=True
        )
        size = weights.get("group_size")
        self._strategy = weights.choice(
            "strategy",
            allowed=["tensor", "channel", "group", "block"],
            default="tensor" if size is None else "channel" if size == -1 else "group",
        )
        # The rows and the columns that share a scale. None is all.
        self._rows: int | None = None if self._strategy == "tensor" else 1
        self._cols = weights.group_size("group_size") if self._strategy == "group" else None
        if self._strategy == "block":
            block = weights.get("block_structure")
            sizes = [int(size) for size in re.findall(r"\d+", str(block))]
            if len(sizes) != 2 or 0 in sizes:
                weights.refuse("block_structure", block, "it must be two sizes")
            self._rows, self._cols = sizes
        self._is_shuffled = weights.get("actorder") in ("group", "dynamic", True)
        self._activations = Settings(group.file, group.get("input_activations", default={}))

    def claim_on(self, layer: LayerTensors) -> int:
        """A layer's name comes before a pattern, and that before a class. 0 is no claim."""
        names = layer.name, layer.name_in_model
        if any(name in self._targets for name in names):
            return 3
        patterns = [t.removeprefix("re:") for t in self._targets if t.startswith("re:")]
        if any(re.match(pattern, name) for pattern in patterns for name in names):
            return 2
        classes = [t for t in self._targets if t[:1].isupper() and t.isidentifier()]
        return int(any((t == "Embedding") == layer.is_embedding for t in classes))

    def read(self, tensors: LayerTensors) -> StoredLayer | Tensor:
        codes = self._codes(tensors)
        n, k = codes.shape
        shape = count_groups(n, self._rows), count_groups(k, self._cols)
        rows = torch.arange(n, device=codes.device) // (self._rows or n)
        scales = tensors.get("weight_scale", shape, FLOAT_DTYPES)[rows]
        zeros = None if self._symmetric else self._zeros(tensors, shape)[rows]
        g_idx = tensors.get("weight_g_idx", (k,), INTEGERS) if self._is_shuffled else None
        inputs = self._inputs(has_groups=shape[1] > 1)
        if self._is_float and inputs is None:
            columns = torch.arange(k, device=codes.device) // (self._cols or k)
            return codes.float() * scales[:, columns if g_idx is None else g_idx]
        x_scale = None
        if inputs is not None and not self._activations.get("dynamic"):
            x_scale = float(tensors.get("input_scale", (1,), FLOAT_DTYPES))
            if not 0 < abs(x_scale) < float("inf"):
                tensors.fail("input_scale", f"is {x_scale}, but must be finite and not 0")
        group_size = None if inputs and self._bits == 8 else self._cols
        return StoredLayer(
            Codes(codes, scales, zeros, self._bits, group_size, g_idx), inputs, x_scale
        )

    def _codes(self, tensors: LayerTensors) -> Tensor:
        if self._format != "pack-quantized":
            shape = tensors.shape or tuple(tensors.peek("weight", dims=2).shape)
            codes = tensors.get("weight", shape, (_E4M3 if self._is_float else torch.int8,))
            return codes if self._is_float else self._unsigned(codes)
        stated = tuple(tensors.get("weight_shape", (2,), INTEGERS).tolist())
        n, k = tensors.shape or stated
        if stated != (n, k):
            tensors.fail("weight_shape", f"is {list(stated)}, but the config gives {[n, k]}")
        words = tensors.get("weight_packed", (n, -(-k * self._bits // 32)), (torch.int32,))
        return unpack_fields(words, self._bits)[:, :k]

    def _zeros(self, tensors: LayerTensors, shape: tuple[int, int]) -> Tensor:
        if tensors.peek("weight_zero_point").dtype == torch.int8:
            return self._unsigned(tensors.get("weight_zero_point", shape, (torch.int8,)))
        packed = -(-shape[0] * self._bits // 32), shape[1]
        words = tensors.get("weight_zero_point", packed, (torch.int32,))
        return unpack_fields(words.T, self._bits).T[: shape[0]]

    def _unsigned(self, values: Tensor) -> Tensor:
        return values.view(torch.uint8).add_(2 ** (self._bits - 1))

    def _inputs(self, has_groups: bool) -> torch.dtype | None:
        """Where no kernel quantizes activations as asked, they keep 16 bits."""
        given = self._activations
        suits = (
            given.values
            and given.get("num_bits", default=8) == 8
            and (given.get("type") == "float") == self._is_float
            and given.get("symmetric", default=True)
            and given.get("strategy", default="tensor") in ("tensor", "token")
            and (self._bits == 4 or (self._symmetric and not has_groups))
        )
        return None if not suits else _E4M3 if self._is_float else torch.int8
