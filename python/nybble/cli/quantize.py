"""Quantize a model, and write it as a compressed-tensors checkpoint."""

import argparse
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from nybble._native import resolve_device
from nybble._schemes import SCHEMES, Scheme
from nybble.cli import options
from nybble.models import convert, from_pretrained, weight_bytes
from nybble.perplexity import perplexity


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_argument(parser)
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder to write")
    parser.add_argument("--scheme", "--quantize", choices=SCHEMES, default="w4a16")
    parser.add_argument("--symmetric", action="store_true", help="give w4a16 no zero points")
    parser.add_argument("--skip", nargs="+", default=[], metavar="MODULE", help="leave unquantized")
    parser.add_argument("--text", type=Path, metavar="FILE", help="UTF-8, to report perplexity on")
    parser.add_argument("--overwrite", action="store_true", help="replace a checkpoint at OUT")
    parser.add_argument("--dtype", choices=options.DTYPES, help="default: the checkpoint's")
    options.add_format_arguments(parser)


def run(args: argparse.Namespace) -> None:
    transformers = options.quiet_transformers()
    from nybble.checkpoints import write
    from nybble.checkpoints.load import Checkpoint

    format_: Any = {"group_size": options.group_size(args), "symmetric": args.symmetric or None}
    scheme, device = Scheme.named(args.scheme, **format_), resolve_device(args.device)
    if args.out.exists() and Path(args.model).exists() and args.out.samefile(args.model):
        raise ValueError(f"OUT is {args.out}, the model itself, but must be another folder")
    write.check_destination(args.out, args.overwrite)
    if Checkpoint(args.model).is_quantized:
        raise ValueError(f"the model is {args.model!r}, which is quantized already")
    tokenizer = tokens = None
    with suppress(*(() if args.text else (OSError, ValueError))):  # A model need not have one.
        tokenizer = options.tokenizer_of(args.model)
    if args.text:
        tokens = _read_tokens(args.text, tokenizer)

    dtype = options.DTYPES.get(args.dtype)
    model: Any = from_pretrained(args.model, dtype=dtype, device=device if args.text else "cpu")
    if args.text and not isinstance(model, transformers.GenerationMixin):
        raise ValueError(f"--text is given, but a {type(model).__name__} predicts no text")
    size, before = weight_bytes(model), None if tokens is None else perplexity(model, tokens)
    unwritable = write.unwritable_layers(model, scheme.group_size)
    if unwritable:
        print(
            f"{len(unwritable)} layers, such as {unwritable[0]}, stay as they are: "
            "compressed-tensors takes only nn.Linear, in whole groups",
            file=sys.stderr,
        )
    convert(model, args.scheme, skip=[*args.skip, *unwritable], device=device, **format_)
    after = None if tokens is None else perplexity(model, tokens)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it cleans up.
    with write.replacing(args.out, args.overwrite) as folder:
        write.write(model, folder)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
    written = sum(path.stat().st_size for path in args.out.glob("*.safetensors"))
    print(f"size: {size / 1e6:.1f} MB before, {written / 1e6:.1f} MB in {args.out}")
    if tokens is not None:
        print(f"perplexity on {len(tokens)} tokens: {before:.2f} before, {after:.2f} after")


def _read_tokens(path: Path, tokenizer: Any) -> torch.Tensor:
    try:
        tokens = tokenizer(path.read_text("utf-8-sig"))["input_ids"]
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8: {error}") from None
    if len(tokens) < 2:
        raise ValueError(f"{path} has {len(tokens)} tokens, but must have at least 2")
    return torch.tensor(tokens)
