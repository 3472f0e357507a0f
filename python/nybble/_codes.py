"""A quantized weight before packing, and the ways to cut and join one."""

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

import torch


def stacked_rows(parts: Sequence[torch.Tensor], interleaves: bool) -> torch.Tensor:
    return torch.stack(list(parts), 1).flatten(0, 1) if interleaves else torch.cat(list(parts))


class Codes(NamedTuple):
    """The arguments of `Weight.from_codes`."""

    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None
    bits: int
    group_size: int | None
    g_idx: torch.Tensor | None

    def rows(self, index: torch.Tensor | slice) -> "Codes":
        zeros = None if self.zeros is None else self.zeros[index]
        return self._replace(codes=self.codes[index], scales=self.scales[index], zeros=zeros)

    def columns(self, start: int, stop: int) -> "Codes":
        part = self._replace(codes=self.codes[:, start:stop])
        if self.g_idx is not None:
            return part._replace(g_idx=self.g_idx[start:stop])
        if self.group_size is None:
            return part
        smaller = gcd(start, self.group_size)
        if smaller < 32:
            g_idx = torch.arange(start, stop, device=self.codes.device) // self.group_size
            return part._replace(g_idx=g_idx)
        # Smaller groups put the cut between two of them, and need no reordering.
        return part.in_groups_of(smaller, start)

    def in_groups_of(self, size: int, start: int = 0) -> "Codes":
        """With groups that divide the present ones, in which the first column has index `start`."""
        stop, device = start + self.codes.shape[1], self.codes.device
        groups = torch.arange(start, stop, size, device=device) // (self.group_size or stop)
        zeros = None if self.zeros is None else self.zeros[:, groups]
        return self._replace(scales=self.scales[:, groups], zeros=zeros, group_size=size)

    @staticmethod
    def join(parts: Sequence["Codes"], interleaves: bool = False) -> "Codes":
        """Stacks weights of one format along n. Those without zero points get the implied ones."""
        first = parts[0]
        for index, part in enumerate(parts):
            ours, theirs = first.g_idx, part.g_idx
            if ours is not theirs and (ours is None or theirs is None or not ours.equal(theirs)):
                raise ValueError(f"weights[{index}] has another g_idx than weights[0]")
        joined = first._replace(
            codes=stacked_rows([part.codes for part in parts], interleaves),
            scales=stacked_rows([part.scales for part in parts], interleaves),
        )
        if all(part.zeros is None for part in parts):
            return joined
        zeros = [part._explicit_zeros() for part in parts]
        return joined._replace(zeros=stacked_rows(zeros, interleaves))

    def _explicit_zeros(self) -> torch.Tensor:
        if self.zeros is not None:
            return self.zeros
        return torch.full_like(self.scales, 2 ** (self.bits - 1), dtype=torch.uint8)
