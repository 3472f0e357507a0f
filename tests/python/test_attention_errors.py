import re

import pytest
import torch

import nybble
from attention_cases import E4M3, Batch, integers
from reference import BAD_ARGUMENT


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda a: {"q": a["q"][:, :, :7]},
            "q has 7 heads, but must have a positive multiple of k's 2",
        ),
        (
            lambda a: {"q": a["q"][..., :60]},
            "q has the head size 60, but it must be a multiple of 8",
        ),
        (lambda a: {"q": a["q"].repeat(1, 1, 1, 5)}, "q has the head size 320"),
        (lambda a: {"q": a["q"][0]}, "q has 3 dimensions, but must have 4 without q_starts"),
        (lambda a: {"q": a["q"][0, 0]}, "q and v have 2 and 4 dimensions"),
        (lambda a: {"q": a["q"].float()}, "q has dtype float32"),
        (lambda a: {"q": a["q"].to(E4M3)}, "k has dtype bfloat16, but must be float8_e4m3fn"),
        (lambda a: {"q": None}, "q is a NoneType"),
        (lambda a: {"k": None}, "k is None"),
        (
            lambda a: {"k": a["k"].half()},
            "k has dtype float16, but must be bfloat16 or float8_e4m3fn",
        ),
        (
            lambda a: {"k": a["k"][..., :32]},
            "k has shape [12, 16, 2, 32], but must have [12, 16, 2, 64]",
        ),
        (lambda a: {"v": a["v"].to(E4M3)}, "v has dtype float8_e4m3fn, but must be bfloat16"),
        (lambda a: {"v": a["v"][:3]}, "v has shape [3, 16, 2, 64]"),
        (lambda a: {"v": a["v"].repeat(1, 1, 1, 2)}, "v has the head size 128"),
        (lambda a: {n: a[n][:, :12] for n in "kv"}, "k has pages of 12 keys"),
        (lambda a: {"page_table": None}, "k has 12 sequences, but q has 2"),
        (
            lambda a: {"page_table": a["page_table"][:1]},
            "page_table has shape [1, 3], but must have [2, 3]",
        ),
        (lambda a: {"page_table": a["page_table"].long()}, "page_table has dtype Long"),
        (lambda a: {"kv_lens": [3, 4]}, "kv_lens is a list, but must be a torch.Tensor"),
        (
            lambda a: {"kv_lens": a["kv_lens"].float()},
            "kv_lens has dtype float32, but must be int32",
        ),
        (lambda a: {"window": 0}, "window is 0, but must be from 1"),
        (lambda a: {"window": 2.5}, "window is a float, but must be an int"),
        (lambda a: {"chunk": 24}, "chunk is 24, but must be a power of two"),
        (lambda a: {"softcap": -1}, "softcap is -1"),
        (lambda a: {"scale": torch.nan}, "scale is nan, but must be finite"),
        (
            lambda a: {"k_scale": a["q"].float()[0, 0, 0]},
            "k_scale has shape [64], but must have [1]",
        ),
        (lambda a: {"v_scale": "1"}, "v_scale is a str, but must be a number"),
        (lambda a: {"out_scale": 0}, "out_scale is 0"),
        (lambda a: {"sinks": a["q"].float()[0, 0, 0]}, "sinks has shape [64], but must have [8]"),
        (lambda a: {"tree_offsets": a["kv_lens"]}, "there is no tree mask"),
        (lambda a: {"tree_mask": a["page_table"][..., None]}, "the tree mask has shape [2, 3, 1]"),
        (lambda a: {"out": a["q"]}, "out shares memory with q"),
        (lambda a: {"out": a["out"][:1].expand(2, -1, -1, -1)}, "so its elements overlap"),
        (lambda a: {"out_dtype": torch.float16}, "out has dtype torch.bfloat16, but out_dtype"),
        (lambda a: {"out_dtype": "fp4"}, "out_dtype is 'fp4'"),
        (
            lambda a: {"out_dtype": "nvfp4"},
            "out has shape [2, 1, 8, 64], but must have [2, 1, 8, 32]",
        ),
        (lambda a: {"mask": True}, "unexpected keyword argument 'mask'"),
    ],
)
def test_the_query_gives_the_error_of_the_call(device, change, message):
    batch = Batch(device, [1, 1], [20, 40])
    arguments = batch.arguments()
    arguments["out"] = batch.poisoned(arguments["q"], torch.bfloat16)
    assert nybble.why_attention_is_unsupported(**arguments) is None
    changed = arguments | change(arguments)
    reason = nybble.why_attention_is_unsupported(**changed)
    assert message in reason
    with pytest.raises(BAD_ARGUMENT, match=re.escape(reason)):
        nybble.attention(**changed)
    assert arguments["out"].isnan().all()


@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("kv_lens", 1, 1025, r"kv_lens\[1\] is 1025, but must be from 0 to 1024"),
        ("kv_lens", 1, -1, r"kv_lens\[1\] is -1"),
        ("kv_lens", 1, 2**31 - 1, r"kv_lens\[1\] is 2147483647"),
        ("page_table", (1, 0), 98, r"page_table\[1, 0\] is 98, but the cache has 98 pages"),
        ("page_table", (1, 9), 2**31 - 1, r"page_table\[1, 9\] is 2147483647"),
        ("v_page_table", (1, 15), -1, r"v_page_table\[1, 15\] is -1"),
    ],
)
@pytest.mark.parametrize("q_len", [1, 100])
def test_a_bad_length_or_page_spoils_only_its_sequence(device, q_len, name, index, value, message):
    batch = Batch(device, [q_len] * 3, [1000] * 3, layout="two tables", page=64)
    arguments = batch.arguments()
    good = nybble.attention(**arguments)
    arguments[name][index] = value
    if device.type == "cpu":
        with pytest.raises(BAD_ARGUMENT, match=message):
            nybble.attention(**arguments)
        return
    out = nybble.attention(**arguments, out=torch.zeros_like(good))
    assert out[1].isnan().all()
    torch.testing.assert_close(out[::2], good[::2], rtol=0, atol=2e-3)


@pytest.mark.parametrize("name", ["q_starts", "kv_starts"])
@pytest.mark.parametrize(
    "starts", [[0, 200, 100, 300], [0, 100, 200, 2**31 - 1], [-5, 100, 200, 300]]
)
def test_cumulative_lengths_stay_inside_the_buffers(device, name, starts):
    batch = Batch(device, [100] * 3, [100] * 3, layout="packed")
    arguments = batch.arguments() | {name: integers(starts, device)}
    buffer = torch.zeros(900, 8, 64, dtype=torch.bfloat16, device=device)
    if device.type == "cpu":
        with pytest.raises(BAD_ARGUMENT, match=rf"{name}\[\d\] is"):
            nybble.attention(**arguments)
        return
    nybble.attention(**arguments, out=buffer[300:600])
    assert (buffer[:300] == 0).all()
    assert (buffer[600:] == 0).all()
