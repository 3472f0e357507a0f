"""`nybble bench --model`: the time to the first token, and the rate from there on."""

import argparse
import time
from collections.abc import Iterator
from statistics import median
from typing import Any

import torch

from nybble._native import resolve_device
from nybble.cli import options
from nybble.models import convert, from_pretrained, weight_bytes
from nybble.timing import TimedStream, floor_us

COLUMNS = ["scheme", "batch", "prompt", "new", "first_ms", "tokens/s", "whole_call", "floor"]
_RUNS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("a whole model")
    group.add_argument("--model", help="a folder, a config.json, or a name on the Hugging Face hub")
    group.add_argument("--random-weights", action="store_true", help="read only its config")
    for name, default in {"--batch": 1, "--prompt-tokens": 128}.items():
        group.add_argument(name, nargs="+", type=options.positive, default=[default], metavar="N")
    group.add_argument("--new-tokens", type=options.positive, default=128, metavar="N")


def rows(args: argparse.Namespace) -> Iterator[dict[str, str]]:
    for scheme, model in _models(args):
        for batch in args.batch:
            for prompt in args.prompt_tokens:
                sizes = {"batch": batch, "prompt": prompt, "new": args.new_tokens}
                figures = time_generate(model, batch, prompt, args.new_tokens)
                row = {name: f"{value:.1f}" for name, value in figures.items()}
                yield row | {"scheme": scheme} | {name: str(size) for name, size in sizes.items()}


def random_model(config: Any, dtype: torch.dtype, device: torch.device) -> Any:
    with device:
        model = options.quiet_transformers().AutoModelForCausalLM.from_config(
            config, dtype=dtype, trust_remote_code=False
        )
    return model.eval()


def time_generate(model: Any, batch: int, prompt: int, new: int) -> dict[str, float]:
    """Medians over greedy calls, after a first one that is not counted."""
    embedding = model.get_input_embeddings().weight
    ids = torch.randint(len(embedding), (batch, prompt), device=model.device)
    runs = []
    for _ in range(1 + _RUNS):
        stream, start = TimedStream(), time.perf_counter()
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            min_new_tokens=new,
            max_new_tokens=new,
            do_sample=False,
            num_beams=1,
            streamer=stream,
        )
        runs.append((stream.times[0] - start, stream.rate(), time.perf_counter() - start))
    first, rate, whole = map(median, zip(*runs[1:], strict=True))
    is_tied = model.get_output_embeddings().weight is embedding
    floor = floor_us(weight_bytes(model) - (0 if is_tied else embedding.nbytes), 0, model.device)
    figures = {"first_ms": 1e3 * first, "whole_call": batch * new / whole}
    return figures | {"floor": batch * 1e6 / floor} | ({"tokens/s": batch * rate} if rate else {})


def _models(args: argparse.Namespace) -> Iterator[tuple[str, Any]]:
    options.quiet_transformers()
    from nybble.checkpoints.load import Checkpoint

    device, checkpoint = resolve_device(args.device), Checkpoint(args.model)
    dtype = options.DTYPES.get(args.dtype)
    if checkpoint.is_quantized and not args.random_weights:
        if args.scheme:
            raise ValueError(f"--scheme is given, but {args.model!r} is quantized already")
        yield "stored", from_pretrained(args.model, dtype=dtype, device=device)
        return
    for scheme in args.scheme or ["w4a16"]:
        symmetric = None if args.zero_points is None else not args.zero_points
        format_: Any = {"group_size": options.group_size(args), "symmetric": symmetric}
        if args.random_weights:
            model = random_model(checkpoint.config, dtype or torch.bfloat16, device)
        else:
            model = from_pretrained(args.model, dtype=dtype, device="cpu")
        yield scheme, convert(model, scheme, device=device, **format_)
