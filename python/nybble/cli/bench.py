"""Time `linear` beside the hardware's floor and torch's kernels, in microseconds."""

import argparse
import csv
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar, cast

import torch

from nybble._linear import linear, linear_plans
from nybble._native import resolve_device
from nybble._quantize import SCHEMES, Scheme
from nybble._weight import Weight
from nybble.cli import options
from nybble.timing import cold_copies, floor_us, time_us

Kernel = Callable[[torch.Tensor], torch.Tensor]
Operand = TypeVar("Operand", bound=torch.Tensor | Weight)

_LLAMA_8B_SHAPES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
_INT4_TOKENS = 64  # torch's 4-bit kernel is for few tokens, and slow to time with more.
_DENSE = {"dense": None, "fp32": torch.float32}  # Unquantized, in --dtype or in float32.
_COLUMNS = ["scheme", "n", "k", "m", "nybble_us", "floor_us", "torch_dense_us", "torch_int4_us"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--scheme", nargs="+", choices=[*SCHEMES, *_DENSE], default=["w4a16"])
    parser.add_argument(
        "--shape",
        nargs="+",
        type=_shape,
        default=_LLAMA_8B_SHAPES,
        metavar="NxK",
        help="outputs x inputs (default: the layers of Llama-3 8B)",
    )
    parser.add_argument(
        "--tokens",
        nargs="+",
        type=options.positive,
        metavar="M",
        help="default: 1 8 16; 1 on a CPU",
    )
    parser.add_argument("--dtype", choices=options.DTYPES, default="bfloat16")
    parser.add_argument("--zero-points", action="store_true", help="default: symmetric")
    parser.add_argument("--no-torch", action="store_true", help="leave torch's kernels out")
    parser.add_argument("--tune", action="store_true", help="time every plan, the chosen one first")
    parser.add_argument("--csv", action="store_true", help="print CSV instead of a table")
    options.add_format_arguments(parser)


def run(args: argparse.Namespace) -> None:
    device = resolve_device(args.device)
    write = csv.writer(sys.stdout, lineterminator="\n").writerow if args.csv else _print_aligned
    write(_COLUMNS + ["plan"] * args.tune)
    for name in args.scheme:
        for shape in args.shape:
            for row in _time_shape(name, shape, args, device):
                write(row)
                sys.stdout.flush()


def _shape(text: str) -> tuple[int, int]:
    n, separator, k = text.lower().partition("x")
    if not separator:
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 4096x14336")
    return options.positive(n), options.positive(k)


def _print_aligned(cells: list[str]) -> None:
    aligned = (f"{c or '-':>{max(6, len(name))}}" for c, name in zip(cells, _COLUMNS, strict=False))
    print(*aligned, *cells[len(_COLUMNS) :])


def _time_shape(
    name: str, shape: tuple[int, int], args: argparse.Namespace, device: torch.device
) -> Iterator[list[str]]:
    n, k = shape
    dtype = _DENSE.get(name) or options.DTYPES[args.dtype]
    dense = torch.randn(n, k, dtype=dtype, device=device) / k**0.5
    weight: Weight | torch.Tensor = dense
    torch_int4 = []
    if name not in _DENSE:
        scheme = Scheme.named(name, options.group_size(args), symmetric=not args.zero_points)
        weight = scheme.quantize(dense)
        torch_int4 = [] if args.no_torch else _torch_int4(weight)
    copies = _copies(weight)
    torch_dense = [] if args.no_torch else _torch_dense(dense)
    for m in args.tokens or ([1] if device.type == "cpu" else [1, 8, 16]):
        x = torch.randn(m, k, dtype=dense.dtype, device=device)
        floor = floor_us(weight.nbytes + dtype.itemsize * m * (n + k), 2 * m * n * k, device, dtype)
        others = [f"{floor:.2f}", _time(torch_dense, x)]
        others.append(_time(torch_int4 if m <= _INT4_TOKENS else [], x))
        for index, plan in enumerate(linear_plans(m, weight)[: None if args.tune else 1]):
            ours = _time([partial(linear, w=w, plan=index or None) for w in copies], x)
            yield [name, str(n), str(k), str(m), ours, *others] + [f"{index}: {plan}"] * args.tune


def _time(kernels: list[Kernel], x: torch.Tensor) -> str:
    return f"{time_us([partial(kernel, x) for kernel in kernels], x.device):.2f}" if kernels else ""


def _copies(operand: Operand) -> list[Operand]:
    return [cast(Operand, operand.clone()) for _ in range(cold_copies(operand.nbytes))]


def _torch_dense(dense: torch.Tensor) -> list[Kernel]:
    return [partial(torch.nn.functional.linear, weight=w) for w in _copies(dense)]


def _torch_int4(weight: Weight) -> list[Kernel]:
    """torch's own 4-bit kernel on the same codes, where it takes them."""
    n, k = weight.shape
    group = weight.group_size
    usable = weight.device.type == "cuda" and weight.dtype == torch.bfloat16 and weight.bits == 4
    if not usable or group is None or n % 8 or k % 128:
        return []
    codes, scales, zeros, *_ = weight.unpack()
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    # It computes (code - 8) * scale + offset.
    offsets = scales * 0 if zeros is None else scales * (8 - zeros.int())
    params = torch.stack([scales.T, offsets.T], dim=-1).contiguous()
    return [
        partial(torch._weight_int4pack_mm, mat2=w, qGroupSize=group, qScaleAndZeros=params.clone())
        for w in _copies(packed)
    ]
