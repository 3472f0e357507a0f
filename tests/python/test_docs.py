"""The docs' Python examples run, given the values that they take for granted."""

import re
import shlex
from pathlib import Path

import pytest
import torch

import nybble
import tiny_models
from nybble.cli import make_parser

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.S)


def run(page, **names):
    names |= {"torch": torch, "nybble": nybble}
    exec("".join(blocks(page, "python")), names)
    return names


def randn(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


def test_every_page_with_python_has_a_test():
    pages = {page.lower() for page in PAGES if blocks(page, "python")}
    assert {f"test_{page}" for page in pages} <= set(globals())


def test_readme():
    names = run("README")
    assert (names["y"].shape, names["o"].shape) == ((8, 4096), (1, 512, 8, 128))
    assert names["tokens"].shape[1] > 3


def test_api():
    codes, scales, x = torch.full((8, 128), 9, dtype=torch.uint8), randn(8, 1), torch.eye(128)[:1]
    names = run("api", weight=randn(8, 128), codes=codes, scales=scales, x=x.bfloat16())
    assert torch.equal(names["y"], scales.T)


def test_attention():
    q, k, v = randn(3, 1, 4, 2, 8)
    cache = {"k_cache": k, "v_cache": v, "kv_lens": integers(4), "page_table": integers([0])}
    outs, lses = [q.float()] * 2, [torch.zeros(1, 4, 2)] * 2
    names = run("attention", q=q, k=k, v=v, outs=outs, lses=lses, **cache)
    assert torch.equal(names["o"], nybble.attention(q, k, v))
    assert torch.equal(names["out"], q)


def test_decoder():
    rows = {"w_qkv": 256, "w_output": 128, "w_gate_up": 256, "w_down": 128}
    given = {name: nybble.quantize(randn(n, 128) / 11) for name, n in rows.items()}
    given |= {"attention_norm": randn(128), "mlp_norm": randn(128), "rope": torch.rand(1, 64)}
    given |= {"k_cache": randn(1, 4, 1, 64), "v_cache": randn(1, 4, 1, 64), "slots": integers(2)}
    given |= {"kv_lens": integers(3), "page_table": integers([0]), "heads": 2, "kv_heads": 1}
    h = randn(1, 128)
    change = run("decoder", h=h.clone(), d=64, **given)["h"] - h
    assert 0 < change.norm() < torch.inf


def test_int8():
    x, w1, w2 = randn(16, 64), randn(128, 64) / 8, randn(64, 128) / 11
    codes = {"int8_codes": torch.ones(8, 64, dtype=torch.int8), "scales": randn(8)}
    layer = {"w1": w1, "b1": None, "w2": w2, "b2": None, "calibration": x}
    exact = torch.nn.functional.gelu(x @ w1.T) @ w2.T
    y = run("int8", weight=w1, x=x, **codes, **layer)["y"]
    assert (y - exact).norm() < 0.05 * exact.norm()


def test_models(tmp_path):
    tiny_models.decoder().half().save_pretrained(tmp_path)
    ids = torch.tensor([[5, 6]], device=nybble._native.resolve_device(None))
    model = run("models", name_or_path=tmp_path, inputs={"input_ids": ids})["model"]
    assert isinstance(model.model.layers[0].mlp.down_proj, nybble.QuantizedLinear)


@pytest.mark.parametrize(
    "arguments",
    [a for page in PAGES for a in re.findall(r"\bnybble (\w.*)", "".join(blocks(page, "sh")))],
)
def test_commands_parse(arguments):
    assert make_parser().parse_args(shlex.split(arguments))
