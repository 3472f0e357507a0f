"""Captures CUDA graphs."""

from collections.abc import Callable
from threading import RLock
from typing import TypeVar

import torch

Result = TypeVar("Result")

# A capture takes over torch's CUDA generator. No other thread may capture or draw meanwhile.
GENERATOR_LOCK = RLock()


def capture(function: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
    """A graph of a function that has run before on the current device, and what it will fill.

    Unlike `torch.cuda.graph`, this neither waits for the device nor empties torch's allocator.
    """
    graph = torch.cuda.CUDAGraph()
    # torch's streams come from pools. Other threads are less likely to be using this one's.
    with GENERATOR_LOCK, torch.cuda.stream(torch.cuda.Stream(priority=-1)):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            return graph, function()
        finally:
            graph.capture_end()
