"""`linear` with 8-bit activations."""

import pickle
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import nybble
from byte_cases import (
    E4M3,
    FORMS,
    assert_requantized,
    assert_right,
    byte_weight,
    byte_x,
    random_int8,
)
from reference import ACTIVATIONS, BAD_ARGUMENT, apply_epilogue

FLOATS = [torch.float16, torch.bfloat16, torch.float32]


@pytest.fixture(params=FORMS)
def form(request):
    return request.param


def framed(rows, cols, dtype, device, offset=0, padding=0):
    """A view inside a buffer of NaN, or of 0x7f in an integer, and that buffer."""
    fill = 0x7F if dtype in (torch.int8, torch.int32) else torch.nan
    buffer = torch.full((rows + 2, offset + cols + padding), fill, device=device).to(dtype)
    return buffer[1:-1, offset : offset + cols], buffer


def assert_frame_is_whole(view, buffer):
    view.fill_(torch.nan if view.is_floating_point() else 0x7F)
    assert (buffer.isnan() if view.is_floating_point() else buffer == 0x7F).all()


@given(
    form=st.sampled_from(FORMS),
    m=st.integers(1, 20) | st.integers(1, 300),
    n=st.integers(1, 400),
    k=st.integers(1, 700),
    group_size=st.sampled_from([32, 64, 128, None]),
    zeros=st.booleans(),
    dtype=st.sampled_from(FLOATS[:2]),
    out_dtype=st.sampled_from(FLOATS),
    offset=st.sampled_from([0, 0, 1, 16]),
    aligns=st.booleans(),
    seed=st.integers(0, 2**31),
)
def test_any_shape_and_stride(
    device, form, m, n, k, group_size, zeros, dtype, out_dtype, offset, aligns, seed
):
    torch.manual_seed(seed)
    w, values = byte_weight(form, n, k, device, dtype, group_size, zeros)
    codes, scales, x = byte_x(w, m)
    strided, _ = framed(m, k, codes.dtype, device, offset, -k % 16 if aligns else 3)
    out, buffer = framed(m, n, out_dtype, device, offset, -n % 4 if aligns else 0)
    bias = torch.randn(n, device=device).to(FLOATS[seed % 3])
    nybble.linear(strided.copy_(codes), w, bias, x_scale=scales, out=out)
    assert_right(out, w, x, values, bias)
    assert_frame_is_whole(out, buffer)


@pytest.mark.parametrize("m", [3, 16, 24, 64, 100, 250, 1000])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_every_plan(device, form, m, dtype):
    n, k = (1000, 1300) if device.type == "cuda" else (100, 600)
    w, values = byte_weight(form, n, k, device)
    codes, scales, x = byte_x(w, m)
    # Few SMs make for several patches a block, and for helpers.
    for max_sms in (None, 10):
        for plan, text in enumerate(nybble.linear_plans(m, w, max_sms)):
            out, buffer = framed(m, n, dtype, device, padding=8)
            nybble.linear(codes, w, x_scale=scales, out=out, plan=plan, max_sms=max_sms)
            try:
                assert_right(out, w, x, values)
                assert_frame_is_whole(out, buffer)
            except AssertionError as error:
                raise AssertionError(text) from error


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 70, 131071), (40, 130, 7392), (300, 520, 2000)])
def test_int32_sums_are_exact(device, sparse, m, n, k):
    codes, x = random_int8(n, k, device=device, sparse=sparse), random_int8(m, k, device=device)
    x[0], codes[0] = -128, torch.where(codes[0] != 0, -128, 0) if sparse else -128
    w = nybble.Weight.from_codes(codes, torch.ones(n, device=device), scheme="w8a8", sparse=sparse)
    exact = (x.double() @ codes.double().T).int()
    for plan in range(len(nybble.linear_plans(m, w))):
        out, _ = framed(m, n, torch.int32, device)
        assert torch.equal(nybble.linear(x, w, out=out, plan=plan), exact)


def test_long_fp8_sums_stay_accurate(device):
    """Products of one sign are the worst case for an accumulator with few bits."""
    codes, x = ((torch.rand(rows, 32768, device=device) + 1).to(E4M3) for rows in (128, 130))
    w = nybble.Weight.from_codes(codes, torch.ones(1, device=device), scheme="fp8")
    exact = x.double() @ codes.double().T
    for plan in range(len(nybble.linear_plans(130, w))):
        assert (nybble.linear(x, w, x_scale=1.0, plan=plan) / exact - 1).abs().max() < 2**-11


@given(
    form=st.sampled_from(FORMS),
    m=st.sampled_from([2, 40, 270]),
    n=st.sampled_from([70, 272]),
    activation=st.sampled_from(list(ACTIVATIONS)),
    gate=st.sampled_from([None, "interleaved", "halves"]),
    bias_rows=st.sampled_from([None, False, True]),
    residual_op=st.sampled_from([None, "add", "multiply"]),
    final_relu=st.booleans(),
    dtypes=st.tuples(*[st.sampled_from(FLOATS)] * 3),
)
def test_every_epilogue(
    device, form, m, n, activation, gate, bias_rows, residual_op, final_relu, dtypes
):
    torch.manual_seed(m + n)
    w, values = byte_weight(form, n, 200, device)
    codes, scales, x = byte_x(w, m)
    cols = n // 2 if gate else n
    bias = (
        None if bias_rows is None else torch.randn((m, n) if bias_rows else n).to(device, dtypes[0])
    )
    residual = torch.randn(m, cols).to(device, dtypes[1]) if residual_op else None

    def epilogue(sums):
        return apply_epilogue(sums, activation, gate, residual, residual_op, final_relu, 20)

    out, buffer = framed(m, cols, dtypes[2], device)
    nybble.linear(
        codes,
        w.paired() if gate == "halves" else w,
        bias,
        activation,
        residual,
        out,
        gate=gate,
        residual_op=residual_op or "add",
        final_relu=final_relu,
        clamp=20,
        x_scale=scales,
    )
    gain = 1.2 * (50 if gate else 1) * (5 if residual_op == "multiply" else 1)
    assert_right(out, w, x, values, 0 if bias is None else bias, epilogue, gain)
    assert_frame_is_whole(out, buffer)


@pytest.mark.parametrize("form", ["w8a8", "sparse", "w4a8"])
@pytest.mark.parametrize(("m", "n"), [(16, 2000), (300, 512), (90, 301)])
@pytest.mark.parametrize("gated", [False, True])
def test_int8_results(device, form, m, n, gated):
    w, values = byte_weight(form, 2 * n if gated else n, 256, device)
    codes, scales, x = byte_x(w, m)
    sums = x @ values.T
    exact = functional.silu(sums[:, ::2]) * sums[:, 1::2] if gated else functional.silu(sums)
    out, buffer = framed(m, n, torch.int8, device)
    nybble.linear(
        codes,
        w,
        None,
        "silu",
        out=out,
        gate="interleaved" if gated else None,
        x_scale=scales,
        out_scale=0.03,
    )
    assert out.max() == 127
    assert_requantized(out, exact / 0.03)
    assert_frame_is_whole(out, buffer)


@pytest.mark.parametrize("m", [30, 300])
def test_results_of_one_byte_a_sum_in_every_plan(gpu, form, m):
    w, values = byte_weight(form, 720, 256, gpu)
    codes, scales, x = byte_x(w, m)
    for plan in range(len(nybble.linear_plans(m, w))):
        run = partial(nybble.linear, codes, w, x_scale=scales, plan=plan)
        assert_requantized(run(out_scale=0.25), run(out_dtype=torch.float32) * 4)
        y = run(gate="interleaved")
        assert_right(y, w, x, values, epilogue=lambda sums: sums[:, ::2] * sums[:, 1::2], gain=100)


@pytest.mark.parametrize("m", [20, 300])
def test_a_residual_in_place_in_every_plan(gpu, form, m, dtype):
    w, values = byte_weight(form, 712, 256, gpu)
    codes, scales, x = byte_x(w, m)
    bias, residual = torch.randn(712, device=gpu), torch.randn(m, 712, device=gpu).to(dtype)
    for max_sms in (None, 4):
        for plan in range(len(nybble.linear_plans(m, w, max_sms))):
            out, buffer = framed(m, 712, dtype, gpu, padding=8)
            options = {"x_scale": scales, "plan": plan, "max_sms": max_sms}
            nybble.linear(codes, w, bias, residual=out.copy_(residual), out=out, **options)
            assert_right(out, w, x, values, bias.double() + residual)
            assert_frame_is_whole(out, buffer)


@pytest.mark.parametrize("m", [1, 5, 200])
@pytest.mark.parametrize("x_dtype", FLOATS)
def test_float_input_is_quantized_first(device, form, m, x_dtype):
    w, values = byte_weight(form, 96, 1000, device)
    x = torch.randn(2, m, 1000, device=device).to(x_dtype)
    x[1, 0] = 0
    for scale in (
        None,
        0.02,
        torch.tensor(0.02, device=device),
        torch.rand(2, m, device=device) + 0.01,
    ):
        codes, scales = nybble.quantize_activations(x, w.scheme, scale)
        y = nybble.linear(x, w, x_scale=scale)
        rounded = codes.double().flatten(0, 1) * scales.double().reshape(-1, 1)
        assert y.dtype == w.dtype
        assert not y[1, 0].any()
        assert_right(y.flatten(0, 1), w, rounded, values)
        assert_right(nybble.linear(codes, w, x_scale=scales).flatten(0, 1), w, rounded, values)


def test_what_is_not_finite_spoils_its_own_token_only(device, form):
    w, _ = byte_weight(form, 64, 256, device)
    x = torch.randn(4, 256, dtype=torch.bfloat16, device=device)
    x[1, 7], x[2, 200] = torch.nan, torch.inf
    y = nybble.linear(x, w)
    assert y[[0, 3]].isfinite().all()
    assert not y[1:3].isfinite().any()


@pytest.mark.parametrize("m", [3, 70])
def test_act_order(device, m):
    g_idx = (torch.randperm(512) // 128).to(device)
    w, values = byte_weight("w4a8", 100, 512, device, zeros=True, g_idx=g_idx)
    x = torch.randn(m, 512, dtype=torch.bfloat16, device=device)
    codes, scales = nybble.quantize_activations(x, "w4a8")
    for y in nybble.linear(x, w), nybble.linear(codes, w, x_scale=scales):
        assert_right(y, w, codes.double() * scales, values)


def test_no_tokens(device, form):
    w, _ = byte_weight(form, 1408, 2048, device)
    x = torch.empty(0, 2048, dtype=torch.bfloat16, device=device)
    codes, scales = nybble.quantize_activations(x, w.scheme)
    assert nybble.linear(x, w).shape == nybble.linear(codes, w, x_scale=scales).shape == (0, 1408)


@pytest.mark.parametrize("sparse", [False, True])
def test_results_past_32_bit_offsets(gpu, sparse):
    m, n, k = 70000, 32768, 128
    codes, x = random_int8(n, k, device=gpu, sparse=sparse), random_int8(m, k, device=gpu)
    w = nybble.Weight.from_codes(codes, torch.ones(1, device=gpu), scheme="w8a8", sparse=sparse)
    y = nybble.linear(x, w, out_dtype=torch.int32)
    rows = [0, 65535, 65536, m - 1]
    assert torch.equal(y[rows], (x[rows].double() @ codes.double().T).int())


@pytest.mark.parametrize("m", [2, 50, 600])
def test_a_graph_of_dependent_calls(gpu, form, m):
    w, _ = byte_weight(form, 1024, 1024, gpu)
    x = torch.randn(m, 1024, dtype=torch.bfloat16, device=gpu)

    def chain(y, wait=lambda: None):
        for _ in range(6):
            y = nybble.linear(y, w, residual=y)
            wait()
        return y

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = chain(x)
    for _ in range(10):
        x.normal_()
        graph.replay()
        assert torch.equal(replayed, chain(x, torch.cuda.synchronize))


def test_shards_joins_and_pickles(device, form):
    w, values = byte_weight(form, 40, 600, device)
    for dim in (0, 1):
        parts = [w.shard(rank, 2, dim) for rank in range(2)]
        assert torch.equal(
            torch.cat([part.dequantize(torch.float32) for part in parts], dim).double(), values
        )
    for same in (
        pickle.loads(pickle.dumps(w)),
        nybble.Weight.join([w.shard(r, 3, 0) for r in range(3)]),
    ):
        assert (same.scheme, same.sparse) == (w.scheme, form == "sparse")
        assert torch.equal(same.dequantize(torch.float32).double(), values)


@pytest.mark.parametrize(
    ("form", "changes", "message"),
    [
        ("w8a8", {"x_scale": None}, "x is int8, so x_scale must be given"),
        ("w8a8", {"x_scale": 0.0}, "x_scale is 0, but must be finite and not 0"),
        ("w8a8", {"x_scale": torch.ones(4)}, r"x_scale has shape \[4\], but must have \[3\]"),
        (
            "w8a8",
            {"x_scale": torch.ones(3).half()},
            "x_scale has dtype float16, but must be float32",
        ),
        ("w8a8", {"x": torch.ones(3, 64).to(E4M3)}, "x has dtype float8_e4m3fn, but must be int8"),
        ("w8a8", {"out_dtype": torch.int8}, "out is int8, so out_scale must be given"),
        ("w8a8", {"out_dtype": torch.half, "out_scale": 1}, "so out_scale must not be given"),
        ("w8a8", {"out_scale": torch.inf}, "out_scale is inf"),
        ("w8a8", {"out_dtype": torch.int32, "activation": "relu"}, "takes the sums as they are"),
        (
            "w8a8",
            {"out_dtype": torch.int32, "x": torch.ones(3, 64), "x_scale": None},
            "must be int8 or come with",
        ),
        ("w8a8", {"out_dtype": torch.half, "out": torch.ones(3, 32)}, "but out_dtype is"),
        ("w4a8", {"out_dtype": torch.int32}, "only w8a8 has integer sums"),
        ("fp8", {"out_dtype": torch.float64}, "out_dtype is torch.float64"),
    ],
)
def test_bad_arguments(form, changes, message):
    w, _ = byte_weight(form, 32, 64, "cpu")
    codes, scales, _ = byte_x(w, 3)
    with pytest.raises(BAD_ARGUMENT, match=message):
        nybble.linear(**{"x": codes, "w": w, "x_scale": scales} | changes)


def test_a_weight_for_16_bits_takes_no_scale():
    w = nybble.quantize(torch.randn(8, 64))
    with pytest.raises(BAD_ARGUMENT, match="x_scale is given, but the weight is not for 8-bit"):
        nybble.linear(torch.ones(1, 64).bfloat16(), w, x_scale=1.0)
