"""The files of a checkpoint, in a folder or on the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any, NoReturn

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils.hub import cached_file


def find(model: str, filename: str) -> Path | None:
    """A model's file on this machine, downloaded if need be. A model may be just a config file."""
    if Path(model).is_file():
        return None
    path = cached_file(model, filename, _raise_exceptions_for_missing_entries=False)
    return None if path is None else Path(path)


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path.name} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path.name} holds a {type(value).__name__}, but must hold an object")
    return value


class TensorFiles:
    """The tensors in a model's safetensors files, which are mapped into memory, not read."""

    def __init__(self, model: str, stems: tuple[str, ...] = ("model",)) -> None:
        self._files: dict[str, tuple[str, Any]] = {}
        for stem in stems:
            if path := find(model, f"{stem}.safetensors"):
                self.name = path.name
                self._open(path)
                return
            if path := find(model, f"{stem}.safetensors.index.json"):
                self.name = path.name
                self._open_shards(model, read_json(path).get("weight_map"))
                return
        hint = "Pickles, such as pytorch_model.bin, are not loaded."
        raise ValueError(f"it has no {stems[0]}.safetensors. {hint}")

    def _open(self, path: Path) -> None:
        try:
            file: Any = safe_open(path, "pt")
        except SafetensorError as error:
            raise ValueError(f"{path.name} is cut short or damaged: {error}") from None
        self._files |= dict.fromkeys(file.keys(), (path.name, file))

    def _open_shards(self, model: str, shards: object) -> None:
        if not isinstance(shards, dict) or not all(isinstance(v, str) for v in shards.values()):
            raise ValueError(f"{self.name} has no weight_map from tensors to files")
        for shard in sorted(set(shards.values())):
            if Path(shard).is_absolute() or ".." in Path(shard).parts:
                raise ValueError(f"{self.name} lists {shard}, which is outside its folder")
            path = find(model, shard)
            if path is None:
                raise ValueError(f"{shard} is missing, though {self.name} lists it")
            self._open(path)
        for key, shard in shards.items():
            if key not in self._files:
                raise ValueError(f"{shard}: {key} is missing, though {self.name} lists it")

    def names(self) -> list[str]:
        return list(self._files)

    def __contains__(self, key: str) -> bool:
        return key in self._files

    def __getitem__(self, key: str) -> Tensor:
        if key not in self._files:
            self.fail(key, "is missing")
        tensor: Tensor = self._files[key][1].get_tensor(key)
        return tensor

    def fail(self, key: str, problem: str) -> NoReturn:
        raise ValueError(f"{self._files.get(key, (self.name,))[0]}: {key} {problem}") from None

    def fail_shape(self, key: str, stored: torch.Size, wanted: torch.Size) -> NoReturn:
        self.fail(key, f"has shape {list(stored)}, but config.json gives {list(wanted)}")


class LayerTensors:
    """The tensors of one quantized layer, checked and brought to a device as they are asked for.

    `name` is the layer's in the files, and `name_in_model` what Transformers makes of that.
    `shape` is `(n, k)` as the model has it, if it has such a layer.
    """

    def __init__(
        self,
        files: TensorFiles,
        name: str,
        name_in_model: str,
        device: torch.device,
        shape: tuple[int, int] | None = None,
        is_embedding: bool = False,
    ) -> None:
        self._files = files
        self.name = name
        self.name_in_model = name_in_model
        self.shape = shape
        self.is_embedding = is_embedding
        self._device = device

    def __contains__(self, suffix: str) -> bool:
        return f"{self.name}.{suffix}" in self._files

    def peek(self, suffix: str, dims: int | None = None) -> Tensor:
        tensor = self._files[f"{self.name}.{suffix}"]
        if dims not in (None, tensor.dim()):
            self.fail(suffix, f"has shape {list(tensor.shape)}, but must have {dims} dimensions")
        return tensor

    def get(self, suffix: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> Tensor:
        tensor = self.peek(suffix)
        if tensor.shape != shape and (tensor.numel() != 1 or max(shape, default=1) != 1):
            self.fail(suffix, f"has shape {list(tensor.shape)}, but the config gives {list(shape)}")
        if tensor.dtype not in dtypes:
            self.fail(suffix, f"is {tensor.dtype}, but must be {' or '.join(map(str, dtypes))}")
        return tensor.to(self._device, copy=True).reshape(shape)  # A copy is aligned.

    def fail(self, suffix: str, problem: str) -> NoReturn:
        self._files.fail(f"{self.name}.{suffix}", problem)
