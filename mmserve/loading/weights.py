"""A checkpoint's tensors, under one naming for the published and the re-saved layouts."""

import math
import re
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mmserve.config import ConfigError, ModelConfig
from mmserve.loading.folder import weight_files

_WRAPPERS = re.compile(r"^(?:(?:model|language_model|text_model)\.)+")
_FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def short_name(name: str) -> str:
    """`model.language_model.norm.weight` is `norm.weight`; `model.visual.*` is `visual.*`."""
    return _WRAPPERS.sub("", name)


class Weights(Protocol):
    def get(self, name: str, *shape: int) -> Tensor:
        """The host tensor of this short name, in its stored type. It must have this shape.

        It may be a view of a file, which is read only where it is used: keep a copy, not the view.
        """


class StoredWeights:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._places: dict[str, tuple[Path, str]] = {}
        for file in weight_files(folder):
            try:
                with safe_open(file, "pt") as tensors:
                    names = tensors.keys()
            except (OSError, SafetensorError) as error:
                raise ConfigError(f"cannot read {file}: {error}") from error
            self._places |= {short_name(name): (file, name) for name in names}

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def alias(self, name: str, stored: str) -> None:
        """Read `name` from the tensor `stored`, unless the checkpoint has its own."""
        self._places.setdefault(name, self._places[stored])

    def __len__(self) -> int:
        return len(self._places)

    def get(self, name: str, *shape: int) -> Tensor:
        if name not in self._places:
            raise ConfigError(f"the checkpoint in {self._folder} has no tensor {name}")
        file, stored_name = self._places[name]
        # Opened anew, so that the file's pages do not stay resident beside ours.
        with safe_open(file, "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(stored_name)
        check_tensor(stored_name, tensor, shape)
        return tensor


def open_weights(config: ModelConfig) -> tuple[ModelConfig, StoredWeights]:
    """The checkpoint's tensors, and its config as they correct it.

    As in transformers, a stored lm_head is used even if the config says tied. A PEFT merge that
    trained the head leaves that flag set.
    """
    weights = StoredWeights(config.path)
    if config.decoder.tie_word_embeddings and "lm_head.weight" in weights:
        # A saver that drops one of two tied tensors may have kept this one.
        weights.alias("embed_tokens.weight", "lm_head.weight")
        config = replace(config, decoder=replace(config.decoder, tie_word_embeddings=False))
    return config, weights


class DummyWeights:
    """Seeded random weights, scaled so that activations stay finite."""

    def __init__(self, device: torch.device) -> None:
        self._device = "cuda" if device.type == "cuda" else "cpu"  # a host takes minutes for 7B

    def get(self, name: str, *shape: int) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        values = torch.empty(shape, device=self._device).uniform_(-1, 1, generator=generator)
        if len(shape) > 1:
            return values.mul_(math.prod(shape[1:]) ** -0.5).bfloat16()
        return (values * 0.1 + name.endswith("weight")).bfloat16()


class MetaWeights:
    """Shapes without values, for planning memory."""

    def get(self, name: str, *shape: int) -> Tensor:
        return torch.empty(shape, device="meta")


def check_tensor(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ConfigError(
            f"{name} has shape {list(tensor.shape)}, but the config calls for {list(shape)}"
        )
    if tensor.dtype not in _FLOAT_TYPES:
        raise ConfigError(f"{name} is {tensor.dtype}: quantised checkpoints are not supported")
