"""What is particular to the CPU back end. `make test` runs some tests for each NYBBLE_CPU."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

import nybble
from attention_cases import Batch
from reference import assert_within_a_rounding, random_weight

CPU = torch.device("cpu")


def test_the_number_of_threads_changes_no_bit():
    w, _ = random_weight(1000, 700, torch.bfloat16, CPU)
    x, threads = torch.randn(100, 700, dtype=torch.bfloat16), torch.get_num_threads()
    usual = nybble.linear(x, w)
    try:
        for count in (1, 7, 80):
            torch.set_num_threads(count)
            assert torch.equal(nybble.linear(x, w), usual)
    finally:
        torch.set_num_threads(threads)


def test_a_small_stack_is_enough():
    w, values = random_weight(64, 256, torch.bfloat16, CPU)
    x = torch.randn(50, 256, dtype=torch.bfloat16)
    batch = Batch(CPU, [40], [70], 8, 1, 576, 512)
    usual = threading.stack_size(384 << 10)
    try:
        with ThreadPoolExecutor(1) as pool:
            y = pool.submit(nybble.linear, x, w).result()
            out = pool.submit(nybble.attention, **batch.arguments()).result()
    finally:
        threading.stack_size(usual)
    assert_within_a_rounding(y, x, values)
    batch.assert_right(out, batch.answer())


def test_an_unknown_set_of_instructions_is_refused():
    program = "import torch, nybble; nybble.linear(torch.ones(4), torch.ones(4, 4))"
    command = ["env", "NYBBLE_CPU=sse", sys.executable, "-c", program]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "NYBBLE_CPU is 'sse', but must be 'avx2', 'plain' or not set" in result.stderr
