import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nybble
import reference


@given(
    n=st.integers(1, 70),
    k=st.integers(1, 400),
    bits=st.sampled_from([4, 8]),
    group_size=st.sampled_from([32, 64, 128, None]),
    symmetric=st.booleans(),
    source=st.sampled_from([torch.float16, torch.bfloat16, torch.float32]),
    transposed=st.booleans(),
    mean=st.sampled_from([0, -9, 9]),
)
def test_quantize_follows_its_formulas(
    device, n, k, bits, group_size, symmetric, source, transposed, mean
):
    dense = (torch.randn(k, n).T if transposed else torch.randn(n, k)).add_(mean).to(source)
    dense[0, : k // 2 + 1] = 0
    w = nybble.quantize(dense.to(device), f"w{bits}a16", group_size, symmetric)
    codes, scales, zeros = reference.quantize(dense, bits, group_size, symmetric)
    ours = w.to("cpu").unpack()
    assert torch.equal(ours[0], codes)
    assert torch.equal(ours[1], scales.to(w.dtype))
    assert ours[2] is None if symmetric else torch.equal(ours[2], zeros)


def test_ties_and_empty_rows(device):
    dense = torch.tensor([[8, 0.5, -0.5, 2.5, -8], [0, 0, 0, 0, 0]], device=device)
    w = nybble.quantize(dense, "w4a16", symmetric=True)
    assert w.dequantize().tolist() == [[7, 1, -1, 3, -8], [0, 0, 0, 0, 0]]


def test_defaults_follow_the_scheme():
    dense = torch.randn(16, 256)
    w4, w8 = nybble.quantize(dense, "w4a16"), nybble.quantize(dense.half(), "w8a16")
    assert (w4.bits, w4.group_size, w4.symmetric, w4.dtype) == (4, 128, False, torch.bfloat16)
    assert (w8.bits, w8.group_size, w8.symmetric, w8.dtype) == (8, None, True, torch.float16)
    assert w4.shape == w8.shape == dense.shape


def test_dequantize_rounds_once(device, dtype):
    w, values = reference.random_weight(33, 200, dtype, device, bits=8, group_size=64)
    assert torch.equal(w.dequantize(torch.float32).double(), values)
    assert torch.equal(w.dequantize(), values.to(dtype))


@pytest.mark.parametrize("zero_dtype", [torch.uint8, torch.int32, torch.float16])
def test_every_zero_point_survives(device, zero_dtype):
    zeros = torch.cartesian_prod(torch.arange(16), torch.arange(16)).reshape(-1, 1).to(device)
    codes = torch.zeros(512, 32, dtype=torch.uint8, device=device)
    w = nybble.Weight.from_codes(codes, torch.ones_like(zeros).half(), zeros.to(zero_dtype))
    assert torch.equal(w.dequantize(), -zeros.half().expand(512, 32))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda w: pickle.loads(pickle.dumps(w))])
def test_copies_are_equal(device, duplicate):
    w, values = reference.random_weight(20, 100, torch.float16, device, group_size=32)
    assert repr(duplicate(w)) == repr(w)
    assert torch.equal(duplicate(w).dequantize(torch.float32).double(), values)


def test_both_devices_pack_the_same_bytes(gpu):
    dense = torch.randn(300, 1000)
    on_gpu = nybble.quantize(dense.to(gpu), "w4a16")
    assert torch.equal(nybble.quantize(dense, "w4a16").to(gpu)._packed, on_gpu._packed)


def test_no_second_copy_is_kept(gpu):
    before = torch.cuda.memory_allocated()
    w = nybble.quantize(torch.randn(4096, 4096, device=gpu), "w4a16")
    nybble.linear(torch.ones(16, 4096, dtype=w.dtype, device=gpu), w)
    assert w.nbytes <= 1.03 * 4096 * (4096 / 2 + 32 * 2.5)
    assert torch.cuda.memory_allocated() - before <= w.nbytes + 2**20


def with_value(tensor, value):
    changed = tensor.clone()
    changed[2, 1] = value
    return changed


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: {"weight": with_value(w, torch.nan)}, r"weight\[2, 1\] is nan, but must be fin"),
        (lambda w: {"weight": with_value(w, -torch.inf)}, r"weight\[2, 1\] is -inf"),
        (lambda w: {"weight": w * 1e6, "dtype": torch.half}, r"is 1e\+06, .* at most 65504"),
        (lambda w: {"weight": w[0]}, r"weight has shape \[64\], but must have 2 dimensions"),
        (lambda w: {"weight": w[:0]}, r"shape \[0, 64\], but each side must be from 1 to"),
        (lambda w: {"weight": w[:1, :1].expand(1, 2**24 + 1)}, "must be from 1 to 16777216"),
        (lambda w: {"weight": w.double()}, "dtype of weight is torch.float64"),
        (lambda w: {"scheme": "w3a16"}, "scheme is 'w3a16', but must be 'w4a16', 'w8a16'"),
        (lambda w: {"group_size": 48}, "group_size is 48, but must be 32, 64, 128, None"),
        (lambda w: {"group_size": 0}, "group_size is 0"),
        (lambda w: {"dtype": torch.float32}, "dtype is torch.float32"),
    ],
)
def test_quantize_refuses(device, change, message):
    weight = torch.ones(4, 64, device=device)
    with pytest.raises(reference.BAD_ARGUMENT, match=message):
        nybble.quantize(**{"weight": weight} | change(weight))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("codes", lambda t: with_value(t, 16), r"codes\[2, 1\] is 16, but must be from 0 to 15"),
        ("codes", lambda t: t.float(), "codes has dtype float32, but must be uint8"),
        ("zeros", lambda t: with_value(t, 200), r"zeros\[2, 1\] is 200"),
        ("zeros", lambda t: with_value(t.int(), 257), r"zeros\[2, 1\] is 257"),
        ("zeros", lambda t: with_value(t.half(), 7.5), r"zeros\[2, 1\] is 7.5"),
        ("scales", lambda t: with_value(t, torch.inf), r"scales\[2, 1\] is inf"),
        ("scales", lambda t: t.T, r"scales has shape \[2, 4\], but must have \[4, 2\]"),
        ("scales", lambda t: t.float(), "dtype of scales is torch.float32"),
        ("bits", lambda _: 3, "bits is 3, but must be 4 or 8"),
    ],
)
def test_from_codes_refuses(device, name, change, message):
    codes = torch.ones(4, 130, dtype=torch.uint8, device=device)
    arguments = {"codes": codes, "scales": codes[:, :2].half(), "zeros": codes[:, :2], "bits": 4}
    with pytest.raises(reference.BAD_ARGUMENT, match=message):
        nybble.Weight.from_codes(**arguments | {name: change(arguments[name])})
