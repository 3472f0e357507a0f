"""What each option of `linear` costs on a GPU, in microseconds, as CSV."""

from functools import partial
from itertools import product
from typing import Any

import torch

import nybble
from nybble.timing import cold_copies, time_us

SHAPES = [(4096, 4096), (28672, 4096)]
TOKENS = [1, 16, 64, 1024]


def variants(n: int, k: int, m: int) -> dict[str, tuple[nybble.Weight, dict[str, Any]]]:
    dense = torch.randn(n, k, dtype=torch.bfloat16, device="cuda") / k**0.5
    w = nybble.quantize(dense, symmetric=True)
    g_idx = torch.randperm(k) // 128
    row, matrix = dense.new_ones(n), dense.new_ones(m, n)
    return {
        "plain": (w, {}),
        "fp16": (nybble.quantize(dense.half(), symmetric=True), {}),
        "zero_points": (nybble.quantize(dense), {}),
        "group_32": (nybble.quantize(dense, group_size=32), {}),
        "bias": (w, {"bias": row}),
        "bias_gelu": (w, {"bias": row, "activation": "gelu"}),
        "residual": (w, {"residual": matrix}),
        "silu_gate": (w, {"activation": "silu", "gate": "interleaved"}),
        "norm": (w, {"norm": dense[0]}),
        "invariant": (w, {"batch_invariant": True}),
        "act_order": (nybble.Weight.from_codes(*w.unpack()._replace(g_idx=g_idx)), {}),
    }


def main() -> None:
    for index, ((n, k), m) in enumerate(product(SHAPES, TOKENS)):
        times = {}
        for name, (w, options) in variants(n, k, m).items():
            x = torch.randn(m, k, dtype=w.dtype, device=w.device)
            copies = [w.clone() for _ in range(cold_copies(w.nbytes))]
            times[name] = time_us(
                [partial(nybble.linear, x, c, **options) for c in copies], w.device
            )
        if index == 0:
            print("n,k,m", *times, sep=",")
        print(n, k, m, *(f"{us:.2f}" for us in times.values()), sep=",", flush=True)


if __name__ == "__main__":
    main()
