"""Random cases inside guard bytes, and replays of a chain of operators.

test_stress.py runs a few. For more: python tests/python/stress.py --cases 20000 --replays 100000
"""

import argparse
import math
import random

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import nybble
from attention_cases import E4M3, LAYOUTS, Batch
from byte_cases import FORMS, assert_right, byte_weight, byte_x
from decoder_cases import allowed_winners, assert_rounded, normed, turned
from nybble._native import resolve_device
from nybble.graphs import capture
from reference import ACTIVATIONS, apply_epilogue, assert_within_a_rounding, random_weight

HALVES = [torch.float16, torch.bfloat16]
GUARD = 256


class Guards(TorchDispatchMode):
    """Puts tensors among bytes that are NaN in every format, and checks that those stay.

    As a context it does so for what operators allocate themselves, such as their workspaces.
    """

    def __init__(self):
        super().__init__()
        self.placed = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "nybble":
            with self:
                return op._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args, **kwargs or {})
        result = op(*args, **kwargs or {})
        if op is torch.ops.aten.empty_strided.default and result.is_contiguous():
            result = self.place(result)
            result.view(torch.uint8).fill_(255)
        return result

    def place(self, tensor, gap=0, shift=0):
        """A copy whose rows are `gap` elements apart, `shift` elements off its alignment."""
        size, cols = tensor.element_size(), tensor.shape[-1]
        nbytes = math.prod(tensor.shape[:-1]) * (cols + gap) * size
        whole = tensor.new_full((nbytes + 2 * GUARD,), 255, dtype=torch.uint8)
        rows = whole[GUARD + shift * size :][:nbytes].view(*tensor.shape[:-1], (cols + gap) * size)
        self.placed.append((whole, rows[..., : cols * size]))
        return rows.view(tensor.dtype)[..., :cols].copy_(tensor)

    def check(self):
        for _, own in self.placed:
            own.fill_(255)
        assert (torch.cat([whole for whole, _ in self.placed]) == 255).all()


def linear_case(draw, device, guards):
    def size(most):
        return draw.choice([1, 8, 16, 64]) * int(most ** draw.random())

    def place(tensor):
        return guards.place(tensor, draw.choice([0, 0, 1, 8]), draw.choice([0, 0, 0, 1]))

    gate = draw.choice([None, None, "interleaved"])
    m, cols, k, dtype = int(600 ** draw.random()), size(24), size(48), draw.choice(HALVES)
    if draw.random() < 0.03 and device.type == "cuda":  # Enough results to pad their rows.
        m, cols = draw.randint(300, 600), draw.randint(1500, 3000)
    n, form = 2 * cols if gate else cols, draw.choice([4, 4, 4, 8, 8, "dense", "dense", *FORMS])
    group, flag = draw.choice([32, 64, 128, None]), draw.random() < 0.5
    if form == "dense":
        w = place(torch.randn(n, k, dtype=dtype, device=device) / 16)
        values = w.double()
    else:
        w, values = (
            byte_weight(form, n, k, device, dtype, group, flag)
            if form in FORMS
            else random_weight(n, k, dtype, device, form, group, flag)
        )
        w = nybble.Weight(guards.place(w._packed), w._spec)

    def maybe(*shape):
        return (
            place(torch.randn(shape, dtype=dtype, device=device)) if draw.random() < 0.4 else None
        )

    bias, residual, activation = maybe(n), maybe(m, cols), draw.choice([None, *ACTIVATIONS])
    out = place(torch.full((m, cols), torch.nan, dtype=dtype, device=device))
    x = torch.randn(m, k, dtype=dtype, device=device)
    x, scales, exact_x = byte_x(w, m) if form in FORMS else (x, None, x.double())
    plan = draw.randrange(len(nybble.linear_plans(m, w))) if draw.random() < 0.5 else None
    x = place(x)
    if device.type == "cuda":  # A weight that has just been copied must not be read yet.
        torch.cuda.current_stream().synchronize()
    with guards:
        nybble.linear(x, w, bias, activation, residual, out, gate=gate, plan=plan, x_scale=scales)

    def epilogue(sums):
        other, op = (0, None) if residual is None else (residual.double(), "add")
        return apply_epilogue(sums, activation, gate, other, op, False, None)

    top = (exact_x @ values.T).abs().max() + (0 if bias is None else bias.abs().max())
    gain = 2 + 3 * top if gate else 2
    if form in FORMS:
        assert_right(out, w, exact_x, values, 0 if bias is None else bias, epilogue, gain)
    else:
        assert_within_a_rounding(out, x, values, bias, epilogue, gain)


def attention_case(draw, device, guards):
    count, most = draw.randint(1, 3), draw.choice([1, 1, 4, 150])
    q_lens = [draw.randint(1, most) for _ in range(count)]
    kv_lens = [int(4000 ** draw.random()) - 1 for _ in range(count)]
    kv_heads, d = draw.choice([1, 2, 8]), draw.choice([64, 128, 128, 256, 8 * draw.randint(1, 32)])
    dtype = draw.choice([*HALVES, *HALVES, E4M3])
    types = dtype, E4M3 if draw.random() < 0.25 else dtype
    heads, layout, page = (
        kv_heads * draw.choice([1, 4, 7]),
        draw.choice(LAYOUTS),
        2 ** draw.randint(0, 7),
    )
    is_mla = draw.random() < 0.08
    sizes = (draw.choice([16, 40, 128]), 1, 576, 512) if is_mla else (heads, kv_heads, d, None)
    q_lens = [min(n, 3) for n in q_lens] if is_mla else q_lens
    batch = Batch(device, q_lens, kv_lens, *sizes, *types, layout, page, is_mla)
    arguments = batch.arguments()
    arguments |= {name: guards.place(arguments[name], draw.choice([0, 16])) for name in "qkv"}
    if batch.shares_v:
        arguments["v"] = arguments["k"][..., :512]
    for name in arguments.keys() - set("qkv"):
        arguments[name] = guards.place(arguments[name])
    options = {"causal": draw.random() < 0.5, "window": draw.choice([None, None, 40])}
    out = guards.place(batch.poisoned(arguments["q"], draw.choice([*HALVES, torch.float32])), 8)
    with guards:
        nybble.attention(**arguments, **options, out=out, batch_invariant=draw.random() < 0.1)
    batch.assert_right(out.contiguous(), batch.answer(**options))


def norm_case(draw, device, guards):
    m, k = int(200 ** draw.random()), draw.choice([1, 8]) * int(1200 ** draw.random())
    dtype, gap = draw.choice([*HALVES, torch.float32]), draw.choice([0, 1, 8])
    x, residual, weight = (
        guards.place(torch.randn(shape, dtype=dtype, device=device), gap)
        for shape in [(m, k), (m, k), k]
    )
    with guards:
        out = nybble.rms_norm(x, weight, 0.1, residual)
        codes, scales = nybble.quantize_activations(x)
    exact = normed(x, weight, 0.1)
    assert_rounded(out, exact + residual, exact.abs() + 1)
    assert ((codes * scales.double() - x).abs() <= 0.501 * scales).all()


def append_case(draw, device, guards):
    tokens, d, dtype = int(100 ** draw.random()), 8 * draw.randint(1, 32), draw.choice(HALVES)
    heads, page = draw.choice([1, 3, 8]), draw.choice([1, 16, 48])
    q, k, v = (
        guards.place(torch.randn(tokens, heads, d, dtype=dtype, device=device), 8) for _ in "qkv"
    )
    empty = torch.full((100 // page + 1, page, heads, d), torch.nan, device=device)
    empty = empty.to(draw.choice([dtype, E4M3]))
    caches = [guards.place(empty) for _ in "kv"]
    slots = guards.place(torch.randperm(len(empty) * page, device=device)[:tokens].int())
    rotations = guards.place(torch.rand(tokens, d, device=device))
    exact = turned(q.double(), rotations), turned(k.double(), rotations), v.double()
    nybble.append_kv(k, v, *caches, slots, q=q, rotations=rotations)
    written = [cache.float().flatten(0, 1)[slots].to(cache.dtype) for cache in caches]
    for found, right in zip([q, *written], exact, strict=True):
        assert_rounded(found, right, size=1)


def sample_case(draw, device, guards):
    shape = draw.randint(1, 5), draw.choice([1, 8]) * int(20000 ** draw.random())
    dtype, gap = draw.choice([*HALVES, torch.float32]), draw.choice([0, 1, 8])
    logits = guards.place(3 * torch.randn(shape, dtype=dtype, device=device), gap)
    noise = guards.place(torch.empty(shape, device=device).exponential_(), gap)
    marks = guards.place(torch.randint(2, shape, dtype=torch.uint8, device=device), gap)
    out = guards.place(torch.full(shape[:1], -1, dtype=torch.int32, device=device))
    settings = {"temperature": 0.7, "top_k": draw.choice([0, 40]), "top_p": draw.choice([1, 0.8])}
    nybble.sample(logits, noise, marks=marks, repetition_penalty=2, out=out, **settings)
    assert (out == allowed_winners(logits, noise, marks, 2, **settings)).any(0).all()


CASES = [linear_case] * 12 + [attention_case] * 5 + [norm_case, append_case, sample_case]


def run_case(seed, device):
    draw, guards = random.Random(seed), Guards()
    torch.manual_seed(seed)
    CASES[seed % len(CASES)](draw, device, guards)
    guards.check()


def chain(tokens, device):
    """A function in which each operator takes what the one before has just written."""

    def weight(n, k, scheme):
        return nybble.quantize(torch.randn(n, k, device=device) / k**0.5, scheme)

    def randn(*shape):
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    qkv, output, up = (
        weight(768, 512, "w4a16"),
        weight(512, 512, "w8a16"),
        weight(2048, 512, "w8a8"),
    )
    down, head, norm = weight(512, 1024, "w4a16"), randn(4096, 512), randn(512)
    caches, rotations = randn(2, 8 * tokens, 64, 1, 128), randn(tokens, 128).float()
    table = torch.arange(8 * tokens, dtype=torch.int32, device=device).view(tokens, 8)
    lengths, slots = torch.full_like(table[:, 0], 449), 64 * table[:, 7]

    def run(x):
        q, k, v = nybble.linear(x, qkv, norm=norm).view(tokens, 6, 128).split([4, 1, 1], 1)
        heads = nybble.append_and_attend(
            q, k, v, *caches, slots, lengths, table, rotations=rotations
        )
        x = nybble.linear(heads.flatten(1), output, residual=x)
        hidden = nybble.linear(x, up, activation="silu", gate="interleaved", norm=norm)
        x = nybble.linear(hidden, down, residual=x, out=x)
        logits = nybble.linear(x, head, norm=norm)
        return logits, nybble.sample(logits)

    return run, [randn(tokens, 512) for _ in range(2)]


def wrong_replays(replays, device):
    """Replays a chain on each of four streams. Two inputs take turns, so stale data would show."""
    lanes = []
    for tokens in (1, 5, 16, 70):
        run, inputs = chain(tokens, device)
        expected = [[result.clone() for result in run(x)] for x in inputs]
        wrong = torch.zeros((), dtype=torch.int64, device=device)

        def both(run=run, inputs=inputs, expected=expected, wrong=wrong):
            for x, results in zip(inputs, expected, strict=True):
                for found, right in zip(run(x), results, strict=True):
                    wrong += (found != right).any()

        both()
        lanes.append((torch.cuda.Stream(), capture(both)[0], wrong, both))
    torch.cuda.synchronize()
    for _ in range(replays // len(lanes)):
        for stream, graph, *_ in lanes:
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    return sum(int(wrong) for _, _, wrong, _ in lanes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--first", "--cases", "--replays"):
        parser.add_argument(name, type=int, default=0)
    args, device, failed = parser.parse_args(), resolve_device(None), []
    for seed in range(args.first, args.first + args.cases):
        try:
            run_case(seed, device)
        except AssertionError:
            failed.append(seed)
    wrong = wrong_replays(args.replays, device) if args.replays else 0
    print(f"{args.cases} cases, of which {failed} failed; {args.replays} replays, {wrong} wrong")
    return int(bool(failed or wrong))


if __name__ == "__main__":
    raise SystemExit(main())
