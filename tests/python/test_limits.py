"""Offsets past 32 bits work on every back end, and sizes past the stated limits are refused."""

import math

import pytest
import torch

import nybble
from attention_cases import E4M3, Batch, integers
from byte_cases import assert_right, byte_weight, byte_x
from reference import BAD_ARGUMENT, assert_within_a_rounding, random_weight


@pytest.fixture
def vast(device, tmp_path):
    """Makes a tensor of which, on the CPU, only what is touched takes memory."""
    path = tmp_path / "sparse"

    def make(*shape, dtype):
        if device.type == "cuda":
            return torch.empty(shape, dtype=dtype, device=device)
        return torch.from_file(str(path), True, math.prod(shape), dtype=dtype).view(shape)

    yield make
    path.unlink(missing_ok=True)


@pytest.mark.parametrize("q_len", [1, 100])
def test_a_page_past_32_bits(device, vast, q_len):
    batch = Batch(device, [q_len], [256], 8, 2, 128, kv_dtype=E4M3, page=64, shares_v=True)
    pool = vast(1_000_000, 64, 2, 128, dtype=E4M3)
    pool[-4:] = batch.ks[0].view(4, 64, 2, 128)
    table = integers([list(range(len(pool) - 4, len(pool)))], device)
    out = nybble.attention(batch.qs[0][None], pool, pool, page_table=table)
    batch.assert_right(out, batch.answer())


@pytest.mark.parametrize("m", [3, 40])
def test_rows_past_32_bits(device, vast, m):
    rows = vast(m, 2**32 // (m - 1) // 8 * 8 + 8, dtype=torch.bfloat16)
    x, out = rows[:, :128].normal_(), rows[:, 128:192]
    w, values = random_weight(64, 128, torch.bfloat16, device)
    assert_within_a_rounding(nybble.linear(x, w, out=out.fill_(torch.nan)), x, values)
    w, values = byte_weight("w8a8", 64, 128, device)
    codes, scales, x = byte_x(w, m)
    assert_right(nybble.linear(codes, w, out=out.fill_(torch.nan), x_scale=scales), w, x, values)


def repeated(*shape):
    return torch.zeros(shape[-1], dtype=torch.half).expand(shape)


@pytest.mark.parametrize(
    ("call", "limit"),
    [
        (lambda: nybble.quantize(repeated(2**24 + 1, 4096)), 2**24),
        (lambda: nybble.quantize(repeated(2, 2**24 + 1)), 2**24),
        (lambda: nybble.quantize(repeated(2, 131072), "w8a8"), 131071),
        (lambda: nybble.linear(repeated(2**31, 64), repeated(4096, 64)), 2**31 - 1),
        (lambda: nybble.linear(repeated(1, 64), repeated(2**24 + 1, 64)), 2**24),
        (lambda: nybble.rms_norm(repeated(2**31, 4096), repeated(4096)), 2**31 - 1),
        (lambda: nybble.quantize_activations(repeated(2**31, 4096)), 2**31 - 1),
        (lambda: nybble.sample(repeated(1, 2**24 + 1)), 2**24),
        (
            lambda: nybble.attention(repeated(1, 1, 1, 8), *[repeated(1, 2**30 + 1, 1, 8)] * 2),
            2**30,
        ),
    ],
)
def test_a_size_past_its_limit_is_refused(call, limit):
    with pytest.raises(BAD_ARGUMENT, match=rf"\b{limit}\b"):
        call()


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", ["to_sparse", "to_sparse_csr", "to_mkldnn"])
@pytest.mark.parametrize(
    "call",
    [
        lambda _, odd: nybble.quantize(odd),
        lambda x, odd: nybble.linear(odd, nybble.quantize(x)),
        lambda x, odd: nybble.linear(x, odd),
        lambda x, odd: nybble.linear(x, x, residual=odd),
        lambda x, odd: nybble.linear(x, x, out=odd),
        lambda x, odd: nybble.rms_norm(odd, x[0]),
        lambda _, odd: nybble.quantize_activations(odd),
        lambda _, odd: nybble.sample(odd),
    ],
)
def test_a_tensor_without_strides_is_refused(call, layout):
    x = torch.randn(32, 32, dtype=torch.bfloat16)
    with pytest.raises(BAD_ARGUMENT, match=r"torch\.strided"):
        call(x, getattr(x, layout)())
