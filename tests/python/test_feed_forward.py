import copy
import pickle
from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile

import nybble
from byte_cases import assert_requantized, random_int8, sat8
from reference import BAD_ARGUMENT

FUNCTIONS = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}
KINDS = [(1, False), (2, False), (3, False), (2, True)]


class Case:
    """A layer from random int8 weights, and its formulas in float64."""

    def __init__(
        self,
        device,
        mode=2,
        sparse=False,
        hidden=96,
        inner=200,
        bias_dtype=torch.float32,
        **options,
    ):
        self.mode, self.activation = mode, options.setdefault("activation", "gelu")
        self.w1 = random_int8(inner, hidden, device=device, sparse=sparse)
        self.w2 = random_int8(hidden, inner, device=device, sparse=sparse)
        self.b1, self.b2 = (torch.randn(n, device=device).to(bias_dtype) for n in (inner, hidden))
        ranges = [
            size**-0.5 * (1 + torch.rand(n if mode == 1 else (), device=device))
            for size, n in [(hidden, inner), (inner, hidden)]
        ]
        self.r1, self.r2 = (r.double() for r in ranges)
        self.arguments = {
            "w1": self.w1,
            "b1": self.b1,
            "w2": self.w2,
            "b2": self.b2,
            "w1_range": ranges[0],
            "w2_range": ranges[1],
            "x_range": 3.0,
            "first_range": 4.0,
            "hidden_range": 3.5,
            "second_range": 2.5,
            "mode": mode,
            "sparse": sparse,
            **options,
        }

    def layer(self, **changes):
        return nybble.Int8FeedForward(**self.arguments | changes)

    def hidden(self, x):
        """Before its rounding."""
        product = x.double() @ self.w1.double().T * self.r1 * 3 / 127**2
        if self.mode != 1:
            product = sat8(product * 127 / 4) * 4 / 127
        return FUNCTIONS[self.activation](product + self.b1.double()) * 127 / 3.5

    def hidden_of_layer(self, x):
        """The layer's own: with an identity for w2, both modes pass it on unchanged."""
        identity = torch.eye(len(self.w1), dtype=torch.int8, device=x.device)
        return self.layer(w2=identity, b2=None, w2_range=127.0, second_range=3.5)(x)


@pytest.mark.parametrize(("mode", "sparse"), KINDS)
@pytest.mark.parametrize("activation", FUNCTIONS)
@pytest.mark.parametrize(
    ("m", "hidden", "inner", "bias_dtype"),
    [
        (13, 200, 1001, torch.float16),
        (100, 256, 512, torch.bfloat16),
        (530, 128, 384, torch.float32),
    ],
)
def test_each_step_follows_its_formula(
    device, mode, sparse, activation, m, hidden, inner, bias_dtype
):
    case = Case(device, mode, sparse, hidden, inner, bias_dtype, activation=activation)
    x = random_int8(m, hidden, device=device)
    x[0] = 0
    h = case.hidden_of_layer(x)
    if mode == 1:
        assert_requantized(h, case.hidden(x))
    else:
        # A tie in the product's own rounding moves a value by that step: 4 / 3.5 times the slope.
        difference = (h - sat8(case.hidden(x))).abs()
        assert difference.max() <= 2
        assert (difference == 0).double().mean() >= 0.999
    sums = h.double() @ case.w2.double().T
    y = case.layer()(x)
    if mode == 1:
        assert torch.equal(y, sums.int())
    else:
        assert y.dtype == torch.int8
        assert_requantized(y, sums * 3.5 * case.r2 / (127 * 2.5))


def test_the_first_product_is_rounded_to_int8(device):
    case = Case(device, activation="relu")
    case.b1 = torch.zeros_like(case.b1)
    case.arguments |= {"b1": None, "first_range": 3.5}
    x = random_int8(300, 96, device=device)
    assert_requantized(
        case.hidden_of_layer(x),
        (x.double() @ case.w1.double().T * 3 * case.r1 / (127 * 3.5)).relu(),
    )


@pytest.mark.parametrize(("mode", "sparse"), KINDS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("hidden", [7, 96])
def test_float_input_really_is_quantized(device, mode, sparse, dtype, hidden):
    case = Case(device, mode, sparse, hidden)
    layer = case.layer()
    codes = random_int8(2, 35, hidden, device=device)
    x = ((codes + torch.rand(codes.shape, device=device) * 0.2 - 0.1) * layer.x_scale).to(dtype)
    x[0, 0], codes[0, 0] = 100, 127
    y = layer(x)
    exact = layer(codes).double() * layer.out_scale + case.b2
    assert (y.dtype, y.shape) == (dtype, x.shape)
    torch.testing.assert_close(y, exact.to(dtype))


def float_layer(device, hidden=64, inner=256):
    w1, w2 = torch.randn(inner, hidden) / hidden**0.5, torch.randn(hidden, inner) / inner**0.5
    w1[5] = 0
    return [t.to(device) for t in (w1, torch.randn(inner), w2, torch.randn(hidden))]


@pytest.mark.parametrize(("mode", "sparse"), KINDS)
def test_from_float(device, mode, sparse):
    w1, b1, w2, b2 = float_layer(device)
    x = torch.randn(3, 700, 64, device=device)
    layer = nybble.Int8FeedForward.from_float(
        w1, b1, w2, b2, calibration=x, mode=mode, sparse=sparse
    )
    if sparse:
        w1, w2 = layer.w1.dequantize(), layer.w2.dequantize()
    first = x.double() @ w1.double().T
    hidden = functional.gelu(first + b1)
    second = hidden @ w2.double().T
    expected = [t.abs().max().item() for t in (x, hidden, first, second, w1, w2)]
    assert list(layer.ranges) == pytest.approx(expected, rel=1e-5)
    assert (layer(x) - b2 - second).norm() / second.norm() < 0.04


@pytest.mark.parametrize("mode", [1, 2])
def test_a_few_outliers_are_left_out_of_the_ranges(device, mode):
    w1, b1, w2, b2 = float_layer(device)
    x = torch.randn(3000, 64, device=device)
    x[::1500] *= 20
    exact = functional.gelu(x @ w1.T + b1) @ w2.T + b2
    clipped, whole = (
        nybble.Int8FeedForward.from_float(w1, b1, w2, b2, x, mode=mode, clip=clip)
        for clip in (True, False)
    )
    assert clipped.ranges.hidden < whole.ranges.hidden / 2
    assert whole.ranges.x == x.abs().max()
    assert (clipped(x) - exact).abs().median() < (whole(x) - exact).abs().median() / 2


def test_scratch_is_kept_as_asked(device):
    case, x = Case(device), random_int8(50, 96, device=device)
    freed, kept, limited = (
        case.layer(**o)
        for o in ({}, {"keep_scratch": True}, {"keep_scratch": True, "max_tokens": 50})
    )
    for m, most in [(10, 10), (50, 50), (0, 50), (20, 50)]:
        assert torch.equal(kept(x[:m]), freed(x[:m]))
        assert torch.equal(limited(x[:m]), freed(x[:m]))
        assert (freed.scratch_bytes, kept.scratch_bytes, limited.scratch_bytes) == (
            0,
            most * 208,
            50 * 208,
        )
    assert copy.deepcopy(kept).scratch_bytes == 0
    with pytest.raises(ValueError, match="x has 51 tokens, but max_tokens is 50"):
        limited(random_int8(3, 17, 96, device=device))


@pytest.mark.parametrize(("dtype", "launches"), [(torch.int8, 2), (torch.float16, 3)])
def test_launches_and_memory(gpu, dtype, launches):
    layer = Case(gpu, hidden=768, inner=3072).layer()
    x = random_int8(4096, 768, device=gpu).to(dtype)
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.cuda.reset_peak_memory_stats()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        y = layer(x)
        torch.cuda.synchronize()
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before == y.nbytes + 4096 * 3072
    assert sum("nybble::" in event.name for event in trace.events()) == launches


def test_a_graph_outlives_the_growth_of_scratch(gpu):
    layer = Case(gpu, keep_scratch=True).layer()
    x = torch.randn(40, 96, device=gpu)
    layer(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(layer(x))
    layer(torch.randn(4000, 96, device=gpu))
    x.normal_()
    graph.replay()
    assert torch.equal(y, layer(layer(x)))


@pytest.mark.parametrize(("mode", "sparse"), KINDS)
def test_storing_and_moving(device, mode, sparse):
    layer, other = (Case(device, mode, sparse).layer(x_range=r) for r in (3, 5))
    x = torch.randn(9, 96, device=device)
    other.load_state_dict(layer.state_dict())
    for same in other, pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer).cpu().to(device):
        assert torch.equal(same(x), layer(x))
    with pytest.raises(RuntimeError, match=r"w1 is torch.int8 \[200, 96\], but must be"):
        Case(device, mode, sparse, inner=100).layer().load_state_dict(layer.state_dict())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mode": 4}, "mode is 4, but must be 1, 2 or 3"),
        ({"mode": 1, "sparse": True}, "mode 1 takes only dense weights"),
        ({"sparse": True}, "w1: .*breaks the 2:4 pattern"),
        ({"x_range": 0}, "the range of x is 0, but must be finite and above 0"),
        ({"hidden_range": torch.nan}, "the range of the hidden values is nan"),
        ({"first_range": torch.inf}, "the range of the first product is inf"),
        ({"second_range": -1}, "the range of the second product is -1"),
        ({"second_range": None}, "second_range is a NoneType"),
        ({"w2_range": 0}, "w2_range is 0.0 for row 0"),
        ({"w1_range": torch.ones(200)}, "this mode takes one number"),
        ({"mode": 1, "w1_range": torch.arange(200)}, "w1_range is 0.0 for row 0"),
        ({"w1": torch.ones(200, 96)}, "the dtype of w1 is torch.float32, but must be torch.int8"),
        ({"w2": torch.ones(96, 100).char()}, "w2 has 100 columns, but w1 has 200 rows"),
        ({"b1": torch.ones(7)}, r"b1 has shape \[7\], but must have \[200\]"),
        ({"activation": "swish"}, "activation is 'swish'"),
        ({"max_tokens": 0}, "max_tokens is 0"),
    ],
)
def test_bad_layers(changes, message):
    with pytest.raises(BAD_ARGUMENT, match=message):
        Case("cpu").layer(**changes)


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        (torch.zeros(4, 64), "the range of x is 0"),
        (torch.full((4, 64), torch.nan), "the range of x is inf"),
        (torch.ones(0, 64), "has 0 rows"),
        (torch.ones(4, 65), r"calibration data has shape \[4, 65\]"),
    ],
)
def test_bad_calibration(calibration, message):
    with pytest.raises(BAD_ARGUMENT, match=message):
        nybble.Int8FeedForward.from_float(*float_layer("cpu"), calibration)
