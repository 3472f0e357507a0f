import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import prune

import nybble
import tiny_models
from nybble.models import weight_bytes
from reference import BAD_ARGUMENT

TOKENS = torch.arange(24).reshape(2, 12)


@pytest.fixture(params=[tiny_models.llama, tiny_models.gpt2])
def make_model(request):
    return request.param


def quantized_layers(model):
    return {n: m for n, m in model.named_modules() if isinstance(m, nybble.QuantizedLinear)}


@torch.inference_mode()
def logits(model):
    return model(TOKENS.to(model.device)).logits.double().cpu()


@pytest.mark.parametrize("scheme", ["w4a16", "w8a16"])
def test_logits_match_the_dequantized_weights_in_torch(device, dtype, make_model, scheme):
    plain = make_model().to(device, dtype)
    model = nybble.convert(copy.deepcopy(plain), scheme)
    assert len(quantized_layers(model)) in (8, 14)
    for name, layer in quantized_layers(model).items():
        original = plain.get_submodule(name)
        values = layer.weight.dequantize(torch.float32)
        before = original.weight if isinstance(original, nn.Linear) else original.weight.T
        assert (values - before).norm() < 0.15 * before.norm()
        original.weight.data = values if isinstance(original, nn.Linear) else values.T
    exact = logits(copy.deepcopy(plain).double())
    assert (logits(model) - exact).norm() <= 2 * (logits(plain.to(dtype)) - exact).norm()


def test_gradients_pass_through_the_layers(device, make_model):
    model = nybble.convert(make_model().to(device, torch.float16)).requires_grad_()
    plain = make_model().to(device, torch.float64)
    plain.load_state_dict(model.state_dict())
    direction = torch.randn(logits(model).shape, device=device)
    for each in (model, plain):
        (each(TOKENS.to(device)).logits * direction).sum().backward()
    for name, parameter in model.named_parameters():
        exact = plain.get_parameter(name).grad
        assert (parameter.grad - exact).norm() <= 0.01 * exact.norm(), name


def test_tangents_pass_through_the_layers(device, make_model):
    # The rest stays in float32, since torch's own tangents for GPT-2 are NaN in float16.
    model = nybble.convert(make_model().to(device))
    plain = make_model().to(device, torch.float64)
    plain.load_state_dict(model.state_dict())
    directions = {name: p.std() * torch.randn_like(p) for name, p in model.named_parameters()}

    def tangent(each):
        def run(parameters):
            return torch.func.functional_call(each, parameters, TOKENS.to(device)).logits

        own = {name: each.get_parameter(name).detach() for name in directions}
        steps = {name: step.to(each.dtype) for name, step in directions.items()}
        with sdpa_kernel(SDPBackend.MATH):
            return torch.func.jvp(run, (own,), (steps,))[1]

    exact = tangent(plain)
    assert (tangent(model) - exact).norm() <= 0.01 * exact.norm()


@pytest.mark.parametrize("scheme", ["w4a16", "w8a8"])
@pytest.mark.parametrize("jacobian", [torch.func.jacfwd, torch.func.jacrev])
def test_a_layers_jacobians_are_its_weight_and_the_identity(device, scheme, jacobian):
    layer = nybble.convert(nn.Sequential(nn.Linear(128, 64)), scheme, device=device)[0]
    operands = torch.randn(128, device=device), layer.bias.detach()

    def run(x, bias):
        return torch.func.functional_call(layer, {"bias": bias}, x)

    assert torch.equal(jacobian(run, 0)(*operands), layer.weight.dequantize(torch.float32))
    assert torch.equal(jacobian(run, 1)(*operands).float(), torch.eye(64, device=device))


def test_a_float32_model_stays_float32(make_model):
    plain = make_model()
    model = nybble.convert(copy.deepcopy(plain), "w8a16")
    assert model(TOKENS).logits.dtype == torch.float32
    assert (logits(model) - logits(plain)).norm() < 0.03 * logits(plain).norm()


def test_the_head_stays_and_the_old_weights_go(make_model):
    model = make_model()
    head, before = model.get_output_embeddings(), weight_bytes(model)
    matrices = [
        weakref.ref(p) for name, p in model.named_parameters() if "mlp" in name and p.dim() == 2
    ]
    nybble.convert(model)
    gc.collect()
    assert model.get_output_embeddings() is head
    assert matrices
    assert not any(matrix() is not None for matrix in matrices)
    assert weight_bytes(model) < before / 2


def test_which_layers_are_replaced():
    shared, tied, embedding = nn.Linear(128, 128), nn.Linear(128, 64), nn.Embedding(64, 128)
    tied.weight = embedding.weight
    layers = {"a": shared, "b": shared, "tied": tied, "embedding": embedding}
    layers |= {"tiny": nn.Linear(128, 1), "attention": nn.MultiheadAttention(128, 2)}
    layers |= {name: nn.Sequential(nn.Linear(128, 128)) for name in ("up", "upper")}
    layers |= {f"lora_{side}": nn.ModuleDict({"default": nn.Linear(128, 128)}) for side in "AB"}
    model = nybble.convert(nn.ModuleDict(layers), skip=["up"])
    assert list(quantized_layers(model)) == ["a", "upper.0"]
    assert model["a"] is model["b"]


@pytest.mark.parametrize("kind", ["falcon", "mamba", "longcat", "rwkv"])
def test_models_that_subclass_a_layer_or_read_its_weight(kind):
    plain = tiny_models.decoder(kind).half()
    model = nybble.convert(copy.deepcopy(plain))
    assert quantized_layers(model)
    plain.load_state_dict(model.state_dict())
    exact = logits(plain.float())
    assert (logits(model) - exact).norm() < 0.01 * exact.norm()


def double_the_forward(layer):
    layer.forward = lambda x: 2 * nn.Linear.forward(layer, x)


@pytest.mark.parametrize(
    ("change", "replaced"),
    [
        (lambda layer: layer.register_forward_hook(lambda _, _x, y: 2 * y), True),
        (lambda layer: layer.register_forward_pre_hook(lambda _, x: 2 * x[0]), True),
        (lambda layer: layer.register_forward_hook(lambda *a: 2 * a[3], with_kwargs=True), True),
        (lambda layer: layer.register_full_backward_hook(lambda _, g, _g: (2 * g[0],)), True),
        (double_the_forward, False),
        (lambda layer: prune.l1_unstructured(layer, "weight", 0.5), False),
        (lambda layer: prune.l1_unstructured(layer, "bias", 0.5), False),
        (nn.utils.parametrizations.weight_norm, False),
    ],
)
def test_what_was_added_to_a_layer_still_acts(change, replaced):
    model = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128))
    x = torch.randn(4, 128, requires_grad=True)

    def results():
        y = model(x)
        return y, *torch.autograd.grad(y.sum(), x)

    change(model[0])
    before = results()
    nybble.convert(model, "w8a16")
    assert list(quantized_layers(model)) == ["0"] * replaced + ["1"]
    for now, exact in zip(results(), before, strict=True):
        assert (now - exact).norm() < 0.02 * exact.norm()


def test_a_hook_from_before_is_called_until_it_is_removed():
    model, calls = tiny_models.decoder().half(), []
    with model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: calls.append(1)):
        nybble.convert(model).generate(TOKENS, min_new_tokens=3, max_new_tokens=3)
    logits(model)
    assert len(calls) == 3


@torch.no_grad()
def test_the_encoder_of_torch():
    layer = nn.TransformerEncoderLayer(128, 4, 256, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 9, 128)
    padding = torch.arange(9) >= torch.tensor([[5], [9]])
    exact = torch.cat([model(x[0, :5]), model(x[1])])
    y = nybble.convert(model, "w8a16")(x, src_key_padding_mask=padding)
    assert len(quantized_layers(model)) == 4
    assert (y[~padding] - exact).norm() < 0.01 * exact.norm()


def test_a_bad_layer_leaves_the_model_unchanged():
    model = tiny_models.llama()
    model.model.layers[1].mlp.up_proj.weight.data[3, 4] = torch.nan
    with pytest.raises(BAD_ARGUMENT, match=r"layers\.1\.mlp\.up_proj: .*weight\[3, 4\] is nan"):
        nybble.convert(model)
    assert not quantized_layers(model)


def test_convert_refuses():
    with pytest.raises(ValueError, match="skip has 'mpl', but the model has no module"):
        nybble.convert(tiny_models.llama(), skip=["mpl"])
    with pytest.raises(ValueError, match="a Linear, holds no linear layer"):
        nybble.convert(nn.Linear(128, 128))
    with pytest.raises(TypeError, match="model is a str"):
        nybble.convert("gpt2")


def test_moving_a_model_moves_its_weights(gpu, make_model):
    model = nybble.convert(make_model())
    on_cpu = logits(model)
    assert (logits(model.to(gpu)) - on_cpu).norm() < 0.01 * on_cpu.norm()
    assert torch.equal(logits(model.cpu()), on_cpu)


def test_a_state_dict_loads_back_unchanged(make_model):
    model = nybble.convert(make_model(), symmetric=True)
    before = logits(model)
    model.load_state_dict(model.state_dict())
    assert torch.equal(logits(model), before)


def test_a_layer_opens_as_version_0_1_pickled_it():
    layer, x = nybble.QuantizedLinear(nybble.quantize(torch.randn(8, 32))), torch.randn(2, 32)
    state = {k: v for k, v in vars(layer).items() if k not in ("_source", "_place", "x_scale")}
    opened = nybble.QuantizedLinear.__new__(nybble.QuantizedLinear)
    opened.__setstate__(state | {"weight": layer.weight})
    assert torch.equal(opened(x), layer(x))


def test_loading_other_weights_quantizes_them(make_model):
    model, other = nybble.convert(make_model().bfloat16()), make_model().bfloat16()
    model.load_state_dict(other.state_dict())
    assert torch.equal(logits(model), logits(nybble.convert(other)))


def test_a_saved_model_opens_in_transformers(make_model, tmp_path):
    model = nybble.convert(make_model())
    model.save_pretrained(tmp_path)
    reopened = type(model).from_pretrained(tmp_path)
    assert (logits(reopened) - logits(model)).norm() < 0.01 * logits(model).norm()


def test_a_cut_off_download_names_the_model(tmp_path):
    tiny_models.llama().save_pretrained(tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1000])
    with pytest.raises(ValueError, match=f"the model is '{tmp_path}', which cannot be loaded"):
        nybble.from_pretrained(tmp_path)


def test_a_base_model_loads_as_one_though_its_config_names_a_head(tmp_path):
    whole = tiny_models.llama()
    whole.model.save_pretrained(tmp_path)
    whole.config.architectures = [type(whole).__name__]
    whole.config.save_pretrained(tmp_path)
    model = nybble.from_pretrained(tmp_path, device="cpu")
    assert type(model) is type(whole.model)
    assert torch.equal(model(TOKENS)[0], whole.model(TOKENS)[0])


def test_a_model_that_has_lost_its_head_is_refused(tmp_path):
    whole = tiny_models.llama()
    whole.save_pretrained(tmp_path, state_dict=whole.model.state_dict(prefix="model."))
    with pytest.raises(ValueError, match=r"lm_head\.weight is missing.* `convert`"):
        nybble.from_pretrained(tmp_path)


def test_from_pretrained_is_load_then_convert(device, make_model, tmp_path):
    plain = make_model()
    plain.save_pretrained(tmp_path)
    model = nybble.from_pretrained(tmp_path, "w4a16", device=device, group_size=32)
    assert type(model) is type(plain)
    assert torch.equal(logits(model), logits(nybble.convert(plain.to(device), group_size=32)))
    assert not quantized_layers(nybble.from_pretrained(tmp_path, device=device))
