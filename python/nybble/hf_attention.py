"""`attention` behind Transformers' attention interface. Importing this registers it."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from nybble._attention import attention
from nybble._derivatives import needs_derivative
from nybble._schemes import DTYPES

NAME = "nybble"
_sdpa = AttentionInterface()["sdpa"]
_OTHER_TERMS = ("dropout", "softcap", "s_aux", "position_bias", "head_mask", "output_attentions")


def attend(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """Leaves to torch what has a mask, a derivative or a further term in its scores."""
    d, dv = q.shape[-1], v.shape[-1]
    suits = (
        attention_mask is None
        and q.is_cuda
        and q.dtype in DTYPES
        and q.dtype == k.dtype == v.dtype
        and d % 8 == dv % 8 == 0
        and dv <= d <= 256
        and not needs_derivative(q, k, v)
        and not any(isinstance(term, Tensor) or term for term in map(kwargs.get, _OTHER_TERMS))
    )
    if not suits:
        return _sdpa(module, q, k, v, attention_mask, **kwargs)  # type: ignore[no-any-return]
    causal = kwargs.get("is_causal")
    causal = q.shape[2] > 1 and (getattr(module, "is_causal", True) if causal is None else causal)
    if causal:  # Without a mask, the first query is at the first key. Any further keys are spare.
        k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
    q, k, v = (heads.transpose(1, 2) for heads in (q, k, v))
    return attention(q, k, v, causal=causal, scale=kwargs.get("scaling")), None


def use_in(model: Any) -> None:
    """Switches a model over from torch's attention, if it goes through the interface."""
    if model.config._attn_implementation == "sdpa" and model.is_backend_compatible():
        model.set_attn_implementation(NAME)
        model._attend = attend  # Unpickling the model then imports this module.


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
