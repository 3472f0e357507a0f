"""Times `attention` on a GPU beside its floor and cuDNN, in microseconds, as CSV."""

import argparse
from dataclasses import replace
from functools import partial

import torch
from jobs import DEVICE, E4M3, Attention, decode, prefill
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from nybble.timing import time_us


def cudnn_us(case: Attention) -> float | None:
    if case.page or case.kv_dtype == E4M3:
        return None
    call = partial(scaled_dot_product_attention, is_causal=case.causal, enable_gqa=True)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        operands = [[x.transpose(1, 2) for x in qkv] for qkv in case.operands()]
        return time_us([partial(call, *qkv) for qkv in operands], DEVICE)


def decode_cases() -> dict[str, Attention]:
    sizes = [(1, 1024), (1, 8192), (1, 32768), (1, 131072), (8, 1024), (8, 8192), (32, 1024)]
    sizes += [(32, 4096), (128, 1024), (128, 4096)]
    cases = {f"{batch} x {keys}": decode(batch, keys) for batch, keys in sizes}
    usual = decode(32, 4096)
    cases |= {
        "8 x 8192; 4 queries": decode(8, 8192, 4),
        "32 x 4096; 4 queries": decode(32, 4096, 4),
        "32 x 4096; pages of 16": replace(usual, page=16),
        "32 x 4096; pages of 1": replace(usual, page=1),
        "32 x 4096; 64 heads of 64": replace(usual, heads=64, d=64, dv=64),
        "32 x 4096; 8 / 4 heads of 256": replace(usual, heads=8, kv_heads=4, d=256, dv=256),
        "32 x 16384; window of 1024": replace(decode(32, 16384), window=1024),
        "64 x 1536": decode(64, 1536),
        "65536 + 63 x 512": Attention((65536,) + (512,) * 63, (1,) * 64),
        "256 x 128": decode(256, 128),
        "1 x 8192; 8 / 1 heads": replace(decode(1, 8192), heads=8, kv_heads=1),
    }
    return cases | {f"{name}; e4m3": replace(case, kv_dtype=E4M3) for name, case in cases.items()}


def mla_cases() -> dict[str, Attention]:
    return {
        f"{batch} x 4096; {heads} heads": replace(
            decode(batch, 4096), heads=heads, kv_heads=1, d=576, dv=512
        )
        for heads in (16, 128)
        for batch in (32, 128)
    }


def prefill_cases() -> dict[str, Attention]:
    sizes = [(1, 512), (1, 2048), (8, 2048), (1, 8192), (1, 32768)]
    cases = {f"{batch} x {tokens}": prefill(batch, tokens) for batch, tokens in sizes}
    cases |= {
        f"{name}; e4m3": replace(case, kv_dtype=E4M3, q_dtype=E4M3) for name, case in cases.items()
    }
    usual = prefill(2, 4096)
    return cases | {
        "4 x 4096; not causal": replace(prefill(4, 4096), causal=False),
        "2 x 4096": usual,
        "2 x 4096; fp16": replace(usual, kv_dtype=torch.float16, q_dtype=torch.float16),
        "2 x 4096; heads of 64": replace(usual, d=64, dv=64),
        "2 x 4096; heads of 192 / 128": replace(usual, d=192),
        "2 x 4096; 16 heads of 256": replace(usual, heads=16, d=256, dv=256),
        "2 x 4096; pages of 16": replace(usual, page=16),
        "2 x 4096; e4m3 pages": replace(usual, page=64, kv_dtype=E4M3),
        "1 x 2048 with 32 x 4096 decoding": Attention((2048,) + (4096,) * 32, (2048,) + (1,) * 32),
    }


def invariant_cases() -> dict[str, Attention]:
    cases = {f"{b} x {n}": decode(b, n) for b, n in [(1, 1024), (1, 32768), (32, 4096)]}
    cases["prefill 1 x 8192"] = prefill(1, 8192)
    return {name: replace(case, invariant=True) for name, case in cases.items()}


def main() -> None:
    suites = {"decode": decode_cases, "mla": mla_cases, "prefill": prefill_cases}
    suites["invariant"] = invariant_cases
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="+", choices=suites)
    print("suite,case,nybble_us,floor_us,cudnn_us")
    for suite in parser.parse_args().suite:
        for name, case in suites[suite]().items():
            times = time_us(case.calls(), DEVICE), case.floor_us(), cudnn_us(case)
            print(suite, name, *(f"{us:.1f}" if us else "" for us in times), sep=",", flush=True)


if __name__ == "__main__":
    main()
