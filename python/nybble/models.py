"""Puts nybble's layers into Transformers models.

Transformers takes seconds to import, so each function imports it when it is called.
"""

import os
from collections import Counter
from collections.abc import Collection
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import nn

from nybble._arguments import check_choice
from nybble._native import DeviceLike, ops, resolve_device
from nybble._quantize import quantize_to
from nybble._schemes import FLOAT_DTYPES, GroupSize, Scheme
from nybble.layers import QuantizedLinear

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Model = TypeVar("Model", bound=nn.Module)


def convert(
    model: Model,
    quantize: str = "w4a16",
    *,
    group_size: GroupSize = "default",
    symmetric: bool | None = None,
    skip: Collection[str] = (),
    device: DeviceLike | None = None,
) -> Model:
    """Replaces the model's `nn.Linear` and `Conv1D` layers in place, and returns the model.

    These stay as they are: the output head, layers that share a weight or that Transformers keeps
    in float32, layers too small to shrink, and those in a module named in `skip`. With `device`,
    the model moves there, and never needs room there for its unquantized weights. If a layer
    cannot be quantized, the model is left unchanged.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    scheme = Scheme.named(quantize, group_size, symmetric)
    target = None if device is None else resolve_device(device)
    layers = _layers_to_replace(model, scheme, [skip] if isinstance(skip, str) else skip)
    if not layers:
        raise ValueError(f"model, a {type(model).__name__}, holds no linear layer to quantize")

    replacements: dict[nn.Module, QuantizedLinear] = {}
    for name, layer in layers.items():
        if layer not in replacements:
            replacements[layer] = _quantize_layer(name, layer, scheme, target)
    for name, layer in layers.items():
        model.set_submodule(name, replacements[layer])
    return model if target is None else model.to(target)


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    quantize: str | None = None,
    dtype: torch.dtype | None = None,
    device: DeviceLike | None = None,
    *,
    group_size: GroupSize = "default",
    symmetric: bool | None = None,
    skip: Collection[str] = (),
) -> "PreTrainedModel":
    """Loads an unquantized model from a folder or the Hugging Face hub, and converts it.

    `dtype` defaults to the checkpoint's, and `device` to the GPU if nybble runs on it.
    """
    if quantize is not None:
        Scheme.named(quantize, group_size, symmetric)  # Fails before a long download.
    check_choice("dtype", dtype, (*FLOAT_DTYPES, None))
    target = resolve_device(device)
    model = _load(os.fspath(name_or_path), dtype)
    if quantize is None:
        return nn.Module.to(model, target)
    return convert(
        model, quantize, group_size=group_size, symmetric=symmetric, skip=skip, device=target
    )


def weight_bytes(model: nn.Module) -> int:
    """The memory that a model's parameters and quantized weights take."""
    quantized = (layer.weight for layer in model.modules() if isinstance(layer, QuantizedLinear))
    return sum(p.nbytes for p in model.parameters()) + sum(w.nbytes for w in quantized)


def _load(name: str, dtype: torch.dtype | None) -> "PreTrainedModel":
    import transformers
    from safetensors import SafetensorError

    try:
        config = transformers.AutoConfig.from_pretrained(name)
        if getattr(config, "quantization_config", None):
            raise ValueError("it is quantized already")
        architecture = (config.architectures or ["AutoModel"])[0]
        model_class = getattr(transformers, architecture, transformers.AutoModel)
        model: PreTrainedModel = model_class.from_pretrained(
            name, config=config, dtype=dtype or "auto"
        )
    except (OSError, ValueError, SafetensorError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"the model is {name!r}, which cannot be loaded: {reason}") from error
    return model


def _matrix(layer: nn.Module) -> torch.Tensor:
    """A layer's weight as `[n, k]`."""
    weight = layer.get_parameter("weight")
    return weight if isinstance(layer, nn.Linear) else weight.T


def _layers_to_replace(
    model: nn.Module, scheme: Scheme, skip: Collection[str]
) -> dict[str, nn.Module]:
    from transformers.pytorch_utils import Conv1D

    modules = dict(model.named_modules(remove_duplicate=False))

    def inside(name: str, part: str) -> bool:
        return f".{part}." in f".{name}."

    for part in skip:
        if not any(inside(name, part) for name in modules):
            raise ValueError(f"skip has {part!r}, but the model has no module of that name")
    kept = [*skip, *(getattr(model, "_keep_in_fp32_modules", None) or ())]
    head = getattr(model, "get_output_embeddings", lambda: None)()
    owners = Counter(p for module in model.modules() for p in module.parameters(recurse=False))

    def wanted(name: str, layer: nn.Module) -> bool:
        # Subclasses may compute something else.
        if not name or type(layer) not in (nn.Linear, Conv1D) or layer is head:
            return False
        if owners[layer.get_parameter("weight")] > 1 or any(inside(name, part) for part in kept):
            return False
        matrix = _matrix(layer)
        return bool(ops.packed_bytes(scheme.spec(matrix.shape, matrix.dtype)) < matrix.nbytes)

    return {name: layer for name, layer in modules.items() if wanted(name, layer)}


def _quantize_layer(
    name: str, layer: nn.Module, scheme: Scheme, device: torch.device | None
) -> QuantizedLinear:
    try:
        weight = quantize_to(scheme, _matrix(layer).detach().to(device))
    except (ValueError, RuntimeError) as error:
        raise type(error)(f"layer {name}: {error}") from None
    bias = None if layer.bias is None else layer.get_parameter("bias")
    return QuantizedLinear(weight, bias, transposed=not isinstance(layer, nn.Linear))
