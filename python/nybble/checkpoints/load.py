"""From a name or a folder to a Transformers model with all its weights."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedModel

from nybble import hf_attention
from nybble.checkpoints.awq import Awq
from nybble.checkpoints.compressed import CompressedTensors
from nybble.checkpoints.files import TensorFiles, find, read_json
from nybble.checkpoints.gptq import Gptq
from nybble.checkpoints.quantizer import Place, Repacking
from nybble.checkpoints.stored import Format, Settings

_FORMATS: dict[str, Callable[[Settings], Format]] = {
    "awq": Awq,
    "gptq": Gptq,
    "compressed-tensors": CompressedTensors,
}
_SETTINGS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_UNUSED_HINT = ". If you never use it, load the model with Transformers and `convert` that"


class Checkpoint:
    """Reads a model's settings at once, and its weights on `load`. It runs none of its code."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._format: Format | None = None
        self._stems: tuple[str, ...] = ("model",)
        with self._naming_the_model():
            self.config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            if settings := self._take_settings():
                method = settings.choice("quant_method", "method", allowed=_FORMATS)
                self._format = _FORMATS[method](settings)
                self._stems += _stems_of_autogptq(settings) if method == "gptq" else ()

    @property
    def is_quantized(self) -> bool:
        return self._format is not None

    @property
    def model_class(self) -> Any:
        architecture = (self.config.architectures or ["AutoModel"])[0]
        return getattr(transformers, architecture, transformers.AutoModel)

    def load(
        self, dtype: torch.dtype | None, device: torch.device, place: Place
    ) -> PreTrainedModel:
        """Quantized layers end up on `device`, and the rest on the CPU."""
        with self._naming_the_model():
            files = TensorFiles(self.name, self._stems)
            source: dict[str, Any] = {"use_safetensors": True}
            if self._format is not None:
                job = Repacking(files, self._format, device, place)
                source = {"state_dict": job.state_dict, "quantization_config": job}
            model, report = self._from_pretrained(dtype, source)
            if not self.is_quantized and _is_headless(report, model, files):
                del model
                self.config.architectures = None
                model, report = self._from_pretrained(dtype, source)
            self._check_report(report, model, files)
            if self.is_quantized:
                self._complete(model)
        return model

    def _from_pretrained(
        self, dtype: torch.dtype | None, source: dict[str, Any]
    ) -> tuple[PreTrainedModel, Any]:
        """The model, and Transformers' report on its tensors."""
        model_class = self.model_class
        if model_class is transformers.AutoModel:
            model_class = transformers.MODEL_MAPPING[type(self.config)]
        return model_class.from_pretrained(  # type: ignore[no-any-return]
            None if self.is_quantized else self.name,
            config=self.config,
            dtype=dtype or "auto",
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **source,
        )

    @contextmanager
    def _naming_the_model(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, re.error, StrictDataclassError) as error:
            reason = " ".join(str(error).strip().splitlines()[:2])
            raise ValueError(
                f"the model is {self.name!r}, which cannot be loaded: {reason}"
            ) from error

    def _take_settings(self) -> Settings | None:
        """Takes them out of the config, where Transformers would act on them."""
        configs = (self.config.get_text_config(), self.config)
        found = [vars(config).pop("quantization_config", None) for config in configs]
        settings = next((Settings("config.json", given) for given in found if given), None)
        for filename, method in _SETTINGS_FILES.items():
            applies = settings is None or settings.get("quant_method", default=method) == method
            if applies and (path := find(self.name, filename)):
                values = {"quant_method": method} | read_json(path)
                if settings is None:
                    return Settings(filename, values)
                return Settings(settings.file, values | settings.values)
        return settings

    def _check_report(self, report: Any, model: PreTrainedModel, files: TensorFiles) -> None:
        for key, stored, wanted in sorted(report["mismatched_keys"]):
            files.fail_shape(key, stored, wanted)
        # A class that the config does not name may have parts that were never trained.
        if self.is_quantized or self.model_class is not transformers.AutoModel:
            hint = "" if self.is_quantized else _UNUSED_HINT
            for key in sorted(report["missing_keys"]):
                files.fail(key, "is missing" + hint)
        kinds = {re.sub(r"\d+", "0", name) for name, _ in model.named_modules()}
        for key in sorted(report["unexpected_keys"]):
            if (
                key.endswith(".weight")
                and re.sub(r"\d+", "0", key.removesuffix(".weight")) in kinds
            ):
                files.fail(key, "has no place in the model that config.json describes")

    def _complete(self, model: PreTrainedModel) -> None:
        model.config.name_or_path = model.name_or_path = self.name
        if model.can_generate() and (path := find(self.name, "generation_config.json")):
            model.generation_config = transformers.GenerationConfig.from_dict(read_json(path))
        hf_attention.use_in(model)


def _is_headless(report: Any, model: PreTrainedModel, files: TensorFiles) -> bool:
    """Whether a base model was saved under a config that names a class with a head."""
    prefix, missing = f"{model.base_model_prefix}.", report["missing_keys"]
    if not missing or model.base_model is model:
        return False
    return not any(key.startswith(prefix) for key in (*missing, *files.names()))


def _stems_of_autogptq(settings: Settings) -> tuple[str, ...]:
    default = f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size')}g"
    return (str(settings.get("model_file_base_name", default=default)),)
