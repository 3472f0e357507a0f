"""Runs itself as two processes, over gloo on loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad

import nybble
import tiny_models
from checkpoint_cases import Checkpoint, gptq

IDS = torch.arange(24).view(2, 12) * 5
MODELS = {"act-order": None, "biased": "w4a16", "one-kv-head": "w8a16", "plain": None}


@torch.no_grad()
def results(folder, **options):
    found = {}
    for name, scheme in MODELS.items():
        model = nybble.from_pretrained(folder / name, scheme, device="cpu", **options)
        texts = [
            model.generate(IDS, max_new_tokens=8, do_sample=True, fused=f) for f in (True, False)
        ]
        logits = [model(IDS).logits, nybble.fused_logits(model, IDS, 8)]
        found[name] = (
            torch.stack(logits).float(),
            torch.stack(texts),
            nybble.models.weight_bytes(model),
        )
    return found


def torchrun(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.check_output([*command, *arguments], env=environment, text=True, timeout=300)


def test_two_ranks_give_the_logits_of_one(tmp_path):
    Checkpoint(tiny_models.decoder("qwen2"), tmp_path / "act-order", gptq(group=32, desc_act=True))
    tiny_models.decoder("biased", intermediate_size=300).half().save_pretrained(tmp_path / "biased")
    tiny_models.decoder("qwen3", num_key_value_heads=1).half().save_pretrained(
        tmp_path / "one-kv-head"
    )
    tiny_models.decoder("biased").half().save_pretrained(tmp_path / "plain")
    torchrun(__file__, tmp_path)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    for name, (logits, _, size) in results(tmp_path).items():
        assert (first[name][0] - logits).norm() < 0.005 * logits.norm()
        assert torch.equal(first[name][0], second[name][0])
        assert torch.equal(first[name][1], second[name][1])
        assert first[name][2] < size


def test_the_command_line_prints_one_text(tmp_path):
    tiny_models.decoder().half().save_pretrained(tmp_path)
    tiny_models.tokenizer().save_pretrained(tmp_path)
    arguments = [
        "generate",
        tmp_path,
        "--prompt",
        "w1 w2",
        "--max-new-tokens",
        "5",
        "--device",
        "cpu",
    ]
    assert len(torchrun("-m", "nybble", *arguments).split()) == 5


def test_it_needs_torchrun():
    with pytest.raises(ValueError, match="not started by torchrun"):
        nybble.convert(tiny_models.decoder(), tensor_parallel=True)


if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    torch.manual_seed(rank)
    torch.save(results(Path(sys.argv[1]), tensor_parallel=True), Path(sys.argv[1]) / f"{rank}.pt")
    split = nybble.convert(tiny_models.decoder(), device="cpu", tensor_parallel=True)
    with pytest.raises(RuntimeError, match="has no gradients"):
        split(IDS).logits.sum().backward()
    with pytest.raises(RuntimeError, match="has no gradients"), forward_ad.dual_level():
        split(IDS)
    hooked = tiny_models.decoder()
    hooked.model.layers[1].mlp.up_proj.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj has a hook"):
        nybble.convert(hooked, device="cpu", tensor_parallel=True)
    torch.distributed.destroy_process_group()
