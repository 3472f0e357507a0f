"""Time `linear` beside the hardware's floor and torch's kernels, or time a whole model."""

import argparse
import csv
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product

import torch

from nybble._linear import linear, linear_plans
from nybble._native import resolve_device
from nybble._quantize import quantize_activations, quantize_to
from nybble._schemes import SCHEMES, Scheme
from nybble._weight import Weight
from nybble.cli import bench_model, options, peers
from nybble.timing import copies, floor_us, time_us

_LLAMA_8B_SHAPES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
_DENSE = {"dense": None, "fp32": torch.float32}  # Unquantized, in --dtype or in float32.
_COLUMNS = ["scheme", "n", "k", "m", "nybble_us", "floor_us", "torch_dense_us", "torch_int4_us"]

# With 8-bit activations, nybble_us starts from x in 8 bits, and from_16_bits_us quantizes it too.
_BYTE_SCHEMES = [*(name for name, scheme in SCHEMES.items() if scheme.inputs), "sparse"]
_BYTE_COLUMNS = ["torch_8_bits_us", "from_16_bits_us"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--scheme", nargs="+", choices=[*SCHEMES, "sparse", *_DENSE], help="default: w4a16"
    )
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
    parser.add_argument("--dtype", choices=options.DTYPES, help="default: bfloat16, or a model's")
    parser.add_argument(
        "--zero-points",
        action=argparse.BooleanOptionalAction,
        help="default: symmetric, or for a model as the scheme has it",
    )
    parser.add_argument("--no-torch", action="store_true", help="leave torch's kernels out")
    parser.add_argument("--tune", action="store_true", help="time every plan, the chosen one first")
    parser.add_argument("--csv", action="store_true", help="print CSV instead of a table")
    options.add_format_arguments(parser)
    bench_model.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    device = resolve_device(args.device)
    if args.model:
        columns, rows = bench_model.COLUMNS, bench_model.rows(args)
    else:
        names = args.scheme or ["w4a16"]
        columns = _COLUMNS + _BYTE_COLUMNS * any(name in _BYTE_SCHEMES for name in names)
        cases = product(names, args.shape)
        rows = (row for case in cases for row in _time_shape(*case, args, device))
    write = csv.writer(sys.stdout, lineterminator="\n").writerow
    if not args.csv:
        write = partial(_print_aligned, columns)
    write(columns + ["plan"] * args.tune)
    for row in rows:
        write([row.get(column, "") for column in columns + ["plan"] * args.tune])
        sys.stdout.flush()


def _shape(text: str) -> tuple[int, int]:
    n, separator, k = text.lower().partition("x")
    if not separator:
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 4096x14336")
    return options.positive(n), options.positive(k)


def _print_aligned(columns: list[str], cells: list[str]) -> None:
    aligned = (f"{c or '-':>{max(6, len(name))}}" for c, name in zip(cells, columns, strict=False))
    print(*aligned, *cells[len(columns) :])


def _time_shape(
    name: str, shape: tuple[int, int], args: argparse.Namespace, device: torch.device
) -> Iterator[dict[str, str]]:
    n, k = shape
    dtype = _DENSE.get(name) or options.DTYPES[args.dtype or "bfloat16"]
    dense = torch.randn(n, k, dtype=dtype, device=device) / k**0.5
    weight: Weight | torch.Tensor = dense
    sparse = name == "sparse"
    base = "w8a8" if sparse else name
    if name not in _DENSE:
        scheme = Scheme.named(base, options.group_size(args), not args.zero_points, sparse)
        weight = quantize_to(scheme, dense)
    weights = copies(weight)
    theirs = {} if args.no_torch else peers.of(weight, dense)
    for m in args.tokens or ([1] if device.type == "cpu" else [1, 8, 16]):
        x = torch.randn(m, k, dtype=dense.dtype, device=device)
        given, x_scale = quantize_activations(x, base) if name in _BYTE_SCHEMES else (x, None)
        nbytes = weight.nbytes + given.nbytes + dtype.itemsize * m * n
        floor = floor_us(nbytes, 2 * m * n * k, device, given.dtype, sparse)
        row = {"scheme": name, "n": str(n), "k": str(k), "m": str(m), "floor_us": f"{floor:.2f}"}
        for column, peer in theirs.items():
            if m in peer.tokens:
                row[column] = _time(peer.kernels, given if peer.takes_bytes else x)
        for index, plan in enumerate(linear_plans(m, weight)[: None if args.tune else 1]):
            ours = [partial(linear, w=w, plan=index or None) for w in weights]
            if x_scale is not None:
                row["from_16_bits_us"] = _time(ours, x)
            row["nybble_us"] = _time([partial(call, x_scale=x_scale) for call in ours], given)
            yield row | {"plan": f"{index}: {plan}"}


def _time(kernels: Sequence[Callable[[torch.Tensor], torch.Tensor]], x: torch.Tensor) -> str:
    return f"{time_us([partial(kernel, x) for kernel in kernels], x.device):.2f}"
