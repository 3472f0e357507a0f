"""Options that several commands share."""

import argparse
import sys
from typing import Any

import torch

from nybble._schemes import GroupSize

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_GROUP_SIZES: dict[str, GroupSize] = {"32": 32, "64": 64, "128": 128, "channel": None}


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a folder, or a name on the Hugging Face hub"
    )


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


def quiet_transformers() -> Any:
    """The module, which then shows only errors, and progress bars only on a terminal."""
    import transformers

    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    return transformers


def tokenizer_of(model: str) -> Any:
    try:
        return quiet_transformers().AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"the model is {model!r}, whose tokenizer cannot be loaded: {error}"
        ) from None
