"""Swaps int8 feed-forward layers into a BERT encoder, and compares its sentence embeddings.

Every other sentence calibrates the layers, and the rest are embedded.
"""

import argparse
import copy
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModel, AutoTokenizer

import nybble

SENTENCES = Path(__file__).with_name("sentences.txt")


def embed(model: Any, batch: Any) -> torch.Tensor:
    """The mean over each sentence's tokens, at length 1."""
    states = model(**batch).last_hidden_state.float()
    return nn.functional.normalize((states * batch["attention_mask"][..., None]).sum(1))


def layer_inputs(model: Any, batch: Any) -> list[torch.Tensor]:
    """What each feed-forward layer is given, without the padding."""
    inputs: list[torch.Tensor] = []
    is_token = batch["attention_mask"].bool()
    hooks = [
        layer.intermediate.register_forward_pre_hook(lambda _, x: inputs.append(x[0][is_token]))
        for layer in model.encoder.layer
    ]
    model(**batch)
    for hook in hooks:
        hook.remove()
    return inputs


def with_int8_layers(model: Any, inputs: list[torch.Tensor], mode: int, sparse: bool) -> Any:
    model = copy.deepcopy(model)
    for layer, x in zip(model.encoder.layer, inputs, strict=True):
        first, second = layer.intermediate.dense, layer.output.dense
        layer.intermediate = nybble.Int8FeedForward.from_float(
            first.weight, first.bias, second.weight, second.bias, x, "gelu", mode, sparse
        )
        layer.output.dense = nn.Identity()
    return model


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--sentences", type=Path, default=SENTENCES, help="UTF-8, one a line")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    lines = [line for line in args.sentences.read_text("utf-8-sig").splitlines() if line.strip()]
    if len(lines) < 2:
        parser.error(f"{args.sentences} has {len(lines)} sentences, but must have at least 2")
    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    calibration, batch = (
        tokenizer(part, padding=True, truncation=True, return_tensors="pt").to(args.device)
        for part in (lines[::2], lines[1::2])
    )
    model = AutoModel.from_pretrained(args.model, dtype=torch.float32).to(args.device)
    inputs, expected = layer_inputs(model, calibration), embed(model, batch)
    for mode, sparse in [(1, False), (2, False), (3, False), (2, True)]:
        cosines = (embed(with_int8_layers(model, inputs, mode, sparse), batch) * expected).sum(1)
        name = f"mode {mode}{', 2:4' * sparse}"
        print(
            f"{name}: cosine with fp32 {cosines.mean():.4f} on average, {cosines.min():.4f} least"
        )


if __name__ == "__main__":
    main()
