"""Writes a converted model as a compressed-tensors checkpoint."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from math import gcd
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from nybble._weight import Weight
from nybble.checkpoints.files import read_json
from nybble.checkpoints.stored import pack_fields
from nybble.layers import QuantizedLinear


def check_destination(folder: Path, overwrite: bool) -> None:
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    if not overwrite:
        raise FileExistsError(f"{folder} exists. Pass --overwrite to replace it")
    if not (folder / "config.json").is_file() or any(path.is_dir() for path in folder.iterdir()):
        raise FileExistsError(f"{folder} is not just a checkpoint, so it will not be replaced")


@contextmanager
def replacing(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Gives an empty folder, which takes the name of `folder` only if all goes well."""
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix=f".{folder.name}.", dir=folder.parent))
    new, old = work / "new", work / "old"
    try:
        new.mkdir()
        yield new
        check_destination(folder, overwrite)
        if folder.exists():
            folder.rename(old)
        new.rename(folder)
    finally:
        if old.exists() and not folder.exists():
            old.rename(folder)
        shutil.rmtree(work)


def unwritable_layers(model: nn.Module, group_size: int | None) -> list[str]:
    """compressed-tensors takes only `nn.Linear`, in whole groups."""
    return [
        name
        for name, layer in model.named_modules()
        if type(layer).__name__ == "Conv1D"
        or (group_size and isinstance(layer, nn.Linear) and layer.in_features % 32)
    ]


def write(model: Any, folder: Path) -> None:
    """The model's quantized layers have one scheme, and none is among `unwritable_layers`."""
    layers = {n: m for n, m in model.named_modules() if isinstance(m, QuantizedLinear)}
    groups: dict[int | None, dict[str, Any]] = {}
    try:
        for name, layer in layers.items():
            weight = layer.weight
            size = weight.group_size and gcd(weight.group_size, weight.shape[1])
            groups.setdefault(size, _settings(weight, size))["targets"].append(name)
            model.set_submodule(name, _holder(_tensors(weight, size), layer.bias))
        model.save_pretrained(folder, save_original_format=not _converts_tensors(model))
    finally:
        for name, layer in layers.items():
            model.set_submodule(name, layer)

    most = max(groups.values(), key=lambda group: len(group["targets"]))
    most["targets"] = ["Linear"]
    path = folder / "config.json"
    config = read_json(path)
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": most["format"],
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups.values())},
        "ignore": [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)],
    }
    path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _converts_tensors(model: Any) -> bool:
    """Whether Transformers joins or splits tensors between this model and its original format.

    It would do so to `weight_shape` too, and would lose unquantized experts on the way back.
    """
    return any(isinstance(t, WeightConverter) for t in get_model_conversion_mapping(model))


def _settings(weight: Weight, group_size: int | None) -> dict[str, Any]:
    kind = "float" if weight.scheme == "fp8" else "int"
    inputs = {"num_bits": 8, "type": kind, "symmetric": True, "strategy": "token", "dynamic": True}
    return {
        "targets": [],
        "format": f"{kind}-quantized" if _is_unpacked(weight) else "pack-quantized",
        "weights": {
            "num_bits": weight.bits,
            "type": kind,
            "symmetric": weight.symmetric,
            "strategy": "group" if group_size else "channel",
            "group_size": group_size,
        },
        "input_activations": inputs if weight._spec.inputs else None,
    }


def _is_unpacked(weight: Weight) -> bool:
    return weight.scheme in ("w8a8", "fp8")


def _tensors(weight: Weight, group_size: int | None) -> dict[str, Tensor]:
    codes = weight.unpack().in_groups_of(group_size) if group_size else weight.unpack()
    tensors = {"weight_scale": codes.scales}
    if weight.scheme == "fp8":
        tensors["weight"] = codes.codes.view(torch.float8_e4m3fn)
    elif _is_unpacked(weight):
        tensors["weight"] = (codes.codes ^ 128).view(torch.int8)
    else:
        tensors["weight_packed"] = pack_fields(codes.codes, codes.bits)
        tensors["weight_shape"] = torch.tensor(weight.shape)
    if codes.zeros is not None:
        tensors["weight_zero_point"] = pack_fields(codes.zeros.T, codes.bits).T
    return tensors


def _holder(tensors: dict[str, Tensor], bias: Tensor | None) -> nn.Module:
    holder = nn.Module()
    for name, tensor in (tensors if bias is None else tensors | {"bias": bias}).items():
        holder.register_buffer(name, tensor.detach().cpu().contiguous())
    return holder
