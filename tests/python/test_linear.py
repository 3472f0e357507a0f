import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nybble
from reference import (
    BAD_ARGUMENT,
    assert_as_accurate_as_torch,
    assert_within_a_rounding,
    poisoned,
    random_weight,
)


@given(
    m=st.integers(0, 20) | st.integers(17, 300),
    n=st.integers(1, 300),
    k=st.integers(1, 700) | st.integers(1, 20).map(lambda k: 64 * k),
    dtype=st.sampled_from([torch.float16, torch.bfloat16]),
    bits=st.sampled_from([4, 8]),
    group_size=st.sampled_from([32, 64, 128, None]),
    symmetric=st.booleans(),
    has_bias=st.booleans(),
    margin=st.sampled_from([0, 1, 3, 8]),
)
def test_any_shape_and_format(
    device, m, n, k, dtype, bits, group_size, symmetric, has_bias, margin
):
    w, values = random_weight(n, k, dtype, device, bits, group_size, symmetric)
    bias = torch.randn(n, dtype=dtype, device=device) if has_bias else None
    x = poisoned(m, k + 2 * margin, like=w)[:, margin : margin + k].normal_()
    buffer = poisoned(m + 2, n + 2 * margin, like=w)
    out = buffer[1:-1, margin : margin + n]
    assert nybble.linear(x, w, bias, out=out) is out
    assert_within_a_rounding(out, x, values, bias)
    assert buffer.isnan().sum() == buffer.numel() - m * n


@pytest.mark.parametrize(
    ("n", "k", "bits"), [(4304, 1152, 4), (1376, 4096, 4), (512, 7392, 8), (13653, 256, 8)]
)
@pytest.mark.parametrize("m", [1, 16, 40])
def test_shapes_off_the_tile(device, dtype, n, k, bits, m):
    w, values = random_weight(n, k, dtype, device, bits)
    x = torch.randn(m, k, dtype=dtype, device=device)
    assert_within_a_rounding(nybble.linear(x, w, out=poisoned(m, n, like=w)), x, values)


@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336)])
@pytest.mark.parametrize(("bits", "group_size"), [(4, 128), (4, 32), (8, None)])
def test_model_sizes(gpu, dtype, n, k, bits, group_size):
    w, values = random_weight(n, k, dtype, gpu, bits, group_size)
    for m in (1, 3, 8, 9, 16, 17, 64, 100, 600):
        x = torch.randn(m, k, dtype=dtype, device=gpu)
        out = nybble.linear(x, w, out=poisoned(m, n, like=w))
        assert_within_a_rounding(out, x, values)
        assert_as_accurate_as_torch(out, x, values)


@pytest.mark.parametrize("kind", ["normal", "outliers", "outliers on zero weights", "large mean"])
@pytest.mark.parametrize("scheme", ["w4a16", "w8a16"])
@pytest.mark.parametrize("m", [1, 16, 40])
def test_error_is_at_most_twice_torchs(device, dtype, kind, scheme, m):
    dense = torch.randn(512, 4096, device=device) * 0.02
    x = torch.randn(m, 4096, dtype=dtype, device=device)
    if kind.startswith("outliers"):
        x[:, 5::500] = 20000
    if kind == "outliers on zero weights":
        dense[:, 5::500] = 0
    if kind == "large mean":
        x += 300
    w = nybble.quantize(dense, scheme, dtype=dtype)
    assert_as_accurate_as_torch(nybble.linear(x, w), x, w.dequantize(torch.float32).double())


@pytest.mark.parametrize("scheme", ["w8a16", "w8a8"])
@pytest.mark.parametrize("m", [2, 40])
def test_an_unscaled_sum_may_exceed_fp16(device, m, scheme):
    codes = torch.full((16, 4096), 255, dtype=torch.uint8, device=device)
    scales = torch.full((16, 1), 2**-10, dtype=torch.float16, device=device)
    w = nybble.Weight.from_codes(codes, scales, bits=8, group_size=None, scheme=scheme)
    y = nybble.linear(torch.full((m, 4096), 8, dtype=torch.float16, device=device), w)
    assert (y == 127 * 8 * 4).all()


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_bf16_keeps_its_range(device, size):
    w, values = random_weight(64, 256, torch.bfloat16, device)
    x = torch.randn(4, 256, dtype=torch.bfloat16, device=device) * size
    assert_within_a_rounding(nybble.linear(x, w), x, values)


@pytest.mark.parametrize("size", [1e-25, 65280])
@pytest.mark.parametrize("bits", [4, 8])
def test_symmetric_bf16_scales_keep_their_range(device, size, bits):
    codes = torch.randint(2**bits, (64, 256), dtype=torch.uint8, device=device)
    scales = torch.full((64, 2), size, dtype=torch.bfloat16, device=device)
    x = torch.randn(40, 256, dtype=torch.bfloat16, device=device)
    values = (codes.double() - 2 ** (bits - 1)) * scales[0, 0].double()
    assert_within_a_rounding(
        nybble.linear(x, nybble.Weight.from_codes(codes, scales, bits=bits)), x, values
    )
    with pytest.raises(BAD_ARGUMENT, match=r"scales\[0, 0\] is 65536, but .* at most 65504"):
        nybble.Weight.from_codes(codes, scales.fill_(65536), bits=bits)


def test_nan_stays_in_its_own_row(device, dtype):
    w, values = random_weight(48, 200, dtype, device)
    x = torch.randn(5, 200, dtype=dtype, device=device)
    x[4, 0] = torch.nan
    y = nybble.linear(x, w)
    assert y[4].isnan().all()
    assert_within_a_rounding(y[:4], x[:4], values)


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t[0, 0, :128],
        lambda t: t[..., :128],
        lambda t: t[:, -1:, 6144:6272],
        lambda t: t[0, :1, 6144:6272],
        lambda t: t[:, :2, :128],
        lambda t: t[..., :256:2],
        lambda t: t[..., :128].transpose(0, 1),
        lambda t: t[0, :1, :128].expand(9, 128),
        lambda t: t[0, 0, :200].unfold(0, 128, 8),
        lambda t: t[:, :0, :128],
        lambda t: t[None, None, None, :, :, :128],
    ],
)
def test_views_of_x(device, view):
    w, values = random_weight(40, 128, torch.bfloat16, device)
    x = view(torch.randn(3, 4, 6288, dtype=torch.bfloat16, device=device))
    bias = torch.randn(80, dtype=torch.bfloat16, device=device)[::2]
    assert_within_a_rounding(nybble.linear(x, w, bias), x, values, bias)


def test_tensors_mapped_from_a_file_at_an_odd_address(dtype):
    def misaligned(tensor):
        data = bytearray(b"." + bytes(tensor.flatten().view(torch.uint8).tolist()))
        return torch.frombuffer(data, dtype=tensor.dtype, offset=1).view(tensor.shape)

    dense, x, bias = (torch.randn(shape, dtype=dtype) for shape in [(24, 64), (3, 64), 24])
    codes, scales, zeros, *_ = nybble.quantize(misaligned(dense)).unpack()
    w = nybble.Weight.from_codes(codes, misaligned(scales), zeros)
    expected = nybble.linear(x, nybble.quantize(dense), bias)
    assert torch.equal(nybble.linear(misaligned(x), w, misaligned(bias)), expected)


def test_offsets_past_32_bits(gpu):
    w, values = random_weight(2048, 32, torch.bfloat16, gpu)
    x = torch.randn(2**20 + 40, 32, dtype=torch.bfloat16, device=gpu)
    y = nybble.linear(x, w, out=poisoned(len(x), 2048, like=w))
    assert_within_a_rounding(y[-100:], x[-100:], values)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 512, 8192), (16, 512, 3584), (64, 512, 8192)])
def test_same_bits_every_time(device, dtype, m, n, k):
    w, _ = random_weight(n, k, dtype, device)
    x = torch.randn(m, k, dtype=dtype, device=device)
    first = nybble.linear(x, w)
    assert all(torch.equal(nybble.linear(x, w), first) for _ in range(10))


def test_same_bits_in_every_process(device):
    program = f"""
import torch, nybble
torch.manual_seed(0)
for m, k in [(1, 8192), (16, 3584), (64, 8192)]:
    for dtype in (torch.float16, torch.bfloat16):
        w = nybble.quantize(torch.randn(512, k, dtype=dtype, device="{device}"))
        print(nybble.linear(torch.randn(m, k).to(w.device, dtype), w).tolist())
"""
    first, second = (subprocess.check_output([sys.executable, "-c", program]) for _ in range(2))
    assert first == second


@pytest.mark.parametrize("m", [1, 16, 50])
def test_same_bits_on_a_side_stream_and_in_a_graph(gpu, m):
    w, _ = random_weight(4096, 4096, torch.bfloat16, gpu)
    x, later = torch.randn(2, m, 4096, dtype=torch.bfloat16, device=gpu)

    def layers(x):
        return nybble.linear(nybble.linear(nybble.linear(x, w), w).tanh(), w)

    expected = layers(later)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10_000_000)  # A launch on any other stream would run too early.
        assert torch.equal(layers(later.clone()), expected)
    with torch.cuda.graph(graph, stream=stream):
        y = layers(x)
    x.copy_(later)
    for _ in range(20):
        y.fill_(torch.nan)
        graph.replay()
        assert torch.equal(y, expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"x": a["x"][:, :60]}, "x has 60 columns, but the weight has 64"),
        (lambda a: {"x": a["x"][0, 0]}, "x has 0 dimensions"),
        (lambda a: {"x": a["x"].half()}, "x has dtype float16, but must be bfloat16"),
        (lambda a: {"x": a["x"].float()}, "x has dtype float32, but must be bfloat16"),
        (lambda a: {"x": a["x"].long()}, "x has dtype Long"),
        (lambda a: {"x": a["x"].to("meta")}, "x is on meta"),
        (lambda a: {"x": [1.0]}, "x is a list, but must be a torch.Tensor"),
        (lambda a: {"x": None}, "x is a NoneType, but must be a torch.Tensor"),
        (lambda a: {"w": "w"}, "w is a str, but must be a nybble.Weight or a torch.Tensor"),
        (lambda a: {"bias": a["x"][0]}, r"bias has shape \[64\], but must have \[8\]"),
        (lambda a: {"bias": "b"}, "bias is a str"),
        (lambda a: {"out": a["out"][:1]}, r"out has shape \[1, 8\], but .* \[2, 8\]"),
        (lambda a: {"out": a["out"].view(8, 2).T}, r"out has strides \[1, 2\]"),
        (lambda a: {"out": a["out"][:1].expand(2, 8)}, r"out has strides \[0, 1\]"),
        (lambda a: {"out": a["x"][:, :8]}, "out shares memory with x"),
    ],
)
def test_bad_arguments(device, change, message):
    w, _ = random_weight(8, 64, torch.bfloat16, device)
    arguments = {"x": poisoned(2, 64, like=w).fill_(1), "w": w, "out": poisoned(2, 8, like=w)}
    with pytest.raises(BAD_ARGUMENT, match=message):
        nybble.linear(**arguments | change(arguments))
    assert arguments["out"].isnan().all()
    assert (arguments["x"] == 1).all()


@pytest.mark.parametrize(
    ("m", "weight"),
    [(1, "nybble.quantize(w)"), (40, "nybble.quantize(w)"), (4000, "w"), (4000, "w.half()")],
)
def test_the_first_call_of_a_process_may_be_in_a_graph(gpu, m, weight):
    program = f"""
import torch, nybble
w = torch.randn(2048, 200)
w = {weight}.to("{gpu}")
x = torch.randn({m}, 200, dtype=w.dtype, device=w.device)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = nybble.linear(x, w)
graph.replay()
print(torch.equal(y, nybble.linear(x, w)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True\n"


def test_mixed_devices(gpu):
    w, _ = random_weight(8, 64, torch.bfloat16, gpu)
    with pytest.raises(BAD_ARGUMENT, match=f"x is on cpu, but must be on {gpu}"):
        nybble.linear(torch.ones(1, 64, dtype=torch.bfloat16), w)
