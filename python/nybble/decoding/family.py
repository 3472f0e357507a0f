"""Which Transformers models the fused decoder stands in for, and where their parts are."""

from functools import cache
from typing import Any

import torch
from torch import nn

from nybble._schemes import DTYPES
from nybble.layers import QuantizedLinear, stack_layers

FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")
QKV = ("q_proj", "k_proj", "v_proj")
GATE_UP = ("gate_proj", "up_proj")

_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "ReLU": "relu",
}
_PARTS = ("ForCausalLM", "Model", "DecoderLayer", "Attention", "MLP", "RMSNorm", "RotaryEmbedding")
_MODULES = {
    *(family + part for family in FAMILIES for part in _PARTS),
    *_ACTIVATIONS,
    *("ModuleList", "Embedding", "Linear", "QuantizedLinear"),
}
_PACKAGES = ("torch.nn.modules.", "transformers.", "nybble.")
_MAX_HEAD_SIZE = 256


class NotFusedError(ValueError):
    """Says why a model or a call must take Transformers' own path."""


def is_in_family(model: nn.Module) -> bool:
    return type(model).__name__ in (f"{family}ForCausalLM" for family in FAMILIES)


def check_family(model: nn.Module) -> None:
    if not is_in_family(model):
        raise NotFusedError(f"a {type(model).__name__} is not one of {', '.join(FAMILIES)}")


def stack_projections(layer: Any) -> None:
    stack_layers(layer.self_attn, QKV)
    stack_layers(layer.mlp, GATE_UP, interleaves=True)


def activation_of(mlp: Any) -> str:
    return _ACTIVATIONS[type(mlp.act_fn).__name__]


def window_of(attention: Any) -> int | None:
    is_mistral = type(attention).__name__ == "MistralAttention"
    return getattr(attention.config if is_mistral else attention, "sliding_window", None)


def check_fusable(model: Any, length: int) -> None:
    """Raises NotFusedError unless the decoder computes what the modules would, to that length."""
    check_family(model)
    embedding = model.model.embed_tokens.weight
    if embedding.dtype not in DTYPES:
        raise NotFusedError(f"the model is in {embedding.dtype}, not in float16 or bfloat16")
    form, modules = (embedding.dtype, embedding.device), [model]
    for module in modules:  # Unlike `named_modules`, this builds no names.
        modules += module._modules.values()
        if fault := _fault_of(module, form):
            name = next(name for name, other in model.named_modules() if other is module)
            raise NotFusedError(f"{name or 'the model'} {fault}")

    attention, config = model.model.layers[0].self_attn, model.config
    if attention.head_dim % 8 or attention.head_dim > _MAX_HEAD_SIZE:
        raise NotFusedError(f"heads have size {attention.head_dim}, not a multiple of 8 up to 256")
    if model.training and attention.attention_dropout:
        raise NotFusedError("the model is training, with dropout")
    if not getattr(config, "is_causal", True):
        raise NotFusedError("the model is not causal")
    rope = model.model.rotary_emb.rope_type
    if rope == "longrope" or ("dynamic" in rope and length > config.max_position_embeddings):
        raise NotFusedError(f"its RoPE, {rope!r}, changes with the length")


@cache
def _is_known(kind: type) -> bool:
    return kind.__name__ in _MODULES and kind.__module__.startswith(_PACKAGES)


def _fault_of(module: nn.Module, form: tuple[torch.dtype, torch.device]) -> str | None:
    kind: type = type(module)
    if not _is_known(kind):
        return f"is a {kind.__name__}"
    extras = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    # Transformers itself may give a module a kernel from the hub, which computes the same.
    if "forward" in vars(module) and not hasattr(kind, "kernel_layer_name"):
        extras.append(module.forward)
    for extra in extras:
        if not str(getattr(extra, "__module__", "")).startswith(_PACKAGES):
            return "has a hook, or a forward of its own"
    suits = True
    for parameter in module._parameters.values():
        suits &= parameter is None or (parameter.dtype, parameter.device) == form
    if isinstance(module, QuantizedLinear):
        weight = module.stored
        suits &= (form[0] if weight._spec.inputs else weight.dtype, weight.device) == form
    return None if suits else f"is not in {form[0]} on {form[1]}, as the embedding is"
