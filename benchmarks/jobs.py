"""Calls of each operator on random data, with their floors, for the benchmarks beside this file."""

import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import nybble
from nybble._native import resolve_device
from nybble.timing import Call, cold_copies, copies, floor_us

E4M3 = torch.float8_e4m3fn
DEVICE = resolve_device(None)


class Job(Protocol):
    def calls(self) -> list[Call]:
        """One for each copy of what a cache must not hold."""

    def floor_us(self) -> float: ...


def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE).to(dtype)


@dataclass(frozen=True)
class Linear:
    """From 16-bit x, whatever the scheme. `form` has options of `quantize`."""

    m: int
    n: int
    k: int
    scheme: str | None = "w4a16"
    form: dict[str, Any] = field(default_factory=dict)
    dtype: torch.dtype = torch.bfloat16
    out_dtype: torch.dtype | None = None
    has_residual: bool = False
    is_act_order: bool = False

    def weight(self) -> nybble.Weight | Tensor:
        dense: Tensor = random(self.n, self.k, dtype=self.dtype) / self.k**0.5
        if self.scheme is None:
            return dense
        weight = nybble.quantize(dense, self.scheme, **self.form)
        if not self.is_act_order:
            return weight
        g_idx = torch.randperm(self.k) // (weight.group_size or self.k)
        return nybble.Weight.from_codes(*weight.unpack()._replace(g_idx=g_idx))

    def calls(self) -> list[Call]:
        x = random(self.m, self.k, dtype=self.dtype)
        residual = random(self.m, self.n, dtype=self.dtype) if self.has_residual else None
        call = partial(nybble.linear, residual=residual, out_dtype=self.out_dtype)
        return [partial(call, x, w) for w in copies(self.weight())]

    def floor_us(self) -> float:
        result_bytes = (self.out_dtype or self.dtype).itemsize + 2 * self.has_residual
        nbytes = self.weight().nbytes + self.m * (2 * self.k + result_bytes * self.n)
        dtype = torch.int8 if self.scheme in ("w8a8", "fp8", "w4a8") else self.dtype
        flops = 2 * self.m * self.n * self.k
        return floor_us(nbytes, flops, DEVICE, dtype, self.form.get("sparse", False))


@dataclass(frozen=True)
class FeedForward:
    m: int
    hidden: int
    intermediate: int

    def calls(self) -> list[Call]:
        w1, w2 = random(self.intermediate, self.hidden), random(self.hidden, self.intermediate)
        layer = nybble.Int8FeedForward.from_float(w1, None, w2, None, random(64, self.hidden))
        x = random(self.m, self.hidden)
        return [partial(copy.deepcopy(layer), x) for _ in range(cold_copies(w1.nbytes))]

    def floor_us(self) -> float:
        weights = 2 * self.hidden * self.intermediate
        products = floor_us(weights, 2 * self.m * weights, DEVICE, torch.int8)
        return products + floor_us(0, 0, DEVICE) + floor_us(3 * self.m * self.hidden, 0, DEVICE)


@dataclass(frozen=True)
class Attention:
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
    softcap: float | None = None
    invariant: bool = False

    def cache_bytes(self) -> int:
        lens = zip(self.q_lens, self.kv_lens, strict=True)
        keys = sum(min(k, q - 1 + (self.window or k)) for q, k in lens)
        cols = self.d if self.d == 576 else self.d + self.dv
        return keys * self.kv_heads * cols * self.kv_dtype.itemsize

    def floor_us(self) -> float:
        pairs = sum(
            min(k - i * self.causal, self.window or k)
            for q, k in zip(self.q_lens, self.kv_lens, strict=True)
            for i in range(q)
        )
        row_bytes = self.d * self.q_dtype.itemsize + self.dv * 2
        nbytes = self.cache_bytes() + sum(self.q_lens) * self.heads * row_bytes
        return floor_us(nbytes, 2 * pairs * self.heads * (self.d + self.dv), DEVICE)

    def operands(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        count, is_even = len(self.q_lens), len(set(self.q_lens)) == 1
        tokens = (count, self.q_lens[0]) if is_even else (sum(self.q_lens),)
        q = random(*tokens, self.heads, self.d, dtype=self.q_dtype)
        size = self.page or self.kv_lens[0]
        cache = partial(random, sum(self._pages(size)), size, self.kv_heads, dtype=self.kv_dtype)
        keys = [cache(self.d) for _ in range(cold_copies(self.cache_bytes()))]
        return [(q, k, k[..., : self.dv] if self.d == 576 else cache(self.dv)) for k in keys]

    def calls(self) -> list[Call]:
        integers = partial(torch.tensor, dtype=torch.int32, device=DEVICE)
        options: dict[str, Any] = {"window": self.window, "softcap": self.softcap}
        if self.page:
            counts = self._pages(self.page)
            rows = torch.randperm(sum(counts), dtype=torch.int32, device=DEVICE).split(counts)
            options["page_table"] = pad_sequence(list(rows), batch_first=True)
            options["kv_lens"] = integers(self.kv_lens)
        if len(set(self.q_lens)) > 1:
            options["q_starts"] = integers((0, *self.q_lens)).cumsum(0, dtype=torch.int32)
        options["out_dtype"] = torch.bfloat16 if self.q_dtype == E4M3 else self.q_dtype
        options |= {"causal": self.causal, "batch_invariant": self.invariant}
        return [partial(nybble.attention, *operands, **options) for operands in self.operands()]

    def _pages(self, size: int) -> list[int]:
        return [-(-n // size) for n in self.kv_lens]


def decode(batch: int, keys: int, queries: int = 1) -> Attention:
    return Attention((keys,) * batch, (queries,) * batch)


def prefill(batch: int, tokens: int) -> Attention:
    return Attention((tokens,) * batch, (tokens,) * batch, page=None)


@dataclass(frozen=True)
class Rows:
    """An operator that reads each row of x once."""

    operator: str
    m: int
    k: int

    def calls(self) -> list[Call]:
        others = [random(self.k)] if self.operator == "rms_norm" else []
        call = getattr(nybble, self.operator)
        return [partial(call, x, *others) for x in copies(random(self.m, self.k))]

    def floor_us(self) -> float:
        sizes = {"rms_norm": 4, "quantize_activations": 3}
        return floor_us(sizes[self.operator] * self.m * self.k, 0, DEVICE)


@dataclass(frozen=True)
class Append:
    m: int
    heads: int = 32
    kv_heads: int = 8
    d: int = 128

    def calls(self) -> list[Call]:
        caches = random(2, -(-self.m // 16), 16, self.kv_heads, self.d)
        slots = torch.randperm(self.m, dtype=torch.int32, device=DEVICE)
        rotations = random(self.m, self.d, dtype=torch.float32)
        counts = [self.heads, self.kv_heads, self.kv_heads]
        parts = [x.split(counts, 1) for x in copies(random(self.m, sum(counts), self.d))]
        return [
            partial(nybble.append_kv, k, v, caches[0], caches[1], slots, q=q, rotations=rotations)
            for q, k, v in parts
        ]

    def floor_us(self) -> float:
        return floor_us(4 * self.m * (self.heads + 2 * self.kv_heads) * self.d, 0, DEVICE)


@dataclass(frozen=True)
class Sample:
    m: int
    vocabulary: int
    options: dict[str, Any] | None = None  # Greedy without any.

    def calls(self) -> list[Call]:
        logits = 3 * random(self.m, self.vocabulary)
        if self.options is None:
            return [partial(nybble.sample, logits)]
        # The time depends on the draw. These differ, but share the memory.
        noise = logits.new_empty(logits.numel() + 256, dtype=torch.float32).exponential_()
        draws = [noise[first : first - 256].view_as(logits) for first in range(0, 256, 8)]
        return [partial(nybble.sample, logits, draw, **self.options) for draw in draws]

    def floor_us(self) -> float:
        return floor_us(self.m * self.vocabulary * (2 if self.options is None else 6), 0, DEVICE)
