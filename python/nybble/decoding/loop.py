"""The loop of `generate`. The GPU runs a step ahead of what the host has seen."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from nybble.decoding.family import NotFusedError, check_fusable
from nybble.decoding.sampler import Sampler
from nybble.decoding.session import Session, open_session


class FusedLoop:
    """A `custom_generate` for Transformers, which has by then worked out the options."""

    def __init__(self, streamer: Any, kv_dtype: torch.dtype | None) -> None:
        self._streamer = streamer
        self._kv_dtype = kv_dtype

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Tensor:
        config = generation_config
        _check_options(config)
        check_fusable(model, config.max_length)
        sampler = Sampler(logits_processor, bool(config.do_sample), input_ids)
        text = input_ids.cpu()
        prompts = _without_padding(text, model_kwargs.get("attention_mask"))
        count = config.max_length - text.shape[1]
        pads = config.eos_token_id is not None
        pad = int(config._pad_token_tensor) if pads else 0

        is_done = torch.zeros(len(text), dtype=torch.bool, device="cpu")
        with open_session(model, len(text), count - 1, self._kv_dtype) as session:
            logits = session.prefill(prompts)
            if self._streamer is not None:
                self._streamer.put(text)
            for tokens in _new_tokens(session, sampler, logits, count):
                # A sequence that has ended goes on decoding, unseen.
                tokens = tokens.masked_fill(is_done, pad) if pads else tokens
                text = torch.cat([text, tokens[:, None]], 1)
                if self._streamer is not None:
                    self._streamer.put(tokens)
                is_done = is_done | stopping_criteria(text, None)
                if is_done.all():
                    break
        if self._streamer is not None:
            self._streamer.end()
        return text.to(input_ids.device, copy=True)


def _check_options(config: Any) -> None:
    mode = config.get_generation_mode().value
    if mode not in ("greedy_search", "sample"):
        raise NotFusedError(f"the options call for {mode}")
    if config.return_dict_in_generate:
        raise NotFusedError("return_dict_in_generate is set")
    if config.cache_implementation not in (None, "dynamic"):
        raise NotFusedError(f"cache_implementation is {config.cache_implementation!r}")


def _without_padding(text: Tensor, mask: Tensor | None) -> list[Tensor]:
    if text.numel() == 0:
        raise NotFusedError("the prompt is empty")
    if mask is None:
        return list(text)
    is_token = mask.cpu() != 0
    is_left_padded = (is_token[:, 1:] >= is_token[:, :-1]).all() and is_token[:, -1].all()
    if mask.shape != text.shape or not is_left_padded:
        raise NotFusedError("attention_mask hides more than padding on the left")
    return [row[kept] for row, kept in zip(text, is_token, strict=True)]


def _new_tokens(session: Session, sampler: Sampler, logits: Tensor, count: int) -> Iterator[Tensor]:
    """Each step's tokens on the CPU, from the prompts' logits on."""
    on_gpu = logits.is_cuda
    copies = [
        torch.empty(len(logits), dtype=torch.int32, device="cpu", pin_memory=on_gpu)
        for _ in range(2)
    ]
    events = [torch.cuda.Event() for _ in range(2 * on_gpu)]
    seen = 0
    for step in range(count):
        sampler.pick(logits if step == 0 else session.step(), session.ids)
        copies[step % 2].copy_(session.ids, non_blocking=True)
        if on_gpu:
            events[step % 2].record()
        runs_ahead = session.has_graph and step + 1 < count
        while seen <= step - runs_ahead:
            if on_gpu:
                events[seen % 2].synchronize()
            yield copies[seen % 2].long()
            seen += 1
