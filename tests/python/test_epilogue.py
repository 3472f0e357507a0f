import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nybble
from reference import (
    ACTIVATIONS,
    BAD_ARGUMENT,
    apply_epilogue,
    assert_within_a_rounding,
    poisoned,
    random_weight,
)


@settings(max_examples=250)
@given(
    m=st.integers(1, 16) | st.integers(17, 200),
    cols=st.integers(1, 200) | st.integers(1, 70).map(lambda n: 4 * n),
    k=st.sampled_from([64, 1024]),
    dtype=st.sampled_from([torch.float16, torch.bfloat16]),
    bias_kind=st.sampled_from([None, "row", "matrix"]),
    activation=st.sampled_from(list(ACTIVATIONS)),
    gate=st.sampled_from([None, "interleaved", "halves"]),
    residual_kind=st.sampled_from([None, "add", "multiply", "in place"]),
    final_relu=st.booleans(),
    clamp=st.sampled_from([None, 0.7]),
    margin=st.sampled_from([0, 1, 4]),
)
def test_any_epilogue(
    device, m, cols, k, dtype, bias_kind, activation, gate, residual_kind, final_relu, clamp, margin
):
    n = 2 * cols if gate else cols
    w, values = random_weight(n, k, dtype, device)

    def padded(width):
        return poisoned(m, width + margin, like=w)[:, :width]

    x = torch.randn(m, k, dtype=dtype, device=device)
    bias = {None: None, "row": padded(n).normal_()[0], "matrix": padded(n).normal_()}[bias_kind]
    out = padded(cols)
    residual = residual_kind and (out if residual_kind == "in place" else padded(cols)).normal_()
    other = 0 if residual is None else residual.double()

    def epilogue(sums):
        return apply_epilogue(sums, activation, gate, other, residual_kind, final_relu, clamp)

    nybble.linear(
        x,
        w.paired() if gate == "halves" else w,
        bias,
        activation,
        residual,
        out,
        gate=gate,
        residual_op="multiply" if residual_kind == "multiply" else "add",
        final_relu=final_relu,
        clamp=clamp,
    )
    assert_within_a_rounding(out, x, values, bias, epilogue, gain=8)
    assert out._base.isnan().sum() == m * margin


@pytest.mark.parametrize("m", [2, 20])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_stays_nan(device, m, activation):
    w, _ = random_weight(16, 64, torch.float16, device)
    y = nybble.linear(poisoned(m, 64, like=w), w, None, activation, final_relu=True, clamp=5)
    assert y.isnan().all()


@pytest.mark.parametrize("m", [2, 20])
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_activations_of_huge_values(device, m, activation):
    w, _ = random_weight(8, 64, torch.bfloat16, device)
    bias = torch.tensor([-1e30, -1e5, -88, -30, 30, 88, 1e5, 1e30], device=device).bfloat16()
    y = nybble.linear(poisoned(m, 64, like=w).zero_(), w, bias, activation)
    torch.testing.assert_close(y, bias.relu().expand(m, 8), rtol=0, atol=1e-10)


def test_nothing_is_clamped_by_default(device):
    ones = torch.ones(8, 128, dtype=torch.float16, device=device)
    w = nybble.Weight.from_codes(ones.byte() * 9, ones[:, :1])
    assert nybble.linear(ones * 1000, w).isinf().all()
    assert (nybble.linear(ones * -1000, w, clamp=32252) == -32256).all()


def test_leading_dimensions(device):
    w, values = random_weight(24, 64, torch.bfloat16, device)
    x, bias, residual = (poisoned(2, 3, cols, like=w).normal_() for cols in (64, 24, 24))
    y = nybble.linear(x, w, bias, "relu", residual)
    assert_within_a_rounding(y, x, values, bias, lambda sums: sums.relu() + residual)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda x: {"activation": "geglu"}, "activation is 'geglu', but must be None, 'relu'"),
        (lambda x: {"gate": "halves"}, "the weight is not paired"),
        (lambda x: {"gate": True}, "gate is True"),
        (lambda x: {"residual": x}, r"residual has shape \[2, 64\], but must have \[2, 8\]"),
        (lambda x: {"residual": x[:, :8].half()}, "residual has dtype float16"),
        (lambda x: {"residual": x[:, :8], "out": x[:, 4:12]}, "out shares memory with residual"),
        (lambda x: {"residual_op": "multiply"}, "there is no residual"),
        (lambda x: {"bias": x[:1, :8]}, r"bias has shape \[1, 8\], but must have \[2, 8\]"),
        (lambda x: {"clamp": -1}, "clamp is -1, but must be at least 0"),
        (lambda x: {"clamp": torch.nan}, "clamp is nan"),
        (lambda x: {"plan": 99}, "plan is 99, but must be"),
        (lambda x: {"max_sms": -2}, "max_sms is -2"),
    ],
)
def test_bad_options(device, options, message):
    w, _ = random_weight(8, 64, torch.bfloat16, device)
    x = poisoned(2, 64, like=w).fill_(1)
    with pytest.raises(BAD_ARGUMENT, match=message):
        nybble.linear(x.clone(), w, **options(x))
    assert (x == 1).all()


def test_gates_need_pairs():
    odd, _ = random_weight(7, 64, torch.bfloat16, "cpu")
    x = poisoned(2, 64, like=odd)
    with pytest.raises(BAD_ARGUMENT, match="7 rows, but a gate needs an even number"):
        nybble.linear(x, odd, gate="interleaved")
    with pytest.raises(BAD_ARGUMENT, match="7 rows, but pairing needs an even number"):
        odd.paired()
    with pytest.raises(BAD_ARGUMENT, match="the weight is paired, so gate must be 'halves'"):
        nybble.linear(x, nybble.Weight.join([odd, odd]).paired())
