"""torch modules on nybble's operators."""

import re
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import nn

from nybble._derivatives import with_derivatives
from nybble._linear import linear
from nybble._quantize import quantize_to
from nybble._stack import Stack
from nybble._weight import Weight

# Mamba and LongCat multiply by the `weight` of these layers themselves, and RWKV rescales it.
# PEFT trains and merges that of a LoRA adapter.
_USED_DIRECTLY = re.compile(
    r"\b(dt_proj|router\.classifier|blocks\.\d+\.(attention\.output|feed_forward\.value)"
    r"|lora_[AB]\.[^.]+)$"
)
_HOOKS = re.compile(r"_(forward|backward|is_full_backward)_.*hook")


def moved(weight: Weight, fn: Callable[[torch.Tensor], torch.Tensor]) -> Weight:
    """For `Module._apply`, where `to` and its relatives end up. A Weight takes only the device."""
    return weight.to(fn(torch.empty(0, dtype=torch.uint8, device=weight.device)).device)


def is_replaceable(name: str, layer: nn.Module | None) -> bool:
    """Whether a `QuantizedLinear` can stand in for the layer of this name in a model."""
    from transformers.pytorch_utils import Conv1D  # Takes seconds.

    if layer is None or _USED_DIRECTLY.search(name) or has_own_forward(layer):
        return False
    if layer._parameters.keys() != {"weight", "bias"}:  # As after `prune` or `weight_norm`.
        return False
    # Other subclasses may compute something else.
    return type(layer) in (nn.Linear, Conv1D) or type(layer).__name__ == "FalconLinear"


def has_own_forward(layer: nn.Module) -> bool:
    # With a `device_map`, Accelerate gives every layer one that only moves tensors.
    only_moves = type(getattr(layer, "_hf_hook", None)).__name__ == "AlignDevicesHook"
    return "forward" in vars(layer) and not only_moves


def share_hooks(old: nn.Module, new: nn.Module) -> None:
    """Gives `new` the very tables of `old`, so that the hooks' handles still remove them."""
    vars(new).update({name: table for name, table in vars(old).items() if _HOOKS.match(name)})


def matrix_of(layer: nn.Module) -> torch.Tensor:
    """The weight of an `nn.Linear` or a `Conv1D`, as `[n, k]`."""
    weight = layer.get_parameter("weight")
    return weight if isinstance(layer, nn.Linear) else weight.T


def dense_layer(weight: torch.Tensor, bias: torch.Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="meta")
    layer.weight = nn.Parameter(weight.clone(memory_format=torch.contiguous_format), False)
    if bias is not None:
        layer.bias = nn.Parameter(bias.clone(), False)
    return layer


class QuantizedLinear(nn.Module):
    """`nn.Linear` on a `Weight`. The result has the dtype of the input.

    Its state dict holds the dequantized weight, on the CPU, as the layer it replaced would:
    `[k, n]` if `transposed`. Loading a state dict quantizes the weight in it. `x_scale` is the
    static scale of 8-bit activations, if they have one.
    """

    def __init__(
        self,
        weight: Weight,
        bias: torch.Tensor | None = None,
        transposed: bool = False,
        x_scale: float | None = None,
    ) -> None:
        super().__init__()
        self._source: Weight | Stack = weight
        self._place: int | None = 0  # In the stack. None is all of it.
        self.x_scale = x_scale
        self.bias = (
            None if bias is None else nn.Parameter(bias.detach().clone(), requires_grad=False)
        )
        self.transposed = transposed
        self.out_features, self.in_features = weight.shape

    @property
    def weight(self) -> Weight:
        """For a layer that is stacked with others, this makes a copy."""
        source = self._source
        return source if isinstance(source, Weight) else source.part(self._place)

    @weight.setter
    def weight(self, weight: Weight) -> None:
        self._source = weight

    @property
    def stored(self) -> Weight:
        """The weight that holds this layer's, and perhaps those of others."""
        return self._source if isinstance(self._source, Weight) else self._source.weight

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        stack = self._source
        if isinstance(stack, Weight):
            return with_derivatives(self._multiply, x, stack, self.bias)
        shared = stack.shared
        if shared is None or shared[0] is not x:
            shared = x, with_derivatives(self._multiply, x, stack.weight, None)
            if stack.is_sharing:
                stack.shared = shared
        y = stack.columns(shared[1], self._place)
        return y.contiguous() if self.bias is None else y + self.bias.to(y.dtype)

    def _multiply(self, x: torch.Tensor, weight: Weight, bias: torch.Tensor | None) -> torch.Tensor:
        dtype = weight.dtype
        if weight._spec.inputs:
            out_dtype = None if x.dtype == dtype else x.dtype
            return linear(x, weight, bias, x_scale=self.x_scale, out_dtype=out_dtype)
        if bias is not None and bias.dtype != dtype:
            bias = bias.to(dtype)
        if x.dtype == dtype or not x.is_floating_point():
            return linear(x, weight, bias)
        return linear(x.to(dtype), weight, bias).to(x.dtype)

    def extra_repr(self) -> str:
        part = "" if self.stored is self._source else f"{self.out_features} rows of "
        return f"{part}{self.stored}, bias={self.bias is not None}"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        if isinstance(self._source, Stack):
            self._source.weight = moved(self.stored, fn)
        else:
            self._source = moved(self.stored, fn)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "weight" in state:  # As version 0.1 pickled it.
            state |= {"_source": state.pop("weight"), "_place": 0, "x_scale": None}
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        values = self.weight.dequantize().cpu()
        destination[prefix + "weight"] = values.T.contiguous() if self.transposed else values
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        key, old = prefix + "weight", self.weight
        values = state_dict.pop(key, None)
        shape = list(old.shape[::-1] if self.transposed else old.shape)
        if values is None:
            missing_keys.append(key)
        elif list(values.shape) != shape:
            error_msgs.append(f"{key} has shape {list(values.shape)}, but must have {shape}")
        else:
            values = (values.T if self.transposed else values).to(old.device)
            # Rounding a weight's own values again could move them.
            if not torch.equal(values, old.dequantize().to(values.dtype)):
                self.weight = quantize_to(old._scheme, values, old.dtype)
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def stack_of(layers: Sequence[nn.Module]) -> Stack | None:
    """The stack that holds exactly these layers, in this order."""
    stack = getattr(layers[0], "_source", None)
    if not isinstance(stack, Stack) or len(stack.rows) != len(layers):
        return None
    wanted = [(stack, place, layers[0].x_scale) for place in range(len(layers))]
    given = [tuple(map(vars(layer).get, ("_source", "_place", "x_scale"))) for layer in layers]
    return stack if given == wanted else None


def interleave_halves(layer: nn.Module) -> None:
    """Stores the rows of a layer's two halves in turn, as a fused gate takes them."""
    if isinstance(layer, QuantizedLinear) and isinstance(layer._source, Weight):
        halves = [layer._source.shard(half, 2, 0) for half in range(2)]
        layer._source, layer._place = Stack(halves, interleaves=True), None


def stack_layers(
    parent: nn.Module, children: Sequence[nn.Module], interleaves: bool = False
) -> None:
    """Gives some children of `parent`, which it calls on one input, one weight if they allow it."""
    layers = [child for child in children if isinstance(child, QuantizedLinear)]
    if len(layers) < len(children) or stack_of(layers):
        return
    if len({(layer.stored._format(), layer.x_scale) for layer in layers}) > 1:
        return
    weights = [layer.weight for layer in layers]
    if any(weight._groups() != weights[0]._groups() for weight in weights):
        return
    stack = Stack(weights, interleaves)
    for place, layer in enumerate(layers):
        layer._source, layer._place = stack, place
    if _start_sharing not in parent._forward_pre_hooks.values():
        parent.register_forward_pre_hook(_start_sharing)
        parent.register_forward_hook(_stop_sharing, always_call=True)


def _start_sharing(parent: nn.Module, _args: object) -> None:
    _set_sharing(parent, True)


def _stop_sharing(parent: nn.Module, _args: object, _result: object) -> None:
    _set_sharing(parent, False)


def _set_sharing(parent: nn.Module, is_sharing: bool) -> None:
    for layer in parent.children():
        if isinstance(layer, QuantizedLinear) and isinstance(layer._source, Stack):
            layer._source.is_sharing, layer._source.shared = is_sharing, None
