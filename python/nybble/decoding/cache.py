"""A paged KV cache that grows with its sequences."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

PAGE_SIZE = 64


class CacheForm(NamedTuple):
    layers: int
    kv_heads: int
    head_size: int
    dtype: torch.dtype
    device: torch.device


class KvCache:
    """Each layer has a pool of its own, so growing takes little more than the new size.

    Attributes:
        pools: for each layer, its keys and its values.
        table: int32 `[batch, width]`, each sequence's pages.
        slots: int32 `[batch, width * PAGE_SIZE]`, the slot of each position.
    """

    def __init__(self, form: CacheForm, batch: int) -> None:
        self.form = form
        self.pools = [(self._new_pool(0), self._new_pool(0)) for _ in range(form.layers)]
        self.table = torch.empty(batch, 0, dtype=torch.int32, device=form.device)
        self.slots = torch.empty_like(self.table)
        self._pages: list[list[int]] = [[] for _ in range(batch)]

    @property
    def nbytes(self) -> int:
        return sum(keys.nbytes + values.nbytes for keys, values in self.pools)

    def clear(self) -> None:
        self._pages = [[] for _ in self._pages]

    def reserve(self, lengths: Sequence[int]) -> bool:
        """Gives each sequence room for a length. Returns whether any tensor has moved."""
        used = sum(map(len, self._pages))
        for pages, length in zip(self._pages, lengths, strict=True):
            count = max(-(-length // PAGE_SIZE) - len(pages), 0)
            pages += range(used, used + count)
            used += count
        width = max(self.table.shape[1], *map(len, self._pages))
        grows, widens = used > len(self.pools[0][0]), width > self.table.shape[1]
        if grows:
            for layer, (keys, values) in enumerate(self.pools):
                self.pools[layer] = self._grown(keys, used), self._grown(values, used)
        if widens:
            self.table = self.table.new_empty(len(lengths), width)
            self.slots = self.table.new_empty(len(lengths), width * PAGE_SIZE)
        rows = [pages + [0] * (width - len(pages)) for pages in self._pages]
        self.table.copy_(torch.tensor(rows, device="cpu"))
        offsets = torch.arange(PAGE_SIZE, device=self.form.device)
        self.slots.copy_((self.table[..., None] * PAGE_SIZE + offsets).flatten(1))
        return grows or widens

    def _new_pool(self, pages: int) -> Tensor:
        _, kv_heads, head_size, dtype, device = self.form
        return torch.empty(pages, PAGE_SIZE, kv_heads, head_size, dtype=dtype, device=device)

    def _grown(self, old: Tensor, pages: int) -> Tensor:
        pool = self._new_pool(pages)
        pool[: len(old)] = old
        return pool
