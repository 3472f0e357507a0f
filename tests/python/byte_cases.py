"""Random weights and activations for the 8-bit schemes, with their values in float64."""

import torch

import nybble
from reference import per_column

E4M3 = torch.float8_e4m3fn
FORMS = ["w8a8", "sparse", "fp8", "w4a8"]


def random_int8(*shape, device, sparse=False):
    values = torch.randint(-128, 128, shape, dtype=torch.int8, device=device)
    if sparse:
        n, k = shape
        ranks = torch.rand(n, -(-k // 4), 4, device=device).argsort(-1)
        # Some fours keep fewer than two.
        kept = torch.randint(8, ranks.shape[:2], device=device).clamp(max=2)
        values *= (ranks < kept[..., None]).flatten(1)[:, :k]
    return values


def random_e4m3(*shape, device):
    return (torch.randn(shape, device=device) * 100).clamp(-448, 448).to(E4M3)


def byte_weight(form, n, k, device, dtype=torch.bfloat16, group_size=128, zeros=False, g_idx=None):
    """A Weight with scales of both signs, and its values."""
    groups = -(-k // (group_size or k)) if form == "w4a8" else 1
    top = 8 if form == "w4a8" else 128
    scales = ((torch.rand(n, groups, device=device) - 0.5) / top).to(dtype)
    if form == "w4a8":
        codes = torch.randint(16, (n, k), dtype=torch.uint8, device=device)
        points = torch.randint(16, (n, groups), dtype=torch.uint8, device=device) if zeros else None
        w = nybble.Weight.from_codes(codes, scales, points, 4, group_size, g_idx, scheme=form)

        def spread(values):
            return (
                per_column(values, k, group_size) if g_idx is None else values[:, g_idx]
            ).double()

        return w, (codes.double() - (spread(points) if zeros else 8)) * spread(scales)
    sparse = form == "sparse"
    codes = (
        random_e4m3(n, k, device=device)
        if form == "fp8"
        else random_int8(n, k, device=device, sparse=sparse)
    )
    w = nybble.Weight.from_codes(codes, scales, scheme="w8a8" if sparse else form, sparse=sparse)
    return w, codes.double() * scales.double()


def byte_x(w, m):
    """Codes, a scale of either sign for each token, and their values."""
    k = w.shape[1]
    codes = (random_e4m3 if w.scheme == "fp8" else random_int8)(m, k, device=w.device)
    scales = (torch.rand(m, 1, device=w.device) - 0.5) / 32
    return codes, scales, codes.double() * scales.double()


def assert_right(result, w, x, values, bias=0, epilogue=lambda sums: sums, gain=1):
    """Within one rounding of float64. Hopper sums each 128 products of e4m3 in about 14 bits."""
    bias = bias.double() if torch.is_tensor(bias) else bias
    exact = epilogue(x @ values.T + bias)
    assert result.shape == exact.shape
    size = x.abs() @ values.abs().T + abs(bias)
    if size.shape != result.shape:
        size = size.amax(-1, keepdim=True)
    info = torch.finfo(result.dtype)
    slack = 2**-11 if w.scheme == "fp8" and result.is_cuda else 2**-20
    bound = info.eps / 2 * (exact.abs() + info.tiny) + slack * size * gain
    assert ((result.double() - exact).abs() <= bound).all()


def sat8(values):
    return values.round().clamp(-128, 127)


def assert_requantized(result, exact):
    """Within 1 of the rounded formula, and equal in 99.9% of the elements."""
    difference = (result.double() - sat8(exact)).abs()
    assert difference.max() <= 1
    assert (difference == 0).double().mean() >= 0.999
