"""Transformers' logits processors, as settings of `sample`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nybble._decoder_ops import BANNED, REPEATED, sample
from nybble.decoding.family import NotFusedError
from nybble.graphs import GENERATOR_LOCK

# For each processor, an option of `sample` and the attribute that has its value.
_OPTIONS = {
    "RepetitionPenaltyLogitsProcessor": ("repetition_penalty", "penalty"),
    "TemperatureLogitsWarper": ("temperature", "temperature"),
    "TopKLogitsWarper": ("top_k", "top_k"),
    "TopPLogitsWarper": ("top_p", "top_p"),
}


class Sampler:
    """Draws from torch's generator as `torch.multinomial` does, so a seed gives the same text."""

    def __init__(self, processors: Sequence[Any], draws: bool, prompts: Tensor) -> None:
        self._draws = draws
        self._prompts = prompts
        self._options: dict[str, Any] = {}
        self._banned_steps = 0
        self._banned = prompts.new_empty(0)
        self._marks: Tensor | None = None
        self._steps = 0
        for processor in processors:
            self._add(processor)

    def _add(self, processor: Any) -> None:
        name = type(processor).__name__
        if name in _OPTIONS:
            option, attribute = _OPTIONS[name]
            self._options[option] = getattr(processor, attribute)
            return
        if name == "MinLengthLogitsProcessor":
            steps = processor.min_length - self._prompts.shape[1]
        elif name == "MinNewTokensLengthLogitsProcessor":
            steps = processor.min_new_tokens
        else:
            raise NotFusedError(f"the options call for a {name}")
        self._banned_steps = max(self._banned_steps, steps)
        self._banned = processor.eos_token_id

    def pick(self, logits: Tensor, out: Tensor) -> None:
        penalizes = "repetition_penalty" in self._options
        if self._steps == 0 and (penalizes or self._banned_steps > 0):
            self._marks = self._first_marks(logits, penalizes)
        elif self._steps == self._banned_steps and self._marks is not None:
            self._marks = self._marks & REPEATED if penalizes else None
        noise = None
        if self._draws:
            with GENERATOR_LOCK:
                noise = torch.empty_like(logits, dtype=torch.float32).exponential_()
        sample(logits, noise, marks=self._marks, out=out, **self._options)
        if penalizes and self._marks is not None:
            self._marks.scatter_(1, out[:, None].long(), REPEATED)
        self._steps += 1

    def _first_marks(self, logits: Tensor, penalizes: bool) -> Tensor:
        """Padding counts as repeated, and a token outside the vocabulary as nothing."""
        batch, vocabulary = logits.shape
        marks = logits.new_zeros(batch, vocabulary + 8, dtype=torch.uint8)

        def columns(tokens: Tensor) -> Tensor:
            tokens = tokens.to(logits.device, torch.int64)
            return tokens.where((tokens >= 0) & (tokens < vocabulary), vocabulary)

        if penalizes:
            marks.scatter_(1, columns(self._prompts), REPEATED)
        if self._banned_steps > 0:
            marks[:, columns(self._banned)] |= BANNED
        return marks[:, :vocabulary]
