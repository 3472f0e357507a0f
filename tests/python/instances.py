"""Calls that together run every kernel of the GPU's back end, and check its results.

For a sanitizer, run this file with the names of some parts, or none for all.
"""

import re
import sys
from itertools import product

import torch

import nybble
from attention_cases import E4M3, LOG2_E, Batch
from byte_cases import FORMS, assert_requantized, assert_right, byte_weight, byte_x
from decoder_cases import allowed_winners, assert_rounded, normed
from reference import assert_within_a_rounding, poisoned, random_weight

HALVES = [torch.float16, torch.bfloat16]
FLOATS = [*HALVES, torch.float32]
TYPES = [(torch.float16,) * 2, (torch.bfloat16,) * 2, (torch.bfloat16, E4M3), (E4M3, E4M3)]


def plans_of_each_kind(m, w):
    """One plan for each kernel and size of patch."""
    plans = enumerate(nybble.linear_plans(m, w))
    return {re.sub(r" (?!tokens|rows)\w+=\d+", "", text): index for index, text in plans}.values()


def multiply(w, values):
    for m in (5, 16, 30, 100, 250):
        x = torch.randn(m, w.shape[1], dtype=w.dtype, device=w.device)
        for plan in plans_of_each_kind(m, w):
            y = nybble.linear(x, w, out=poisoned(m, len(values), like=w), plan=plan)
            assert_within_a_rounding(y, x, values)


def attend(batch):
    out = nybble.attention(**batch.arguments(), out_dtype=torch.float32)
    batch.assert_right(out, batch.answer())


def quantized(gpu):
    formats = [(128, True), (128, False), (64, False), (32, False)]
    for dtype, bits, (group_size, symmetric) in product(HALVES, [4, 8], formats):
        multiply(*random_weight(500, 1024, dtype, gpu, bits, group_size, symmetric))
    multiply(*random_weight(64, 203, torch.float16, gpu))


def dense(gpu):
    for dtype, k in product(FLOATS, [1024, 203]):
        w = torch.randn(500, k, dtype=dtype, device=gpu) / 32
        multiply(w, w.double())
        x = torch.randn(1024, k, dtype=dtype, device=gpu)
        for plan in plans_of_each_kind(len(x), w):
            y = nybble.linear(x, w, activation="relu", plan=plan)
            assert_within_a_rounding(y, x, w.double(), epilogue=torch.relu)


def eight_bits(gpu):
    forms = [*((form, 128) for form in FORMS), ("w4a8", 64), ("w4a8", 32)]
    for (form, group_size), m in product(forms, [5, 16, 30, 250]):
        w, values = byte_weight(form, 500, 1000, gpu, group_size=group_size)
        codes, scales, x = byte_x(w, m)
        for plan in plans_of_each_kind(m, w):
            assert_right(nybble.linear(codes, w, x_scale=scales, plan=plan), w, x, values)

    w, values = byte_weight("w8a8", 2003, 128, gpu)
    codes, scales, x = byte_x(w, 300)
    for dtype in (torch.bfloat16, torch.float32):
        assert_right(nybble.linear(codes, w, x_scale=scales, out_dtype=dtype), w, x, values)
    assert_requantized(nybble.linear(codes, w, x_scale=scales, out_scale=0.05), x @ values.T / 0.05)


def quantizers(gpu):
    for dtype, m in product(FLOATS, [5, 30]):
        x = torch.randn(m, 1000, dtype=dtype, device=gpu)
        codes, scales = nybble.quantize_activations(x)
        assert ((codes * scales - x).abs() <= 0.501 * scales).all()
    w = torch.randn(64, 256, dtype=torch.float16, device=gpu) / 16
    assert (nybble.quantize(w, "w8a16").dequantize() - w).abs().max() < w.abs().max() / 128
    layer = nybble.Int8FeedForward.from_float(w, None, w.T.contiguous(), None, w, "relu", 1)
    exact = (w.double() @ w.double().T).relu() @ w.double()
    assert (layer(w) - exact).norm() < 0.1 * exact.norm()


def few_queries(gpu, q_lens=(1, 2)):
    sizes = [(64, 64), (128, 128), (192, 128), (256, 256), (576, 512)]
    for (d, dv), both, q_len, shares_v in product(sizes, TYPES, q_lens, [False, True]):
        attend(Batch(gpu, [q_len], [600], 4, 1, d, dv, *both, page=32, shares_v=shares_v))


def chunks(gpu):
    few_queries(gpu, [50])


def batches(gpu):
    for d in (64, 128):
        attend(Batch(gpu, [1], [600], 4, 1, d, d, torch.float16, E4M3, page=32))
    attend(Batch(gpu, [2] * 6, [600] * 6, 32, 8, 128))
    for d, both in product([64, 128], TYPES):
        attend(Batch(gpu, [48] * 24, [200] * 24, 32, 8, d, d, *both))
    parts, lses = torch.randn(2, 3, 4, 64, device=gpu), torch.randn(2, 3, 4, device=gpu)
    exact = ((lses.double() / LOG2_E).softmax(0)[..., None] * parts).sum(0)
    assert_rounded(nybble.merge_attention(parts, lses)[0], exact, size=1)


def layers(gpu):
    for dtype, k in product(FLOATS, [24, 1001, 4096]):
        x, residual = torch.randn(2, 3, k, dtype=dtype, device=gpu)
        exact = normed(x, x[0], 1e-6)
        assert_rounded(nybble.rms_norm(x, x[0]), exact)
        assert_rounded(nybble.rms_norm(x, x[0], 1e-6, residual), exact + residual, exact.abs() + 1)
    for dtype in HALVES:
        k, v = torch.randn(2, 5, 2, 64, dtype=dtype, device=gpu)
        caches = poisoned(2, 5, 1, 2, 64, like=k)
        nybble.append_kv(k, v, *caches, torch.arange(5, dtype=torch.int32, device=gpu))
        assert torch.equal(caches[:, :, 0], torch.stack([k, v]))


def samples(gpu):
    """In one block and in a cluster, on rows that are aligned and rows that are not."""
    for dtype, vocabulary, top_k in product(FLOATS, [1000, 1001, 40000, 40001], [0, 50, 5000]):
        logits = 3 * torch.randn(2, vocabulary, dtype=dtype, device=gpu)
        noise = torch.empty(logits.shape, device=gpu).exponential_()
        marks = torch.zeros_like(logits, dtype=torch.uint8)
        tokens = nybble.sample(logits, noise, top_k=top_k, top_p=0.9)
        assert (tokens == allowed_winners(logits, noise, marks, 1.0, 1.0, top_k, 0.9)).any(0).all()


PARTS = [quantized, dense, eight_bits, quantizers, few_queries, chunks, batches, layers, samples]

if __name__ == "__main__":
    for part in [{part.__name__: part for part in PARTS}[name] for name in sys.argv[1:]] or PARTS:
        torch.manual_seed(0)
        part(torch.device("cuda", 0))
        print(part.__name__, "passed")
