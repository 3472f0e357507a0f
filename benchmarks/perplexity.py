"""A causal language model's perplexity on a text file, before and after quantizing."""

import argparse
import math
from pathlib import Path

import torch
from transformers import AutoTokenizer

import nybble

WINDOW = 512


@torch.inference_mode()
def perplexity(model: torch.nn.Module, tokens: torch.Tensor) -> float:
    """Each token but the first is predicted once, from the earlier ones in its window."""
    loss = 0.0
    for start in range(0, len(tokens) - 1, WINDOW):
        window = tokens[start : start + WINDOW + 1]
        logits = model(window[None, :-1]).logits[0].float()
        loss += torch.nn.functional.cross_entropy(logits, window[1:], reduction="sum").item()
    return math.exp(loss / (len(tokens) - 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    args = parser.parse_args()
    text = " ".join(args.text.read_text(encoding="utf-8").split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text)["input_ids"])
    print(f"{len(tokens)} tokens")
    for scheme, group_size in [(None, None), ("w8a16", None), ("w4a16", 128), ("w4a16", 32)]:
        model = nybble.from_pretrained(args.model, scheme, group_size=group_size)
        value = perplexity(model, tokens.to(model.device))
        print(f"{scheme or 'unquantized'}, group size {group_size}: {value:.2f}")


if __name__ == "__main__":
    main()
