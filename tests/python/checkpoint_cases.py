"""Writes random checkpoints in each format, without nybble, beside the values that they hold."""

import json

import numpy as np
import torch
from safetensors.torch import load_file, save_file

E4M3 = torch.float8_e4m3fn


def words(fields, bits, dtype=np.int32):
    """Packs along the last dimension, by sums: a field of -1 borrows from the next."""
    count = 8 * np.dtype(dtype).itemsize // bits
    fields = np.pad(fields.numpy().astype(np.int64), [(0, 0), (0, -fields.shape[1] % count)])
    shifted = fields.reshape(len(fields), -1, count) << bits * np.arange(count)
    return torch.from_numpy(shifted.sum(2).astype(dtype))


def random_layer(n, k, bits, group, symmetric, shuffled=False, least_zero=0):
    g_idx = torch.arange(k) // (k if group == -1 else group)
    groups = int(g_idx[-1]) + 1
    g_idx = g_idx[torch.randperm(k)] if shuffled else g_idx
    codes, zeros = torch.randint(2**bits, (n, k)), torch.randint(least_zero, 2**bits, (n, groups))
    zeros = torch.full_like(zeros, 2 ** (bits - 1)) if symmetric else zeros
    scales = ((torch.rand(n, groups) + 0.5) * 0.25 / 2**bits).half()
    return codes, zeros, scales, g_idx.int(), (codes - zeros[:, g_idx]) * scales[:, g_idx].double()


def awq(group=128, **extra):
    def layer(_name, n, k):
        codes, zeros, scales, _, values = random_layer(n, k, 4, group, False)
        order = torch.arange(n).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
        packed = {"qweight": words(codes[order].T, 4), "qzeros": words(zeros[order].T, 4)}
        return packed | {"scales": scales.T}, values

    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"}
    return settings | extra, layer


def gptq(bits=4, group=128, sym=False, word="int32", least_zero=0, has_g_idx=True, **extra):
    def layer(name, n, k):
        own, size = (8, 32) if "dynamic" in extra and "k_proj" in name else (bits, group)
        codes, zeros, scales, g_idx, values = random_layer(
            n, k, own, size, sym, extra.get("desc_act"), least_zero
        )
        zeros = zeros - int(extra.get("checkpoint_format") != "gptq_v2")
        tensors = {"qweight": words(codes, own, word).T, "qzeros": words(zeros.T, own, word)}
        tensors |= {"scales": scales.T, "bias": torch.zeros(n).half()}
        return tensors | ({"g_idx": g_idx} if has_g_idx else {}), values

    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym}
    return settings | {"pack_dtype": word} | extra, layer


def compressed(form="pack", bits=4, group=32, symmetric=True, inputs=None, old=False, **extra):
    strategy = extra.pop("strategy", "channel" if group == -1 else "group")

    def layer(_name, n, k):
        codes, zeros, scales, g_idx, values = random_layer(
            n, k, bits, group, symmetric, extra.get("actorder") == "group"
        )
        middle, tensors = 2 ** (bits - 1), {}
        rows = {"tensor": n, "block": 48}.get(strategy, 1)
        scales = scales[::rows]
        steps = codes - zeros[:, g_idx]
        if form == "pack":
            tensors = {"weight_packed": words(codes, bits), "weight_shape": torch.tensor([n, k])}
        elif form == "float":
            tensors["weight"] = steps = steps.to(E4M3)
        else:
            tensors["weight"] = (codes - middle).to(torch.int8)
        values = steps.double() * scales[torch.arange(n) // rows][:, g_idx].double()
        tensors["weight_scale"] = scales.flatten() if strategy == "tensor" else scales
        if not symmetric:
            plain = (zeros - middle).to(torch.int8)
            tensors["weight_zero_point"] = plain if old else words(zeros.T, bits).T
        if extra.get("actorder") == "group":
            tensors["weight_g_idx"] = g_idx
        if inputs and not inputs.get("dynamic"):
            tensors["input_scale"] = torch.tensor([0.0625]).half()
        return tensors, values

    kind = "float" if form == "float" else "int"
    weights = {"num_bits": bits, "type": kind, "symmetric": symmetric, "strategy": strategy}
    weights |= {"group_size": group, "block_structure": [48, group]} | extra
    entry = {"targets": ["Linear"], "weights": weights}
    entry["input_activations"] = inputs and {"num_bits": 8, "type": kind} | inputs
    settings = {"quant_method": "compressed-tensors", "format": f"{form}-quantized"}
    return settings | {"config_groups": {"group_0": entry}, "ignore": ["lm_head"]}, layer


class Checkpoint:
    """`save` may follow changes to `tensors` and `config`. `values` has the plain weights."""

    def __init__(self, model, folder, case, wanted=lambda name: ".layers." in name):
        self.folder = folder
        model.half().save_pretrained(folder)
        self.tensors = load_file(folder / "model.safetensors")
        self.tensors = {key: tensor.clone() for key, tensor in self.tensors.items()}
        self.values = dict(self.tensors)
        self.config = json.loads((folder / "config.json").read_text())
        self.config["quantization_config"], layer = case
        for key, weight in list(self.tensors.items()):
            name = key.removesuffix(".weight")
            if weight.dim() == 2 and len(weight) > 2 and wanted(name):
                del self.tensors[key]
                tensors, self.values[key] = layer(name, *weight.shape)
                self.tensors = {f"{name}.{k}": t for k, t in tensors.items()} | self.tensors
        self.save()

    def save(self, shards=1, stem="model"):
        for path in self.folder.glob("*.safetensors*"):
            path.unlink()
        (self.folder / "config.json").write_text(json.dumps(self.config))
        names = [f"{stem}-{i}.safetensors" for i in range(shards)]
        names = names if shards > 1 else [f"{stem}.safetensors"]
        files = {key: names[i % shards] for i, key in enumerate(sorted(self.tensors))}
        for name in names:
            part = {key: t.contiguous() for key, t in self.tensors.items() if files[key] == name}
            save_file(part, self.folder / name, {"format": "pt"})
        if shards > 1:
            index = self.folder / f"{stem}.safetensors.index.json"
            index.write_text(json.dumps({"weight_map": files}))
        return self.folder
