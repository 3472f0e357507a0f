"""Captures CUDA graphs."""

from collections.abc import Callable
from typing import TypeVar

import torch

Result = TypeVar("Result")


def capture(function: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
    """A graph of a function that has run before on the current device, and what it will fill.

    Unlike `torch.cuda.graph`, this neither waits for the device nor empties torch's allocator.
    """
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            return graph, function()
        finally:
            graph.capture_end()
