"""Many results in rows that are not aligned. On Hopper they pass through the workspace."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nybble
from byte_cases import FORMS, assert_requantized, assert_right, byte_weight, byte_x
from reference import assert_within_a_rounding, poisoned, random_weight


@given(
    sizes=st.sampled_from([(300, 2003), (40, 13653), (1100, 13653), (700, 1004), (500, 1024)]),
    k=st.sampled_from([128, 203]),
    form=st.sampled_from([4, 8, "dense", *FORMS]),
    dtype=st.sampled_from([torch.float16, torch.bfloat16]),
    has_bias=st.booleans(),
    residual_kind=st.sampled_from([None, None, "apart", "in place"]),
    margin=st.sampled_from([0, 1]),
)
def test_any_form(gpu, sizes, k, form, dtype, has_bias, residual_kind, margin):
    m, n = sizes
    x, scales = torch.randn(m, k, dtype=dtype, device=gpu), None
    if form in FORMS:
        w, values = byte_weight(form, n, k, gpu, dtype)
        x, scales, exact_x = byte_x(w, m)
    elif form == "dense":
        w = torch.randn(n, k, dtype=dtype, device=gpu) / 16
        values = w.double()
    else:
        w, values = random_weight(n, k, dtype, gpu, form)
    bias = poisoned(n + margin, like=w)[margin:].normal_() if has_bias else None
    buffer = poisoned(m + 2, n + 2 * margin, like=w)
    out = buffer[1:-1, margin : margin + n]
    residual = residual_kind and (out if residual_kind == "in place" else out.clone()).normal_()
    added = residual.double() if residual_kind else 0

    nybble.linear(x, w, bias, None, residual, out, x_scale=scales)

    if form in FORMS:
        assert_right(out, w, exact_x, values, bias if has_bias else 0, lambda sums: sums + added)
    else:
        assert_within_a_rounding(out, x, values, bias, lambda sums: sums + added)
    assert buffer.isnan().sum() == buffer.numel() - m * n


@pytest.mark.parametrize("m", [3, 200])
def test_fp8_with_an_odd_n_and_a_bias(device, m):
    w, values = byte_weight("fp8", 13653, 128, device)
    (codes, scales, x), bias = byte_x(w, m), torch.randn(13653, device=device)
    out = nybble.linear(codes, w, bias, x_scale=scales, out=poisoned(m, 13653, like=w))
    assert_right(out, w, x, values, bias)


@pytest.mark.parametrize("out_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("residual_dtype", [None, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bias_shape", [(5003,), (1, 5003), (300, 5003)])
def test_operands_of_other_formats(gpu, out_dtype, residual_dtype, bias_shape):
    w, values = byte_weight("w8a8", 5003, 128, gpu)
    codes, scales, x = byte_x(w, 300)
    bias = torch.randn(bias_shape, device=gpu)
    bias = bias.expand(300, -1) if bias.ndim == 2 else bias
    residual = residual_dtype and torch.randn(300, 5003, dtype=residual_dtype, device=gpu)
    out = torch.full((300, 5003), torch.nan, dtype=out_dtype, device=gpu)
    nybble.linear(codes, w, bias, None, residual, out, x_scale=scales)
    added = residual.double() if residual_dtype else 0
    assert_right(out, w, x, values, bias, lambda sums: sums + added)


def test_integer_results(gpu):
    w, values = byte_weight("w8a8", 5003, 128, gpu)
    codes, scales, x = byte_x(w, 300)
    assert_requantized(nybble.linear(codes, w, x_scale=scales, out_scale=0.05), x @ values.T / 0.05)
    exact = codes.double() @ (w.unpack().codes.double() - 128).T
    assert torch.equal(nybble.linear(codes, w, out_dtype=torch.int32), exact.int())
