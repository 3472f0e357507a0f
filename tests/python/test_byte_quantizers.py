"""Rounding weights and activations for the 8-bit schemes."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nybble
from byte_cases import E4M3, random_int8, sat8
from reference import BAD_ARGUMENT

FLOATS = [torch.float16, torch.bfloat16, torch.float32]
TOPS = {"w8a8": 127, "fp8": 448}


def rounded(steps, scheme):
    return sat8(steps).double() if scheme == "w8a8" else steps.clamp(-448, 448).to(E4M3).double()


@given(
    scheme=st.sampled_from(list(TOPS)),
    m=st.integers(1, 5) | st.sampled_from([20, 300]),
    k=st.integers(1, 300) | st.sampled_from([1024, 4104, 40000]),
    dtype=st.sampled_from(FLOATS),
    offset=st.sampled_from([0, 1, 8]),
    size=st.sampled_from([1e-3, 1, 1e3]),
    static=st.booleans(),
)
def test_activations(device, scheme, m, k, dtype, offset, size, static):
    torch.manual_seed(m + k)
    x = (torch.randn(m, offset + k) * size).to(device, dtype)[:, offset:]
    codes, scales = nybble.quantize_activations(x, scheme, size / TOPS[scheme] if static else None)
    assert codes.dtype == (torch.int8 if scheme == "w8a8" else E4M3)
    x, codes, scales = x.cpu().float(), codes.cpu(), scales.cpu()
    if not static:
        largest = x.abs().amax(1, keepdim=True)
        assert torch.equal(scales, (largest / TOPS[scheme]).clamp(min=torch.finfo().tiny))
    assert torch.equal(codes.double(), rounded((x.double() / scales.double()).float(), scheme))


@pytest.mark.parametrize("scheme", TOPS)
def test_rows_of_zeros_and_infinite_values(device, scheme):
    x = torch.zeros(2, 64, dtype=torch.bfloat16, device=device)
    codes, scales = nybble.quantize_activations(x, scheme)
    assert not codes.float().any()
    assert scales.isfinite().all()
    x[0, :2] = torch.tensor([torch.inf, -torch.inf])
    codes, _ = nybble.quantize_activations(x, scheme, 0.5)
    assert codes.float()[0, :2].tolist() == ([127, -128] if scheme == "w8a8" else [448, -448])


@pytest.mark.parametrize("scheme", TOPS)
@pytest.mark.parametrize("per_tensor", [False, True])
@pytest.mark.parametrize("dtype", FLOATS)
def test_weights(device, scheme, per_tensor, dtype):
    weight = torch.randn(50, 333)
    weight[3] = 0
    w = nybble.quantize(weight.to(device), scheme, dtype=dtype, per_tensor=per_tensor)
    ranges = weight.abs().amax() if per_tensor else weight.abs().amax(1, keepdim=True)
    scales = (ranges / TOPS[scheme]).to(dtype).float()
    expected = rounded((weight / scales).nan_to_num(0), scheme) * scales.double()
    assert (w.scheme, w.dtype, w.symmetric, w.group_size) == (scheme, dtype, True, None)
    assert torch.equal(w.dequantize(torch.float32).cpu(), expected.float())


def test_w4a8_has_the_codes_of_symmetric_w4a16(device):
    weight = torch.randn(50, 333, device=device)
    theirs = nybble.quantize(weight, "w4a16", symmetric=True)
    assert torch.equal(nybble.quantize(weight, "w4a8").dequantize(), theirs.dequantize())


@pytest.mark.parametrize("k", [256, 203])
def test_pruning_keeps_the_two_largest_of_four(device, k):
    weight = torch.randint(-127, 128, (40, k)).float()
    weight[:, 0] = 127
    weight[0, 4:8] = 5
    w = nybble.quantize(weight.to(device), "w8a8", sparse=True)
    fours = torch.nn.functional.pad(weight, (0, -k % 4)).view(40, -1, 4)
    ranks = fours.abs().argsort(dim=-1, descending=True, stable=True).argsort(-1)
    assert torch.equal(w.dequantize(torch.float32).cpu(), (fours * (ranks < 2)).flatten(1)[:, :k])


def test_a_sparse_weight_takes_five_bits_a_value():
    assert nybble.quantize(torch.randn(256, 1024), "w8a8", sparse=True).nbytes == 256 * (640 + 4)


def test_codes_that_break_the_pattern(device):
    codes = random_int8(20, 203, device=device, sparse=True)
    codes[7, 200:] = 1
    with pytest.raises(
        BAD_ARGUMENT, match=r"breaks the 2:4 pattern: row 7 has 3 .* columns 200 to"
    ):
        nybble.Weight.from_codes(codes, torch.ones(20, device=device), scheme="w8a8", sparse=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: nybble.quantize(w, "fp8", sparse=True), "sparse is set, but only w8a8 takes it"),
        (lambda w: nybble.quantize(w, "w4a16", sparse=True), "only w8a8 takes it"),
        (
            lambda w: nybble.quantize(w, "w8a8", 128),
            "group_size is 128, but w8a8 must be per channel",
        ),
        (lambda w: nybble.quantize(w, "fp8", symmetric=False), "fp8 must be symmetric"),
        (
            lambda w: nybble.quantize(w, "w4a8", per_tensor=True),
            "must be symmetric and have no groups",
        ),
        (lambda w: nybble.quantize(w, "w4a8", dtype=torch.float32), "dtype is torch.float32"),
        (lambda w: nybble.quantize(w[:1, :1].expand(1, 2**17), "w8a8"), "at most 131071"),
        (lambda w: nybble.quantize(w, "w8a8", sparse=True).shard(1, 3, 1), "multiple of 4"),
        (
            lambda w: nybble.Weight.from_codes((w * torch.nan).to(E4M3), w[0, :1], scheme="fp8"),
            r"codes\[0, 0\] is -?nan",
        ),
        (
            lambda w: nybble.Weight.from_codes(w.byte(), w[0, :1], bits=4, scheme="w8a8"),
            "bits is 4",
        ),
        (lambda w: nybble.quantize_activations(w, "w4a16"), "must be 'w8a8', 'fp8' or 'w4a8'"),
        (lambda w: nybble.quantize_activations(w, "w8a8", 0), "scale is 0.0"),
        (lambda w: nybble.quantize_activations(w.int()), "x has dtype int32"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(BAD_ARGUMENT, match=message):
        call(torch.randn(8, 64))
