"""Show the devices and the back end that each one gets."""

import argparse
from importlib.metadata import version

import torch

from nybble._native import backend, ops, resolve_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has none."""


def run(args: argparse.Namespace) -> None:
    kernels = "with GPU kernels" if ops.built_with_cuda() else "without GPU kernels (no nvcc)"
    print(f"nybble {version('nybble')}, built {kernels}, on torch {torch.__version__}")
    print(f"cpu: {torch.get_num_threads()} threads, back end {backend(torch.device('cpu'))}")
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        gpu = torch.cuda.get_device_properties(device)
        print(
            f"{device}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs, "
            f"{gpu.total_memory / 2**30:.0f} GiB, back end {backend(device)}"
        )
    print(f"default device: {resolve_device(None)}")
