"""Puts nybble's layers into Transformers models.

Transformers takes seconds to import, so each function imports it when it is called.
"""

import os
from collections import Counter
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn

from nybble._arguments import check_choice
from nybble._native import DeviceLike, ops, resolve_device
from nybble._quantize import quantize_to
from nybble._schemes import FLOAT_DTYPES, GroupSize, Scheme
from nybble.decoding import family
from nybble.decoding.generate import Generate
from nybble.layers import QuantizedLinear, is_replaceable, matrix_of, share_hooks
from nybble.parallel import Split, is_split, join_ranks, refuse_hooks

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
    tensor_parallel: bool = False,
) -> Model:
    """Replaces the model's `nn.Linear` and `Conv1D` layers in place, and returns the model.

    These stay as they are: the output head, layers that share a weight or that Transformers keeps
    in float32, layers too small to shrink or that may compute more than a product, and those in a
    module named in `skip`. Hooks pass to the new layers. With `device`, the model moves there, and
    never needs room there for its unquantized weights. If a layer cannot be quantized, the model
    is left unchanged. With `tensor_parallel`, under `torchrun`, each process keeps its share of
    each layer.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    scheme = Scheme.named(quantize, group_size, symmetric)
    if is_split(model):
        raise ValueError("the model is split over ranks already: quantize it in the same call")
    target, split = None if device is None else resolve_device(device), None
    if tensor_parallel:
        target, split = join_ranks(device), Split(getattr(model, "config", None))
        refuse_hooks(model)
    place = _keep_whole if split is None else split.layer
    layers = _layers_to_replace(model, scheme, [skip] if isinstance(skip, str) else skip)
    if not layers:
        raise ValueError(f"model, a {type(model).__name__}, holds no linear layer to quantize")

    replacements: dict[nn.Module, nn.Module] = {}
    for name, layer in layers.items():
        if layer not in replacements:
            replacements[layer] = place(name, _quantize_layer(name, layer, scheme, target))
    for name, layer in layers.items():
        model.set_submodule(name, replacements[layer])
    del layer, layers, replacements  # Frees the old weights before layers are stacked.
    _leave_fast_paths(model)
    return _finish(model, split, target)


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    quantize: str | None = None,
    dtype: torch.dtype | None = None,
    device: DeviceLike | None = None,
    *,
    group_size: GroupSize = "default",
    symmetric: bool | None = None,
    skip: Collection[str] = (),
    tensor_parallel: bool = False,
) -> "PreTrainedModel":
    """Loads a model from a folder or the Hugging Face hub, onto nybble's layers.

    An AWQ, GPTQ or compressed-tensors checkpoint is repacked. With `quantize`, an unquantized one
    goes through `convert`. `dtype` defaults to the checkpoint's, and `device` to the GPU if nybble
    runs on it.
    """
    from nybble.checkpoints.load import Checkpoint

    if quantize is not None:
        Scheme.named(quantize, group_size, symmetric)  # Fails before a long download.
    check_choice("dtype", dtype, (*FLOAT_DTYPES, None))
    target = join_ranks(device) if tensor_parallel else resolve_device(device)
    checkpoint = Checkpoint(os.fspath(name_or_path))
    if quantize is not None and checkpoint.is_quantized:
        raise ValueError(f"quantize is {quantize!r}, but {checkpoint.name!r} is quantized already")
    split = Split(checkpoint.config) if tensor_parallel else None
    model = checkpoint.load(dtype, target, _keep_whole if split is None else split.layer)
    if quantize is None:
        return _finish(model, split, target)
    options: Any = {"group_size": group_size, "symmetric": symmetric, "skip": skip}
    return convert(model, quantize, device=target, tensor_parallel=tensor_parallel, **options)


def weight_bytes(model: nn.Module, unquantized: bool = False) -> int:
    """The memory that a model's parameters and quantized weights take, or took before."""
    quantized = {layer.stored for layer in model.modules() if isinstance(layer, QuantizedLinear)}
    size = next((p.element_size() for p in model.parameters()), 2)
    packed = sum(w.shape.numel() * size if unquantized else w.nbytes for w in quantized)
    return sum(p.nbytes for p in model.parameters()) + packed


def _keep_whole(_name: str, layer: nn.Module) -> nn.Module:
    return layer


def _finish(model: Model, split: Split | None, device: torch.device | None) -> Model:
    if split is not None:
        split.finish(model)
    if family.is_in_family(model):
        for layer in model.get_submodule("model.layers").children():
            family.stack_projections(layer)
    if getattr(model, "can_generate", bool)() and "generate" not in vars(model):
        vars(model)["generate"] = Generate(model)
    return model if device is None else nn.Module.to(model, device)


def _layers_to_replace(
    model: nn.Module, scheme: Scheme, skip: Collection[str]
) -> dict[str, nn.Module]:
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
        if not name or not is_replaceable(name, layer) or layer is head:
            return False
        if owners[layer.get_parameter("weight")] > 1 or any(inside(name, part) for part in kept):
            return False
        matrix = matrix_of(layer)
        return bool(ops.packed_bytes(scheme.spec(matrix.shape, matrix.dtype)) < matrix.nbytes)

    return {name: layer for name, layer in modules.items() if wanted(name, layer)}


def _quantize_layer(
    name: str, layer: nn.Module, scheme: Scheme, device: torch.device | None
) -> QuantizedLinear:
    try:
        weight = quantize_to(scheme, matrix_of(layer).detach().to(device))
    except (ValueError, RuntimeError) as error:
        raise type(error)(f"layer {name}: {error}") from None
    bias = None if layer.bias is None else layer.get_parameter("bias")
    quantized = QuantizedLinear(weight, bias, transposed=not isinstance(layer, nn.Linear))
    share_hooks(layer, quantized)
    return quantized.train(layer.training)


def _leave_fast_paths(model: nn.Module) -> None:
    """torch's encoder would bypass its layers, and take their `weight` for a tensor."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
