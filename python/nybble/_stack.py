"""Layers that have the same input, multiplied as one."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from nybble._codes import Codes
from nybble._weight import Weight, pack


class Stack:
    """The weights of several layers, one after the other or with their rows in turn."""

    def __init__(self, weights: Sequence[Weight], interleaves: bool) -> None:
        self.weight = pack(
            Codes.join([w.unpack() for w in weights], interleaves), weights[0]._scheme
        )
        self.interleaves = interleaves
        self.symmetric = [weight.symmetric for weight in weights]
        ends = list(accumulate((weight.shape[0] for weight in weights), initial=0))
        self.rows = [
            slice(index, ends[-1], len(weights)) if interleaves else slice(start, stop)
            for index, (start, stop) in enumerate(pairwise(ends))
        ]
        # While the layers' parent runs, its last input and the whole product with that.
        self.is_sharing = False
        self.shared: tuple[Tensor, Tensor] | None = None

    def part(self, index: int | None) -> Weight:
        """A copy of one layer's weight or, for None, of each after the other."""
        if index is None:
            return Weight.join([self.part(each) for each in range(len(self.rows))])
        codes = self.weight.unpack().rows(self.rows[index])
        return pack(
            codes._replace(zeros=None) if self.symmetric[index] else codes, self.weight._scheme
        )

    def columns(self, product: Tensor, index: int | None) -> Tensor:
        """The results that go with `part`."""
        if index is None:
            return torch.cat([product[..., rows] for rows in self.rows], -1)
        return product[..., self.rows[index]]
