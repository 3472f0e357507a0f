"""Loads a quantized checkpoint through Transformers' quantizer interface.

Transformers loads what is not quantized. Each quantized layer gets an empty weight from it, and is
then read from the files and repacked, one at a time.
"""

import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils import logging
from transformers.utils.quantization_config import QuantizationConfigMixin

from nybble._schemes import FLOAT_DTYPES
from nybble._weight import Weight
from nybble.checkpoints.files import LayerTensors, TensorFiles
from nybble.checkpoints.stored import Format, StoredLayer
from nybble.layers import QuantizedLinear, dense_layer, is_replaceable, matrix_of

_METHOD = "nybble"

# Is given each layer, by name, and returns the module that goes in its place.
Place = Callable[[str, nn.Module], nn.Module]


@register_quantization_config(_METHOD)
class Repacking(QuantizationConfigMixin):
    """The job for `Repacker`. `state_dict` is what Transformers is to load."""

    def __init__(
        self, files: TensorFiles, form: Format, device: torch.device, place: Place
    ) -> None:
        self.quant_method = _METHOD  # type: ignore[assignment]
        self.files, self.format, self.device, self.place = files, form, device, place
        parts = [key.rpartition(".") for key in files.names()]
        self.layers = dict.fromkeys(name for name, _, suffix in parts if suffix in form.marks)
        self.state_dict = {}
        for name, dot, suffix in parts:
            key = name + dot + suffix
            if name in self.layers and suffix in form.suffixes:
                continue
            self.state_dict[key] = files[key]
            if suffix == "weight" and self.state_dict[key].element_size() == 1:
                files.fail(f"{name}.{form.marks[-1]}", "is missing")
            if suffix != "weight" and suffix in form.suffixes:
                files.fail(key, f"has no {name}.{form.marks[0]} beside it")

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}

    def __deepcopy__(self, memo: object) -> Self:
        return self


@register_quantizer(_METHOD)
class Repacker(HfQuantizer):
    quantization_config: Repacking

    def is_serializable(self, *_: object) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        job = self.quantization_config
        self._dtype = model.config.dtype
        self._layers: dict[str, tuple[LayerTensors, Tensor | None]] = {}
        self._unpacked: list[str] = []
        transforms = get_model_conversion_mapping(model)
        renamings = [t for t in transforms if isinstance(t, WeightRenaming)]
        converters = [t for t in transforms if isinstance(t, WeightConverter)]
        parameters, modules = model.state_dict(), dict(model.named_modules())
        for stored in job.layers:
            key, converter = rename_source_key(
                f"{stored}.weight", renamings, converters, model.base_model_prefix, parameters
            )
            if key not in parameters and f"{stored}.weight" in parameters:  # As Transformers does.
                key, converter = f"{stored}.weight", None
            name = key.removesuffix(".weight")
            if converter is None and is_replaceable(name, modules.get(name)):
                self._hold_back(stored, name, modules[name])
            else:  # Such as an expert, which Transformers merges with the others.
                embeds = isinstance(modules.get(name), nn.Embedding)
                tensors = LayerTensors(job.files, stored, name, job.device, is_embedding=embeds)
                values = self._read(tensors)[0]
                values = values.dequantize(self._dtype) if isinstance(values, Weight) else values
                job.state_dict[f"{stored}.weight"] = values.cpu()
                self._unpacked.append(stored)
                bias = job.state_dict.get(f"{stored}.bias")
                if bias is not None and not bias.any() and f"{name}.bias" not in parameters:
                    del job.state_dict[f"{stored}.bias"]
        self._shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}

    def _hold_back(self, stored: str, name: str, layer: Any) -> None:
        job = self.quantization_config
        n, k = matrix_of(layer).shape
        tensors = LayerTensors(job.files, stored, name, job.device, (n, k))
        layer.weight = nn.Parameter(layer.weight.new_empty(0, k))  # xLSTM's setup divides by k.
        job.state_dict[f"{stored}.weight"] = torch.empty(0, k, dtype=self._dtype, device="cpu")
        bias = None
        if layer.bias is None and job.state_dict.pop(f"{stored}.bias", None) is not None:
            bias = tensors.get("bias", (n,), FLOAT_DTYPES).to(self._dtype)
        # AutoGPTQ gives every layer a bias, if only of zeros.
        self._layers[name] = tensors, bias if bias is not None and bias.any() else None

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        job = self.quantization_config
        # With a quantizer, Transformers 5.17 takes a tensor of any shape.
        for key, tensor in model.state_dict().items():
            if tensor.shape != self._shapes.get(key, tensor.shape):
                job.files.fail_shape(key, tensor.shape, self._shapes[key])
        for name, (tensors, bias) in logging.tqdm(self._layers.items(), desc="Repacking layers"):
            old = model.get_submodule(name)
            bias = old.bias if bias is None else bias
            weight, x_scale = self._read(tensors)
            layer: nn.Module
            if isinstance(weight, Weight):
                layer = QuantizedLinear(weight, bias, isinstance(old, Conv1D), x_scale)
            else:
                layer = dense_layer(weight, bias)
                self._unpacked.append(name)
            model.set_submodule(name, job.place(name, layer))
        if self._unpacked:
            warnings.warn(
                f"no kernel takes {len(self._unpacked)} layers as they are stored, such as "
                f"{self._unpacked[0]}: they are dequantized, and take more memory",
                stacklevel=1,
            )
        # From here on it is a converted model, which Transformers moves and saves like any other.
        self.remove_quantization_config(model)  # type: ignore[no-untyped-call]
        for module in model.modules():
            vars(getattr(module, "config", module)).pop("_is_quantized", None)

    def _read(self, tensors: LayerTensors) -> tuple[Weight | Tensor, float | None]:
        job = self.quantization_config
        stored = job.format.read(tensors)
        if not isinstance(stored, StoredLayer):
            return stored.to(self._dtype), None
        try:
            return stored.weight(self._dtype), stored.x_scale
        except (ValueError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            tensors.fail(job.format.marks[-1], f"and the layer's other tensors are wrong: {error}")
