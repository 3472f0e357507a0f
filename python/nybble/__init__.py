"""Kernels for quantized transformer inference."""

from nybble._linear import linear, linear_plans
from nybble._quantize import quantize
from nybble._weight import Weight
from nybble.layers import QuantizedLinear
from nybble.models import convert, from_pretrained

__all__ = [
    "QuantizedLinear",
    "Weight",
    "convert",
    "from_pretrained",
    "linear",
    "linear_plans",
    "quantize",
]
