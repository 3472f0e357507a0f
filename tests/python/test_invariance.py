"""With `batch_invariant`, a row's bits do not depend on the rest of the batch."""

import pytest
import torch

import nybble
from attention_cases import E4M3, Batch
from byte_cases import FORMS, byte_weight
from reference import assert_within_a_rounding, random_weight


@pytest.mark.parametrize("form", ["w4a16", "groups of 32", "w8a16", "dense", "fp32", *FORMS])
def test_linear(device, dtype, form):
    n, k, most = (1536, 4096, 2100) if device.type == "cuda" else (40, 600, 70)
    if form in FORMS:
        w, values = byte_weight(form, n, k, device, dtype)
    elif form in ("dense", "fp32"):
        w = torch.randn(n, k, dtype=dtype if form == "dense" else torch.float32, device=device) / 64
        values = w.double()
    else:
        bits, group = {"w4a16": (4, 128), "groups of 32": (4, 32), "w8a16": (8, None)}[form]
        w, values = random_weight(n, k, dtype, device, bits, group)
    x = torch.randn(most, k, dtype=w.dtype, device=device)
    if form not in FORMS:
        assert_within_a_rounding(nybble.linear(x[:3], w, batch_invariant=True), x[:3], values)
    for steps in ({}, {"bias": x[0, :n], "activation": "gelu", "norm": x[1]}):
        whole = nybble.linear(x, w, batch_invariant=True, **steps)
        for m in (1, 2, 9, 17, 33, 65, 129, 300, 1000):
            part = nybble.linear(x[5 : 5 + m], w, batch_invariant=True, **steps)
            assert torch.equal(part, whole[5 : 5 + m]), f"{m} tokens, {list(steps)}"


@pytest.mark.parametrize(
    "types", [(torch.half,) * 2, (torch.bfloat16, E4M3), (E4M3, E4M3)], ids=str
)
@pytest.mark.parametrize(("d", "dv"), [(64, 64), (128, 128), (576, 512)])
def test_attention(device, types, d, dv):
    q_lens, kv_lens = [1, 3, 1, 150, 20], [900, 70, 1, 400, 20]
    batch = Batch(device, q_lens, kv_lens, 8, 2, d, dv, *types)
    options = {"causal": True, "batch_invariant": True, "out_dtype": torch.float32}
    whole = nybble.attention(**batch.arguments(), **options)
    batch.assert_right(whole, batch.answer(causal=True))
    for q, k, v, expected in zip(batch.qs, batch.ks, batch.vs, whole.split(q_lens), strict=True):
        assert torch.equal(nybble.attention(q[None], k[None], v[None], **options)[0], expected)
