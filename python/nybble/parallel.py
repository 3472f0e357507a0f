"""Tensor parallelism for the Llama family, over torch.distributed's default group."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nybble._derivatives import is_forward_mode
from nybble._native import DeviceLike, resolve_device
from nybble.layers import QuantizedLinear, dense_layer, has_own_forward

_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
_BY_OUTPUTS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
_BY_INPUTS = ("o_proj", "down_proj")


def join_ranks(device: DeviceLike | None) -> torch.device:
    """Starts the process group that `torchrun` describes, if need be. Returns this one's device."""
    if not dist.is_initialized() and "RANK" not in os.environ:
        raise ValueError("tensor_parallel is True, but the program was not started by torchrun")
    if device in (None, "cuda") and resolve_device(device).type == "cuda":
        device = f"cuda:{os.environ.get('LOCAL_RANK', torch.cuda.current_device())}"
    target = resolve_device(device)
    if target.type == "cuda":
        torch.cuda.set_device(target)
    if not dist.is_initialized():
        dist.init_process_group("nccl" if target.type == "cuda" else "gloo")
    return target


def is_split(model: nn.Module) -> bool:
    return bool(getattr(model, "_is_split_over_ranks", False))


def refuse_hooks(model: nn.Module) -> None:
    """A hook on a layer that is cut would see only a share of its input or of its result."""
    for name, layer in model.named_modules():
        is_cut = name.rpartition(".")[2] in _BY_OUTPUTS + _BY_INPUTS
        if is_cut and (layer._forward_pre_hooks or layer._forward_hooks or has_own_forward(layer)):
            raise ValueError(
                f"tensor_parallel is True, but {name} has a hook, or a forward of its own"
            )


def share_random_state(device: torch.device) -> None:
    """Gives every rank the generator of the first, so that all sample the same tokens."""
    generator = torch.default_generator
    if device.type == "cuda":
        generator = torch.cuda.default_generators[device.index]
    state = generator.get_state().to(device)
    dist.broadcast(state, 0)
    generator.set_state(state.cpu())


class Split:
    """Cuts a model's layers down to this rank's heads, and its share of the MLP's columns."""

    def __init__(self, config: Any) -> None:
        if getattr(config, "model_type", None) not in _MODEL_TYPES:
            kinds = ", ".join(map(str.capitalize, _MODEL_TYPES))
            raise ValueError(f"tensor_parallel is True, but the model is not one of {kinds}")
        self._rank, self._world = dist.get_rank(), dist.get_world_size()
        self._done: set[str] = set()
        self._heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        self._kv_parts = min(kv_heads, self._world)  # With more ranks, some have the same KV head.
        self._kv_heads = kv_heads // self._kv_parts
        if self._heads % self._world or max(kv_heads, self._world) % self._kv_parts:
            raise ValueError(
                f"there are {self._world} ranks, but they must divide the {self._heads} heads, "
                f"and divide or be a multiple of the {kv_heads} KV heads"
            )

    def layer(self, name: str, layer: Any) -> nn.Module:
        """This rank's part of an `nn.Linear` or a `QuantizedLinear`."""
        self._done.add(name)
        role = name.rpartition(".")[2]
        if role not in _BY_OUTPUTS + _BY_INPUTS:
            return layer  # type: ignore[no-any-return]
        dim = int(role in _BY_INPUTS)
        parts = self._kv_parts if role in ("k_proj", "v_proj") else self._world
        index = self._rank * parts // self._world
        bias = layer.bias
        if bias is not None:
            bias = bias.tensor_split(parts)[index] if dim == 0 else bias if index == 0 else None
        part: nn.Module
        if isinstance(layer, QuantizedLinear):
            part = QuantizedLinear(
                layer.weight.shard(index, parts, dim), bias, x_scale=layer.x_scale
            )
        else:
            part = dense_layer(layer.weight.tensor_split(parts, dim)[index], bias)
        if dim == 1:
            part.register_forward_hook(_add_up)
        return part

    def finish(self, model: Any) -> None:
        """Cuts the layers that have not been through `layer`."""
        for name, layer in list(model.named_modules()):
            if isinstance(layer, nn.Linear | QuantizedLinear) and name not in self._done:
                model.set_submodule(name, self.layer(name, layer))
        for layer in model.model.layers:
            layer.self_attn.num_key_value_groups = self._heads // self._world // self._kv_heads
        model._is_split_over_ranks = True


def _add_up(_layer: nn.Module, _args: object, result: Tensor) -> None:
    if is_forward_mode():
        _refuse_gradient(result)
    dist.all_reduce(result.detach())
    if result.requires_grad:
        result.register_hook(_refuse_gradient)


def _refuse_gradient(_grad: Tensor) -> None:
    raise RuntimeError("the model is split over ranks, and so has no gradients")
