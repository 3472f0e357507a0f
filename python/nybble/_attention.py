"""Attention, for prefill and decode alike."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from nybble._arguments import check_integer, check_number, check_out, check_tensor
from nybble._native import ops

Scale = float | Tensor

_attention = ops.attention.default
_BLOCK_COLS = 16  # That share a scale in NVFP4.

# In the order that csrc/attention_ops.cpp reads them.
_INPUTS = (
    "q",
    "k",
    "v",
    "kv_lens",
    "page_table",
    "v_page_table",
    "q_starts",
    "kv_starts",
    "tree_mask",
    "tree_offsets",
    "sinks",
)
_SCALES = ("scale", "q_scale", "k_scale", "v_scale", "out_scale", "global_scale")
_RESULTS = ("out", "lse", "stats", "block_scales")


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    scale: Scale | None = None,
    window: int | None = None,
    softcap: float | None = None,
    kv_lens: Tensor | None = None,
    page_table: Tensor | None = None,
    k_scale: Scale = 1.0,
    v_scale: Scale = 1.0,
    out_dtype: torch.dtype | Literal["nvfp4"] | None = None,
    out: Tensor | None = None,
    *,
    v_page_table: Tensor | None = None,
    q_starts: Tensor | None = None,
    kv_starts: Tensor | None = None,
    max_q_len: int | None = None,
    chunk: int | None = None,
    tree_mask: Tensor | None = None,
    tree_offsets: Tensor | None = None,
    sinks: Tensor | None = None,
    q_scale: Scale = 1.0,
    out_scale: Scale = 1.0,
    global_scale: Scale = 1.0,
    block_scales: Tensor | None = None,
    block_scales_row: int = 0,
    return_lse: bool = False,
    return_stats: bool = False,
    batch_invariant: bool = False,
    _only_check: bool = False,
) -> Any:
    """`softmax(scale * q @ k.T) @ v` for each sequence and head. docs/attention.md has the details.

    Args:
        q: `[batch, q_len, heads, d]`. A sequence's last query sits at its last key.
        k: `[batch, kv_len, kv_heads, d]`, or with `page_table` `[pages, page_size, kv_heads, d]`.
        v: like `k`, and perhaps narrower.
        causal: hides the keys after a query's position p.
        scale: by default, `d ** -0.5`.
        window: hides the keys up to `p - window`.
        softcap: turns a score x into `softcap * tanh(x / softcap)`.
        kv_lens: int32 `[batch]`.
        page_table: int32 `[batch, max_pages]`.
        k_scale: what a stored 1 is worth. So are `q_scale`, `v_scale` and `out_scale`.
        out_dtype: by default that of `out`, or else of `q`.
        v_page_table: if v's pages are not k's.
        q_starts: int32 `[batch + 1]`, cumulative lengths. `q` is then `[tokens, heads, d]`.
        kv_starts: the same for `k` and `v`.
        max_q_len: with `q_starts`, the longest sequence's queries. It only steers the plan.
        chunk: hides the keys before `p // chunk * chunk`.
        tree_mask: int32 `[batch, max_q_len, words]`, a bit for each key from `tree_offsets` on.
        tree_offsets: int32 `[batch]`. By default, the first query's position.
        sinks: float32 `[heads]`, the score of one more key that has no value.
        global_scale: for NVFP4.
        block_scales: for NVFP4, where its scales go, from row `block_scales_row` on.
        batch_invariant: makes a sequence's bits independent of the others, at a cost in speed.

    Returns:
        The result. If there are more, a tuple of it and, in this order, NVFP4's scales, the base-2
        log-sum-exp and the softmax's statistics.
    """
    check_tensor("q", q)
    check_tensor("v", v)
    if q.dim() < 3 or v.dim() < 3:
        raise ValueError(f"q and v have {q.dim()} and {v.dim()} dimensions, but must have 3 or 4")
    rows = q.shape[:-1]
    if out_dtype == "nvfp4":
        out, block_scales = _nvfp4_results(q, v.shape[-1], out, block_scales, block_scales_row)
    elif block_scales is not None:
        raise ValueError("block_scales is given, but out_dtype is not 'nvfp4'")
    elif out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"out_dtype is {out_dtype!r}, but must be a torch.dtype or 'nvfp4'")
    elif out is None:
        out = q.new_empty((*rows, v.shape[-1]), dtype=out_dtype)
    else:
        check_out(out, out_dtype)
    lse = q.new_empty(rows, dtype=torch.float32) if return_lse else None
    stats = q.new_empty((*rows, 2), dtype=torch.float32) if return_stats else None

    scales = (1.0 if scale is None else scale, q_scale, k_scale, v_scale, out_scale, global_scale)
    tensors = (
        q,
        k,
        v,
        kv_lens,
        page_table,
        v_page_table,
        q_starts,
        kv_starts,
        tree_mask,
        tree_offsets,
        sinks,
    )
    inputs, present = _compact(tensors, _INPUTS)
    numbers = [*scales, 0.0 if softcap is None else check_number("softcap", softcap)]
    for index, value in enumerate(scales):
        if type(value) is float:
            continue
        if isinstance(value, Tensor):
            inputs.append(check_tensor(_SCALES[index], value))
            present |= 1 << len(_INPUTS) + index
            value = 1.0
        numbers[index] = check_number(_SCALES[index], value)
    results, wanted = _compact((out, lse, stats, block_scales), _RESULTS)
    integers = (
        present | wanted << len(_INPUTS) + len(_SCALES),
        int(bool(causal)),
        0 if window is None else check_integer("window", window, 1),
        0 if chunk is None else check_integer("chunk", chunk, 1),
        0 if max_q_len is None else check_integer("max_q_len", max_q_len, 0),
        check_integer("block_scales_row", block_scales_row, 0),
        int(scale is not None),
        int(bool(batch_invariant)),
    )
    if _only_check:
        return ops.why_attention_is_unsupported(inputs, results, integers, numbers)
    _attention(inputs, results, integers, numbers)
    if len(results) == 1:
        return out
    return tuple(result for result in (out, block_scales, lse, stats) if result is not None)


def why_attention_is_unsupported(*args: Any, **kwargs: Any) -> str | None:
    """The message that `attention` would raise for these arguments, or None. It never raises."""
    try:
        return attention(*args, **kwargs, _only_check=True) or None
    except (TypeError, ValueError, RuntimeError) as error:
        return str(error)


def merge_attention(
    parts: Tensor | Sequence[Tensor],
    lses: Tensor | Sequence[Tensor],
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Combines results of `attention` over disjoint sets of keys, and their base-2 log-sum-exps.

    Both are lists, or stacked along a first dimension. Give sinks to one of the calls.
    """
    parts, lses = _stacked("parts", parts), _stacked("lses", lses)
    if parts.dim() < 4 or lses.shape != parts.shape[:-1]:
        raise ValueError(
            f"parts and lses have the shapes {list(parts.shape)} and {list(lses.shape)}, "
            "but must have [count, ..., heads, d] and [count, ..., heads]"
        )
    out = parts.new_empty(parts.shape[1:], dtype=out_dtype)
    lse = lses.new_empty(lses.shape[1:])
    ops.merge_attention(
        parts.flatten(1, -3).contiguous(),
        lses.flatten(1, -2),
        out.flatten(0, -3),
        lse.flatten(0, -2),
    )
    return out, lse


def _compact(tensors: Sequence[object], names: Sequence[str]) -> tuple[list[Tensor], int]:
    """Those that are not None, and a bit for each that says so."""
    given, present = [], 0
    for index, tensor in enumerate(tensors):
        if tensor is not None:
            given.append(check_tensor(names[index], tensor))
            present |= 1 << index
    return given, present


def _nvfp4_results(
    q: Tensor, dv: int, out: Tensor | None, block_scales: Tensor | None, first_row: int
) -> tuple[Tensor, Tensor]:
    if out is None:
        out = q.new_empty((*q.shape[:-1], dv // 2), dtype=torch.uint8)
    if block_scales is None:
        rows = check_integer("block_scales_row", first_row, 0) + q.shape[:-2].numel()
        blocks = q.shape[-2] * (dv // _BLOCK_COLS)
        block_scales = q.new_zeros((rows + -rows % 128, blocks + -blocks % 4), dtype=torch.uint8)
    return out, block_scales


def _stacked(name: str, tensors: Tensor | Sequence[Tensor]) -> Tensor:
    if isinstance(tensors, Sequence) and tensors:
        return torch.stack([check_tensor(f"each of {name}", tensor) for tensor in tensors])
    return check_tensor(name, tensors)
