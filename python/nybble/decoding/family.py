"""Which Transformers models the fused decoder stands in for, and where their parts are."""

from functools import cache
from typing import Any

import torch
from torch import nn

from nybble._schemes import DTYPES
from nybble.layers import QuantizedLinear, interleave_halves, stack_layers

FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "Phi3", "Gemma", "Gemma2", "Gemma3")

_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "ReLU": "relu",
}
_PARTS = ("ForCausalLM", "Model", "DecoderLayer", "Attention", "MLP", "RMSNorm", "RotaryEmbedding")
_GEMMA_PARTS = ("TextModel", "TextScaledWordEmbedding")
_MODULES = {
    *(family + part for family in FAMILIES for part in (*_PARTS, *_GEMMA_PARTS)),
    *_ACTIVATIONS,
    *("ModuleList", "Dropout", "Embedding", "Linear", "QuantizedLinear"),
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


def qkv_of(attention: Any) -> list[nn.Module]:
    if hasattr(attention, "qkv_proj"):
        return [attention.qkv_proj]
    return [attention.q_proj, attention.k_proj, attention.v_proj]


def gate_up_of(mlp: Any) -> list[nn.Module]:
    return [mlp.gate_up_proj] if hasattr(mlp, "gate_up_proj") else [mlp.gate_proj, mlp.up_proj]


def stack_projections(layer: Any) -> None:
    qkv, gate_up = qkv_of(layer.self_attn), gate_up_of(layer.mlp)
    if len(qkv) == 1:
        interleave_halves(*gate_up)
    else:
        stack_layers(layer.self_attn, qkv)
        stack_layers(layer.mlp, gate_up, interleaves=True)


def activation_of(mlp: Any) -> str:
    return _ACTIVATIONS[type(getattr(mlp, "act_fn", None) or mlp.activation_fn).__name__]


def window_of(attention: Any) -> int | None:
    is_shared = type(attention).__name__ in ("MistralAttention", "Phi3Attention")
    return getattr(attention.config if is_shared else attention, "sliding_window", None)


def softcap_of(attention: Any) -> float | None:
    is_capped = type(attention).__name__ == "Gemma2Attention"
    return attention.attn_logit_softcapping if is_capped else None


def logit_cap_of(model: Any) -> float | None:
    is_capped = type(model).__name__ in ("Gemma2ForCausalLM", "Gemma3ForCausalLM")
    return model.config.final_logit_softcapping if is_capped else None


def rope_kinds(rotary: Any) -> list[tuple[str, ...]]:
    """For each RoPE that layers may have, the further arguments of the module that makes it."""
    kinds = rotary.rope_type
    return [(kind,) for kind in kinds] if isinstance(kinds, dict) else [()]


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
    _check_registries(config)
    if attention.head_dim % 8 or attention.head_dim > _MAX_HEAD_SIZE:
        raise NotFusedError(f"heads have size {attention.head_dim}, not a multiple of 8 up to 256")
    if model.training and (attention.attention_dropout or getattr(config, "resid_pdrop", 0)):
        raise NotFusedError("the model is training, with dropout")
    if not (getattr(config, "is_causal", True) and attention.is_causal):
        raise NotFusedError("the model is not causal")
    for kind in rope_kinds(model.model.rotary_emb):
        _check_rope(
            config, config.rope_parameters[kind[0]] if kind else config.rope_parameters, length
        )


def _check_rope(config: Any, rope: dict[str, Any], length: int) -> None:
    kind = rope["rope_type"]
    if rope.get("partial_rotary_factor", 1) != 1:
        raise NotFusedError("its RoPE turns only a part of each head")
    if kind == "longrope" or "dynamic" in kind:
        limit = (
            rope["original_max_position_embeddings"]
            if kind == "longrope"
            else config.max_position_embeddings
        )
        if length > limit:
            raise NotFusedError(f"its RoPE, {kind!r}, changes after {limit} tokens")


def _check_registries(config: Any) -> None:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS  # Takes seconds.

    name, hooks = config._attn_implementation, nn.modules.module
    if name in ALL_ATTENTION_FUNCTIONS and _is_foreign(ALL_ATTENTION_FUNCTIONS[name]):
        raise NotFusedError(f"its attention, {name!r}, is not one of Transformers' own")
    if hooks._global_forward_pre_hooks or hooks._global_forward_hooks:
        raise NotFusedError("a hook is registered for all modules")


def _is_foreign(function: object) -> bool:
    return not str(getattr(function, "__module__", "")).startswith(_PACKAGES)


@cache
def _is_known(kind: type) -> bool:
    return kind.__name__ in _MODULES and kind.__module__.startswith(_PACKAGES)


def _fault_of(module: nn.Module, form: tuple[torch.dtype, torch.device]) -> str | None:
    kind: type = type(module)
    if not _is_known(kind):
        return f"is a {kind.__name__}"
    # Transformers itself may give a module a kernel from the hub, which computes the same.
    forward = (type(module) if hasattr(kind, "kernel_layer_name") else module).forward
    hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
    if _is_foreign(forward) or (hooks and any(map(_is_foreign, hooks))):
        return "has a hook, or a forward of its own"
    suits = True
    for parameter in module._parameters.values():
        suits &= parameter is None or (parameter.dtype, parameter.device) == form
    if isinstance(module, QuantizedLinear):
        weight = module.stored
        suits &= (form[0] if weight._spec.inputs else weight.dtype, weight.device) == form
    return None if suits else f"is not in {form[0]} on {form[1]}, as the embedding is"
