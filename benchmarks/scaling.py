"""What ten times the size costs, as CSV: the ratios of time, of its floor and of peak memory.

The memory is what one call allocates, results included.
"""

from collections.abc import Callable
from functools import partial

import torch
from jobs import DEVICE, Append, FeedForward, Job, Linear, Rows, Sample, decode, prefill

from nybble.timing import time_us

# Each with its usual size.
JOBS: dict[str, tuple[Callable[[int], Job], int]] = {
    "linear: tokens": (lambda m: Linear(m, 4096, 4096), 4096),
    "linear: n": (lambda n: Linear(8, n, 4096), 28672),
    "linear: k": (partial(Linear, 8, 4096), 14336),
    "linear: tokens, odd n": (lambda m: Linear(m, 5003, 1536), 3000),
    "w8a8: tokens": (lambda m: Linear(m, 4096, 4096, "w8a8"), 4096),
    "Int8FeedForward: tokens": (lambda m: FeedForward(m, 768, 3072), 4096),
    "decode: keys": (partial(decode, 1), 32768),
    "decode: batch": (lambda batch: decode(batch, 2048), 64),
    "prefill: tokens": (partial(prefill, 1), 4096),
    "prefill: batch": (lambda batch: prefill(batch, 2048), 4),
    "rms_norm: tokens": (lambda m: Rows("rms_norm", m, 4096), 4096),
    "append_kv: tokens": (Append, 4096),
    "sample: batch": (lambda m: Sample(m, 128256, {"top_k": 50, "top_p": 0.9}), 64),
}


def costs(job: Job) -> tuple[float, float, int]:
    calls = job.calls()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    calls[0]()
    peak = torch.cuda.max_memory_allocated() - before
    return time_us(calls, DEVICE), job.floor_us(), max(peak, 1)


def main() -> None:
    print("case,size,us,time,floor,memory")
    for name, (make, size) in JOBS.items():
        usual, large = costs(make(size)), costs(make(10 * size))
        ratios = (f"{b / a:.1f}" for a, b in zip(usual, large, strict=True))
        print(f'"{name}"', size, f"{usual[0]:.1f}", *ratios, sep=",", flush=True)


if __name__ == "__main__":
    main()
