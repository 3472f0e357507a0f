"""What a decoder needs beside `linear` and `attention`. docs/decoder.md has the details."""

from typing import Any

import torch
from torch import Tensor

from nybble._arguments import check_integer, check_number, check_optional_tensors, check_tensor
from nybble._native import ops

_rms_norm = ops.rms_norm.default
_append_kv = ops.append_kv.default
_append_and_attend = ops.append_and_attend.default
_sample = ops.sample.default

# The flags in the marks of `sample`.
REPEATED = 1
BANNED = 2


def rms_norm(
    x: Tensor, weight: Tensor, epsilon: float = 1e-6, residual: Tensor | None = None
) -> Tensor:
    """`x * weight / sqrt(mean(x * x) + epsilon) + residual` along the last axis, rounded once."""
    check_optional_tensors(residual=residual)
    normed: Tensor = _rms_norm(
        check_tensor("x", x),
        check_tensor("weight", weight),
        check_number("epsilon", epsilon),
        residual,
    )
    return normed


def append_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    q: Tensor | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    epsilon: float = 1e-6,
    rotations: Tensor | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> None:
    """Writes new tokens' keys and values, `[tokens, kv_heads, d]`, to a paged cache.

    Args:
        k_cache: `[pages, page_size, kv_heads, d]`, in k's dtype or float8_e4m3fn. So is `v_cache`.
        slots: int32 `[tokens]`, `page * page_size + slot`. One outside the cache stores nothing.
        q: `[tokens, heads, d]`, which is normalized and rotated in place.
        q_norm: `[d]`, the weight of an `rms_norm` over each head. So is `k_norm`.
        rotations: float32 `[tokens, d]`, each token's d / 2 cosines and then its sines.
        k_scale: what a stored 1 is worth. So is `v_scale`.
    """
    required = {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": slots}
    optional = {"q": q, "q_norm": q_norm, "k_norm": k_norm, "rotations": rotations}
    _call(_append_kv, required, optional, [epsilon, k_scale, v_scale])


def append_and_attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    kv_lens: Tensor,
    page_table: Tensor,
    *,
    q_starts: Tensor | None = None,
    max_q_len: int | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    is_settled: bool = False,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    epsilon: float = 1e-6,
    rotations: Tensor | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> Tensor:
    """`append_kv`, then causal `attention` over the caches. The arguments are theirs.

    The result is shaped like `q`, `[tokens, heads, d]`, which may hold anything afterwards. Without
    `q_starts`, each token is a sequence. `kv_lens` counts the new tokens. `is_settled` promises
    that an operator of torch's has run since `kv_lens`, `page_table` or the caches were written.
    """
    required = {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": slots, "q": q}
    result: Tensor = _call(
        _append_and_attend,
        required,
        {"q_norm": q_norm, "k_norm": k_norm, "rotations": rotations},
        [epsilon, k_scale, v_scale, softcap or 0.0, *([] if scale is None else [scale])],
        check_tensor("kv_lens", kv_lens),
        check_tensor("page_table", page_table),
        q_starts,
        0 if max_q_len is None else check_integer("max_q_len", max_q_len, 0),
        0 if window is None else check_integer("window", window, 1),
        bool(is_settled),
    )
    return result


def _call(op: Any, required: dict[str, Any], optional: dict[str, Any], *rest: object) -> Any:
    try:
        return op(*required.values(), *optional.values(), *rest)
    except RuntimeError:
        # Checked only now, to keep the cost off calls that succeed.
        for name, value in required.items():
            check_tensor(name, value)
        check_optional_tensors(**optional)
        raise


def sample(
    logits: Tensor,
    noise: Tensor | None = None,
    *,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    marks: Tensor | None = None,
    repetition_penalty: float = 1.0,
    out: Tensor | None = None,
) -> Tensor:
    """Picks an int32 token for each row of `logits`, `[batch, vocabulary]`.

    Args:
        noise: float32 like `logits`, fresh from `exponential_()`. Without it, the largest wins.
        top_k: if not 0, keeps so many of the largest logits, and their equals.
        top_p: keeps the fewest largest ones that have this probability, and their equals.
        marks: uint8 like `logits`. 1 marks a token for `repetition_penalty`, and 2 or 3 bans it.
    """
    check_tensor("logits", logits, dims=2)
    check_optional_tensors(noise=noise, marks=marks, out=out)
    if out is None:
        out = logits.new_empty(logits.shape[0], dtype=torch.int32)
    _sample(
        logits,
        marks,
        check_number("repetition_penalty", repetition_penalty),
        noise,
        check_number("temperature", temperature),
        check_integer("top_k", top_k, 0),
        check_number("top_p", top_p),
        out,
    )
    return out
