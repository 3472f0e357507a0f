"""How nybble times an operator: back to back, on weights that no cache holds."""

import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from statistics import median
from typing import Any, TypeVar, cast

import torch

from nybble._weight import Weight
from nybble.graphs import capture

Call = Callable[[], object]
Operand = TypeVar("Operand", bound=torch.Tensor | Weight)

_COLD_BYTES = 320 << 20  # Over six times an H100's L2.
_MAX_COPIES = 256
_REPLAYS = 7
# So that the power drawn for one timing does not slow the next, a rest follows it.
_REST_SECONDS = 0.1
_REST_RATIO = 10  # A short one gets only so many times its length.


def cold_copies(nbytes: int) -> int:
    """How many copies of an operand to rotate over."""
    return max(2, min(_MAX_COPIES, -(-_COLD_BYTES // nbytes)))


def copies(operand: Operand) -> list[Operand]:
    return [cast(Operand, operand.clone()) for _ in range(cold_copies(operand.nbytes))]


def time_us(calls: Sequence[Call], device: torch.device) -> float:
    """The median time of one call, given one for each copy. A GPU runs them in a CUDA graph."""
    if device.type == "cpu":
        return _median_seconds(lambda: _run_all(calls)) * 1e6 / len(calls)
    sequence = list(calls) * -(-32 // len(calls))
    with torch.cuda.device(device):
        calls[0]()
        graph, _ = capture(lambda: _run_all(sequence))
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        milliseconds = []
        for _ in range(1 + _REPLAYS):
            start.record()
            graph.replay()
            stop.record()
            stop.synchronize()
            milliseconds.append(start.elapsed_time(stop))
    time.sleep(min(_REST_SECONDS, _REST_RATIO * sum(milliseconds) / 1e3))
    return float(median(milliseconds[1:])) * 1e3 / len(sequence)


def _run_all(calls: Sequence[Call]) -> None:
    for call in calls:
        call()


class TimedStream:
    """A streamer for `generate` that notes when each new token comes, and may pass it on."""

    def __init__(self, streamer: Any = None) -> None:
        self._streamer = streamer
        self._times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self._times.append(time.perf_counter())
        if self._streamer is not None:
            self._streamer.put(tokens)

    def end(self) -> None:
        if self._streamer is not None:
            self._streamer.end()

    @property
    def times(self) -> list[float]:
        return self._times[1:]  # The prompt comes first.

    def rate(self) -> float:
        """Steps a second after the first, or 0 if there were none."""
        first, *rest = self.times
        return len(rest) / (rest[-1] - first) if rest else 0.0


def floor_us(
    nbytes: int,
    flops: int,
    device: torch.device,
    dtype: torch.dtype = torch.half,
    sparse: bool = False,
) -> float:
    """The least time in which a device can move these bytes and do these operations."""
    if device.type == "cpu":
        return max(nbytes / _cpu_bytes_per_us(), flops / _cpu_flops_per_us())
    gpu = torch.cuda.get_device_properties(device)
    # An H100 starts a dependent kernel in 0.7 us, reads at 95.5% of its bus's rate (3.2 TB/s), and
    # reaches these TFLOP/s on 132 SMs.
    peak = 2200 if sparse else {1: 1500, 2: 800, 4: 55}[dtype.itemsize]
    bytes_per_us = 0.955 * 2 * gpu.memory_clock_rate * gpu.memory_bus_width / 8 / 1e3
    flops_per_us = peak * 1e6 / 132 * gpu.multi_processor_count
    return float(0.7 + max(nbytes / bytes_per_us, flops / flops_per_us))


@cache
def _cpu_bytes_per_us() -> float:
    data = torch.ones(_COLD_BYTES // 4)
    return data.nbytes / (_median_seconds(data.sum) * 1e6)


@cache
def _cpu_flops_per_us() -> float:
    """Of torch's product in float32 or bfloat16, whichever is faster."""
    matrices = (torch.ones(768, 768, dtype=dtype) for dtype in (torch.float32, torch.bfloat16))
    return 2 * 768**3 / (min(_median_seconds(partial(torch.mm, a, a)) for a in matrices) * 1e6)


def _median_seconds(call: Call) -> float:
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return median(seconds)
