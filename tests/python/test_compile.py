import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import nybble
import tiny_models


def operators(device):
    """A function that calls every operator on tensors, in each of its forms."""

    def randn(*shape):
        return torch.randn(shape, device=device).half()

    packed, int8 = (nybble.quantize(randn(64, 128), scheme) for scheme in ("w4a16", "w8a8"))
    dense, bias, scale = randn(64, 128), randn(64), torch.tensor(0.05, device=device)
    ffn = nybble.Int8FeedForward.from_float(dense, bias, dense.T, None, randn(32, 128))
    table = torch.tensor([[1], [0]], dtype=torch.int32, device=device)
    lengths = torch.ones(2, dtype=torch.int32, device=device)

    def run(x):
        codes, scales = nybble.quantize_activations(x)
        y = nybble.linear(nybble.rms_norm(x, dense[0]), packed, bias)
        nybble.linear(x, dense, residual=y, out=y)
        q, k, v = (x[:2].view(2, 2, 64) * factor for factor in (1, 2, 3))
        caches = [x.new_zeros(2, 16, 2, 64) for _ in range(2)]
        nybble.append_kv(k, v, *caches, 16 * table[:, 0], q=q, q_norm=bias)
        fused = nybble.append_and_attend(4 * k, k, v, *caches, 16 * table[:, 0], lengths, table)
        attended, lse = nybble.attention(
            q[:, None], *caches, True, 0.1, 8, kv_lens=lengths, page_table=table, return_lse=True
        )
        return (
            y,
            q,
            fused,
            nybble.linear(x, packed, activation="silu", gate="interleaved", norm=dense[1]),
            nybble.linear(codes, int8, x_scale=scales, out_dtype=torch.float32),
            nybble.quantize_activations(x, "w8a8", scale)[0],
            ffn(x),
            *nybble.merge_attention([attended, -2 * attended], [lse, lse]),
            nybble.sample(x),
        )

    return run


@pytest.mark.filterwarnings("error:Dynamo detected")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_operators_compile_as_one_graph(device, backend):
    torch.compiler.reset()
    run = operators(device)
    compiled = torch.compile(run, fullgraph=True, backend=backend)
    for tokens in (3, 20, 9):
        x = torch.randint(-8, 8, (tokens, 128), device=device).half() / 4
        torch.testing.assert_close(compiled(x), run(x), rtol=0, atol=0)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.namespace == "nybble" and all(str(r.type) == "Tensor" for r in op._schema.returns):
            self.seen[op] = tree_map_only(torch.Tensor, torch.clone, args)
        return result


def test_operators_pass_opcheck(device):
    run = operators(device)
    with Calls() as calls:
        run(torch.randn(5, 128, device=device).half())
        weight = nybble.quantize(torch.randn(32, 128, device=device))
        nybble.Weight.from_codes(*weight.unpack()).dequantize()
    assert len(calls.seen) == 16
    for op, args in calls.seen.items():
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize("has_grad", [False, True])
def test_a_converted_model_compiles(device, has_grad):
    torch.compiler.reset()
    model = nybble.convert(tiny_models.decoder("qwen2").half(), device=device)
    ids = torch.arange(12, device=device)[None]
    with torch.set_grad_enabled(has_grad):
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(compiled(ids).logits, model(ids).logits, rtol=0, atol=0.02)
