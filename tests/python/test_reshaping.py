"""Act-order weights, shards and joins."""

import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nybble
from reference import BAD_ARGUMENT, assert_within_a_rounding, poisoned, random_weight


def exact(w):
    return w.dequantize(torch.float32).double()


def act_order_weight(n, k, device, group_size=128, bits=4, g_idx=None):
    codes, scales, zeros, *_ = random_weight(n, k, torch.float16, device, bits, group_size)[
        0
    ].unpack()
    if g_idx is None:
        g_idx = torch.randperm(k, device=device) // group_size
    w = nybble.Weight.from_codes(codes, scales, zeros, bits, group_size, g_idx)
    return w, (codes.double() - zeros[:, g_idx]) * scales[:, g_idx].double()


@given(
    m=st.integers(1, 16) | st.integers(17, 150),
    n=st.integers(1, 100),
    k=st.integers(1, 700),
    group_size=st.sampled_from([32, 64, 128]),
    bits=st.sampled_from([4, 8]),
    uneven=st.booleans(),
)
def test_act_order(device, m, n, k, group_size, bits, uneven):
    g_idx = (torch.rand(k, device=device) ** 2 * k / group_size).long() if uneven else None
    w, values = act_order_weight(n, k, device, group_size, bits, g_idx)
    assert torch.equal(exact(w), values)
    assert torch.equal(exact(nybble.Weight.from_codes(*w.unpack())), values)
    x = poisoned(m, k + 3, like=w)[:, :k].normal_()
    assert_within_a_rounding(nybble.linear(x, w, out=poisoned(m, n, like=w)), x, values)


def test_act_order_costs_little_memory():
    plain, _ = random_weight(512, 1024, torch.float16, "cpu")
    in_order, _ = act_order_weight(512, 1024, "cpu", g_idx=torch.arange(1024) // 128)
    assert in_order.nbytes == plain.nbytes
    assert act_order_weight(512, 1024, "cpu")[0].nbytes < 1.02 * plain.nbytes


def test_act_order_with_more_tokens_than_the_workspace_holds(gpu):
    w, values = act_order_weight(64, 8192, gpu)
    x = poisoned(4500, 8192, like=w).normal_()
    assert_within_a_rounding(nybble.linear(x, w, out=poisoned(4500, 64, like=w)), x, values)


@given(
    n=st.integers(5, 80),
    k=st.integers(5, 600) | st.integers(1, 20).map(lambda k: 32 * k),
    kind=st.sampled_from([32, 128, None, "act order"]),
    world=st.integers(1, 5),
    dim=st.sampled_from([0, 1]),
)
def test_shards_are_the_parts_of_tensor_split(device, n, k, kind, world, dim):
    if kind == "act order":
        w, values = act_order_weight(n, k, device)
    else:
        w, values = random_weight(n, k, torch.float16, device, group_size=kind)
    for rank, part in enumerate(values.tensor_split(world, dim)):
        shard = w.shard(rank, world, dim)
        assert torch.equal(exact(shard), part)
        x = poisoned(2, part.shape[1], like=w).normal_()
        assert_within_a_rounding(nybble.linear(x, shard), x, part)


def test_a_cut_inside_a_group_needs_no_reordering():
    w, values = random_weight(16, 29568, torch.bfloat16, "cpu")
    shard = w.shard(1, 2, dim=1)
    assert (shard.group_size, shard.unpack().g_idx) == (64, None)
    assert torch.equal(exact(shard), values[:, 14784:])


def test_a_paired_weight_keeps_its_halves(device):
    w, values = act_order_weight(44, 200, device)
    paired = w.paired()
    assert torch.equal(exact(paired), values)
    assert torch.equal(exact(paired.shard(1, 2, 0)), torch.cat([values[11:22], values[33:]]))
    for same in (pickle.loads(pickle.dumps(paired)), paired.shard(0, 1, 1)):
        assert repr(same) == repr(paired)
        assert torch.equal(exact(same), values)


def test_join(device):
    parts = [random_weight(n, 200, torch.float16, device, symmetric=n == 7) for n in (40, 7, 9)]
    joined = nybble.Weight.join([w for w, _ in parts])
    assert torch.equal(exact(joined), torch.cat([values for _, values in parts]))


def test_join_needs_one_format_and_order():
    w, values = act_order_weight(8, 256, "cpu")
    assert torch.equal(exact(nybble.Weight.join([w, w])), values.repeat(2, 1))
    with pytest.raises(ValueError, match=r"weights\[1\] has another g_idx"):
        nybble.Weight.join([w, act_order_weight(8, 256, "cpu")[0]])
    with pytest.raises(ValueError, match=r"weights\[1\] is Weight\(shape=\[8, 128\]"):
        nybble.Weight.join([w, random_weight(8, 128, torch.float16, "cpu")[0]])


@pytest.mark.parametrize(
    ("g_idx", "message"),
    [
        ([0] * 255, "g_idx has 255 entries, but must have 256"),
        ([0] * 255 + [2], r"g_idx\[255\] is 2, but must be from 0 to 1"),
        ([-1] * 256, r"g_idx\[0\] is -1"),
        ([2**32] * 256, r"g_idx\[0\] is 4294967296"),
        ([0.0] * 256, "dtype of g_idx is torch.float32"),
    ],
)
def test_bad_g_idx(g_idx, message):
    codes = random_weight(8, 256, torch.float16, "cpu")[0].unpack()
    with pytest.raises(BAD_ARGUMENT, match=message):
        nybble.Weight.from_codes(*codes._replace(g_idx=torch.tensor(g_idx)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((2, 2, 0), "rank is 2"), ((0, 9, 0), "world is 9, .* 1 to 8"), ((0, 2, 2), "dim is 2")],
)
def test_bad_shards(arguments, message):
    with pytest.raises(ValueError, match=message):
        random_weight(8, 64, torch.float16, "cpu")[0].shard(*arguments)
