"""Stream the text that a model generates. Under torchrun, the processes share the model."""

import argparse
import os
import sys
import time
from typing import Any

import torch

from nybble._native import backend
from nybble._schemes import SCHEMES
from nybble.cli import options
from nybble.decoding.generate import context_length
from nybble.models import from_pretrained, weight_bytes
from nybble.timing import TimedStream

_DTYPES = options.DTYPES | {"float32": torch.float32}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_argument(parser)
    parser.add_argument("--prompt", required=True)
    parser.add_argument(
        "--quantize", choices=SCHEMES, help="default: leave the weights as they are"
    )
    parser.add_argument("--max-new-tokens", type=options.positive, default=128, metavar="N")
    parser.add_argument("--raw", action="store_true", help="do not apply the model's chat template")
    parser.add_argument("--dtype", choices=_DTYPES, help="default: the checkpoint's")
    options.add_format_arguments(parser)


def run(args: argparse.Namespace) -> None:
    transformers = options.quiet_transformers()
    is_parallel = int(os.environ.get("WORLD_SIZE", "1")) > 1
    model: Any = from_pretrained(
        args.model,
        args.quantize,
        _DTYPES.get(args.dtype),
        args.device,
        group_size=options.group_size(args),
        tensor_parallel=is_parallel,
    )
    if not model.can_generate():
        raise ValueError(
            f"the model is {args.model!r}, a {type(model).__name__}: it writes no text"
        )
    tokenizer = options.tokenizer_of(args.model)
    prompt = _encode(tokenizer, args.prompt, args.raw).to(model.device)
    limit = context_length(model.config)
    if prompt.shape[1] >= limit:
        raise ValueError(f"--prompt has {prompt.shape[1]} tokens, but must have fewer than {limit}")

    speaks = not is_parallel or torch.distributed.get_rank() == 0
    text = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    stream, start = TimedStream(text if speaks else None), time.perf_counter()
    with torch.inference_mode():
        model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=min(args.max_new_tokens, limit - prompt.shape[1]),
            do_sample=False,
            num_beams=1,
            streamer=stream,
        )
    if is_parallel:
        torch.distributed.destroy_process_group()
    if speaks:
        _report(model, stream, start, args.quantize)


def _report(model: Any, stream: TimedStream, start: float, scheme: str | None) -> None:
    speed = f"{len(stream.times)} tokens: the first in {stream.times[0] - start:.2f} s"
    if stream.rate():
        speed += f", then {stream.rate():.1f} tokens/s"
    memory = f"{weight_bytes(model) / 1e6:.1f} MB"
    if scheme:
        before = weight_bytes(model, unquantized=True)
        memory = f"{before / 1e6:.1f} MB before, {memory} after {scheme}"
    print(f"\n{speed} on {model.device} (back end {backend(model.device)})", file=sys.stderr)
    print(f"weights: {memory}", file=sys.stderr)


def _encode(tokenizer: Any, text: str, raw: bool) -> torch.Tensor:
    if tokenizer.chat_template and not raw:
        messages = [{"role": "user", "content": text}]
        chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)
        tokens = chat["input_ids"]
    else:
        tokens = tokenizer(text)["input_ids"]
    if not tokens:
        raise ValueError(f"--prompt is {text!r}, but must hold at least one token")
    return torch.tensor([tokens])
