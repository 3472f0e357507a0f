"""A model's `generate`, which takes the fused decoder where that gives what Transformers would."""

import sys
from typing import Any

import torch

from nybble._arguments import check_choice
from nybble.decoding.family import NotFusedError, check_family
from nybble.decoding.loop import FusedLoop
from nybble.parallel import is_split, share_random_state

# Beside the options of a GenerationConfig.
_FUSED_ARGUMENTS = ("inputs", "input_ids", "attention_mask", "generation_config", "streamer")


def context_length(config: Any) -> int:
    """The most positions that a model was made for."""
    config = config.get_text_config()
    limit: int = getattr(config, "max_position_embeddings", None) or sys.maxsize
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("linear", "dynamic", "yarn") and rope.get("factor"):
        return max(limit, int(rope.get("original_max_position_embeddings", limit) * rope["factor"]))
    return limit


class Generate:
    """Takes the arguments of Transformers' `generate`, and two more.

    Args:
        fused: False takes Transformers' own loop. True raises an error where that would be taken.
        kv_dtype: `torch.float8_e4m3fn` halves the fused decoder's cache. It implies `fused=True`.
    """

    def __init__(self, model: Any) -> None:
        self._model = model

    def __call__(
        self,
        *args: Any,
        fused: bool | None = None,
        kv_dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> Any:
        check_choice("fused", fused, (None, True, False))
        model = self._model
        self._check_prompt(
            args[0] if args else kwargs.get("inputs", kwargs.get("input_ids")), kwargs
        )
        if is_split(model):
            share_random_state(model.device)
        try:
            self._check_arguments(fused, args, kwargs)
            loop = FusedLoop(kwargs.get("streamer"), kv_dtype)
            return type(model).generate(
                model, *args, **kwargs | {"streamer": None, "custom_generate": loop}
            )
        except NotFusedError as error:
            if fused or kv_dtype is not None:
                raise ValueError(f"generate: the fused decoder cannot run, since {error}") from None
        return type(model).generate(model, *args, **kwargs)

    def _check_prompt(self, prompt: object, kwargs: dict[str, Any]) -> None:
        config = self._model.config
        if config.is_encoder_decoder or not isinstance(prompt, torch.Tensor) or prompt.dim() != 2:
            return
        length, limit = prompt.shape[1], context_length(config)
        if length > limit and kwargs.get("attention_mask") is not None:
            length = int(kwargs["attention_mask"].sum(-1).max())
        if length > limit:
            raise ValueError(
                f"generate: the prompt has {length} tokens, but the model's context is {limit}"
            )

    def _check_arguments(self, fused: bool | None, args: tuple[Any, ...], kwargs: Any) -> None:
        model = self._model
        if fused is False:
            raise NotFusedError("fused is False")
        check_family(model)
        if len(args) > 2:
            raise NotFusedError("more than the inputs and the config are given by position")
        for name, value in kwargs.items():
            is_given = value is not None and not (isinstance(value, list) and not value)
            if (
                is_given
                and name not in _FUSED_ARGUMENTS
                and not hasattr(model.generation_config, name)
            ):
                raise NotFusedError(f"{name} is given")
