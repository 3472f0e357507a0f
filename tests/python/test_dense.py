"""`linear` on unquantized weights."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import nybble
from reference import BAD_ARGUMENT, assert_within_a_rounding, poisoned

DTYPES = [torch.float16, torch.bfloat16, torch.float32]


def random_matrix(rows, cols, dtype, device, margin=0):
    """A view with NaN around it."""
    buffer = torch.full((rows + 2, cols + margin), torch.nan, dtype=dtype, device=device)
    return buffer[1:-1, :cols].normal_()


def every_plan(m, w, most=6):
    plans = nybble.linear_plans(m, w)
    return sorted({*torch.randperm(len(plans))[:most].tolist(), len(plans) - 1})


@settings(max_examples=150)
@given(
    m=st.integers(1, 16) | st.integers(17, 150),
    n=st.integers(1, 300),
    k=st.integers(1, 700) | st.integers(1, 200).map(lambda k: 8 * k),
    dtype=st.sampled_from(DTYPES),
    layout=st.sampled_from(["rows", "rows", "transposed", "every other"]),
    margin=st.sampled_from([0, 0, 1, 8]),
    epilogue=st.sampled_from([None, "bias", "interleaved", "halves", "in place"]),
)
def test_any_shape_layout_and_plan(device, m, n, k, dtype, layout, margin, epilogue):
    gate = epilogue if epilogue in ("interleaved", "halves") else None
    rows = 2 * n if gate else n
    w = {
        "rows": lambda: random_matrix(rows, k, dtype, device, margin),
        "transposed": lambda: random_matrix(k, rows, dtype, device, margin).T,
        "every other": lambda: random_matrix(rows, 2 * k, dtype, device, margin)[:, ::2],
    }[layout]().div_(k**0.5)
    x = random_matrix(m, k, dtype, device, margin)
    bias = epilogue and random_matrix(1, rows, dtype, device)[0]
    start = random_matrix(m, n, dtype, device)

    def finish(sums):
        if gate:
            gates, ups = sums.chunk(2, 1) if gate == "halves" else (sums[:, ::2], sums[:, 1::2])
            return functional.silu(gates) * ups
        return sums + start if epilogue == "in place" else sums

    for plan in every_plan(m, w):
        out = poisoned(m + 1, n + margin, like=w)[:m, :n]
        residual = out.copy_(start) if epilogue == "in place" else None
        nybble.linear(x, w, bias, gate and "silu", residual, out, gate=gate, plan=plan)
        assert_within_a_rounding(out, x, w.double(), bias, finish, gain=8 if gate else 1)
        assert out._base.isnan().sum() == out._base.numel() - m * n


@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (28672, 4096), (4304, 14336)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_model_sizes(gpu, dtype, n, k):
    w = random_matrix(n, k, dtype, gpu).div_(k**0.5)
    for m in (1, 8, 16, 33, 64, 700):
        x = random_matrix(m, k, dtype, gpu)
        assert_within_a_rounding(nybble.linear(x, w), x, w.double())
        y = nybble.linear(x, w, activation="relu", out=poisoned(m, n, like=w))
        assert_within_a_rounding(y, x, w.double(), epilogue=torch.relu)


@pytest.mark.parametrize("m", [1, 16, 300])
def test_fp32_keeps_every_bit_of_its_inputs(device, m):
    x = torch.randn(m, 512, device=device)
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        assert torch.equal(nybble.linear(x, torch.eye(512, device=device)), x)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.parametrize("m", [8, 48])
def test_the_weight_may_come_from_the_call_before(gpu, m):
    x = random_matrix(m, 1024, torch.bfloat16, gpu)
    mix = nybble.quantize(torch.randn(1024, 1024, device=gpu) / 32)
    weights = [random_matrix(2048, 1024, torch.bfloat16, gpu) for _ in range(2)]

    def chain(wait):
        results, first, second = [], weights[0].clone(), weights[1].clone()
        for _ in range(20):
            first, second = nybble.linear(first, mix, out=second), first
            wait()
            results.append(nybble.linear(x, first))
            wait()
        return torch.stack(results)

    expected = chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = chain(lambda: None)
    graph.replay()
    assert torch.equal(results, expected)


@pytest.mark.parametrize("gap", [0, 1])
@pytest.mark.parametrize(
    ("m", "n", "k"), [(39, 576, 128), (522, 88, 400), (6, 128, 8), (2048, 3072, 768)]
)
def test_every_plan_adds_the_bias_before_it_rounds(gpu, dtype, m, n, k, gap):
    x, w = (torch.randn(rows, k + gap, dtype=dtype, device=gpu)[:, gap:] for rows in (m, n))
    bias = -(x[0] @ w.T)
    for plan in range(len(nybble.linear_plans(m, w))):
        y = nybble.linear(x, w, bias, out=poisoned(m, n, like=w), plan=plan)
        assert_within_a_rounding(y, x, w.double(), bias)


def test_a_parameter_serves_as_the_weight(device):
    layer = torch.nn.Linear(40, 24, device=device)
    x = torch.randn(2, 3, 40, device=device)
    assert_within_a_rounding(
        nybble.linear(x, layer.weight, layer.bias), x, layer.weight.double(), layer.bias
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: {"w": w[0]}, "w has 1 dimensions, but must have 2"),
        (lambda w: {"w": w[:0]}, r"the weight has shape \[0, 64\]"),
        (lambda w: {"w": w.byte()}, "the weight has dtype uint8"),
        (lambda w: {"w": w.half()}, "x has dtype float32, but must be float16"),
        (lambda w: {"w": w.to("meta")}, "w is on meta"),
        (lambda w: {"out": w[:2, :8]}, "out shares memory with the weight"),
        (lambda w: {"w": w[:7], "gate": "halves"}, "7 rows, but a gate needs an even number"),
    ],
)
def test_bad_weights(device, change, message):
    w = torch.ones(8, 64, device=device)
    with pytest.raises(BAD_ARGUMENT, match=message):
        nybble.linear(**{"x": w[:2].clone(), "w": w} | change(w))
    assert (w == 1).all()
