"""A model's modules as arguments of nybble's operators."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from nybble._codes import stacked_rows
from nybble._linear import linear
from nybble._weight import Weight
from nybble.layers import QuantizedLinear, stack_of

_derived: WeakKeyDictionary[nn.Module, Tensor] = WeakKeyDictionary()


def _at_fixed_address(owner: nn.Module, tensor: Tensor) -> Tensor:
    """A tensor made from a module's parameters, where a CUDA graph found the last such one."""
    kept = _derived.get(owner)
    if kept is not None and (kept.device, kept.dtype, kept.shape) == (
        tensor.device,
        tensor.dtype,
        tensor.shape,
    ):
        return kept.copy_(tensor)
    _derived[owner] = tensor
    return tensor


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float

    @staticmethod
    def of(module: Any) -> "Norm":
        if type(module).__name__.startswith("Gemma"):
            return Norm(_at_fixed_address(module, module.weight + 1), module.eps)
        return Norm(module.weight, module.variance_epsilon)


class Product(NamedTuple):
    weight: Weight | Tensor
    bias: Tensor | None
    x_scale: float | None

    @staticmethod
    def of(layer: Any) -> "Product":
        if not isinstance(layer, QuantizedLinear):
            return Product(layer.weight, layer.bias, None)
        if layer._place is not None or layer.stored is layer._source:
            return Product(layer.weight, layer.bias, layer.x_scale)
        bias: Tensor | None = layer.bias
        if bias is not None:
            bias = _at_fixed_address(layer, stacked_rows(bias.chunk(2), True))
        return Product(layer.stored, bias, layer.x_scale)

    @staticmethod
    def of_all(layers: Sequence[Any]) -> list["Product"]:
        """One for a stack of layers, or else one for each."""
        stack = stack_of(layers)
        if stack is None:
            return [Product.of(layer) for layer in layers]
        given = [layer.bias for layer in layers if layer.bias is not None]
        if not given:
            return [Product(stack.weight, None, layers[0].x_scale)]
        biases = [
            given[0].new_zeros(layer.out_features) if layer.bias is None else layer.bias
            for layer in layers
        ]
        bias = _at_fixed_address(layers[0], stacked_rows(biases, stack.interleaves))
        return [Product(stack.weight, bias, layers[0].x_scale)]

    def __call__(self, x: Tensor, norm: Norm | None = None, **options: Any) -> Tensor:
        if self.weight.dtype != x.dtype:
            options["out_dtype"] = x.dtype
        if norm is not None:
            options["norm"], options["epsilon"] = norm
        return linear(x, self.weight, self.bias, x_scale=self.x_scale, **options)
