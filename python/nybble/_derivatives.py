"""A layer's product under autograd.

`linear` has no derivatives. Without these, a model's would miss all that passes its layers.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from nybble._weight import Weight

Product = Callable[[Tensor, Weight, Tensor | None], Tensor]


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def needs_derivative(*inputs: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in inputs:
            if tensor is not None and tensor.requires_grad:
                return True
    return is_forward_mode()


def with_derivatives(product: Product, x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    if not needs_derivative(x, bias):
        return product(x, weight, bias)
    if is_forward_mode() or torch._C._are_functorch_transforms_active():
        return _WithTangents.apply(product, x, weight, bias)  # type: ignore[no-any-return]
    return _WithGradients.apply(product, x, weight, bias)  # type: ignore[no-any-return]


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, product: Product, x: Tensor, weight: Weight, bias: Tensor | None
    ) -> Tensor:
        ctx.weight = weight
        return product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        of_bias = grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[3] else None
        return None, grad @ ctx.weight.dequantize(grad.dtype), None, of_bias


class _WithTangents(_WithGradients):
    """For forward mode and torch.func.

    It is apart because torch.compile cannot trace `jvp`, and `setup_context` slows each call.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(product: Product, x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:  # type: ignore[override]
        return product(x, weight, bias)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.weight = inputs[2]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        _, of_x, _, of_bias = tangents
        of_bias = None if of_bias is None else of_bias.to(of_x.dtype)
        return torch.nn.functional.linear(of_x, ctx.weight.dequantize(of_x.dtype), of_bias)
