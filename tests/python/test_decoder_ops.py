import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nybble
from decoder_cases import allowed_winners, assert_rounded, normed, turned
from reference import BAD_ARGUMENT

E4M3 = torch.float8_e4m3fn
HALVES = st.sampled_from([torch.float16, torch.bfloat16])
FLOATS = st.sampled_from([torch.float16, torch.bfloat16, torch.float32])


@given(
    m=st.sampled_from([0, 1, 3, 16, 17, 200]),
    k=st.sampled_from([1, 7, 8, 24, 96, 576, 1001, 4096, 5120, 18432]),
    gap=st.sampled_from([0, 3, 8]),
    kind=FLOATS,
)
def test_rms_norm(device, m, k, gap, kind):
    x = (100 * torch.randn(m, k + gap, device=device)).to(kind)[:, gap:]
    weight = torch.randn(k, device=device).to(kind)
    assert_rounded(nybble.rms_norm(x, weight, 1e-5), normed(x, weight, 1e-5))
    residual = torch.randn(m, k + gap, device=device).to(kind)[:, :k]
    exact = normed(x, weight, 1e-5)
    assert_rounded(nybble.rms_norm(x, weight, 1e-5, residual), exact + residual, exact.abs() + 1)


def test_rms_norm_of_extreme_rows(device):
    x = torch.tensor([0, 60000, 1e-6], dtype=torch.half, device=device)[:, None].repeat(1, 64)
    weight = torch.ones_like(x[0])
    assert_rounded(nybble.rms_norm(x[None], weight)[0], normed(x, weight, 1e-6))


@given(
    tokens=st.sampled_from([0, 1, 5, 70]),
    heads=st.sampled_from([(1, 1), (7, 1), (8, 2)]),
    d=st.sampled_from([8, 24, 64, 96, 128, 256]),
    page=st.sampled_from([1, 16, 48]),
    kind=HALVES,
    narrow=st.booleans(),
    norms=st.booleans(),
    turns=st.booleans(),
)
def test_append_kv(device, tokens, heads, d, page, kind, narrow, norms, turns):
    sizes = [heads[0], heads[1], heads[1]]
    packed = torch.randn(tokens, sum(sizes), d, device=device).to(kind)
    q, k, v = packed.split(sizes, 1)
    exact = [part.double() for part in (q, k, v)]
    options = {"k_scale": 0.25, "v_scale": 0.5} if narrow else {}
    if norms:
        options |= {name: torch.randn(d, device=device).to(kind) for name in ("q_norm", "k_norm")}
        exact[:2] = normed(q, options["q_norm"], 1e-6), normed(k, options["k_norm"], 1e-6)
    if turns:
        angles = 7 * torch.rand(tokens, d // 2, device=device)
        options["rotations"] = torch.cat([angles.cos(), angles.sin()], 1)
        exact[:2] = (turned(part, options["rotations"]) for part in exact[:2])
    pages = 80 // page + 1
    caches = torch.full((2, pages, page, heads[1], d), torch.nan, device=device)
    caches = caches.to(E4M3 if narrow else kind)
    slots = torch.randperm(pages * page, device=device)[:tokens].int()
    slots[1:2], slots[3:4] = -1, pages * page
    stored, before = (slots >= 0) & (slots < pages * page), packed.clone()

    nybble.append_kv(k, v, *caches, slots, q=q, **options)

    assert_rounded(q, exact[0], size=1)
    assert torch.equal(packed[:, sizes[0] :], before[:, sizes[0] :])
    for cache, values, name in zip(caches, exact[1:], ("k_scale", "v_scale"), strict=True):
        rows = cache.float().flatten(0, 1)
        written = rows[slots[stored].long()].to(cache.dtype)
        assert_rounded(written, values[stored] / options.get(name, 1), size=1)
        assert (~rows.isnan()).sum() == written.numel()


def test_an_fp8_cache_saturates(device):
    k = torch.full((1, 1, 8), -1000.0, dtype=torch.half, device=device)
    caches = torch.zeros(2, 1, 1, 1, 8, device=device).to(E4M3)
    nybble.append_kv(k, -k, *caches, torch.zeros(1, dtype=torch.int32, device=device))
    assert caches.float().flatten().tolist() == [-448] * 8 + [448] * 8


def test_append_kv_past_32_bit_offsets(gpu):
    cache = torch.empty(2**17 + 8, 16, 8, 256, dtype=E4M3, device=gpu)
    k = torch.randn(1, 8, 128, dtype=torch.half, device=gpu)
    slots = torch.tensor([16 * len(cache) - 1], dtype=torch.int32, device=gpu)
    nybble.append_kv(k, -k, cache[..., :128], cache[..., 128:], slots)
    assert torch.equal(cache[-1, -1].half(), torch.cat([k, -k], -1)[0].to(E4M3).half())


@settings(max_examples=160)
@given(
    lengths=st.lists(
        st.sampled_from([1, 2, 16, 17, 64, 65, 192, 193, 700, 1500]), min_size=1, max_size=5
    ),
    heads=st.sampled_from([(4, 4), (32, 8), (7, 1), (8, 1), (32, 2), (20, 1)]),
    d=st.sampled_from([24, 64, 96, 128, 192, 256]),
    page=st.sampled_from([1, 16, 32, 128]),
    window=st.sampled_from([None, None, 1, 100]),
    kind=HALVES,
    norms=st.booleans(),
    settled=st.booleans(),
    narrow=st.booleans(),
)
def test_append_and_attend(device, lengths, heads, d, page, window, kind, norms, settled, narrow):
    batch, width = len(lengths), -(-max(lengths) // page)
    sizes = [heads[0], heads[1], heads[1]]
    packed = torch.randn(batch, sum(sizes), d, device=device).to(kind)
    table = torch.randperm(batch * width, device=device).int().view(batch, width)
    rows = (table[..., None] * page + torch.arange(page, device=device)).flatten(1)
    caches = torch.full(
        (2, batch * width * page, heads[1], d), torch.nan, dtype=kind, device=device
    )
    for own, length in zip(rows, lengths, strict=True):
        caches[:, own[: length - 1]] = torch.randn(2, length - 1, heads[1], d, device=device).to(
            kind
        )
    caches = caches.to(E4M3 if narrow else kind)
    kv_lens = torch.tensor(lengths, dtype=torch.int32, device=device)
    slots = rows[range(batch), kv_lens - 1].int()
    options = {"rotations": torch.rand(batch, d, device=device)}
    options |= {"k_scale": 0.5, "v_scale": 0.25} if narrow else {}
    if norms:
        options |= {name: torch.rand(d, device=device).to(kind) for name in ("q_norm", "k_norm")}
    apart, (q, k, v) = caches.clone(), packed.clone().split(sizes, 1)
    nybble.append_kv(k, v, *apart.unflatten(1, (-1, page)), slots, q=q, **options)

    operands = (*packed.split(sizes, 1), *caches.unflatten(1, (-1, page)), slots, kv_lens, table)
    result = nybble.append_and_attend(*operands, window=window, is_settled=settled, **options)

    torch.testing.assert_close(caches.float(), apart.float(), rtol=0, atol=0, equal_nan=True)
    for index, length in enumerate(lengths):
        seen = apart.float()[:, rows[index, :length][-(window or length) :]].double()
        seen[0] *= options.get("k_scale", 1)
        seen[1] *= options.get("v_scale", 1)
        keys, values = seen.repeat_interleave(heads[0] // heads[1], 2)
        weights = (torch.einsum("hd,khd->hk", q[index].double(), keys) / d**0.5).softmax(1)
        exact, size = (torch.einsum("hk,khd->hd", weights, x) for x in (values, values.abs()))
        assert ((result[index] - exact).abs() <= torch.finfo(kind).eps * size + 1e-6).all()


@given(
    m=st.sampled_from([0, 1, 1, 2, 3, 7, 9, 40]),
    n=st.sampled_from([24, 1000, 4096]),
    k=st.sampled_from([8, 203, 576, 1024, 4096, 8192]),
    scheme=st.sampled_from(["w4a16", "w8a16", "w8a8", None]),
    kind=HALVES,
)
def test_linear_normalizes_its_input(device, m, n, k, scheme, kind):
    n = n if device.type == "cuda" else 24
    dense = (torch.randn(n, k, device=device) / k**0.5).to(kind)
    w = dense if scheme is None else nybble.quantize(dense, scheme)
    values = dense.double() if scheme is None else w.dequantize(torch.float32).double()
    x = torch.randn(m, k + 8, device=device) * 10.0 ** torch.arange(m, device=device)[:, None].fmod(
        4
    )
    x, norm = x.to(kind)[:, :k], torch.randn(k, device=device).to(kind)
    out = torch.full((m, n), torch.nan, dtype=kind, device=device)
    nybble.linear(x, w, out=out, norm=norm, epsilon=0.5)
    if scheme == "w8a8":  # Both steps are tested on their own.
        assert torch.equal(out, nybble.linear(nybble.rms_norm(x, norm, 0.5), w))
        return
    inputs, step = normed(x, norm, 0.5), torch.finfo(kind).eps
    error = out - inputs @ values.T
    assert (error.abs() <= 2 * step * inputs.abs() @ values.abs().T + 1e-6).all()
    assert error.norm() <= 2 * step * (inputs @ values.T).norm()


@given(
    vocabulary=st.sampled_from([2, 200, 1001, 9000, 32000, 50257, 151936]),
    kind=FLOATS,
    spread=st.sampled_from([0.01, 1, 8]),
    draws=st.sampled_from([True, True, False]),
    penalty=st.sampled_from([None, 1.0, 1.3]),
    temperature=st.sampled_from([0.1, 0.7, 1.0, 3.0]),
    top_k=st.sampled_from([0, 1, 2, 50, 1500, 5000]),
    top_p=st.sampled_from([1.0, 0.95, 0.5, 0.0]),
)
def test_sample(device, vocabulary, kind, spread, draws, penalty, temperature, top_k, top_p):
    logits = (spread * torch.randn(6, vocabulary) - 1).to(kind)
    noise = torch.empty(logits.shape).exponential_() if draws else None
    marks = torch.randint(4 if penalty else 1, logits.shape, dtype=torch.uint8)
    marks[:, 0] &= 1
    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    tokens = nybble.sample(
        logits.to(device),
        noise.to(device) if draws else None,
        marks=marks.to(device) if penalty else None,
        repetition_penalty=penalty or 1.0,
        out=torch.full((6,), -1, dtype=torch.int32, device=device),
        **settings,
    )
    allowed = allowed_winners(logits, noise, marks, penalty or 1.0, **settings)
    assert (tokens.cpu() == allowed).any(0).all()


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("top_k", [0, 9000])
@pytest.mark.parametrize("top_p", [0.0, 0.3, 0.9])
def test_sample_with_noise_that_favours_the_lowest_logit(device, kind, top_k, top_p):
    """Then the last token that is kept wins, after every one that is not."""
    logits = torch.randn(3, 32000).to(kind)
    noise = (2 * logits.float()).exp()
    tokens = nybble.sample(logits.to(device), noise.to(device), top_k=top_k, top_p=top_p)
    marks = torch.zeros_like(logits, dtype=torch.uint8)
    bounds = logits.gather(1, allowed_winners(logits, noise, marks, 1.0, 1.0, top_k, top_p).T)
    drawn = logits.gather(1, tokens.cpu().long()[:, None])[:, 0]
    assert ((drawn <= bounds[:, 0]) & (drawn >= bounds[:, 1])).all()


@pytest.mark.parametrize("batch", [40, 100, 300])
def test_sample_on_many_rows(gpu, batch):
    logits = 3 * torch.randn(batch, 40000, dtype=torch.bfloat16, device=gpu)
    noise = torch.empty(logits.shape, device=gpu).exponential_()
    marks, settings = torch.zeros_like(logits, dtype=torch.uint8), (0.8, 70, 0.9)
    tokens = nybble.sample(logits, noise, temperature=0.8, top_k=70, top_p=0.9)
    assert (tokens == allowed_winners(logits, noise, marks, 1.0, *settings)).any(0).all()


@pytest.mark.parametrize("draws", [False, True])
def test_sample_on_odd_logits(device, draws):
    inf, nan = torch.inf, torch.nan
    rows = [[-inf, -inf, -inf], [0, inf, inf], [inf, -nan, nan], [-inf, -inf, -5], [-0.0, 0, -1]]
    logits = torch.tensor(rows, device=device)
    noise = torch.ones_like(logits) if draws else None
    assert nybble.sample(logits, noise, top_k=2, top_p=0.9).tolist() == [0, 1, 1, 2, 0]


K = torch.zeros(2, 1, 8, dtype=torch.half)
CACHES = torch.zeros(2, 1, 4, 1, 8, dtype=torch.half)
SLOTS = torch.zeros(2, dtype=torch.int32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nybble.rms_norm(K, K[0, 0, :4]), r"weight has shape \[4\], but must have \[8\]"),
        (lambda: nybble.rms_norm(K, K[0, 0].float()), "weight has dtype float32"),
        (lambda: nybble.rms_norm(K, K[0, 0], residual=K[0]), r"residual has shape \[1, 8\]"),
        (lambda: nybble.rms_norm(K, K[0, 0], -1), "epsilon is -1"),
        (lambda: nybble.append_kv(K, K, *CACHES, SLOTS.long()), "slots has dtype Long"),
        (lambda: nybble.append_kv(K, K, *CACHES, SLOTS[:1]), r"slots has shape \[1\]"),
        (lambda: nybble.append_kv(K, K, CACHES[0], CACHES[0], SLOTS), "k_cache shares memory"),
        (lambda: nybble.append_kv(K, K, *CACHES, SLOTS, q=K), "q shares memory with k"),
        (lambda: nybble.append_kv(K, K, *CACHES, SLOTS, k_scale=0), "k_scale is 0"),
        (lambda: nybble.append_kv(K, K, *CACHES, SLOTS, q_norm=K[0, 0]), "but q is not"),
        (lambda: nybble.sample(K[0], temperature=0), "temperature is 0"),
        (lambda: nybble.sample(K[0], top_p=1.5), "top_p is 1.5"),
        (lambda: nybble.sample(K[0], top_k=-1), "top_k is -1"),
        (lambda: nybble.sample(K[0], repetition_penalty=2), "there are no marks"),
        (lambda: nybble.sample(K[0], K[0]), "noise has dtype float16"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(BAD_ARGUMENT, match=message):
        call()
