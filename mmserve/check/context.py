"""What every section of `mmserve check` is given: the options, the kernels and the models."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from mmserve.check.random_model import write_head, write_model
from mmserve.check.report import release_memory
from mmserve.check.stopwatch import memory_bandwidth
from mmserve.check.workload import Subject
from mmserve.config import ConfigError, EngineOptions, ModelConfig
from mmserve.kernels.interface import Kernels
from mmserve.models.model_config import load_model_config
from mmserve.models.qwen2_vl import Qwen2VL
from mmserve.models.qwen3_vl import Qwen3VL
from mmserve.runner.loading import load_model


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
        """The named model, or random weights of two families. The first is the main model."""
        options = self.options
        if options.model:
            config = load_model_config(options.model, with_weights=options.load_format != "dummy")
            return [ModelCase(options.model, "", config, options)]
        cases = []
        for family, label in (Qwen2VL.model_type, ""), (Qwen3VL.model_type, "Qwen3-VL"):
            folder = self.folder / family
            title = write_model(folder, self.kernels, family)
            dummy = replace(options, model=str(folder), load_format="dummy")
            cases.append(ModelCase(title, label, load_model_config(str(folder)), dummy))
        return cases

    @property
    def covers_int8(self) -> bool:
        """A named model is checked only as it would be served."""
        return not self.options.model or self.options.quantization == "int8"

    @functools.cached_property
    def bandwidth(self) -> float:
        """Of the device's memory, in bytes a second."""
        return memory_bandwidth(self.kernels.device)

    def load(self, case: ModelCase, **changes: Any) -> Subject:
        """The model with a random draft head. `changes` are to its options."""
        release_memory()
        head = self.folder / f"{case.config.family}-head"
        if not head.exists():
            write_head(head, case.config.decoder)
        options = replace(replace(case.options, draft=str(head)), **changes)
        try:
            return Subject(load_model(case.config, options), options)
        except torch.OutOfMemoryError as error:
            message = "the model does not fit on this device: name a smaller one"
            raise ConfigError(message) from error
