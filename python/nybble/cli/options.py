"""Options that several commands share."""

import argparse

import torch

from nybble._schemes import GroupSize

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_GROUP_SIZES: dict[str, GroupSize] = {"32": 32, "64": 64, "128": 128, "channel": None}


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_format_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--group-size",
        choices=_GROUP_SIZES,
        help="inputs that share a scale (default: 128 with 4 bits, channel with 8)",
    )
    parser.add_argument(
        "--device", help="cpu, cuda or cuda:N (default: a GPU if nybble runs on it)"
    )


def group_size(args: argparse.Namespace) -> GroupSize:
    return _GROUP_SIZES.get(args.group_size, "default")
