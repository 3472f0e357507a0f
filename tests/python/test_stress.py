from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

import nybble
import stress
import tiny_models


def test_random_cases_keep_within_their_buffers(device):
    for seed in range(100):
        stress.run_case(seed, device)


def test_a_chain_gives_the_same_bits_on_four_streams(gpu):
    assert stress.wrong_replays(1000, gpu) == 0


def test_threads_get_their_own_results(device):
    model = nybble.convert(tiny_models.decoder().half(), device=device)
    prompts = torch.randint(200, (6, 1, 9), device=device)

    def generate(prompt):
        with torch.cuda.stream(torch.cuda.Stream()) if prompt.is_cuda else nullcontext():
            return model.generate(prompt, max_new_tokens=20).tolist(), model(prompt).logits.tolist()

    expected = list(map(generate, prompts))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(generate, prompts)) == expected


def test_running_out_of_memory_leaves_the_library_usable(device):
    w = nybble.quantize(torch.randn(2**16, 32, device=device))
    x = torch.randn(1, 32, dtype=w.dtype, device=device)
    before = nybble.linear(x, w)
    with pytest.raises(RuntimeError, match="memory"):
        nybble.linear(x.expand(2**31 - 1, 32), w)
    assert torch.equal(nybble.linear(x, w), before)
