"""Times the operators on untuned shapes, as CSV, with those furthest from their floors first.

Without a GPU it times the CPU.
"""

import argparse
import csv
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from random import Random
from typing import Any

import torch
from jobs import (
    DEVICE,
    E4M3,
    Append,
    Attention,
    FeedForward,
    Job,
    Linear,
    Rows,
    Sample,
    decode,
    prefill,
)

from nybble.timing import time_us

Cases = Iterator[tuple[str, Job]]

LAYERS = {
    "Gemma 2 9B": [(8192, 3584), (3584, 14336)],
    "Gemma 3 1B": [(1536, 1152), (13824, 1152), (1152, 6912)],
    "Phi-3": [(9216, 3072), (3072, 8192)],
    "Qwen2.5 0.5B": [(896, 896), (9728, 896), (896, 4864)],
    "BERT": [(2304, 768), (768, 3072)],
    "an eighth of Llama 70B": [(1280, 8192), (8192, 1024), (8192, 3584)],
    "odd": [(13653, 2560), (2048, 4099), (1376, 4096)],
}
FORMS: dict[str, dict[str, Any]] = {
    "fp16": {"dtype": torch.half},
    "groups of 32": {"form": {"group_size": 32}},
    "act-order": {"is_act_order": True},
    "w8a16, groups of 64": {"scheme": "w8a16", "form": {"group_size": 64, "symmetric": False}},
    "unquantized": {"scheme": None},
    "w8a8": {"scheme": "w8a8"},
    "w8a8, residual": {"scheme": "w8a8", "has_residual": True},
    "w8a8, float32 results": {"scheme": "w8a8", "out_dtype": torch.float32},
    "2:4": {"scheme": "w8a8", "form": {"sparse": True}},
    "fp8": {"scheme": "fp8"},
    "w4a8": {"scheme": "w4a8"},
    "w4a8, groups of 32": {"scheme": "w4a8", "form": {"group_size": 32}},
}
HEADS: dict[str, dict[str, Any]] = {
    "Gemma 2 9B": {"heads": 16, "kv_heads": 8, "d": 256, "dv": 256, "softcap": 50.0},
    "Gemma 3 1B": {"heads": 4, "kv_heads": 1, "d": 256, "dv": 256, "window": 512},
    "Phi-3": {"heads": 32, "kv_heads": 32, "d": 96, "dv": 96},
    "Qwen2.5 0.5B": {"heads": 14, "kv_heads": 2, "d": 64, "dv": 64},
    "Qwen2.5 7B, fp16": {"heads": 28, "kv_heads": 4, "q_dtype": torch.half, "kv_dtype": torch.half},
    "an eighth of Llama 70B": {"heads": 8, "kv_heads": 1},
    "e4m3": {"kv_dtype": E4M3},
    "pages of 4": {"page": 4},
    "pages of 1, e4m3": {"page": 1, "kv_dtype": E4M3},
}
DRAWS: dict[str, dict[str, Any] | None] = {
    "greedy": None,
    "temperature": {"temperature": 0.8},
    "top-p": {"temperature": 0.8, "top_p": 0.9},
    "top-k and top-p": {"temperature": 0.8, "top_k": 50, "top_p": 0.9},
}


def linear_cases() -> Cases:
    tokens = (3, 24, 200, 3000)
    for (model, shapes), m in product(LAYERS.items(), tokens):
        for n, k in shapes:
            yield f"linear, {model}, {n} x {k}, {m} tokens", Linear(m, n, k)
    for (name, form), (n, k), m in product(FORMS.items(), [(3072, 8192), (5003, 1536)], tokens):
        yield f"linear, {name}, {n} x {k}, {m} tokens", Linear(m, n, k, **form)
    for (n, k), m in product([(50257, 768), (151936, 896)], tokens[:3]):
        yield f"linear, a head, {n} x {k}, {m} tokens", Linear(m, n, k, None)
    for (hidden, intermediate), m in product([(384, 1536), (1280, 5120)], tokens):
        name = f"Int8FeedForward, {hidden} / {intermediate}, {m} tokens"
        yield name, FeedForward(m, hidden, intermediate)


def attention_cases() -> Cases:
    lengths = tuple(Random(0).choices(range(20, 3000), k=24))
    prompts = tuple(n // 4 for n in lengths[:12])
    batches = {
        "decode 1 x 3000": decode(1, 3000),
        "decode 3 x 20000": decode(3, 20000),
        "ragged decode": Attention(lengths, (1,) * len(lengths)),
        "6 drafts, 4 x 3000": decode(4, 3000, 6),
        "96 more after 20000": decode(1, 20096, 96),
        "500 more after 8000": decode(1, 8500, 500),
        "prefill 1 x 1500": decode(1, 1500, 1500),
        "ragged prefill": Attention(prompts, prompts),
    }
    for (model, heads), (name, batch) in product(HEADS.items(), batches.items()):
        yield f"attention, {model}, {name}", replace(batch, **heads)
    for batch_size, tokens in [(1, 128), (64, 128), (16, 512)]:
        bert = replace(prefill(batch_size, tokens), heads=12, kv_heads=12, d=64, dv=64)
        yield f"attention, BERT, {batch_size} x {tokens}", replace(bert, causal=False)
    for (name, batch), heads, dtype in product(
        list(batches.items())[:4], (16, 128), (torch.bfloat16, E4M3)
    ):
        mla = replace(batch, heads=heads, kv_heads=1, d=576, dv=512, kv_dtype=dtype)
        yield f"attention, MLA, {heads} heads{', e4m3' * (dtype == E4M3)}, {name}", mla


def other_cases() -> Cases:
    for m in (1, 24, 3000):
        for operator, k in product(("rms_norm", "quantize_activations"), (896, 5120)):
            yield f"{operator}, {m} x {k}", Rows(operator, m, k)
        yield f"append_kv, {m} tokens", Append(m)
    for (name, options), m, vocabulary in product(DRAWS.items(), (1, 24), (50257, 151936)):
        yield f"sample, {name}, {m} x {vocabulary}", Sample(m, vocabulary, options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="for the cases' names")
    parser.add_argument("--most-us", type=float, default=1e5, help="leaves out higher floors")
    args = parser.parse_args()
    rows = []
    for name, job in (*linear_cases(), *attention_cases(), *other_cases()):
        if re.search(args.pattern, name) and (floor := job.floor_us()) <= args.most_us:
            us = time_us(job.calls(), DEVICE)
            rows.append((name, round(us, 2), round(floor, 2), round(us / floor, 2)))
    rows.sort(key=lambda row: -row[-1])
    csv.writer(sys.stdout, lineterminator="\n").writerows(
        [("case", "us", "floor_us", "ratio"), *rows]
    )


if __name__ == "__main__":
    main()
