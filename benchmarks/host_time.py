"""The host's time for one eager call of each operator, beside aten operators, in microseconds."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch

import nybble

CALLS = 200  # Few enough that the GPU's queue never fills.


def host_us(call: Callable[[], object]) -> float:
    seconds = []
    for _ in range(30):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        seconds.append(time.perf_counter() - start)
    return median(seconds) / CALLS * 1e6


@torch.inference_mode()
def main() -> None:
    dense = torch.randn(4096, 4096, dtype=torch.bfloat16, device="cuda")
    w = nybble.quantize(dense)
    x, out = dense[:1].clone(), dense[:1].clone()
    bytes_w = nybble.quantize(dense, "w8a8")
    ffn = nybble.Int8FeedForward.from_float(dense, None, dense, None, dense[:64])
    cache = dense.view(256, 64, 8, 128)
    q, lens = x.view(1, 1, 32, 128), torch.full((1,), 1024, dtype=torch.int32, device="cuda")
    table = torch.arange(16, dtype=torch.int32, device="cuda")[None]
    token, slots, pools = (
        x.view(4, 8, 128)[:1],
        table[0, :1],
        dense.clone().view(2, 128, 64, 8, 128),
    )
    norm = x[0]
    calls: dict[str, Callable[[], object]] = {
        "torch.add": lambda: torch.add(x, x),
        "torch.ops.aten.add": lambda: torch.ops.aten.add.Tensor(x, x),
        "F.linear": lambda: torch.nn.functional.linear(x, dense),
        "nybble.linear": lambda: nybble.linear(x, w),
        "nybble.linear(out=)": lambda: nybble.linear(x, w, out=out),
        "nybble.linear, w8a8": lambda: nybble.linear(x, bytes_w),
        "Int8FeedForward": lambda: ffn(x),
        "nybble.attention": lambda: nybble.attention(
            q, cache, cache, kv_lens=lens, page_table=table
        ),
        "nybble.rms_norm": lambda: nybble.rms_norm(x, norm),
        "nybble.append_kv": partial(nybble.append_kv, token, token, pools[0], pools[1], slots),
        "nybble.sample": lambda: nybble.sample(x),
    }
    for name, call in calls.items():
        print(f"{name:24}{host_us(call):6.2f}")


if __name__ == "__main__":
    main()
