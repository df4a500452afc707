"""Brings a model and its draft head onto the device."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import torch
from tqdm import tqdm

from mmserve.config import ConfigError, EngineOptions, ModelConfig
from mmserve.distributed.ranks import SINGLE_RANK, Ranks
from mmserve.kernels import load_kernels
from mmserve.kernels.interface import Kernels
from mmserve.layers.decoder import Decoder
from mmserve.loading.adapter_slots import AdapterSlots
from mmserve.loading.dummy_weights import DummyWeights
from mmserve.loading.holdings import Holdings
from mmserve.loading.loader import Loader, Rounding
from mmserve.loading.weights import Weights
from mmserve.models.checkpoint import check_all_read, open_weights
from mmserve.models.registry import all_families, find_text_family, vision_family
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
    holdings: dict[str, Holdings] = field(default_factory=dict)  # this rank's weights, by part
    adapters: AdapterSlots | None = None

    @property
    def weight_bytes(self) -> dict[str, int]:
        return {part: holdings.num_bytes for part, holdings in self.holdings.items()}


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
        weights = stored or DummyWeights(kernels.device, config.quantization)
        weights.on_read = progress.update
        try:
            model = build_model(config, options, ranks, kernels, weights)
        except torch.OutOfMemoryError as error:
            raise ConfigError(
                "the GPU ran out of memory while loading the weights: try quantization int8 or "
                f"int4, or a larger tensor_parallel_size, and see `mmserve plan`. {error}"
            ) from None
    if stored:
        check_all_read(config, stored)
    return model


def build_model(
    config: ModelConfig, options: EngineOptions, ranks: Ranks, kernels: Kernels, weights: Weights
) -> Model:
    adapters = None
    if options.enable_lora:
        rename = all_families()[config.family].tensor_name
        adapters = AdapterSlots(kernels, options.max_loras, options.max_lora_rank, rename)
    loader = Loader(weights, kernels, ranks, cast(Rounding, options.quantization), adapters)
    holdings = {part: Holdings() for part in ("decoder", "draft head", "tower")}
    decoder = load_decoder(config, replace(loader, holdings=holdings["decoder"]))
    head_loader = replace(loader.for_heads(), holdings=holdings["draft head"])
    head = _load_head(config, options, decoder, head_loader)
    tower = load_tower(config, replace(loader, holdings=holdings["tower"]))
    return Model(config, kernels, decoder, tower, head, ranks, holdings, adapters)


def load_decoder(config: ModelConfig, loader: Loader) -> Decoder:
    return find_text_family(config.text_family).load_decoder(loader, config.decoder)


def load_tower(config: ModelConfig, loader: Loader) -> Tower | None:
    if not config.vision:
        return None
    if loader.rounding == "int4":  # A tower is bound by arithmetic, so it would only lose accuracy.
        loader = replace(loader, rounding="none")
    return vision_family(config).load_tower(loader, config.vision, config.decoder.hidden_size)


def _load_head(
    target: ModelConfig, options: EngineOptions, decoder: Decoder, loader: Loader
) -> DraftHead | None:
    if options.draft in ("none", "ngram"):
        return None
    if options.draft == "auto" and target.decoder.has_mtp_head:
        try:
            return MtpHead(mtp_head_config(target, options), decoder, loader)
        except ConfigError as error:
            raise ConfigError(f"cannot use the MTP head, so try draft ngram: {error}") from error
    try:
        folder: Path | None = (
            bundled_head(target)
            if options.draft == "auto"
            else find_head(options.draft, options.download_dir)
        )
        if not folder:
            return None
        config, weights = read_head(folder, target, options)
        loader = replace(loader, weights=weights)
        head = (Eagle3Head if config.is_eagle3 else Eagle1Head)(config, weights, decoder, loader)
        weights.check_all_read(config.unused_tensors)
        return head
    except ConfigError as error:
        raise ConfigError(f"cannot use the draft head {options.draft}: {error}") from error
