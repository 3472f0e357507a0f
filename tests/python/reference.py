"""What the operators should compute, in plain torch."""

import torch
from torch.nn import functional

import nybble

ACTIVATIONS = {
    None: lambda x: x,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}
BAD_ARGUMENT = (ValueError, TypeError, RuntimeError)


def per_column(per_group, k, group_size):
    return per_group.repeat_interleave(group_size or k, dim=1)[:, :k]


def random_weight(n, k, dtype, device, bits=4, group_size=128, symmetric=False):
    """A Weight with scales of both signs, and its values in float64."""
    groups = -(-k // (group_size or k))
    codes = torch.randint(2**bits, (n, k), dtype=torch.uint8, device=device)
    zeros = torch.randint(2**bits, (n, groups), dtype=torch.uint8, device=device)
    scales = ((torch.rand(n, groups, device=device) - 0.5) * 0.5 / 2**bits).to(dtype)
    weight = nybble.Weight.from_codes(codes, scales, None if symmetric else zeros, bits, group_size)
    steps = codes.double() - (2 ** (bits - 1) if symmetric else per_column(zeros, k, group_size))
    return weight, steps * per_column(scales, k, group_size).double()


def quantize(weight, bits, group_size, symmetric):
    """Codes, float32 scales and zero points."""
    codes, scales, zeros = [], [], []
    top = torch.tensor(2.0**bits - 1)
    for group in weight.float().split(group_size or weight.shape[1], dim=1):
        low = group.amin(1, keepdim=True).clamp(max=0)
        high = group.amax(1, keepdim=True).clamp(min=0)
        if symmetric:
            scale = torch.maximum(-low, high) / 2 ** (bits - 1)
            zero = torch.full_like(scale, 2 ** (bits - 1))
            steps = (group / scale).nan_to_num(0).double()
            code = steps.sign() * (steps.abs() + 0.5).floor() + zero
        else:
            scale = (high - low).clamp(min=1e-5) / top
            zero = (-low / scale).round().clamp(0, top)
            code = (group / scale + zero).round()
        codes.append(code.clamp(0, top).byte())
        scales.append(scale)
        zeros.append(zero.byte())
    return torch.cat(codes, 1), torch.cat(scales, 1), torch.cat(zeros, 1)


def poisoned(*shape, like):
    return torch.full(shape, torch.nan, dtype=like.dtype, device=like.device)


def assert_within_a_rounding(result, x, values, bias=None, epilogue=lambda sums: sums, gain=1):
    """Every element is its float64 value, after float32 sums and one rounding.

    A GPU may round the weights to the dtype first. `gain` bounds the slope of `epilogue`.
    """
    bias = 0 if bias is None else bias.double()
    size = x.double().abs() @ values.abs().T + abs(bias)
    if size.shape != result.shape:
        size = size.amax(-1, keepdim=True)
    info = torch.finfo(result.dtype)

    def matches(weights):
        exact = epilogue(x.double() @ weights.T + bias)
        assert result.shape == exact.shape
        bound = info.eps / 2 * (exact.abs() + info.tiny) + 2**-20 * size * gain
        return ((result.double() - exact).abs() <= bound).all()

    assert matches(values) or (result.is_cuda and matches(values.to(result.dtype).double()))


def assert_as_accurate_as_torch(result, x, values):
    """The error against float64 is at most twice that of torch at the same precision."""
    exact = x.double() @ values.T
    # float32 sums of the rounded weights are the best that torch's 16-bit kernels do.
    theirs = (x.float() @ values.to(x.dtype).float().T).to(x.dtype).double() - exact
    ours = result.double() - exact
    assert ours.norm() <= 2 * theirs.norm()
    assert ours.abs().max() <= 2 * theirs.abs().max()


def apply_epilogue(sums, activation, gate, residual, residual_op, final_relu, clamp):
    """The steps of `linear` that follow the bias."""
    gates, ups = sums, 1
    if gate:
        gates, ups = sums.chunk(2, 1) if gate == "halves" else (sums[:, ::2], sums[:, 1::2])
    result = ACTIVATIONS[activation](gates) * ups
    if residual_op:
        result = result * residual if residual_op == "multiply" else result + residual
    result = result.relu() if final_relu else result
    return result.clamp(-clamp, clamp) if clamp else result
