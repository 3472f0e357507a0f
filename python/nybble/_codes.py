"""A quantized weight before packing, and the ways to cut and join one."""

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

import torch


class Codes(NamedTuple):
    """The arguments of `Weight.from_codes`."""

    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None
    bits: int
    group_size: int | None
    g_idx: torch.Tensor | None

    def rows(self, index: torch.Tensor) -> "Codes":
        zeros = None if self.zeros is None else self.zeros[index]
        return self._replace(codes=self.codes[index], scales=self.scales[index], zeros=zeros)

    def columns(self, start: int, stop: int) -> "Codes":
        part = self._replace(codes=self.codes[:, start:stop])
        if self.g_idx is not None:
            return part._replace(g_idx=self.g_idx[start:stop])
        if self.group_size is None:
            return part
        g_idx = torch.arange(start, stop, device=self.codes.device) // self.group_size
        smaller = gcd(start, self.group_size)
        if smaller < 32:
            return part._replace(g_idx=g_idx)
        # Smaller groups put the cut between two of them, and need no reordering.
        groups = g_idx[::smaller]
        zeros = None if self.zeros is None else self.zeros[:, groups]
        return part._replace(scales=self.scales[:, groups], zeros=zeros, group_size=smaller)

    @staticmethod
    def join(parts: Sequence["Codes"]) -> "Codes":
        """Stacks weights of one format along n. Those without zero points get the implied ones."""
        first = parts[0]
        for index, part in enumerate(parts):
            ours, theirs = first.g_idx, part.g_idx
            if ours is not theirs and (ours is None or theirs is None or not ours.equal(theirs)):
                raise ValueError(f"weights[{index}] has another g_idx than weights[0]")
        joined = first._replace(
            codes=torch.cat([part.codes for part in parts]),
            scales=torch.cat([part.scales for part in parts]),
        )
        if all(part.zeros is None for part in parts):
            return joined
        return joined._replace(zeros=torch.cat([part._explicit_zeros() for part in parts]))

    def _explicit_zeros(self) -> torch.Tensor:
        if self.zeros is not None:
            return self.zeros
        return torch.full_like(self.scales, 2 ** (self.bits - 1), dtype=torch.uint8)
