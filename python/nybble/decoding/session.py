"""A batch of sequences on their way through the decoder: their prompts, then a step at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from nybble._arguments import check_choice, check_tensor
from nybble.decoding.cache import CacheForm, KvCache
from nybble.decoding.decoder import Decoder, Tokens
from nybble.decoding.family import check_fusable
from nybble.graphs import capture

_PASS_TOKENS = 8192  # At most, which bounds the memory for activations.
_SPARE_TOKENS = 256  # The least that a cache grows by.
_KEPT_SHARE = 2  # A cache outlives its call if it is at most so many times the embedding's size.


class _Buffers:
    """What a CUDA graph of the step refers to, apart from the weights."""

    def __init__(self, form: CacheForm, batch: int) -> None:
        self.cache = KvCache(form, batch)
        self.ids = torch.zeros(batch, dtype=torch.int32, device=form.device)
        # For each sequence: its last position, its length, and that position's index in the slots.
        self.counters = self.ids.new_zeros(3, batch)
        self.rotations = torch.empty(0)
        self.graph: tuple[torch.cuda.CUDAGraph, Tensor] | None = None  # With its logits.
        self.fingerprint: object = None  # Of the decoder that it was captured from.


# The last call's, under the embedding's storage. They go when the model does, or moves.
_kept: WeakKeyDictionary[object, _Buffers] = WeakKeyDictionary()


class Session:
    """Attributes: `ids`, int32 `[batch]`, takes the tokens for the next step."""

    def __init__(self, decoder: Decoder, buffers: _Buffers, most_steps: int) -> None:
        self.ids = buffers.ids
        self._decoder = decoder
        self._buffers = buffers
        self._cache = buffers.cache
        self._lengths = [0] * len(self.ids)
        self._steps_left = most_steps
        self._spare = 0  # The steps that the cache has room for.
        self._may_capture = decoder.device.type == "cuda" and (
            not decoder.is_split or "nccl" in torch.distributed.get_backend()
        )

    @property
    def has_graph(self) -> bool:
        return self._buffers.graph is not None

    def prefill(self, prompts: Sequence[Tensor], every_position: bool = False) -> Tensor:
        """The logits at the end of each prompt, or at every position. Prompts are on the CPU."""
        ids, vocabulary = torch.cat(list(prompts)), len(self._decoder.embedding)
        for token in ids.aminmax():
            if not 0 <= token < vocabulary:
                raise ValueError(
                    f"a prompt has the token {token}, but must have 0 to {vocabulary - 1}"
                )
        self._lengths = [len(prompt) for prompt in prompts]
        self._cache.clear()
        self._reserve(_SPARE_TOKENS)
        starts = torch.tensor(list(accumulate(self._lengths, initial=0)), device="cpu")
        passes = [
            self._run_prompts(ids[first : first + _PASS_TOKENS], starts - first, every_position)
            for first in range(0, len(ids), _PASS_TOKENS)
        ]
        if self._may_capture and self._steps_left > 0:
            buffers, fingerprint = self._buffers, self._decoder.fingerprint()
            if buffers.fingerprint != fingerprint:
                buffers.graph, buffers.fingerprint = None, fingerprint
        return torch.cat(passes) if len(passes) > 1 else passes[0]

    def step(self) -> Tensor:
        """The logits after `ids`. The next step may overwrite them."""
        if self._spare == 0:
            self._reserve(max(_SPARE_TOKENS, min(self._lengths) // 4))
        self._spare -= 1
        self._steps_left -= 1
        self._lengths = [length + 1 for length in self._lengths]
        if self._buffers.graph is not None:
            graph, logits = self._buffers.graph
            graph.replay()
            return logits
        logits = self._run_step()
        if self._may_capture and self._spare > 0:
            self._buffers.graph = capture(self._run_step)
        return logits

    def _reserve(self, steps: int) -> None:
        buffers = self._buffers
        self._spare = min(steps, self._steps_left)
        graph, buffers.graph = buffers.graph, None  # In case memory runs out halfway.
        has_moved = self._cache.reserve([length + self._spare for length in self._lengths])
        room = self._cache.slots.shape[1]
        if has_moved:
            buffers.rotations = self.ids.new_empty(
                len(self._decoder.rope_kinds), room, self._cache.form.head_size, dtype=torch.float32
            )
        else:
            buffers.graph = graph
        longest = max(self._lengths) + self._spare
        buffers.rotations[:, :longest] = self._decoder.rotations(longest)
        lengths = torch.tensor(self._lengths, device="cpu")
        places = torch.arange(len(lengths), device="cpu") * room + lengths - 1
        buffers.counters.copy_(torch.stack([lengths - 1, lengths, places]))

    def _run_step(self) -> Tensor:
        positions, lengths, places = self._buffers.counters.add_(1)
        return self._decoder(self._tokens(self.ids, positions, places, lengths), self._cache)

    def _run_prompts(self, ids: Tensor, starts: Tensor, every_position: bool) -> Tensor:
        """`starts` has each prompt's first index in `ids`, which may lie outside, and the end."""
        q_starts = starts.clamp(0, len(ids))
        counts = q_starts.diff()
        sequences = torch.repeat_interleave(counts)
        positions = torch.arange(len(ids), device="cpu") - starts[sequences]
        places = sequences * self._cache.slots.shape[1] + positions
        lengths = (q_starts[1:] - starts[:-1]) * (counts > 0)
        last = starts[1:][(starts[1:] > 0) & (starts[1:] <= len(ids))] - 1
        on_host = [ids, positions, places, lengths, q_starts, last]
        sent = torch.cat(on_host).to(self.ids).split([len(part) for part in on_host])
        tokens = self._tokens(*sent[:4])._replace(q_starts=sent[4], max_q_len=int(counts.max()))
        return self._decoder(tokens, self._cache, None if every_position else sent[5])

    def _tokens(self, ids: Tensor, positions: Tensor, places: Tensor, lengths: Tensor) -> Tokens:
        rotations = self._buffers.rotations.index_select(1, positions).unbind()
        slots = self._cache.slots.view(-1).index_select(0, places)
        return Tokens(ids, rotations, slots, lengths, self._cache.table)


@contextmanager
def open_session(
    model: Any, batch: int, most_steps: int, kv_dtype: torch.dtype | None = None
) -> Iterator[Session]:
    """For a model that has passed `check_fusable`. It may take over the last call's graph."""
    check_choice("kv_dtype", kv_dtype, (model.dtype, torch.float8_e4m3fn, None))
    device = model.device
    with torch.inference_mode(), torch.cuda.device(device if device.type == "cuda" else -1):
        decoder = Decoder(model)
        form = decoder.cache_form(kv_dtype)
        owner = decoder.embedding.untyped_storage()
        buffers = _kept.pop(owner, None)
        if buffers is None or (buffers.cache.form, len(buffers.ids)) != (form, batch):
            buffers = _Buffers(form, batch)
        try:
            yield Session(decoder, buffers, most_steps)
        finally:
            if device.type == "cuda":  # The next call may be on another stream.
                torch.cuda.current_stream().synchronize()
        if buffers.graph and buffers.cache.nbytes <= _KEPT_SHARE * decoder.embedding.nbytes:
            _kept[owner] = buffers


def fused_logits(
    model: Any, input_ids: Tensor, prompt: int | None = None, kv_dtype: torch.dtype | None = None
) -> Tensor:
    """`model(input_ids).logits` from the fused decoder, for a batch without padding.

    The first `prompt` tokens, by default all, go in at once, and the rest a step at a time.
    """
    batch, length = check_tensor("input_ids", input_ids, dims=2).shape
    check_choice("the dtype of input_ids", input_ids.dtype, (torch.int32, torch.int64))
    prompt = length if prompt is None else prompt
    if batch == 0 or not 1 <= prompt <= length:
        raise ValueError(
            f"input_ids has shape {[batch, length]} and prompt is {prompt}, "
            "but there must be a row, and prompt must be from 1 to its length"
        )
    check_fusable(model, length)
    with open_session(model, batch, length - prompt, kv_dtype) as session:
        prompts = list(input_ids[:, :prompt].cpu())
        logits = [session.prefill(prompts, every_position=True).view(batch, prompt, -1)]
        for position in range(prompt, length):
            session.ids.copy_(input_ids[:, position])
            logits.append(session.step()[:, None].clone())
    return torch.cat(logits, 1)
