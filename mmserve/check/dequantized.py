"""Gives transformers a quantised model's weights in float32, so that it needs no other package."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from mmserve.check.transformers_model import load_transformers_model
from mmserve.config import EngineOptions, ModelConfig
from mmserve.distributed.ranks import SINGLE_RANK
from mmserve.kernels.interface import Experts, Matrix
from mmserve.kernels.quantized import QuantizedWeight, Scheme, Weight
from mmserve.loading.folder import weight_files
from mmserve.loading.rounding import round_weight
from mmserve.loading.weights import Weights
from mmserve.models.checkpoint import open_weights
from mmserve.models.registry import all_families
from mmserve.runner.loading import Model, build_model, kernels_for

_EXPERTS = ".experts."
_HEADS = "lm_head", "embed_tokens"  # the second, if the two are tied


class DequantizedTwin(Weights):
    """A checkpoint that notes how the engine reads each linear layer, and later reads it again."""

    def __init__(self, config: ModelConfig) -> None:
        self._config, self._stored = open_weights(config)
        self.quantization = config.quantization
        self._readers: dict[str, Callable[[], Weight]] = {}
        self._schemes: dict[str, Scheme | None] = {}

    def get(self, name: str, *shape: int) -> Tensor:
        return self._stored.get(name, *shape)

    def stored_shape(self, name: str) -> torch.Size | None:
        return self._stored.stored_shape(name)

    def linear(self, layer: str, out_features: int, *in_shape: int) -> Weight:
        self._readers[layer] = partial(self._stored.linear, layer, out_features, *in_shape)
        return self._readers[layer]()

    def fused_experts(self, name: str, shape: tuple[int, int, int], transposed: bool) -> Weight:
        self._readers[name] = partial(self._stored.fused_experts, name, shape, transposed)
        return self._readers[name]()

    def load_engine_model(self, options: EngineOptions) -> Model:
        model = build_model(self._config, options, SINGLE_RANK, kernels_for(options), self)
        held = [item for holdings in model.holdings.values() for item in holdings.items]
        first_layers = {name: x.scheme for name, x in held if isinstance(x, Matrix)}
        experts = {_experts_of(name): x.matrix.scheme for name, x in held if isinstance(x, Experts)}
        scheme = None
        # A matrix is named after the first of the layers that it fuses.
        for layer in self._readers:
            scheme = first_layers.get(layer, experts.get(_experts_of(layer), scheme))
            self._schemes[layer] = scheme
        return model

    def load_transformers_model(self) -> Any:
        """With the weights that `load_engine_model` packed."""
        model = load_transformers_model(self._config, dict(self._tensors()))
        # Where the two are tied, only the head is rounded.
        embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
        table = self.get("embed_tokens.weight", *embeddings.weight.shape)
        embeddings.weight = nn.Parameter(table.float())
        head.weight = nn.Parameter(self._weight(next(n for n in _HEADS if n in self._readers)))
        return model

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        """By their stored names. A quantised layer's tensors give way to one plain weight."""
        rename = all_families()[self._config.family].tensor_name
        quantized = {layer for layer, scheme in self._schemes.items() if scheme} - {"embed_tokens"}
        experts_done, layers_done = set(), set()
        for file in weight_files(self._config.path):
            with safe_open(file, "pt") as tensors:
                names = tensors.keys()
                for stored_name in names:
                    name = rename(stored_name)
                    layer, _, kind = name.rpartition(".")
                    if name.startswith("mtp."):  # which neither model has
                        continue
                    if experts := _experts_of(name):
                        if experts not in experts_done:
                            prefix = stored_name.partition(_EXPERTS)[0]
                            yield f"{prefix}{_EXPERTS}{experts[1]}", self._experts(experts)
                        experts_done.add(experts)
                    elif layer not in quantized or kind == "bias":
                        yield stored_name, tensors.get_tensor(stored_name)
                    elif layer not in layers_done:
                        yield f"{stored_name.rpartition('.')[0]}.weight", self._weight(layer)
                        layers_done.add(layer)

    def _experts(self, experts: tuple[str, str]) -> Tensor:
        """[experts, out, in], which is the one layout that all of transformers' models read."""
        prefix, kind = experts
        if (fused := f"{prefix}{_EXPERTS}{kind}") in self._readers:
            return self._weight(fused)
        assert self._config.decoder.moe
        count = self._config.decoder.moe.num_experts
        parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        layers = [f"{prefix}{_EXPERTS}{expert}.{part}" for expert in range(count) for part in parts]
        return torch.unflatten(torch.cat([self._weight(layer) for layer in layers]), 0, (count, -1))

    def _weight(self, layer: str) -> Tensor:
        weight, scheme = self._readers[layer](), self._schemes[layer]
        if scheme and isinstance(weight, Tensor):
            weight = round_weight(weight, scheme)
        return weight.dequantized() if isinstance(weight, QuantizedWeight) else weight.float()


def _experts_of(name: str) -> tuple[str, str] | None:
    """Which of a layer's two sets of experts this belongs to, in any of their layouts."""
    prefix, found, rest = name.partition(_EXPERTS)
    return (prefix, "down_proj" if "down_proj" in rest else "gate_up_proj") if found else None
