import json
import pickle

import pytest
import torch
import transformers

import nybble
import tiny_models
from checkpoint_cases import Checkpoint, awq, compressed, gptq

IDS = torch.arange(48).view(2, 24) * 3
DYNAMIC = {"dynamic": True, "strategy": "token"}
STATIC = {"dynamic": False, "strategy": "tensor"}
Q = "model.layers.0.self_attn.q_proj"

# With the scheme that each is run in.
CASES = {
    "awq": (awq(), "w4a16"),
    "awq-channel": (awq(-1), "w4a16"),
    "gptq-sym": (gptq(sym=True), "w4a16"),
    "gptq-borrowing": (gptq(), "w4a16"),
    "gptq-autogptq": (gptq(least_zero=1, has_g_idx=False), "w4a16"),
    "gptq-v2": (gptq(checkpoint_format="gptq_v2"), "w4a16"),
    "gptq-act-order": (gptq(group=32, desc_act=True), "w4a16"),
    "gptq-8-bit": (gptq(8, 64, meta={"quantizer": ["gptqmodel:4.0"]}), "w8a16"),
    "gptq-groups-of-16": (gptq(group=16), "w4a16"),
    "gptq-groups-of-256": (gptq(group=256, has_g_idx=False), "w4a16"),
    "gptq-act-order-256": (gptq(group=256, desc_act=True), "w4a16"),
    "gptq-int16": (gptq(word="int16"), "w4a16"),
    "gptq-dynamic": (
        gptq(sym=True, dynamic={r"+:.*\.k_proj": {"bits": 8, "group_size": 32}}),
        "w4a16",
    ),
    "ct-w4a16": (compressed(), "w4a16"),
    "ct-zeros": (compressed(symmetric=False), "w4a16"),
    "ct-old-zeros": (compressed(symmetric=False, old=True), "w4a16"),
    "ct-act-order": (compressed(actorder="group"), "w4a16"),
    "ct-w8a16": (compressed(bits=8, group=-1), "w8a16"),
    "ct-naive": (compressed("naive", 8, 64), "w8a16"),
    "ct-w8a8": (compressed("int", 8, -1, inputs=DYNAMIC), "w8a8"),
    "ct-w8a8-static": (compressed("int", 8, -1, inputs=STATIC, strategy="tensor"), "w8a8"),
    "ct-uneven-inputs": (compressed("int", 8, -1, inputs=STATIC | {"symmetric": False}), "w8a16"),
    "ct-w4a8": (compressed("int", 4, 64, inputs=DYNAMIC), "w4a8"),
    "ct-w4a8-zeros": (compressed(symmetric=False, inputs=DYNAMIC, actorder="group"), "w4a8"),
    "ct-fp8": (compressed("float", 8, -1, inputs=DYNAMIC), "fp8"),
    "ct-fp8-static": (compressed("float", 8, -1, inputs=STATIC, strategy="tensor"), "fp8"),
    "ct-int-blocks": (compressed("int", 8, 64, strategy="block"), "w8a16"),
}


def exact_logits(checkpoint, plain):
    values = {key: tensor.double() for key, tensor in checkpoint.values.items()}
    options = {"state_dict": values, "dtype": torch.float64, "experts_implementation": "eager"}
    return type(plain).from_pretrained(None, config=plain.config, **options)(IDS).logits.detach()


def error(logits, exact):
    return float((logits.detach().double().cpu() - exact).norm() / exact.norm())


@pytest.mark.parametrize("name", CASES)
def test_each_format_holds_its_values(device, name, tmp_path):
    plain, (case, scheme) = tiny_models.decoder("qwen2"), CASES[name]
    checkpoint = Checkpoint(plain, tmp_path, case)
    model = nybble.from_pretrained(checkpoint.save(shards=3), device=device)
    layers = {n: m for n, m in model.named_modules() if isinstance(m, nybble.QuantizedLinear)}
    assert len(layers) == 14
    for key, layer in layers.items():
        values = layer.weight.dequantize(torch.float32).double().cpu()
        assert torch.equal(values, checkpoint.values[f"{key}.weight"])
    assert layers[Q].weight.scheme == scheme
    assert layers[Q].x_scale == (0.0625 if "static" in name else None)
    exact, ids = exact_logits(checkpoint, plain), IDS.to(device)
    bound = 0.01 if scheme.endswith("a16") else 0.2
    with torch.no_grad():
        assert error(model(ids).logits, exact) < bound
    assert error(nybble.fused_logits(model, ids, 20), exact) < bound


def test_a_static_scale_reaches_the_layer(device, tmp_path):
    checkpoint = Checkpoint(tiny_models.decoder(), tmp_path, CASES["ct-w8a8-static"][0])
    layer = nybble.from_pretrained(tmp_path, device=device).get_submodule(Q)
    x = 5 * torch.randn(4, 128)
    exact = (16 * x.double()).round().clamp(-128, 127) / 16 @ checkpoint.values[f"{Q}.weight"].T
    assert error(layer(x.to(device)), exact) < 1e-6


@pytest.mark.parametrize(
    ("kind", "case"),
    [
        ("llama", compressed("float", 8, -1)),
        ("llama", compressed("float", 8, 64, inputs=DYNAMIC, strategy="block")),
        ("mixtral", gptq()),
    ],
)
def test_what_no_kernel_takes_is_dequantized(kind, case, tmp_path):
    plain = tiny_models.decoder(kind)
    checkpoint = Checkpoint(plain, tmp_path, case)
    with pytest.warns(UserWarning, match="are dequantized"):
        model = nybble.from_pretrained(tmp_path, dtype=torch.float32, device="cpu")
    assert error(model(IDS).logits, exact_logits(checkpoint, plain)) < 0.01


@pytest.mark.parametrize("kind", ["phi3", "qwen3", "llama"])
def test_other_architectures_heads_and_dtypes(device, kind, tmp_path):
    plain = tiny_models.decoder(kind)
    checkpoint = Checkpoint(
        plain, tmp_path, awq(), lambda n: "embed" not in n and "o_proj" not in n
    )
    model = nybble.from_pretrained(tmp_path, dtype=torch.bfloat16, device=device)
    with torch.no_grad():
        assert error(model(IDS.to(device)).logits, exact_logits(checkpoint, plain)) < 0.06
    assert model.config._attn_implementation == "nybble"
    assert model.generate(IDS.to(device), max_new_tokens=3).shape == (2, 27)


def test_a_layer_whose_weight_the_model_reads_is_dequantized(tmp_path):
    plain = tiny_models.decoder("mamba")
    checkpoint = Checkpoint(plain, tmp_path, gptq(group=32), lambda name: name.endswith("_proj"))
    with pytest.warns(UserWarning, match="2 layers .*dt_proj: they are dequantized"):
        model = nybble.from_pretrained(tmp_path, dtype=torch.float32, device="cpu")
    assert error(model(IDS).logits, exact_logits(checkpoint, plain)) < 0.01


def test_a_model_whose_setup_reads_the_shapes_of_its_layers(tmp_path):
    checkpoint = Checkpoint(tiny_models.decoder("xlstm"), tmp_path, gptq(), lambda n: ".ffn." in n)
    opened = nybble.from_pretrained(tmp_path, device="cpu").state_dict()
    for key, values in checkpoint.values.items():
        assert torch.equal(opened[key], values.half())


def test_a_subclass_that_computes_more_than_a_product_stays(tmp_path, monkeypatch):
    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    monkeypatch.setattr(transformers.models.falcon.modeling_falcon, "FalconLinear", Doubled)
    plain = tiny_models.decoder("falcon")
    checkpoint = Checkpoint(plain, tmp_path, gptq(), lambda name: ".h." in name)
    with pytest.warns(UserWarning, match="are dequantized"):
        model = nybble.from_pretrained(tmp_path, dtype=torch.float32, device="cpu")
    assert error(model(IDS).logits, exact_logits(checkpoint, plain)) < 0.01


def test_falcon_s_subclass_of_linear_is_repacked(tmp_path):
    plain = tiny_models.decoder("falcon")
    checkpoint = Checkpoint(plain, tmp_path, gptq(), lambda name: ".h." in name)
    model = nybble.from_pretrained(tmp_path, device="cpu")
    assert isinstance(model.transformer.h[0].mlp.dense_h_to_4h, nybble.QuantizedLinear)
    assert error(model(IDS).logits, exact_logits(checkpoint, plain)) < 0.01


@pytest.mark.parametrize(
    ("case", "filename", "settings", "stem"),
    [
        (awq(64), "quant_config.json", {"w_bit": 4, "q_group_size": 64}, "model"),
        (
            gptq(),
            "quantize_config.json",
            {"bits": 4, "group_size": 128, "model_file_base_name": "g"},
            "g",
        ),
    ],
)
def test_settings_in_a_file_of_their_own(case, filename, settings, stem, tmp_path):
    plain = tiny_models.decoder()
    checkpoint = Checkpoint(plain, tmp_path, case)
    del checkpoint.config["quantization_config"]
    (tmp_path / filename).write_text(json.dumps(settings), "utf-8-sig")
    model = nybble.from_pretrained(checkpoint.save(stem=stem), device="cpu")
    assert error(model(IDS).logits, exact_logits(checkpoint, plain)) < 0.01


def test_a_loaded_model_is_like_a_converted_one(tmp_path):
    plain = tiny_models.decoder()
    plain.generation_config.max_new_tokens = 2
    Checkpoint(plain, tmp_path / "awq", awq())
    model = nybble.from_pretrained(tmp_path / "awq", device="cpu")
    assert model.generate(IDS).shape == (2, 26)
    logits = model(IDS).logits.detach()
    assert torch.equal(pickle.loads(pickle.dumps(model))(IDS).logits, logits)
    model.save_pretrained(tmp_path / "plain")
    reopened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
    assert error(reopened(IDS).logits, logits.double()) < 0.01


def test_loading_takes_little_more_memory_than_the_weights(gpu, tmp_path):
    plain = tiny_models.decoder(hidden_size=512, intermediate_size=1536, num_hidden_layers=6)
    layer_bytes = sum(2 * p.numel() for p in plain.model.layers[0].parameters())
    Checkpoint(plain, tmp_path, awq())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    final = nybble.models.weight_bytes(nybble.from_pretrained(tmp_path, device=gpu))
    assert torch.cuda.max_memory_allocated() - before <= 1.1 * final + layer_bytes


def setting(**changes):
    return lambda checkpoint: checkpoint.config["quantization_config"].update(changes)


def without(*keys):
    return lambda checkpoint: [checkpoint.tensors.pop(key) for key in keys]


def changed(key, function):
    return lambda checkpoint: function(checkpoint.tensors[key])


@pytest.mark.parametrize(
    ("case", "spoil", "message"),
    [
        (gptq(), setting(bits=3), "config.json: bits is 3, but nybble reads only 4, 8"),
        (gptq(), setting(checkpoint_format="marlin"), "checkpoint_format is 'marlin'"),
        (awq(), setting(version="gemv"), "config.json: version is 'gemv'"),
        (awq(), setting(quant_method="bitsandbytes"), "quant_method is 'bitsandbytes'"),
        (compressed(), setting(format="nvfp4-pack-quantized"), "format is 'nvfp4-pack-quantized'"),
        (compressed(type="float"), setting(), "num_bits is 4, but nybble reads only 8"),
        (
            compressed(),
            setting(transform_config={"config_groups": {"u": 1}}),
            "transform_config is",
        ),
        (compressed(), setting(config_groups=[]), "config.json has .. where"),
        (
            awq(),
            setting(group_size=64),
            r"model.safetensors: .*qzeros has shape .* the config gives",
        ),
        (gptq(), setting(bits=8), r"model.safetensors: .*qweight has shape"),
        (gptq(sym=True), setting(checkpoint_format="gptq_v2"), "zero point 7 as 'gptq_v2', but"),
        (gptq(least_zero=1), changed(f"{Q}.qzeros", lambda t: t[0, 0].fill_(-137)), "lost zero"),
        (gptq(), changed(f"{Q}.g_idx", lambda t: t[5].fill_(9)), r"g_idx\[5\] is 9"),
        (awq(), changed(f"{Q}.scales", lambda t: t[0, 3].fill_(torch.nan)), "q_proj.* is nan"),
        (awq(), without(f"{Q}.scales"), rf"model.safetensors: {Q}.scales is missing"),
        (awq(), without(f"{Q}.qweight"), "qweight is missing"),
        (awq(), without(f"{Q}.qweight", f"{Q}.qzeros", f"{Q}.scales"), f"{Q}.weight is missing"),
        (awq(), without("model.norm.weight"), "model.safetensors: model.norm.weight is missing"),
        (gptq(desc_act=True), without("model.layers.0.mlp.down_proj.g_idx"), "g_idx is missing"),
        (compressed("int", 8, -1), without(f"{Q}.weight_scale"), "weight_scale is missing"),
        (awq(), lambda c: c.config.update(intermediate_size=256), "but the config gives"),
        (awq(), lambda c: c.config.update(vocab_size=100), r"shape \[200, 128\], but config.json"),
        (awq(), lambda c: c.config.update(num_hidden_layers=1), "layers.1.* has no place"),
        (awq(), lambda c: c.config.pop("quantization_config"), "weight is missing"),
    ],
)
@pytest.mark.filterwarnings("ignore:no kernel takes")
def test_a_bad_checkpoint_is_refused(case, spoil, message, tmp_path):
    checkpoint = Checkpoint(tiny_models.decoder(), tmp_path, (dict(case[0]), case[1]))
    spoil(checkpoint)
    with pytest.raises(ValueError, match=f"the model is '{tmp_path}', which .*{message}"):
        nybble.from_pretrained(checkpoint.save(), device="cpu")


def test_bad_files_are_named(tmp_path):
    Checkpoint(tiny_models.decoder(), tmp_path, awq()).save(shards=2)
    with pytest.raises(ValueError, match="is quantized already"):
        nybble.from_pretrained(tmp_path, "w4a16")
    shard = tmp_path / "model-1.safetensors"
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(ValueError, match=r"model-1\.safetensors is cut short"):
        nybble.from_pretrained(tmp_path)
    shard.unlink()
    with pytest.raises(ValueError, match=r"model-1\.safetensors is missing"):
        nybble.from_pretrained(tmp_path)


def test_no_pickle_is_loaded_and_no_code_is_run(tmp_path):
    model = tiny_models.decoder()
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"Pickles.* are not loaded"):
        nybble.from_pretrained(tmp_path)
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ValueError, match="custom code"):
        nybble.from_pretrained(tmp_path)
    assert not (tmp_path / "ran").exists()
