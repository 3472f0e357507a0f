"""Which Transformers models the fused decoder stands in for, and where their parts are."""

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


def stack_projections(model: Any) -> None:
    for layer in model.model.layers:
        stack_layers(layer.self_attn, QKV)
        stack_layers(layer.mlp, GATE_UP, interleaves=True)


def activation_of(mlp: Any) -> str:
    return _ACTIVATIONS[type(mlp.act_fn).__name__]


def window_of(attention: Any) -> int | None:
    is_mistral = type(attention).__name__ == "MistralAttention"
    return getattr(attention.config if is_mistral else attention, "sliding_window", None)


def check_fusable(model: Any, length: int) -> None:
    """Raises NotFusedError unless the decoder computes what the modules would, to that length."""
    if not is_in_family(model):
        raise NotFusedError(f"a {type(model).__name__} is not one of {', '.join(FAMILIES)}")
    embedding = model.model.embed_tokens.weight
    if embedding.dtype not in DTYPES:
        raise NotFusedError(f"the model is in {embedding.dtype}, not in float16 or bfloat16")
    for name, module in model.named_modules():
        _check_module(name or "the model", module, embedding.dtype, embedding.device)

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


def _check_module(name: str, module: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    kind = type(module)
    if kind.__name__ not in _MODULES or not kind.__module__.startswith(_PACKAGES):
        raise NotFusedError(f"{name} is a {kind.__name__}")
    extras = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    # Transformers itself may give a module a kernel from the hub, which computes the same.
    if "forward" in vars(module) and not hasattr(kind, "kernel_layer_name"):
        extras.append(module.forward)
    if any(not str(getattr(extra, "__module__", "")).startswith(_PACKAGES) for extra in extras):
        raise NotFusedError(f"{name} has a hook, or a forward of its own")
    forms = [(p.dtype, p.device) for p in module._parameters.values() if p is not None]
    if isinstance(module, QuantizedLinear):
        weight = module.stored
        forms.append((dtype if weight._spec.inputs else weight.dtype, weight.device))
    if any(form != (dtype, device) for form in forms):
        raise NotFusedError(f"{name} is not in {dtype} on {device}, as the embedding is")
