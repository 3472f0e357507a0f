"""Every kernel in the library is run, and right."""

import re
from importlib.resources import files
from itertools import product

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import nybble
from attention_cases import E4M3, Batch
from byte_cases import FORMS, assert_right, byte_weight, byte_x
from nybble._native import backend
from reference import assert_within_a_rounding, poisoned, random_weight

HALVES = [torch.float16, torch.bfloat16]
KERNEL = re.compile(r"nybble::(?:gemm|attn)::.*?(\w+_kernel<.*>|gather_\w+|merge_parts<.*>)\(")
PORTABLE_ONLY = ("portable_kernel",)
HOPPER_ONLY = ("batch_", "decode_kernel<nybble::gemm", "mla_", "prefill_", "token_")


def kernels_among(names):
    return {match[1].replace(" ", "") for name in names if (match := KERNEL.search(name))}


def built_kernels():
    """The library registers each kernel with CUDA by its mangled name."""
    data = (files("nybble") / "libnybble_ops.so").read_bytes()
    names = set(re.findall(rb"_ZN6nybble4(?:gemm|attn)\w+(?=\0)", data))
    demangled = (torch._C._demangle(name.decode()) for name in names)
    return kernels_among(name for name in demangled if "launch" not in name)


def weights(gpu):
    formats = [(128, True), (128, False), (64, False), (32, False)]
    for dtype, bits, (group_size, symmetric) in product(HALVES, [4, 8], formats):
        yield random_weight(500, 1024, dtype, gpu, bits, group_size, symmetric)
    yield random_weight(64, 203, torch.float16, gpu)
    for dtype, k in product([*HALVES, torch.float32], [1024, 203]):
        w = torch.randn(500, k, dtype=dtype, device=gpu) / 32
        yield w, w.double()


def plans_of_each_kind(m, w):
    """One plan for each kernel and size of patch."""
    plans = enumerate(nybble.linear_plans(m, w))
    return {re.sub(r" (?!tokens|rows)\w+=\d+", "", text): index for index, text in plans}.values()


def attend(batch):
    out = nybble.attention(**batch.arguments(), out_dtype=torch.float32)
    batch.assert_right(out, batch.answer())


def run_everything(gpu):
    forms = [*((form, 128) for form in FORMS), ("w4a8", 32)]
    for (form, group_size), m in product(forms, [5, 16, 30, 250]):
        w, values = byte_weight(form, 500, 1000, gpu, group_size=group_size)
        codes, scales, x = byte_x(w, m)
        for plan in plans_of_each_kind(m, w):
            assert_right(nybble.linear(codes, w, x_scale=scales, plan=plan), w, x, values)
    for dtype, m in product([*HALVES, torch.float32], [5, 30]):
        x = torch.randn(m, 1000, dtype=dtype, device=gpu)
        codes, scales = nybble.quantize_activations(x)
        assert ((codes * scales - x).abs() <= 0.501 * scales).all()

    for (w, values), m in product(weights(gpu), [5, 16, 30, 100, 250]):
        x = torch.randn(m, w.shape[1], dtype=w.dtype, device=gpu)
        for plan in plans_of_each_kind(m, w):
            y = nybble.linear(x, w, out=poisoned(m, len(values), like=w), plan=plan)
            assert_within_a_rounding(y, x, values)

    sizes = [(64, 64), (128, 128), (192, 128), (256, 256), (576, 512)]
    types = [(torch.float16,) * 2, (torch.bfloat16,) * 2, (torch.bfloat16, E4M3), (E4M3, E4M3)]
    for d in (64, 128):
        attend(Batch(gpu, [1], [600], 4, 1, d, d, torch.float16, E4M3, page=32))
    for (d, dv), both, q_len, shares_v in product(sizes, types, [1, 2, 50], [False, True]):
        attend(Batch(gpu, [q_len], [600], 4, 1, d, dv, *both, page=32, shares_v=shares_v))
    attend(Batch(gpu, [2] * 6, [600] * 6, 32, 8, 128))
    for d, both in product([64, 128], types):
        attend(Batch(gpu, [48] * 24, [200] * 24, 32, 8, d, d, *both))


def test_the_library_lists_its_kernels():
    if not torch.ops.nybble.built_with_cuda():
        pytest.skip("built without nvcc")
    families = {kernel.partition("<")[0] for kernel in built_kernels()}
    assert {"batch_kernel", "decode_kernel", "gather_few", "mla_kernel"} <= families


def test_every_kernel_instance_runs(gpu):
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        run_everything(gpu)
    ran = kernels_among(event.name for event in trace.events())
    others = PORTABLE_ONLY if backend(gpu) == "hopper" else HOPPER_ONLY
    assert {kernel for kernel in built_kernels() if not kernel.startswith(others)} == ran
