"""Quantize a model, and stream the text that it generates."""

import argparse
import sys
import time
from typing import Any

import torch

from nybble._native import backend, resolve_device
from nybble._schemes import SCHEMES
from nybble.cli import options
from nybble.models import convert, from_pretrained, weight_bytes

_DTYPES = options.DTYPES | {"float32": torch.float32}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a folder, or a name on the Hugging Face hub"
    )
    parser.add_argument("--prompt", required=True)
    parser.add_argument(
        "--quantize", choices=SCHEMES, help="default: leave the weights as they are"
    )
    parser.add_argument("--max-new-tokens", type=options.positive, default=128, metavar="N")
    parser.add_argument("--raw", action="store_true", help="do not apply the model's chat template")
    parser.add_argument("--dtype", choices=_DTYPES, help="default: the checkpoint's")
    options.add_format_arguments(parser)


def run(args: argparse.Namespace) -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    device = resolve_device(args.device)
    model: Any = from_pretrained(args.model, dtype=_DTYPES.get(args.dtype), device="cpu")
    if not model.can_generate():
        raise ValueError(
            f"the model is {args.model!r}, a {type(model).__name__}: it writes no text"
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    prompt = _encode(tokenizer, args.prompt, args.raw)
    new_tokens = min(args.max_new_tokens, _room_after(prompt.shape[1], model.config))

    bytes_before = weight_bytes(model)
    if args.quantize:
        convert(model, args.quantize, group_size=options.group_size(args), device=device)
    model.to(device)

    stream = _TimedStream(
        transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    )
    prompt = prompt.to(device)
    with torch.inference_mode():
        model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=new_tokens,
            do_sample=False,
            num_beams=1,
            streamer=stream,
        )

    memory = f"{bytes_before / 1e6:.1f} MB"
    if args.quantize:
        memory += f" before, {weight_bytes(model) / 1e6:.1f} MB after {args.quantize}"
    print(f"\n{stream.summary()} on {device} (back end {backend(device)})", file=sys.stderr)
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


def _room_after(prompt_tokens: int, config: Any) -> int:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
    if prompt_tokens >= limit:
        raise ValueError(f"--prompt has {prompt_tokens} tokens, but must have fewer than {limit}")
    return limit - prompt_tokens


class _TimedStream:
    """Wraps a Transformers streamer, which is given the prompt and then each new token."""

    def __init__(self, streamer: Any) -> None:
        self._streamer = streamer
        self._times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self._times.append(time.perf_counter())
        self._streamer.put(tokens)

    def end(self) -> None:
        self._streamer.end()

    def summary(self) -> str:
        start, first, *rest = self._times
        text = f"{1 + len(rest)} tokens: the first in {first - start:.2f} s"
        return f"{text}, then {len(rest) / (rest[-1] - first):.1f} tokens/s" if rest else text
