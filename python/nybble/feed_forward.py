"""A feed-forward layer in int8."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from nybble._arguments import check_choice, check_integer, check_number, check_tensor
from nybble._linear import ACTIVATIONS
from nybble._native import ops
from nybble._quantize import quantize
from nybble._schemes import FLOAT_DTYPES
from nybble._weight import Weight
from nybble.layers import moved

_STEPS = 127
_feed_forward = ops.feed_forward.default


class Ranges(NamedTuple):
    """The magnitudes that a stored 127 stands for. Mode 1 uses the first two."""

    x: float
    hidden: float
    first: float
    second: float
    w1: float
    w2: float


class Int8FeedForward(nn.Module):
    """`activation(x @ w1.T + b1) @ w2.T + b2` in int8. docs/int8.md has its formulas.

    Floating-point input gives a result of its dtype. int8 input gives the mode's integers,
    without `b2`.

    Args:
        w1: int8 `[intermediate, hidden]`.
        w2: int8 `[outputs, intermediate]`.
        w1_range: the magnitude that 127 stands for in `w1`. In mode 1, each row may have its own.
        x_range: the same for the input, and `hidden_range` after the activation.
        first_range: in modes 2 and 3, the same for the first product, before its bias.
        mode: 1 has int32 results. 2 and 3 are the same, and round both products to int8.
        sparse: whether the weights are 2:4, and run on sparse tensor cores. Not in mode 1.
        max_tokens: a call with more is refused.
        keep_scratch: holds on to the scratch memory between calls, for `max_tokens` if that is set.
    """

    b1: Tensor | None
    b2: Tensor | None

    def __init__(
        self,
        w1: Tensor,
        b1: Tensor | None,
        w2: Tensor,
        b2: Tensor | None = None,
        *,
        w1_range: float | Tensor,
        w2_range: float | Tensor,
        x_range: float | Tensor,
        hidden_range: float | Tensor,
        first_range: float | Tensor | None = None,
        second_range: float | Tensor | None = None,
        activation: str = "gelu",
        mode: int = 1,
        sparse: bool = False,
        max_tokens: int | None = None,
        keep_scratch: bool = False,
    ) -> None:
        self._configure(b1, b2, activation, mode, sparse, max_tokens, keep_scratch)
        given = {"x_range": x_range, "hidden_range": hidden_range}
        if mode != 1:
            given |= {"first_range": first_range, "second_range": second_range}  # type: ignore[dict-item]
            given |= {"w1_range": w1_range, "w2_range": w2_range}
        numbers = [_one_range(name, value) for name, value in given.items()]
        ranges = Ranges(*numbers, *[0.0] * (len(Ranges._fields) - len(numbers)))
        self._set(
            self._pack("w1", w1, _row_scales("w1", w1, w1_range)),
            self._pack("w2", w2, _row_scales("w2", w2, w2_range)),
            ranges,
        )

    @classmethod
    def from_float(
        cls,
        w1: Tensor,
        b1: Tensor | None,
        w2: Tensor,
        b2: Tensor | None,
        calibration: Tensor,
        activation: str = "gelu",
        mode: int = 1,
        sparse: bool = False,
        *,
        clip: bool = True,
        max_tokens: int | None = None,
        keep_scratch: bool = False,
    ) -> Self:
        """Quantizes weights shaped as in `nn.Linear`, with the ranges that `calibration` reaches.

        `calibration` is `[..., hidden]`. `sparse` prunes by magnitude first. With `clip`,
        outliers are left out of the ranges where that takes 40% off the error on `calibration`.
        """
        layer = cls.__new__(cls)
        layer._configure(b1, b2, activation, mode, sparse, max_tokens, keep_scratch)
        given = {"w1": w1, "w2": w2, "calibration": calibration}
        for name, value in given.items():
            check_tensor(name, value, dims=None if name == "calibration" else 2)
            check_choice(f"the dtype of {name}", value.dtype, FLOAT_DTYPES)
        first, second = (
            quantize(w, "w8a8", dtype=torch.float32, sparse=sparse, per_tensor=mode != 1)
            for w in (w1, w2)
        )
        if sparse:
            w1, w2 = first.dequantize(), second.dequantize()
        floats = (t.detach().float() for t in (calibration, w1, w2))
        bias = None if layer.b1 is None else layer.b1.float()
        integers = layer._integers(first, second)
        ranges = ops.calibrate(*floats, first._packed, bias, second._packed, integers, clip)
        layer._set(first, second, Ranges(*ranges))
        return layer

    def _configure(
        self,
        b1: Tensor | None,
        b2: Tensor | None,
        activation: str,
        mode: int,
        sparse: bool,
        max_tokens: int | None,
        keep_scratch: bool,
    ) -> None:
        super().__init__()
        check_choice("activation", activation, ACTIVATIONS)
        check_choice("mode", mode, (1, 2, 3))
        check_choice("sparse", sparse, (True, False))
        if sparse and mode == 1:
            raise ValueError("sparse is True, but mode 1 takes only dense weights: use mode 2 or 3")
        self.activation, self.mode, self.sparse = activation, mode, sparse
        self.max_tokens = None if max_tokens is None else check_integer("max_tokens", max_tokens, 1)
        self.keep_scratch = keep_scratch
        self._scratch: tuple[Tensor, object] | None = None  # With the stream that it serves.
        for name, bias in {"b1": b1, "b2": b2}.items():
            copy = None if bias is None else check_tensor(name, bias, dims=1).detach().clone()
            self.register_buffer(name, copy)

    def _pack(self, name: str, codes: Tensor, scales: Tensor) -> Weight:
        try:
            return Weight.from_codes(codes, scales, scheme="w8a8", sparse=self.sparse)
        except (ValueError, RuntimeError) as error:
            raise type(error)(f"{name}: {error}") from None

    def _integers(self, w1: Weight, w2: Weight) -> tuple[int, ...]:
        return self.mode, ACTIVATIONS.index(self.activation), *w1._fields, *w2._fields

    def _set(self, w1: Weight, w2: Weight, ranges: Ranges) -> None:
        integers = self._integers(w1, w2)
        ops.check_feed_forward(w1._packed, self.b1, w2._packed, self.b2, integers, ranges)
        self.w1, self.w2, self.ranges = w1, w2, ranges
        self._constants = integers, tuple(ranges)

    @property
    def x_scale(self) -> float:
        """What a 1 in int8 input is worth."""
        return self.ranges.x / _STEPS

    @property
    def out_scale(self) -> float | Tensor:
        """What a 1 in an integer result is worth. In mode 1, each column has its own."""
        if self.mode == 1:
            return self.w2.unpack().scales[:, 0] * (self.ranges.hidden / _STEPS)
        return self.ranges.second / _STEPS

    @property
    def scratch_bytes(self) -> int:
        """The scratch memory that it holds now."""
        return 0 if self._scratch is None else self._scratch[0].nbytes

    def forward(self, x: Tensor) -> Tensor:
        scratch = None
        if check_tensor("x", x).dim() and (self.max_tokens or self.keep_scratch):
            scratch = self._scratch_for(x.shape[:-1].numel())
        if torch.compiler.is_compiling():  # Inductor fails on None for an argument that is written.
            scratch = x.new_empty(0, dtype=torch.uint8)
        b1, b2 = self._buffers.values()
        y: Tensor = _feed_forward(
            x, self.w1._packed, b1, self.w2._packed, b2, *self._constants, scratch
        )
        return y

    def _scratch_for(self, tokens: int) -> Tensor | None:
        if self.max_tokens and tokens > self.max_tokens:
            raise ValueError(f"x has {tokens} tokens, but max_tokens is {self.max_tokens}")
        if not self.keep_scratch or torch.compiler.is_compiling():
            return None
        device = self.w1.device
        on_gpu = device.type == "cuda"
        # A graph gets scratch of its own, which outlives any change of the layer's.
        if on_gpu and torch.cuda.is_current_stream_capturing():
            return None
        stream = torch.cuda.current_stream(device) if on_gpu else None
        size = (self.max_tokens or tokens) * (self.w1.shape[0] + -self.w1.shape[0] % 16)
        kept = self._scratch
        if kept is None or kept[1] != stream or kept[0].numel() < size:
            kept = self._scratch = None
            kept = self._scratch = torch.empty(size, dtype=torch.uint8, device=device), stream
        return kept[0]

    def extra_repr(self) -> str:
        sizes = f"{self.w1.shape[1]} -> {self.w1.shape[0]} -> {self.w2.shape[0]}"
        return f"{sizes}, activation={self.activation!r}, mode={self.mode}, sparse={self.sparse}"

    def __getstate__(self) -> dict[str, Any]:
        # A copy takes no scratch. What is stored holds no field of the packed layout.
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state |= {"_scratch": None, "ranges": tuple(self.ranges)}
        del state["_constants"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._set(self.w1, self.w2, Ranges(*self.ranges))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.w1, self.w2, self._scratch = moved(self.w1, fn), moved(self.w2, fn), None
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _stored(self) -> dict[str, Tensor]:
        stored = {"ranges": torch.tensor(self.ranges, dtype=torch.float32)}
        for name, weight in {"w1": self.w1, "w2": self.w2}.items():
            codes, scales, *_ = weight.unpack()
            stored |= {name: (codes ^ 0x80).view(torch.int8), f"{name}_scales": scales}
        return stored

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        destination |= {prefix + name: value for name, value in self._stored().items()}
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
        new = {}
        for name, old in self._stored().items():
            value = state_dict.pop(prefix + name, None)
            if value is None:
                missing_keys.append(prefix + name)
            elif (value.shape, value.dtype) != (old.shape, old.dtype):
                error_msgs.append(
                    f"{prefix}{name} is {value.dtype} {list(value.shape)}, "
                    f"but must be {old.dtype} {list(old.shape)}"
                )
                continue
            new[name] = old if value is None else value.to(old.device)
        if not error_msgs:
            w1, w2 = (self._pack(name, new[name], new[f"{name}_scales"]) for name in ("w1", "w2"))
            self._set(w1, w2, Ranges(*new["ranges"].tolist()))
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def _one_range(name: str, value: object) -> float:
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(f"{name} has shape {list(value.shape)}, but this mode takes one number")
    return check_number(name, value.item() if isinstance(value, Tensor) else value)


def _row_scales(name: str, codes: Tensor, given: float | Tensor) -> Tensor:
    check_choice(f"the dtype of {name}", check_tensor(name, codes, dims=2).dtype, [torch.int8])
    number = given if isinstance(given, Tensor) else check_number(f"{name}_range", given)
    ranges = torch.as_tensor(number, device=codes.device).detach().float()
    if ranges.numel() != 1 and ranges.shape not in (codes.shape[:1], (len(codes), 1)):
        raise ValueError(
            f"{name}_range has shape {list(ranges.shape)}, but must have one value or {len(codes)}"
        )
    # Among several, a row of zeros may have the range 0.
    is_idle = (ranges.flatten() == 0) & ~codes.any(1) & (ranges.numel() > 1)
    ranges = ranges.flatten().expand(len(codes))
    wrong = (~(ranges.isfinite() & (ranges > 0) | is_idle)).nonzero().flatten()
    if len(wrong):
        raise ValueError(
            f"{name}_range is {ranges[wrong[0]].item()} for row {wrong[0].item()}, "
            "but must be finite and above 0"
        )
    return ranges / _STEPS
