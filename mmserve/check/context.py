"""What every section of `mmserve check` is given: the options, the kernels and the models."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from mmserve.check.quantized_layers import (
    QuantizedLayers,
    common_layers,
    has_quantized_layers,
    layers_of,
)
from mmserve.check.random_model import write_head, write_model
from mmserve.check.report import release_memory
from mmserve.check.stopwatch import memory_bandwidth
from mmserve.check.transformers_model import transformers_knows
from mmserve.check.workload import Subject
from mmserve.config import ConfigError, EngineOptions, ModelConfig
from mmserve.kernels.interface import Kernels
from mmserve.models.checkpoint import open_weights
from mmserve.models.model_config import load_model_config
from mmserve.models.qwen2_vl import Qwen2VL
from mmserve.models.qwen3_5_moe import Qwen35Moe
from mmserve.models.qwen3_vl import Qwen3VL
from mmserve.runner.loading import load_model

# Each family of random weights, and its label.
_RANDOM_MODELS = {
    Qwen2VL.model_type: "",
    Qwen3VL.model_type: "Qwen3-VL",
    Qwen35Moe.model_type: "Qwen3.5-MoE",
}


@dataclass(frozen=True)
class ModelCase:
    title: str  # for the report's setup
    label: str  # for the names of its checks; the main model has none
    config: ModelConfig
    options: EngineOptions


@dataclass(frozen=True)
class Context:
    options: EngineOptions  # as given: `model` is empty if none was named
    kernels: Kernels
    folder: Path  # removed when the command ends

    @functools.cached_property
    def models(self) -> list[ModelCase]:
        """The named model, or random weights of three families. The first is the main model."""
        options = self.options
        if options.model:
            has_weights = options.load_format != "dummy"
            config = load_model_config(options.model, with_weights=has_weights)
            if has_weights:  # They may lack the MTP head that the config names.
                # Only that is corrected here: loading must still see that the config says tied.
                has_mtp_head = open_weights(config)[0].decoder.has_mtp_head
                config = replace(config, decoder=replace(config.decoder, has_mtp_head=has_mtp_head))
            return [ModelCase(options.model, "", config, options)]
        cases = []
        for family, label in _RANDOM_MODELS.items():
            if label and not transformers_knows(family):  # The transformers section says so.
                continue
            folder = self.folder / family
            title = write_model(folder, self.kernels, family)
            dummy = replace(options, model=str(folder), load_format="dummy")
            cases.append(ModelCase(title, label, load_model_config(str(folder)), dummy))
        return cases

    @property
    def covers_int8(self) -> bool:
        """A named model is checked only as it would be served."""
        return not self.options.model or self.options.quantization == "int8"

    def quantized_layers(self, case: ModelCase) -> QuantizedLayers:
        """A named model's own, or else the common schemes."""
        if self.options.model:
            return self._own_quantized_layers
        return common_layers(case.config.decoder, with_matrices=case is self.models[0])

    @functools.cached_property
    def _own_quantized_layers(self) -> QuantizedLayers:
        """Only its tensors say how each layer is quantised, so the model is loaded."""
        case = self.models[0]
        if not has_quantized_layers(case.config, self.options):
            return QuantizedLayers()
        layers = layers_of(self.load(case, draft="none").model)
        release_memory()
        return layers

    @functools.cached_property
    def bandwidth(self) -> float:
        """Of the device's memory, in bytes a second."""
        return memory_bandwidth(self.kernels.device)

    def load(self, case: ModelCase, **changes: Any) -> Subject:
        """The model with its MTP head, or else a random one. `changes` are to its options."""
        release_memory()
        draft = "auto"
        if not case.config.decoder.has_mtp_head:
            head = self.folder / f"{case.config.family}-head"
            if not head.exists():
                write_head(head, case.config.decoder)
            draft = str(head)
        options = replace(replace(case.options, draft=draft), **changes)
        try:
            return Subject(load_model(case.config, options), options)
        except torch.OutOfMemoryError as error:
            message = "the model does not fit on this device: name a smaller one"
            raise ConfigError(message) from error
