"""Kernels for quantized transformer inference."""

from nybble import _fakes  # noqa: F401
from nybble._attention import attention, merge_attention, why_attention_is_unsupported
from nybble._decoder_ops import append_and_attend, append_kv, rms_norm, sample
from nybble._linear import linear, linear_plans
from nybble._quantize import quantize, quantize_activations
from nybble._weight import Weight
from nybble.decoding.session import fused_logits
from nybble.feed_forward import Int8FeedForward
from nybble.layers import QuantizedLinear
from nybble.models import convert, from_pretrained

__all__ = [
    "Int8FeedForward",
    "QuantizedLinear",
    "Weight",
    "append_and_attend",
    "append_kv",
    "attention",
    "convert",
    "from_pretrained",
    "fused_logits",
    "linear",
    "linear_plans",
    "merge_attention",
    "quantize",
    "quantize_activations",
    "rms_norm",
    "sample",
    "why_attention_is_unsupported",
]
