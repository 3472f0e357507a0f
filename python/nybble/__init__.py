"""Kernels for quantized transformer inference."""

from nybble._attention import attention, merge_attention, why_attention_is_unsupported
from nybble._linear import linear, linear_plans
from nybble._quantize import quantize, quantize_activations
from nybble._weight import Weight
from nybble.feed_forward import Int8FeedForward
from nybble.layers import QuantizedLinear
from nybble.models import convert, from_pretrained

__all__ = [
    "Int8FeedForward",
    "QuantizedLinear",
    "Weight",
    "attention",
    "convert",
    "from_pretrained",
    "linear",
    "linear_plans",
    "merge_attention",
    "quantize",
    "quantize_activations",
    "why_attention_is_unsupported",
]
