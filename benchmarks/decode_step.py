"""Where the time of one decoding step goes, for Llama-3 8B with random w4a16 weights.

Kernels overlap, so each is charged the time from the end of the one before to its own end.
"""

import argparse
from collections import defaultdict
from typing import Any

import torch
import transformers
from torch.profiler import ProfilerActivity, profile

import nybble
from nybble.cli.bench_model import random_model
from nybble.decoding.session import open_session
from nybble.timing import floor_us

LLAMA_8B = transformers.LlamaConfig(
    vocab_size=128256,
    intermediate_size=14336,
    num_key_value_heads=8,
    max_position_embeddings=8192,
    rope_parameters={"rope_type": "default", "rope_theta": 5e5},
)
STEPS = 8
PRODUCTS = ["QKV", "output", "gate and up", "down"]
KERNELS = {"Norm": "rms_norm", "Append": "append_kv", "attn::": "attention", "Sample": "sample"}


def kernel_ends(model: Any, batch: int, keys: int) -> list[tuple[float, str]]:
    with open_session(model, batch, 2 * STEPS) as session:
        session.prefill(list(torch.randint(LLAMA_8B.vocab_size, (batch, keys))))
        session.step()
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            for _ in range(1 + STEPS):
                nybble.sample(session.step(), out=session.ids)
            torch.cuda.synchronize()
    events = [e for e in trace.events() if e.device_type.name == "CUDA"]
    ends = sorted((event.time_range.end, event.name) for event in events)
    return ends[len(ends) // (1 + STEPS) - 1 :]


def breakdown(model: Any, batch: int, keys: int) -> dict[str, float]:
    products = [*PRODUCTS * len(model.model.layers), "head"] * STEPS
    (before, _), *ends = kernel_ends(model, batch, keys)
    times: dict[str, float] = defaultdict(float)
    for end, name in ends:
        other = next((part for mark, part in KERNELS.items() if mark in name), "inputs")
        times[products.pop(0) if "gemm::" in name else other] += (end - before) / STEPS
        before = end
    return times


def nbytes(model: Any, batch: int, keys: int) -> dict[str, int]:
    layers = model.model.layers
    own, mlp = layers[0].self_attn, layers[0].mlp
    weights = [layer.stored for layer in (own.q_proj, own.o_proj, mlp.up_proj, mlp.down_proj)]
    sizes = {name: w.nbytes * len(layers) for name, w in zip(PRODUCTS, weights, strict=True)}
    cache = 4 * own.k_proj.out_features * batch * keys * len(layers)
    return sizes | {"attention": cache, "head": model.lm_head.weight.nbytes}


def report(model: Any, batch: int, keys: int) -> None:
    sizes, times = nbytes(model, batch, keys), breakdown(model, batch, keys)
    sizes["all"], times["all"] = sum(sizes.values()), sum(times.values())
    for part, time in times.items():
        floor = floor_us(sizes[part], 0, model.device) if part in sizes else 0
        print(f"{batch},{part},{time:.0f},{floor:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--keys", type=int, default=192)
    args = parser.parse_args()
    model = nybble.convert(random_model(LLAMA_8B, torch.bfloat16, torch.device("cuda")))
    print("batch,part,us,floor_us")
    for batch in args.batch:
        report(model, batch, args.keys)


if __name__ == "__main__":
    main()
