"""Every kernel in the library is run, and right."""

import re
from importlib.resources import files

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from instances import PARTS
from nybble._native import backend

KERNEL = re.compile(r"nybble::.*?(\w+_kernel<.*>|gather_\w+|merge_parts<.*>)\(")
PORTABLE_ONLY = ("portable_kernel",)
HOPPER_ONLY = ("batch_", "decode_kernel<nybble::gemm", "mla_", "prefill_", "token_")
HOPPER_ONLY += ("team_kernel<nybble::gemm",)


def kernels_among(names):
    return {match[1].replace(" ", "") for name in names if (match := KERNEL.search(name))}


def built_kernels():
    """The library registers each kernel with CUDA by its mangled name."""
    data = (files("nybble") / "libnybble_ops.so").read_bytes()
    names = set(re.findall(rb"_ZN6nybble\w+(?=\0)", data))
    demangled = (torch._C._demangle(name.decode()) for name in names)
    return kernels_among(name for name in demangled if "launch" not in name)


def test_the_library_lists_its_kernels():
    if not torch.ops.nybble.built_with_cuda():
        pytest.skip("built without nvcc")
    families = {kernel.partition("<")[0] for kernel in built_kernels()}
    assert {"batch_kernel", "decode_kernel", "gather_few", "mla_kernel"} <= families
    assert {"for_each_kernel", "sample_kernel"} <= families


def test_every_kernel_instance_runs(gpu):
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for part in PARTS:
            part(gpu)
    ran = kernels_among(event.name for event in trace.events())
    others = PORTABLE_ONLY if backend(gpu) == "hopper" else HOPPER_ONLY
    assert {kernel for kernel in built_kernels() if not kernel.startswith(others)} == ran
