"""Replaces a running model's weights in place, so that its tape and graphs stay valid."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import torch

from mmserve.config import EngineOptions, ModelConfig
from mmserve.loading.folder import read_json
from mmserve.loading.holdings import StagedHoldings
from mmserve.loading.loader import Loader, Rounding
from mmserve.loading.quantization_config import quantization_config
from mmserve.loading.transformers_config import ties_embeddings
from mmserve.models.checkpoint import check_all_read, open_weights
from mmserve.runner.loading import Model, load_decoder, load_tower
from mmserve.spec.head import MtpHead


@dataclass(frozen=True)
class StagedWeights:
    parts: list[StagedHoldings]

    @torch.inference_mode()
    def commit(self) -> None:
        """Only copies, so nothing in the files can make it fail."""
        for part in self.parts:
            part.commit()


def stage_weights(model: Model, options: EngineOptions, folder: Path) -> StagedWeights:
    """Loads the folder as a start would, but into host memory. The model does not change.

    A draft head is kept, unless it is an MTP head and the folder has one too.
    """
    config, weights = open_weights(_config_in(folder, model.config))
    rounding = cast(Rounding, options.quantization)
    loader = Loader(weights, model.kernels, model.ranks, rounding, model.adapters)
    staged = {part: StagedHoldings(holdings) for part, holdings in model.holdings.items()}
    load_decoder(config, replace(loader, holdings=staged["decoder"]))
    if isinstance(model.head, MtpHead) and config.decoder.has_mtp_head:
        head_loader = replace(loader.for_heads(), holdings=staged["draft head"])
        MtpHead(model.head.config, model.decoder, head_loader)
    load_tower(config, replace(loader, holdings=staged["tower"]))
    check_all_read(config, weights)
    return StagedWeights(list(staged.values()))


def _config_in(folder: Path, served: ModelConfig) -> ModelConfig:
    """The front end has compared the architectures. What may differ is read from the folder."""
    settings = read_json(folder, "config.json")
    levels = settings, settings.get("text_config") or settings
    is_tied = ties_embeddings(*levels, default=served.decoder.tie_word_embeddings)
    decoder = replace(served.decoder, tie_word_embeddings=is_tied)
    return replace(served, path=folder, decoder=decoder, quantization=quantization_config(*levels))
