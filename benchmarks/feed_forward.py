"""Times Int8FeedForward beside the same layer in fp16 from torch's kernels, in microseconds."""

import argparse
import copy
import csv
import sys
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.nn.functional import linear

import nybble
from nybble._native import resolve_device
from nybble.timing import cold_copies, copies, time_us

Layer = Callable[[torch.Tensor], torch.Tensor]

# Name, activation, mode, sparse, and whether the input is int8.
VARIANTS = [
    ("mode_2", "gelu_tanh", 2, False, True),
    ("erf", "gelu", 2, False, True),
    ("mode_1", "gelu_tanh", 1, False, True),
    ("sparse", "gelu_tanh", 2, True, True),
    ("from_fp16", "gelu_tanh", 2, False, False),
]


def in_fp16(w1: torch.Tensor, b1: torch.Tensor, w2: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return linear(torch._addmm_activation(b1, x, w1.T, use_gelu=True), w2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", default=["768/3072", "1024/4096", "4096/16384"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[32, 128, 512, 4096, 16384])
    args = parser.parse_args()
    device = resolve_device(None)
    random = partial(torch.randn, dtype=torch.half, device=device)
    write = csv.writer(sys.stdout, lineterminator="\n").writerow
    write(["sizes", "m", "torch_fp16", *(name for name, *_ in VARIANTS)])
    for sizes in args.sizes:
        hidden, intermediate = map(int, sizes.split("/"))
        w1 = random(intermediate, hidden) / hidden**0.5
        w2 = random(hidden, intermediate) / intermediate**0.5
        b1 = random(intermediate)
        halves = [partial(in_fp16, a, b1, b) for a, b in zip(copies(w1), copies(w2), strict=True)]
        columns: list[tuple[Sequence[Layer], float | None]] = [(halves, None)]
        for _, activation, mode, sparse, is_int8 in VARIANTS:
            layer = nybble.Int8FeedForward.from_float(
                w1, b1, w2, None, random(256, hidden), activation, mode, sparse
            )
            count = cold_copies(layer.w1.nbytes + layer.w2.nbytes)
            columns.append(
                ([copy.deepcopy(layer) for _ in range(count)], layer.x_scale if is_int8 else None)
            )
        for m in args.tokens:
            x = random(m, hidden)
            times = []
            for layers, scale in columns:
                given = x if scale is None else nybble.quantize_activations(x, scale=scale)[0]
                times.append(time_us([partial(layer, given) for layer in layers], device))
            write([sizes, m, *(f"{us:.2f}" for us in times)])
            sys.stdout.flush()


if __name__ == "__main__":
    main()
