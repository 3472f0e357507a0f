from random import Random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

import nybble
from attention_cases import E4M3, LAYOUTS, LOG2_E, Batch, filled, integers

TYPES = [
    (torch.bfloat16, torch.bfloat16),
    (torch.float16, torch.float16),
    (torch.bfloat16, E4M3),
    (torch.float16, E4M3),
    (E4M3, E4M3),
]


def check(batch, out_dtype=torch.float32, max_q_len=None, **options):
    arguments = batch.arguments() | options | {"max_q_len": max_q_len, "return_lse": True}
    answer = batch.answer(**options)

    def assert_close(found, expected, rows=...):
        bound = 2e-4 + 1e-5 * expected.abs() + LOG2_E * answer.blur
        found = found.view_as(expected)
        assert ((found == expected) | ((found - expected).abs() <= bound.nan_to_num(posinf=0)))[
            rows
        ].all()

    # Prefill takes another path if it need not find the top score.
    for return_stats in (False, True):
        out = batch.poisoned(arguments["q"], out_dtype)
        _, lse, *stats = nybble.attention(**arguments, out=out, return_stats=return_stats)
        batch.assert_right(out, answer)
        assert_close(lse, answer.lse)
    top, ratio = stats[0].view(*answer.lse.shape, 2).unbind(-1)
    assert_close(top, answer.top, answer.top.isfinite())
    assert_close(top * LOG2_E + ratio.log2(), answer.lse)
    return out


@st.composite
def lengths(draw):
    count = draw(st.integers(1, 5))
    q_len = draw(st.sampled_from([st.just(1), st.just(4), st.integers(0, 6), st.integers(0, 150)]))
    kv_len = st.integers(0, 20) | st.integers(0, 700)
    return [draw(q_len) for _ in range(count)], [draw(kv_len) for _ in range(count)]


@settings(max_examples=300)
@given(
    lens=lengths(),
    kv_heads=st.sampled_from([1, 2, 3, 8]),
    group=st.sampled_from([1, 2, 4, 6, 7, 16]),
    d=st.sampled_from([64, 128, 256]) | st.integers(1, 32).map(lambda n: 8 * n),
    narrower=st.sampled_from([0, 0, 0, 8, 64]),
    shares_v=st.sampled_from([False, False, True]),
    types=st.sampled_from(TYPES),
    out_dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    layout=st.sampled_from(LAYOUTS),
    page=st.sampled_from([1, 2, 8, 16, 32, 64, 128, 256]),
    causal=st.booleans(),
    window=st.none() | st.integers(1, 300),
    chunk=st.sampled_from([None, None, 1, 32, 256]),
    softcap=st.sampled_from([None, None, 2.0]),
    scale=st.sampled_from([None, None, 0.3, -0.1, 0.0]),
    has_sinks=st.booleans(),
    max_q_len=st.sampled_from([None, 1, 200]),
)
def test_any_batch(
    device,
    lens,
    kv_heads,
    group,
    d,
    narrower,
    shares_v,
    types,
    out_dtype,
    layout,
    page,
    causal,
    window,
    chunk,
    softcap,
    scale,
    has_sinks,
    max_q_len,
):
    heads = kv_heads * group
    batch = Batch(
        device, *lens, heads, kv_heads, d, max(d - narrower, 8), *types, layout, page, shares_v
    )
    sinks = torch.randn(heads, device=device) * 3 if has_sinks else None
    masks = {"causal": causal, "window": window, "chunk": chunk}
    check(batch, out_dtype, max_q_len, softcap=softcap, scale=scale, sinks=sinks, **masks)


@given(
    q_lens=st.lists(st.integers(1, 70), min_size=1, max_size=4),
    prefix=st.integers(0, 400),
    group=st.sampled_from([1, 4]),
    types=st.sampled_from(TYPES),
    shift=st.none() | st.integers(0, 40),
)
def test_tree_masks(device, q_lens, prefix, group, types, shift):
    kv_lens = [prefix + n for n in q_lens]
    batch = Batch(device, q_lens, kv_lens, 2 * group, 2, 64, None, *types)
    shape = (len(q_lens), max(q_lens), -(-max(q_lens) // 32))
    tree = torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=device)
    offsets = None if shift is None else integers([max(prefix - shift, 0)] * len(q_lens), device)
    check(batch, tree_mask=tree, tree_offsets=offsets)


@pytest.mark.parametrize("types", TYPES, ids=str)
@pytest.mark.parametrize(
    ("heads", "q_lens", "layout", "page", "shares_v"),
    [
        (16, [1, 1, 1], "NHD", 64, True),
        (128, [1, 1, 1], "NHD", 32, True),
        (128, [2, 2, 2], "HND", 64, True),
        (40, [2, 0, 3], "NHD", 1, True),
        (64, [1, 1, 1], "contiguous", None, True),
        (16, [2, 2, 2], "two tables", 16, False),
    ],
)
def test_mla(device, types, heads, q_lens, layout, page, shares_v):
    batch = Batch(device, q_lens, [900, 0, 130], heads, 1, 576, 512, *types, layout, page, shares_v)
    check(batch, causal=True, scale=0.05)


@pytest.mark.parametrize("types", TYPES[::2], ids=str)
@pytest.mark.parametrize("kv_lens", [[40000], [3000] * 30, [150] * 200])
def test_mla_on_many_keys(gpu, types, kv_lens):
    batch = Batch(gpu, [1] * len(kv_lens), kv_lens, 128, 1, 576, 512, *types, "NHD", 64, True)
    check(batch, torch.bfloat16, scale=0.05)


@given(
    lens=st.sampled_from(
        [
            ([96], [5000]),
            ([300], [2100]),
            ([70, 1, 0, 90], [3000, 900, 0, 90]),
            ([200] * 2, [1300, 0]),
        ]
    ),
    heads=st.sampled_from([(1, 1), (7, 1), (8, 2)]),
    sizes=st.sampled_from([(64, 64), (96, 72), (128, 128), (192, 128), (256, 256)]),
    types=st.sampled_from(TYPES),
    layout=st.sampled_from(LAYOUTS),
    causal=st.booleans(),
    window=st.sampled_from([None, None, 1000]),
    has_sinks=st.booleans(),
)
def test_a_few_queries_after_many_keys(
    gpu, lens, heads, sizes, types, layout, causal, window, has_sinks
):
    """Blocks of the prefill kernel then share each unit's keys."""
    sinks = torch.randn(heads[0], device=gpu) * 3 if has_sinks else None
    check(
        Batch(gpu, *lens, *heads, *sizes, *types, layout), causal=causal, window=window, sinks=sinks
    )


@settings(max_examples=25)
@given(
    seed=st.integers(0, 2**31),
    count=st.sampled_from([3, 32, 70]),
    prefix=st.sampled_from([1, 300, 2500]),
    heads=st.sampled_from([(2, 2), (7, 1), (32, 8)]),
    layout=st.sampled_from(["packed", "NHD"]),
    causal=st.booleans(),
)
def test_many_prompts_of_unequal_length(gpu, seed, count, prefix, heads, layout, causal):
    """The prefill kernel sorts the units of 32 sequences at a time."""
    random = Random(seed)
    q_lens = [random.choice([0, 1, random.randrange(600)]) for _ in range(count)]
    kv_lens = [n + random.randrange(prefix) for n in q_lens]
    check(Batch(gpu, q_lens, kv_lens, *heads, 128, layout=layout), causal=causal)


@pytest.mark.parametrize(("heads", "kv_heads"), [(24, 4), (48, 8), (28, 4), (56, 8), (64, 4)])
@pytest.mark.parametrize("q_len", [1, 33])
def test_head_counts(device, heads, kv_heads, q_len):
    check(Batch(device, [q_len], [512], heads, kv_heads, 128), causal=True)


@pytest.mark.parametrize("d", [72, 96])
def test_head_sizes_off_the_tile(device, d):
    check(
        Batch(device, [128], [256], 8, 8, d, dtype=torch.float16, layout="contiguous"), causal=True
    )


def test_unused_slots_change_no_bit(device):
    batch = Batch(device, [1] * 4, [32, 64, 96, 48], 8, 8, layout="contiguous")
    arguments = batch.arguments()
    zeroed = arguments | {name: arguments[name].nan_to_num(0) for name in "kv"}
    assert torch.equal(nybble.attention(**arguments), nybble.attention(**zeroed))


def test_pages_before_a_window_are_not_read(device):
    batch = Batch(device, [2], [1000], page=16)
    arguments = batch.arguments()
    for name in "kv":
        arguments[name][arguments["page_table"][0, 56], :3] = torch.nan  # Keys 896 to 898.
    arguments["page_table"][0, :56] = -1
    out = nybble.attention(**arguments, causal=True, window=100)
    batch.assert_right(out, batch.answer(causal=True, window=100))


@pytest.mark.parametrize("types", TYPES[::2], ids=str)
@pytest.mark.parametrize(
    ("q_lens", "kv_lens", "kv_heads"),
    [
        ([1], [20000], 8),
        ([1], [30000], 1),
        ([4] * 9, [3000] * 9, 8),
        ([1] * 64, [512] * 30 + [30000] + [512] * 33, 8),
        ([1] * 300, [7 * n % 450 for n in range(300)], 4),
        ([1, 700, 1, 3, 1500], [5000, 700, 77, 900, 2000], 8),
    ],
)
def test_model_sizes(gpu, types, q_lens, kv_lens, kv_heads):
    check(Batch(gpu, q_lens, kv_lens, 32, kv_heads, 128, None, *types, page=64), causal=True)


@pytest.mark.parametrize(("q_len", "kv_len"), [(1, 4096), (300, 300)])
def test_error_is_at_most_twice_torchs(device, dtype, q_len, kv_len):
    batch = Batch(device, [q_len], [kv_len], 8, 8, 128, dtype=dtype)
    exact = batch.answer(causal=True).out
    q, k, v = (x[0].transpose(0, 1)[None] for x in (batch.qs, batch.ks, batch.vs))
    theirs = scaled_dot_product_attention(q, k, v, is_causal=q_len > 1)[0].transpose(0, 1) - exact
    ours = nybble.attention(**batch.arguments(), causal=True)[0] - exact
    assert ours.norm() <= 2 * theirs.norm()
    assert ours.abs().max() <= 2 * theirs.abs().max()


@pytest.mark.parametrize("size", [1e-20, 1.0, 1e20])
@pytest.mark.parametrize("q_len", [1, 200])
def test_bf16_queries_keep_their_bits_and_range_on_an_fp8_cache(device, size, q_len):
    batch = Batch(device, [q_len], [2000], d=128, kv_dtype=E4M3)
    batch.qs[0] *= size
    out = check(batch, torch.bfloat16, scale=0.1 / size)
    exact = batch.answer(scale=0.1 / size).out
    assert (out[0] - exact).norm() < 0.005 * exact.norm()


@pytest.mark.parametrize("types", TYPES[:3], ids=str)
@pytest.mark.parametrize("jump", [-300, -12, 4, 12, 300])
@pytest.mark.parametrize("d", [64, 256])
def test_scores_that_jump_between_tiles(device, types, jump, d):
    batch = Batch(device, [100], [1000], 2, 1, d, None, *types)
    batch.qs[0][..., 0] = torch.rand(100, 2) * d**0.5
    k = batch.ks[0].float()
    k[:, 0, 0] = 0
    k[300:500, 0, 0] = jump / 2
    k[7, 0, 0] = jump
    batch.ks[0] = k.to(types[1])
    check(batch, causal=True)


@pytest.mark.parametrize("types", TYPES[:3], ids=str)
@pytest.mark.parametrize("jump", [-300, 12, 300])
@pytest.mark.parametrize("heads", [16, 64])
def test_mla_scores_that_jump_between_tiles(gpu, types, jump, heads):
    """Each sequence jumps in another tile."""
    kv_lens = [65 + 7 * i % 400 for i in range(140)]
    batch = Batch(
        gpu, [2 - (heads == 16)] * 140, kv_lens, heads, 1, 576, 512, *types, "NHD", 64, True
    )
    for index, (q, k) in enumerate(zip(batch.qs, batch.ks, strict=True)):
        q[..., -1] = 24 * torch.rand(heads)
        k[:, 0, -1] = (jump * (torch.arange(len(k)) >= 64 * (index % 5))).to(k)
    check(batch, causal=True)


@pytest.mark.parametrize(("d", "error"), [(64, 0.005), (128, 0.03), (256, 0.005)])
def test_error_of_fp8_prefill(device, d, error):
    batch = Batch(device, [600], [1000], 4, 2, d, dtype=E4M3)
    exact = batch.answer(causal=True).out
    assert (check(batch, causal=True)[0] - exact).norm() < error * exact.norm()


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("kv_len", [2048, 2049, 6500])
def test_fp8_prefill_over_several_runs_of_keys(gpu, count, kv_len):
    batch = Batch(gpu, [288] * count, [kv_len] * count, 32, 8, 128, dtype=E4M3, page=64)
    exact = batch.answer(causal=True).out
    assert (check(batch, causal=True).view_as(exact) - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize("needle", [0, 77777, 131071])
def test_fp8_prefill_keeps_many_small_weights_beside_a_large_one(gpu, needle):
    """The other keys have 2^-19 of its weight each, and so a fifth of all."""
    batch = Batch(gpu, [3000], [131072], 2, 1, 128, dtype=E4M3, page=256)
    k, v = torch.zeros(2, 131072, 1, 128, device=gpu)
    k[needle], v[..., 1:], v[needle] = 1, 1, 0
    v[needle, :, 0] = 1
    batch.qs[0], batch.ks[0], batch.vs[0] = (
        x.to(E4M3) for x in (torch.ones(3000, 2, 128, device=gpu), k, v)
    )
    out = nybble.attention(**batch.arguments(), scale=19 / LOG2_E / 128, out_dtype=torch.float32)
    assert (out[..., 0] - 0.8).abs().max() < 0.008
    assert (out[..., 1:] - 0.2).abs().max() < 0.006


@settings(max_examples=40)
@given(
    kv_lens=st.lists(st.integers(0, 500), min_size=24, max_size=24),
    q_len=st.integers(33, 48),
    d=st.sampled_from([40, 64, 96, 128]),
    types=st.sampled_from(TYPES),
    out_dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    layout=st.sampled_from(LAYOUTS),
    page=st.sampled_from([2, 16, 128]),
    causal=st.booleans(),
    window=st.none() | st.integers(1, 300),
    softcap=st.sampled_from([None, None, 2.0]),
)
def test_batches_that_take_three_warpgroups(
    gpu, kv_lens, q_len, d, types, out_dtype, layout, page, causal, window, softcap
):
    batch = Batch(gpu, [q_len] * 24, kv_lens, 32, 8, d, None, *types, layout, page)
    check(batch, out_dtype, q_len, causal=causal, window=window, softcap=softcap)


@pytest.mark.parametrize(("d", "error"), [(64, 0.005), (128, 0.03)])
@pytest.mark.parametrize("q_len", [1, 40, 3000])
def test_one_key_among_131072_is_found(device, q_len, d, error):
    if q_len > 40 and device.type == "cpu":
        pytest.skip("only a GPU has a kernel for so many queries")
    batch = Batch(device, [q_len], [131072], 2, 1, d, dtype=E4M3, page=256)
    batch.qs[0][:] = batch.qs[0][:1, :1].clone()
    batch.ks[0][77777] = (batch.qs[0][0, 0].float() * 1.5).to(E4M3)
    out = nybble.attention(**batch.arguments(), out_dtype=torch.float32)[0]
    batch.qs[0], batch.q_lens = batch.qs[0][:40], [min(q_len, 40)]
    exact = batch.answer().out[0]
    assert ((out - exact).norm(dim=-1) < error * exact.norm(dim=-1)).all()
    check(batch)


@pytest.mark.parametrize("on_device", [False, True])
def test_scales(device, on_device):
    batch = Batch(device, [3], [400], dtype=E4M3)
    scales = {"scale": 0.2, "q_scale": 0.5, "k_scale": 1.5, "v_scale": -3.0, "out_scale": 2.0}
    if on_device:
        scales = {name: torch.tensor(value, device=device) for name, value in scales.items()}
    out = nybble.attention(**batch.arguments(), **scales, out_dtype=torch.float32)
    batch.assert_right(out / -1.5, batch.answer(scale=0.15))


@pytest.mark.parametrize("kv_len", [50, 3000])
def test_fp8_output_saturates(device, kv_len):
    batch = Batch(device, [5], [kv_len], dtype=E4M3)
    exact = batch.answer().out
    step = float(exact.abs().max()) / 900
    out = nybble.attention(**batch.arguments(), out_scale=step)
    assert out.dtype == E4M3
    expected = (exact / step).clamp(-448, 448)
    torch.testing.assert_close(out[0].double(), expected, rtol=2**-4, atol=1)


@pytest.mark.parametrize(("q_lens", "kv_len"), [([1, 1], 4000), ([70, 90], 200)])
@pytest.mark.parametrize("first_row", [0, 100])
def test_nvfp4_output(device, q_lens, kv_len, first_row):
    batch = Batch(device, q_lens, [kv_len] * 2, 6, 2, 80, kv_dtype=E4M3)
    tokens, blocks, global_scale = sum(q_lens), 30, 300.0
    buffer = torch.full((384, 32), 0xFF, dtype=torch.uint8, device=device)
    codes, scales = nybble.attention(
        **batch.arguments(),
        out_dtype="nvfp4",
        global_scale=global_scale,
        block_scales=buffer,
        block_scales_row=first_row,
    )
    assert scales is buffer
    assert (buffer != 0xFF).sum() == tokens * blocks

    r, c = torch.arange(first_row, first_row + tokens)[:, None], torch.arange(blocks)
    at = r // 128 * 128 * 32 + c // 4 * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
    steps = buffer.flatten()[at].view(E4M3).double()[..., None] / global_scale
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=device)
    nibbles = torch.stack([codes & 15, codes >> 4], -1).view(tokens, blocks, 16).long()
    exact = batch.answer().out.view(tokens, blocks, 16)
    torch.testing.assert_close(steps, exact.abs().amax(-1, True) / 6, rtol=0.07, atol=0)
    nearest = ((exact / steps).abs()[..., None] - sizes).abs().amin(-1)
    error = (torch.cat([sizes, -sizes])[nibbles] - exact / steps).abs()
    assert (error <= nearest + 0.02).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cache_split_in_parts_merges_to_the_whole(device, dtype):
    batch = Batch(device, [3, 3], [500, 500], layout="contiguous")
    q, k, v, _ = batch.arguments().values()
    sinks = torch.randn(8, device=device)
    parts = [
        nybble.attention(
            q,
            k[:, a:b],
            v[:, a:b],
            out_dtype=dtype,
            sinks=sinks if a == 0 else None,
            return_lse=True,
        )
        for a, b in [(0, 100), (100, 100), (100, 500)]
    ]
    out, lse = nybble.merge_attention(*zip(*parts, strict=True))
    answer = batch.answer(sinks=sinks)
    assert out.dtype == dtype
    assert (out.flatten(0, 1) - answer.out).norm() < 0.005 * answer.out.norm()
    torch.testing.assert_close(lse.flatten(0, 1).double(), answer.lse, rtol=0, atol=1e-4)
    nothing, lse = nybble.merge_attention(parts[1][0][None], parts[1][1][None])
    assert (nothing == 0).all()
    assert (lse == -torch.inf).all()


def test_prefill_then_decode_is_one_longer_prefill(device):
    batch = Batch(device, [300], [300], d=128, layout="contiguous")
    q, k, v, _ = batch.arguments().values()
    steps = [(0, 200), (200, 298), (298, 299), (299, 300)]
    outs = [nybble.attention(q[:, a:b], k[:, :b], v[:, :b], causal=True) for a, b in steps]
    batch.assert_right(torch.cat(outs, 1), batch.answer(causal=True))


def test_views_that_kernels_cannot_read_are_copied(device):
    batch = Batch(device, [2], [90], layout="contiguous")
    arguments = batch.arguments()
    arguments["q"] = arguments["q"].repeat_interleave(2, -1)[..., ::2]
    arguments["k"] = torch.nn.functional.pad(arguments["k"], (3, 0))[..., 3:]
    batch.assert_right(nybble.attention(**arguments), batch.answer())


def test_no_queries(device):
    k = torch.zeros(2, 9, 2, 64, dtype=torch.float16, device=device)
    assert nybble.attention(k[:, :0], k, k).shape == (2, 0, 2, 64)
    assert nybble.attention(k[:0], k[:0], k[:0]).shape == (0, 9, 2, 64)


def test_one_graph_serves_a_growing_cache(gpu):
    """Each step's kernels start while the ones that write its length, page and key still run."""
    batch = Batch(gpu, [1], [3000], 32, 8, 128)
    whole = batch.arguments()
    growing = whole | {name: filled(whole[name].shape, torch.bfloat16, gpu) for name in "kv"}
    growing["kv_lens"] = torch.zeros_like(whole["kv_lens"])
    length = whole["kv_lens"].clone()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for name in ("k", "v", "kv_lens"):
            growing[name].copy_(length if name == "kv_lens" else whole[name])
        out = nybble.attention(**growing)
        out = nybble.attention(**growing | {"q": out})
    for n in (0, 1, 64, 65, 1000, 3000):
        length.fill_(n)
        graph.replay()
        direct = whole | {"kv_lens": length}
        first = nybble.attention(**direct)
        torch.cuda.synchronize()
        assert torch.equal(out, nybble.attention(**direct | {"q": first}))


@pytest.mark.parametrize(("q_len", "d", "dv"), [(1, 128, 128), (1, 576, 512), (200, 128, 128)])
@pytest.mark.parametrize("count", [2, 70])
def test_lengths_and_pages_may_come_from_a_kernel_that_still_runs(gpu, count, q_len, d, dv):
    """`linear` lets the next kernel start at once. In float32 it copies small integers' bits."""
    batch = Batch(gpu, [q_len] * count, [1000] * count, 16, 1, d, dv, page=64, shares_v=True)
    arguments = batch.arguments()
    table, size = arguments["page_table"], 17 * count
    last_lens = [(0, 0), (1000, 3), (70, 1000), (70, 1000), (1000, 70), (999, 0), (1000, 1000)]
    sources = torch.zeros(len(last_lens), 1, 2**14, dtype=torch.int32, device=gpu)
    for index, (source, lens) in enumerate(zip(sources, last_lens, strict=True)):
        lens = integers([500] * (count - 2) + list(lens), gpu)
        source[0, :size] = torch.cat([table.roll(index, 0).flatten(), lens])
    eye, live = torch.eye(size, 2**14, device=gpu), torch.zeros_like(sources[0, :, :size])

    def attend(state):
        pages, lens = state[0, :size].split([16 * count, count])
        return nybble.attention(**arguments | {"page_table": pages.view(-1, 16), "kv_lens": lens})

    graph, outs = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for source in sources:
            nybble.linear(source.view(torch.float32), eye, out=live.view(torch.float32), max_sms=4)
            outs.append(attend(live))
    graph.replay()
    assert all(torch.equal(out, attend(source)) for out, source in zip(outs, sources, strict=True))


@pytest.mark.parametrize("types", TYPES[::2], ids=str)
def test_lengths_around_every_tile(device, types):
    lens = [0, 1, *(size + step for size in (16, 32, 64, 128, 256) for step in (-1, 0, 1))]
    check(Batch(device, lens, lens, 2, 2, 128, None, *types, layout="packed"), causal=True)
    check(Batch(device, [1] * len(lens), lens, 8, 2, 128, None, *types))


def test_a_prompt_of_131072_tokens(gpu):
    batch = Batch(gpu, [131072], [131072], 2, 1, 64, layout="packed")
    out = nybble.attention(**batch.arguments(), causal=True)
    batch.qs[0] = batch.qs[0][-50:]
    batch.assert_right(out[-50:], batch.answer(causal=True))


def test_same_bits_every_time(device):
    arguments = Batch(device, [1, 2, 90], [5000, 700, 300], d=128).arguments()
    first = nybble.attention(**arguments, causal=True)
    assert all(torch.equal(nybble.attention(**arguments, causal=True), first) for _ in range(10))
