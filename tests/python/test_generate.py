import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers

import nybble
import tiny_models
from nybble.decoding import session

FAMILY = ["llama", "biased", "mistral", "qwen2", "qwen3", "phi3", "gemma", "gemma2", "gemma3"]


def converted(device, kind="llama", scheme="w8a16", dtype=torch.float16, **options):
    return nybble.convert(tiny_models.decoder(kind).to(dtype), scheme, device=device, **options)


def exact_twin(model):
    """The plain model in fp64, on the dequantized weights."""
    twin = type(model)(copy.deepcopy(model.config)).double().eval()
    twin.load_state_dict(model.state_dict())
    for name, layer in model.named_modules():
        if isinstance(layer, nybble.QuantizedLinear):
            twin.get_submodule(name).weight.data.copy_(layer.weight.dequantize(torch.float32))
    for name, buffer in model.named_buffers():
        twin.get_buffer(name).copy_(buffer)
    return twin.requires_grad_(False)


def error(logits, exact):
    return float((logits.double().cpu() - exact).norm() / exact.norm())


def prompts(device, lengths=(9, 1, 30)):
    ids = torch.randint(1, 200, (len(lengths), max(lengths)))
    mask = torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.long().to(device)}


def assert_greedy(model, given, text, slack=0.03):
    """Each new token is the best one, or ties with it, by the exact logits."""
    twin, start = exact_twin(model), given["input_ids"].shape[1]
    for row, mask in zip(text.cpu(), given["attention_mask"], strict=True):
        logits = twin(row[None, start - int(mask.sum()) : -1]).logits[0, start - len(row) :]
        chosen = logits.gather(1, row[start:, None])[:, 0]
        assert (logits.max(1).values - chosen).max() <= slack


@pytest.mark.parametrize("kind", FAMILY)
def test_both_paths_give_the_exact_logits(device, dtype, kind):
    model = converted(device, kind, "w4a16", dtype)
    ids = torch.randint(200, (3, 40))
    exact = exact_twin(model)(ids).logits
    with torch.no_grad():
        plain = error(exact_twin(model).to(dtype)(ids).logits, exact)
        assert error(model(ids.to(device)).logits, exact) <= 2 * plain
    for prompt in (None, 1, 33):
        assert error(nybble.fused_logits(model, ids.to(device), prompt), exact) <= 1.5 * plain


@pytest.mark.parametrize(
    ("scheme", "skip", "bound"),
    [
        ("w8a16", ["k_proj", "up_proj"], 0.005),
        ("w8a8", [], 0.06),
        ("w4a8", [], 0.06),
        ("fp8", [], 0.2),
    ],
)
def test_other_schemes_and_layers_that_do_not_stack(device, scheme, skip, bound):
    model, ids = converted(device, "biased", scheme, skip=skip), torch.randint(200, (2, 24))
    exact = exact_twin(model)(ids).logits
    assert error(nybble.fused_logits(model, ids, 20), exact) < bound


@pytest.mark.parametrize("skip", [[], ["gate_up_proj"]])
def test_a_joined_gate_keeps_its_rows_in_order(device, skip):
    plain = tiny_models.decoder("phi3").half()
    plain.model.layers[0].mlp.gate_up_proj.bias = torch.nn.Parameter(torch.randn(640).half())
    values = plain.model.layers[0].mlp.gate_up_proj.weight.detach().clone()
    model, ids = (
        nybble.convert(plain, "w8a16", skip=skip, device=device),
        torch.randint(200, (2, 9)),
    )
    assert error(model.state_dict()["model.layers.0.mlp.gate_up_proj.weight"], values) < 0.01
    with torch.no_grad():
        assert error(nybble.fused_logits(model, ids, 5), model(ids.to(device)).logits.cpu()) < 0.01


def test_long_rope_is_fused_until_it_changes():
    rope = {"rope_type": "longrope", "short_factor": [1.5] * 16, "long_factor": [9.0] * 16}
    plain = tiny_models.decoder("phi3", rope_parameters=rope, original_max_position_embeddings=32)
    model, ids = nybble.convert(plain.half(), "w8a16"), torch.randint(200, (1, 33))
    assert (
        error(nybble.fused_logits(model, ids[:, :32]), exact_twin(model)(ids[:, :32]).logits)
        < 0.005
    )
    with pytest.raises(ValueError, match="'longrope', changes after 32 tokens"):
        nybble.fused_logits(model, ids)


def test_a_partial_rope_takes_the_ordinary_path():
    model = nybble.convert(tiny_models.decoder("phi3", partial_rotary_factor=0.75).half())
    with pytest.raises(ValueError, match="turns only a part of each head"):
        model.generate(torch.tensor([[5, 6]]), max_new_tokens=2, fused=True)


def test_a_changed_norm_of_gemma_reaches_the_next_call(device):
    model, given = converted(device, "gemma3"), prompts(device)
    model.generate(**given, max_new_tokens=9, fused=True)
    model.model.norm.weight.data.normal_()
    assert_greedy(model, given, model.generate(**given, max_new_tokens=9, fused=True))


def test_an_fp8_cache(device):
    model, ids = converted(device), torch.randint(200, (2, 24))
    logits = nybble.fused_logits(model, ids, 20, kv_dtype=torch.float8_e4m3fn)
    assert 0.01 < error(logits, exact_twin(model)(ids).logits) < 0.15


@pytest.mark.parametrize("kind", FAMILY)
def test_greedy_text_for_unequal_prompts(device, kind):
    model, given = converted(device, kind), prompts(device)
    text = model.generate(**given, max_new_tokens=20, fused=True)
    assert text.shape == (3, 50)
    assert not text.is_inference()
    assert torch.equal(text[:, :30], given["input_ids"])
    assert_greedy(model, given, text)


def test_the_cache_grows_and_prompts_take_several_passes(device, monkeypatch):
    monkeypatch.setattr(session, "_SPARE_TOKENS", 20)
    monkeypatch.setattr(session, "_PASS_TOKENS", 50)
    monkeypatch.setattr(session, "_KEPT_SHARE", 1000)
    model = converted(device)
    for lengths in [(120, 3, 60), (2, 200, 50), (5, 5, 5)]:
        given = prompts(device, lengths)
        assert_greedy(model, given, model.generate(**given, max_new_tokens=90, fused=True))


def test_the_cache_follows_the_tokens_in_use(device):
    with session.open_session(converted(device), 2, most_steps=10**9) as opened:
        opened.prefill([torch.ones(1000, dtype=torch.long), torch.ones(1, dtype=torch.long)])
        assert opened._cache.nbytes <= 512 * (1001 + 2 * (256 + 64))


class Recorder:
    def __init__(self):
        self.events = []

    def put(self, tokens):
        self.events.append(tokens.tolist())

    def end(self):
        self.events.append("end")


STOPS = {"eos_token_id": list(range(0, 200, 9)), "pad_token_id": 1}


@pytest.mark.parametrize(
    "options",
    [
        STOPS,
        STOPS | {"min_new_tokens": 6},
        STOPS | {"min_length": 35, "repetition_penalty": 1.5},
        {"max_new_tokens": 1},
        {"do_sample": True},
        {
            "do_sample": True,
            "top_k": 0,
            "top_p": 0.7,
            "temperature": 0.6,
            "num_return_sequences": 2,
        },
        STOPS | {"do_sample": True, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.2},
    ],
)
def test_options_give_what_transformers_gives(device, options):
    """Without their output layers the two paths have the same logits, so no tie can part them."""
    plain = tiny_models.decoder().half()
    plain.model.embed_tokens.weight.data = torch.randint(2, (200, 128)).half() * 2 - 1
    plain.lm_head.weight.data = torch.randint(-255, 256, (200, 128)).half() / 1024
    plain.model.norm.weight.data.fill_(1)
    for layer in plain.model.layers:
        layer.self_attn.o_proj.weight.data.zero_()
        layer.mlp.down_proj.weight.data.zero_()
    model, given = nybble.convert(plain, "w8a16", device=device), prompts(device)
    results = []
    for fused in (True, False):
        torch.manual_seed(1)
        streamer = Recorder()
        arguments = given | {"max_new_tokens": 25, "streamer": streamer} | options
        results.append((model.generate(**arguments, fused=fused).tolist(), streamer.events))
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "beam_search"),
        ({"no_repeat_ngram_size": 2}, "NoRepeatNGramLogitsProcessor"),
        ({"attention_mask": torch.tensor([[1, 0, 1]])}, "more than padding on the left"),
        ({"position_ids": torch.tensor([[4, 5, 6]])}, "position_ids is given"),
        ({"cache_implementation": "static"}, "cache_implementation is 'static'"),
    ],
)
def test_other_options_take_the_ordinary_path(options, reason):
    model, ids = converted("cpu"), torch.tensor([[5, 6, 7]])
    with pytest.raises(ValueError, match=f"the fused decoder cannot run, since .*{reason}"):
        model.generate(ids, max_new_tokens=4, fused=True, **options)
    expected = type(model).generate(model, ids, max_new_tokens=4, **options)
    assert torch.equal(model.generate(ids, max_new_tokens=4, **options), expected)


def test_hooks_and_foreign_modules_are_not_bypassed():
    model, ids, calls = converted("cpu"), torch.tensor([[5, 6, 7]]), []
    mlp = model.model.layers[1].mlp
    with mlp.register_forward_hook(lambda *_: calls.append(1)):
        model.generate(ids, max_new_tokens=3)
    assert len(calls) == 3
    mlp.down_proj = torch.nn.Sequential(mlp.down_proj)
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.down_proj is a Sequential"):
        model.generate(ids, max_new_tokens=3, fused=True)


def test_patches_outside_the_model_are_not_bypassed(monkeypatch):
    model, ids = converted("cpu"), torch.tensor([[5, 6, 7]])
    plain = model.generate(ids, max_new_tokens=8, fused=True)

    def assert_acts(reason):
        assert not torch.equal(model.generate(ids, max_new_tokens=8), plain)
        with pytest.raises(ValueError, match=reason):
            model.generate(ids, max_new_tokens=8, fused=True)

    def negate_logits(module, _args, result):
        return -result if module is model.lm_head else None

    with torch.nn.modules.module.register_module_forward_hook(negate_logits):
        assert_acts("a hook is registered for all modules")
    with monkeypatch.context() as patch:
        patch.setattr(type(model.model.layers[0].mlp), "forward", lambda _, x: -x)
        assert_acts(r"layers\.0\.mlp has a hook, or a forward of its own")
    transformers.AttentionInterface.register("idle", lambda _, q, *_a, **_k: (0 * q, None))
    model.set_attn_implementation("idle")
    assert_acts("its attention, 'idle', is not")


def test_changed_weights_reach_the_next_call(device, monkeypatch):
    monkeypatch.setattr(session, "_KEPT_SHARE", 1000)
    model, given = converted(device, "biased"), prompts(device)
    model.generate(**given, max_new_tokens=9, fused=True)
    model.model.layers[0].self_attn.v_proj.bias.data += 1
    assert_greedy(model, given, model.generate(**given, max_new_tokens=9, fused=True))
    model.load_state_dict(tiny_models.decoder("biased").state_dict())
    assert_greedy(model, given, model.generate(**given, max_new_tokens=9, fused=True))


def test_the_default_device_does_not_matter(device):
    model, given = converted(device), prompts(device) | {"max_new_tokens": 5, "fused": True}
    text = model.generate(**given, repetition_penalty=1.2)
    with torch.device("meta" if device.type == "cpu" else device):
        assert torch.equal(model.generate(**given, repetition_penalty=1.2), text)


def test_stacked_layers_stay_apart_outside_their_parent():
    attention = converted("cpu").model.layers[0].self_attn
    x = torch.randn(2, 128).half()
    attention.q_proj(x)
    assert attention.q_proj.stored is attention.k_proj.stored
    assert torch.equal(attention.k_proj(x.neg_()), nybble.linear(x, attention.k_proj.weight))


def test_a_model_copies_pickles_and_is_freed(device):
    model, given = converted(device), prompts(device)
    text = model.generate(**given, max_new_tokens=5)
    others = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.stored)
    del model
    gc.collect()
    assert weight() is None
    for other in others:
        assert torch.equal(other.generate(**given, max_new_tokens=5, fused=True), text)


@pytest.mark.parametrize("make_model", [tiny_models.llama, tiny_models.gpt2])
def test_a_prompt_past_the_context_is_refused(make_model):
    model = nybble.convert(make_model().half())
    with pytest.raises(ValueError, match="the prompt has 65 tokens, but the model's context is 64"):
        model.generate(torch.ones(1, 65, dtype=torch.long), max_new_tokens=1)


def test_a_token_outside_the_vocabulary_is_refused(device):
    with pytest.raises(ValueError, match="has the token 200, but must have 0 to 199"):
        converted(device).generate(torch.tensor([[1, 200]], device=device), max_new_tokens=1)


def test_a_trained_model_writes_the_same_text_on_both_paths():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = nybble.from_pretrained(name, "w8a16", torch.float16, "cpu")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    given = tokenizer(["The capital of France is", "1, 2, 3,"], return_tensors="pt", padding=True)
    fused, ordinary = (model.generate(**given, max_new_tokens=16, fused=f) for f in (True, False))
    assert torch.equal(fused, ordinary)
    assert "Paris" in tokenizer.decode(fused[0])
