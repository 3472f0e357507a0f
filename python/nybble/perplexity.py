"""A causal language model's perplexity."""

import math
from typing import Any

import torch

from nybble.decoding.generate import context_length

_WINDOW = 512


@torch.inference_mode()
def perplexity(model: Any, tokens: torch.Tensor) -> float:
    """Each token but the first is predicted once, from the earlier ones in its window."""
    size = min(_WINDOW, context_length(model.config))
    loss = 0.0
    for start in range(0, len(tokens) - 1, size):
        window = tokens[start : start + size + 1].to(model.device)
        logits = model(window[None, :-1], use_cache=False).logits[0].float()
        loss += torch.nn.functional.cross_entropy(logits, window[1:], reduction="sum").item()
    return math.exp(loss / (len(tokens) - 1))
