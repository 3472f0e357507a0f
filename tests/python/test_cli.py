import csv
import re
import shutil
import subprocess
import sys

import pytest
import torch

import nybble
import tiny_models
from nybble.cli import main


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    tiny_models.llama().save_pretrained(path)
    tiny_models.tokenizer().save_pretrained(path)
    return str(path)


def test_generate_prints_what_the_model_writes(device, folder, capsys):
    command = ["generate", folder, "--quantize", "w4a16", "--prompt", "w5 w9"]
    assert main([*command, "--max-new-tokens", "7", "--device", str(device)]) == 0
    out, err = capsys.readouterr()
    model = nybble.from_pretrained(folder, "w4a16", device=device)
    tokens = model.generate(torch.tensor([[6, 10]], device=device), max_new_tokens=7)[0, 2:]
    assert out.split() == [tiny_models.WORDS[token] for token in tokens]
    assert re.search(rf"7 tokens: .* tokens/s on {device}", err)
    assert "0.8 MB before, 0.3 MB after w4a16" in err


def test_generate_stops_where_the_context_ends(folder, capsys):
    assert main(["generate", folder, "--prompt", "w1 " * 60]) == 0
    assert len(capsys.readouterr().out.split()) == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt", ""], "--prompt is '', but must hold at least one token"),
        (["--prompt", "w1 " * 64], "--prompt has 64 tokens, but must have fewer than 64"),
        (["--prompt", "w1", "--device", "tpu"], "device is 'tpu', but must be"),
        (["--prompt", "w1", "--device", "cuda:99"], "device is 'cuda:99', but torch finds"),
    ],
)
def test_generate_refuses(folder, capsys, arguments, message):
    assert main(["generate", folder, *arguments]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "/no/such/model", "--prompt", "a"], "the model is '/no/such/model'"),
        (
            ["generate", "m", "--prompt", "a", "--quantize", "w3"],
            "--quantize: invalid choice: 'w3'",
        ),
        (["bench", "--shape", "4096"], "--shape: '4096' is not a shape"),
    ],
)
def test_errors_are_one_line(arguments, message):
    result = subprocess.run(
        [sys.executable, "-m", "nybble", *arguments], capture_output=True, text=True
    )
    assert result.returncode != 0
    assert message in result.stderr
    assert result.stderr.count("\n") == 1


def test_info(device, capsys):
    assert main(["info"]) == 0
    backend = "cpu" if device.type == "cpu" else "(hopper|portable)"
    assert re.search(rf"^{device}: .*back end {backend}$", capsys.readouterr().out, re.MULTILINE)


def test_bench_times_unquantized_weights(device, capsys):
    arguments = ["--scheme", "dense", "fp32", "--shape", "512x2048", "--tokens", "2", "--csv"]
    assert main(["bench", *arguments, "--device", str(device)]) == 0
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert [row["scheme"] for row in rows] == ["dense", "fp32"]
    assert all(float(row["nybble_us"]) > 0 for row in rows)


def test_bench_writes_csv(device, capsys):
    assert (
        main(["bench", "--shape", "64x256", "--tokens", "1", "3", "--csv", "--device", str(device)])
        == 0
    )
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert [(row["n"], row["k"], row["m"]) for row in rows] == [("64", "256", m) for m in "13"]
    assert all(
        float(row[c]) > 0 for row in rows for c in ("nybble_us", "floor_us", "torch_dense_us")
    )
    assert all(bool(row["torch_int4_us"]) == (device.type == "cuda") for row in rows)


def test_generate_applies_the_chat_template(folder, tmp_path, capsys):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text("w7 {{ messages[0].content }} w8")
    texts = []
    for arguments in (["w3"], ["w7 w3 w8", "--raw"], ["w3", "--raw"]):
        assert main(["generate", str(tmp_path), "--prompt", *arguments]) == 0
        texts.append(capsys.readouterr().out.split()[:20])
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize("extra", [[], ["--random-weights"]])
def test_bench_times_a_model(device, folder, tmp_path, capsys, extra):
    model = shutil.copy(f"{folder}/config.json", tmp_path) if extra else folder
    sizes = ["--batch", "1", "3", "--prompt-tokens", "9", "--new-tokens", "4"]
    assert main(["bench", "--model", model, *extra, *sizes, "--csv", "--device", str(device)]) == 0
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert [(row["scheme"], row["batch"]) for row in rows] == [("w4a16", "1"), ("w4a16", "3")]
    assert all(float(row[c]) > 0 for row in rows for c in ("first_ms", "tokens/s", "floor"))
