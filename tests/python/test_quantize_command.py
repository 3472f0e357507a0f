import math
import re

import pytest
import torch
import transformers

import nybble
import tiny_models
from nybble.checkpoints import write
from nybble.cli import main

IDS = torch.arange(24).view(2, 12) * 7


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    tiny_models.decoder("qwen3", attention_bias=True).half().save_pretrained(path)
    tiny_models.tokenizer().save_pretrained(path)
    return str(path)


@pytest.mark.parametrize(
    ("scheme", "bound"),
    [("w4a16", 0.01), ("w8a16", 0.01), ("w8a8", 0.1), ("w4a8", 0.1), ("fp8", 0.2)],
)
@torch.no_grad()
def test_transformers_and_nybble_open_the_result(folder, tmp_path, scheme, bound):
    assert main(["quantize", folder, str(tmp_path), "--scheme", scheme, "--skip", "o_proj"]) == 0
    converted = nybble.from_pretrained(folder, scheme, device="cpu", skip=["o_proj"])
    expected, ours = converted(IDS).logits.float(), nybble.from_pretrained(tmp_path, device="cpu")
    for key, values in converted.state_dict().items():
        assert torch.equal(ours.state_dict()[key], values)
    for model in (ours, transformers.AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert (model(IDS).logits - expected).norm() < bound * expected.norm()
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)("w1")["input_ids"] == [2]


def test_it_reports_size_and_perplexity(device, folder, tmp_path, capsys):
    text, out = tmp_path / "text.txt", tmp_path / "out"
    text.write_text("\r\n".join(tiny_models.WORDS[1:100]), "utf-8-sig")
    assert main(["quantize", folder, str(out), "--text", str(text), "--device", str(device)]) == 0
    report = capsys.readouterr().out
    assert "size: 0.9 MB before, 0.3 MB in" in report
    values = re.search(r"perplexity on 99 tokens: (\S+) before, (\S+) after", report).groups()
    ids = torch.arange(1, 100)[None]
    for value, source in zip(values, (folder, out), strict=True):
        loss = nybble.from_pretrained(source, device="cpu")(ids, labels=ids).loss.item()
        assert float(value) == pytest.approx(math.exp(loss), rel=0.01)


def test_layers_that_the_format_cannot_hold_stay_as_they_are(tmp_path, capsys):
    tiny_models.llama().save_pretrained(tmp_path / "in")
    assert main(["quantize", str(tmp_path / "in"), str(tmp_path / "out")]) == 0
    assert "2 layers, such as model.layers.0.mlp.down_proj, stay" in capsys.readouterr().err
    ours = nybble.from_pretrained(tmp_path / "out", device="cpu")(IDS).logits
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")(IDS).logits
    assert (ours - theirs).norm() < 0.01 * theirs.norm()


SIZES = {"vocab_size": 200, "hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
ODD_MODELS = {
    "embed in a linear layer's name": lambda: transformers.ElectraForMaskedLM(
        transformers.ElectraConfig(embedding_size=256, intermediate_size=128, **SIZES)
    ),
    "layers joined in the file": lambda: transformers.NomicBertForMaskedLM(
        transformers.NomicBertConfig(intermediate_size=128, **SIZES)
    ),
    "renamed layers with smaller groups": lambda: transformers.LlavaForConditionalGeneration(
        transformers.LlavaConfig(
            text_config=SIZES | {"intermediate_size": 160},
            vision_config=SIZES | {"intermediate_size": 128, "image_size": 32},
        )
    ),
    "experts": lambda: tiny_models.decoder("mixtral"),
    "a renaming that must not apply twice": lambda: tiny_models.decoder("laguna"),
}


@pytest.mark.parametrize("oddity", ODD_MODELS)
@pytest.mark.filterwarnings("error:.*they are dequantized")
@torch.no_grad()
def test_the_result_opens_whatever_the_architecture(oddity, tmp_path):
    plain, out = ODD_MODELS[oddity]().half(), tmp_path / "out"
    plain.save_pretrained(tmp_path / "in")
    assert main(["quantize", str(tmp_path / "in"), str(out)]) == 0
    converted = nybble.from_pretrained(tmp_path / "in", "w4a16", device="cpu")
    opened = nybble.from_pretrained(out, device="cpu")
    torch.testing.assert_close(opened.state_dict(), converted.state_dict(), rtol=0, atol=0)
    theirs, expected = type(plain).from_pretrained(out)(IDS).logits, opened(IDS).logits
    assert (theirs - expected).norm() < 0.01 * expected.norm()


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_nothing_is_overwritten_unasked_or_left_half_written(folder, tmp_path, capsys, monkeypatch):
    command = ["quantize", folder, str(tmp_path / "out")]
    assert main(command) == 0
    (tmp_path / "notes.txt").write_text("mine")
    before = contents(tmp_path)

    def fill_the_disk(_model, path):
        (path / "model.safetensors").write_text("half")
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(write, "write", fill_the_disk)
        for arguments, message in [
            (command, "Pass --overwrite"),
            ([*command, "--overwrite"], "No space left"),
            (["quantize", folder, str(tmp_path / "new")], "No space left"),
            (["quantize", folder, str(tmp_path), "--overwrite"], "is not just a checkpoint"),
            (["quantize", folder, folder, "--overwrite"], "the model itself"),
            (["quantize", command[2], str(tmp_path / "new")], "quantized already"),
        ]:
            assert main(arguments) == 1
            assert message in capsys.readouterr().err
            assert contents(tmp_path) == before
    assert main([*command, "--overwrite", "--scheme", "w8a8"]) == 0
    assert contents(tmp_path).keys() == before.keys()
    assert "int-quantized" in (tmp_path / "out/config.json").read_text()
