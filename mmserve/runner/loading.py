"""Brings a model and its draft head onto the device."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from mmserve.config import ConfigError, EngineOptions, ModelConfig
from mmserve.distributed.ranks import SINGLE_RANK, Ranks
from mmserve.kernels import load_kernels
from mmserve.kernels.interface import Kernels
from mmserve.layers.decoder import Decoder
from mmserve.loading.loader import Loader
from mmserve.loading.weights import DummyWeights, Weights
from mmserve.models.checkpoint import check_all_read, open_weights
from mmserve.models.registry import find_text_family, vision_family
from mmserve.spec.head import DraftHead, Eagle1Head, Eagle3Head, MtpHead
from mmserve.spec.head_files import bundled_head, find_head, mtp_head_config, read_head
from mmserve.vision.tower import Tower


@dataclass(frozen=True)
class Model:
    config: ModelConfig
    kernels: Kernels
    decoder: Decoder
    tower: Tower | None
    head: DraftHead | None
    ranks: Ranks = SINGLE_RANK
    weight_bytes: dict[str, int] = field(default_factory=dict)  # that this rank holds, by part


def kernels_for(options: EngineOptions) -> Kernels:
    quantize = options.quantization == "int8"
    choices = options.kernels, options.device, options.dtype, quantize, options.attention
    return load_kernels(*choices, options.kv_cache_dtype)


def load_model(config: ModelConfig, options: EngineOptions, ranks: Ranks = SINGLE_RANK) -> Model:
    kernels = kernels_for(options)
    config, stored = (config, None) if options.load_format == "dummy" else open_weights(config)
    total = len(stored) if stored else None
    style: dict[str, Any] = {"unit": " tensors", "mininterval": 0.5, "disable": ranks.rank > 0}
    with tqdm(desc="Loading weights", total=total, **style) as progress:
        weights = _WeightsWithProgress(stored or DummyWeights(kernels.device), progress)
        try:
            model = build_model(config, options, ranks, kernels, weights)
        except torch.OutOfMemoryError as error:
            raise ConfigError(
                "the GPU ran out of memory while loading the weights: try quantization int8 or a "
                f"larger tensor_parallel_size, and see `mmserve plan`. {error}"
            ) from None
    if stored:
        check_all_read(config, stored)
    return model


def build_model(
    config: ModelConfig, options: EngineOptions, ranks: Ranks, kernels: Kernels, weights: Weights
) -> Model:
    loader = Loader(weights, kernels, ranks, quantize=options.quantization == "int8")
    decoder = find_text_family(config.text_family).load_decoder(loader, config.decoder)
    head, head_bytes = _load_head(config, options, decoder, loader)
    tower, tower_loader = None, replace(loader, num_bytes=0)
    if config.vision:
        output_size = config.decoder.hidden_size
        tower = vision_family(config).load_tower(tower_loader, config.vision, output_size)
    sizes = {"decoder": loader.num_bytes, "draft head": head_bytes, "tower": tower_loader.num_bytes}
    return Model(config, kernels, decoder, tower, head, ranks, sizes)


def _load_head(
    target: ModelConfig, options: EngineOptions, decoder: Decoder, target_loader: Loader
) -> tuple[DraftHead | None, int]:
    if options.draft in ("none", "ngram"):
        return None, 0
    if options.draft == "auto" and target.decoder.has_mtp_head:
        loader = replace(target_loader, num_bytes=0)
        try:
            return MtpHead(mtp_head_config(target, options), decoder, loader), loader.num_bytes
        except ConfigError as error:
            raise ConfigError(f"cannot use the MTP head, so try draft ngram: {error}") from error
    try:
        folder: Path | None = (
            bundled_head(target) if options.draft == "auto" else find_head(options.draft)
        )
        if not folder:
            return None, 0
        config, weights = read_head(folder, target, options)
        loader = replace(target_loader, weights=weights, num_bytes=0)
        head = (Eagle3Head if config.is_eagle3 else Eagle1Head)(config, weights, decoder, loader)
        weights.check_all_read(config.unused_tensors)
        return head, loader.num_bytes
    except ConfigError as error:
        raise ConfigError(f"cannot use the draft head {options.draft}: {error}") from error


@dataclass
class _WeightsWithProgress:
    weights: Weights
    progress: "tqdm[Any]"

    def get(self, name: str, *shape: int) -> Tensor:
        self.progress.update(self.progress.n != self.progress.total)  # a tied tensor is read twice
        return self.weights.get(name, *shape)

    def stored_shape(self, name: str) -> torch.Size | None:
        return self.weights.stored_shape(name)
