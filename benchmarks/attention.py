"""Times `attention` on a GPU beside its floor and cuDNN, in microseconds, as CSV."""

import argparse
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

import nybble
from nybble.timing import Call, cold_copies, floor_us, time_us

E4M3 = torch.float8_e4m3fn
GPU = torch.device("cuda")


@dataclass(frozen=True)
class Case:
    kv_lens: tuple[int, ...]
    q_lens: tuple[int, ...]
    kv_dtype: torch.dtype = torch.bfloat16
    q_dtype: torch.dtype = torch.bfloat16
    heads: int = 32
    kv_heads: int = 8
    d: int = 128
    dv: int = 128
    page: int | None = 64
    causal: bool = True
    window: int | None = None
    invariant: bool = False

    def cache_bytes(self) -> int:
        keys = sum(min(n, self.window or n) for n in self.kv_lens)
        cols = self.d if self.d == 576 else self.d + self.dv
        return keys * self.kv_heads * cols * self.kv_dtype.itemsize

    def floor_us(self) -> float:
        lens = zip(self.q_lens, self.kv_lens, strict=True)
        pairs = sum(q * min(k, self.window or k) - self.causal * q * (q - 1) // 2 for q, k in lens)
        row_bytes = self.d * self.q_dtype.itemsize + self.dv * 2
        nbytes = self.cache_bytes() + sum(self.q_lens) * self.heads * row_bytes
        return floor_us(nbytes, 2 * pairs * self.heads * (self.d + self.dv), GPU)

    def operands(self) -> list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        def random(*shape: int, dtype: torch.dtype) -> torch.Tensor:
            return torch.randn(shape, dtype=torch.bfloat16, device=GPU).to(dtype)

        count, is_even = len(self.q_lens), len(set(self.q_lens)) == 1
        tokens = (count, self.q_lens[0]) if is_even else (sum(self.q_lens),)
        q = random(*tokens, self.heads, self.d, dtype=self.q_dtype)
        size = self.page or self.kv_lens[0]
        cache = partial(random, sum(self.kv_lens) // size, size, self.kv_heads, dtype=self.kv_dtype)
        keys = [cache(self.d) for _ in range(cold_copies(self.cache_bytes()))]
        return [(q, k, k[..., : self.dv] if self.d == 576 else cache(self.dv)) for k in keys]

    def calls(self) -> list[Call]:
        integers = partial(torch.tensor, dtype=torch.int32, device=GPU)
        tables = {}
        if self.page:
            pages = torch.randperm(sum(self.kv_lens) // self.page, dtype=torch.int32, device=GPU)
            rows = pages.split([n // self.page for n in self.kv_lens])
            tables["page_table"] = pad_sequence(list(rows), batch_first=True)
            tables["kv_lens"] = integers(self.kv_lens)
        if len(set(self.q_lens)) > 1:
            tables["q_starts"] = integers((0, *self.q_lens)).cumsum(0, dtype=torch.int32)
        out_dtype = torch.bfloat16 if self.q_dtype == E4M3 else self.q_dtype
        call: partial[object] = partial(
            nybble.attention, causal=self.causal, window=self.window, out_dtype=out_dtype
        )
        call = partial(call, batch_invariant=self.invariant)
        return [partial(call, *operands, **tables) for operands in self.operands()]

    def cudnn_us(self) -> float | None:
        if self.page or self.kv_dtype == E4M3:
            return None
        call = partial(scaled_dot_product_attention, is_causal=self.causal, enable_gqa=True)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            operands = [[x.transpose(1, 2) for x in qkv] for qkv in self.operands()]
            return time_us([partial(call, *qkv) for qkv in operands], GPU)


def decode(batch: int, keys: int, queries: int = 1) -> Case:
    return Case((keys,) * batch, (queries,) * batch)


def prefill(batch: int, tokens: int) -> Case:
    return Case((tokens,) * batch, (tokens,) * batch, page=None)


def decode_cases() -> dict[str, Case]:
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
        "65536 + 63 x 512": Case((65536,) + (512,) * 63, (1,) * 64),
        "256 x 128": decode(256, 128),
        "1 x 8192; 8 / 1 heads": replace(decode(1, 8192), heads=8, kv_heads=1),
    }
    return cases | {f"{name}; e4m3": replace(case, kv_dtype=E4M3) for name, case in cases.items()}


def mla_cases() -> dict[str, Case]:
    return {
        f"{batch} x 4096; {heads} heads": replace(
            decode(batch, 4096), heads=heads, kv_heads=1, d=576, dv=512
        )
        for heads in (16, 128)
        for batch in (32, 128)
    }


def prefill_cases() -> dict[str, Case]:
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
        "1 x 2048 with 32 x 4096 decoding": Case((2048,) + (4096,) * 32, (2048,) + (1,) * 32),
    }


def invariant_cases() -> dict[str, Case]:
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
            times = time_us(case.calls(), GPU), case.floor_us(), case.cudnn_us()
            print(suite, name, *(f"{us:.1f}" if us else "" for us in times), sep=",", flush=True)


if __name__ == "__main__":
    main()
