"""The layers that every vision tower is made of."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from torch import Tensor

from mmserve.config import VisionConfig
from mmserve.kernels.interface import Activation, AttendsInParts, Kernels
from mmserve.kernels.transfer import upload
from mmserve.layers.projection import Projection
from mmserve.loading.loader import Loader
from mmserve.loading.parts import Part
from mmserve.vision.patches import Windows
from mmserve.vision.slicing import Pieces, Slicer

_ALIGNMENT = 16  # MLPs are padded to this, since a GPU loads a width such as 3,420 slowly
_SOFTMAX_FLOPS = 64  # the softmax of one score takes as long as this many matmul FLOPs
# By transformers' names. A gated MLP always has SiLU.
ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}


def matmul_flops(*projections: Projection) -> int:
    """For one input row."""
    return sum(2 * each.in_features * each.out_features for each in projections)


def attention_flops(config: VisionConfig, num_pairs: int) -> int:
    return num_pairs * (4 * config.hidden_size + _SOFTMAX_FLOPS * config.num_heads)


@dataclass(frozen=True)
class BlockNames:
    """What a family calls a block's parts. Several names in one field are fused into one matrix."""

    prefix: str
    norms: tuple[str, str]
    qkv: tuple[str, ...]
    output: str
    up: tuple[str, ...]  # in a gated MLP, the gate and then the up projection
    down: str


class LayerNorm:
    def __init__(self, loader: Loader, name: str, width: int, eps: float) -> None:
        self._kernels, self._eps = loader.kernels, eps
        self._weight, self._bias = loader.norm(name, width), loader.tensor(f"{name}.bias", width)

    def __call__(self, x: Tensor) -> Tensor:
        x = x.view(-1, len(self._weight))
        return self._kernels.layer_norm(x, self._weight, self._bias, self._eps)


class RMSNorm:
    def __init__(self, loader: Loader, name: str, width: int, eps: float) -> None:
        self._kernels, self._eps, self._weight = loader.kernels, eps, loader.norm(name, width)

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.rms_norm(x.view(-1, len(self._weight)), self._weight, self._eps)


Norm = LayerNorm | RMSNorm
NormType = type[Norm]


class Attention:
    """The attention within each window of some images."""

    def __init__(
        self, config: VisionConfig, kernels: Kernels, rotation: Tensor | None, windows: Windows
    ) -> None:
        self._kernels, self._rotation = kernels, rotation
        counts, lengths = zip(*windows, strict=True)
        self._longest = max(lengths)
        self._starts = upload(np.cumsum([0, *np.repeat(lengths, counts)]), kernels.device, np.int32)
        self._flops = attention_flops(config, sum(count * size**2 for count, size in windows))

    def __call__(self, qkv: Tensor, slicer: Slicer) -> Pieces[Tensor]:
        kernels, parts = self._kernels, slicer.num_pieces(self._flops)
        if parts == 1 or not isinstance(kernels, AttendsInParts):
            out = kernels.varlen_attention(qkv, self._rotation, self._starts, self._longest)
            yield self._flops
            return out
        out = qkv.new_empty(len(qkv), qkv[0, 0].numel())
        for part in range(parts):
            kernels.varlen_attention_part(qkv, self._rotation, self._starts, out, part, parts)
            yield self._flops / parts
        return out


class Block:
    """A pre-norm transformer block."""

    def __init__(
        self, loader: Loader, config: VisionConfig, names: BlockNames, index: int, norm: NormType
    ) -> None:
        prefix, eps = f"{names.prefix}.{index}", config.norm_eps
        width, inner = config.hidden_size, config.intermediate_size

        def projection(
            layers: tuple[str, ...], rows: int, columns: int, **padding: Any
        ) -> Projection:
            parts = [Part(f"{prefix}.{layer}", rows, (columns,), **padding) for layer in layers]
            return Projection(loader, parts, bias=True)

        self._num_heads = config.num_heads
        self._activation = None if len(names.up) == 2 else ACTIVATIONS[config.activation]
        self._attention_norm = norm(loader, f"{prefix}.{names.norms[0]}", width, eps)
        self._qkv = projection(names.qkv, 3 * width // len(names.qkv), width)
        self._output = projection((names.output,), width, width)
        self._mlp_norm = norm(loader, f"{prefix}.{names.norms[1]}", width, eps)
        self._up = projection(names.up, inner, width, more_outputs=-inner % _ALIGNMENT)
        self._down = projection((names.down,), width, inner, more_inputs=-inner % _ALIGNMENT)
        self.flops_per_patch = matmul_flops(self._qkv, self._output, self._up, self._down)

    def __call__(self, x: Tensor, attention: Attention, slicer: Slicer, slot: int) -> Pieces[None]:
        """Updates x in place. `slot` is that of the images' adapter."""
        project = partial(self._project, slot=slot)
        qkv = yield from slicer.map_rows(project, x, matmul_flops(self._qkv))
        attended = yield from attention(qkv.view(len(x), 3, self._num_heads, -1), slicer)
        del qkv
        for rows in slicer.split(len(x), flops := matmul_flops(self._output)):
            self._output.add_to(x[rows], attended[rows], slot)
            yield len(x[rows]) * flops
        del attended
        for rows in slicer.split(len(x), flops := matmul_flops(self._up, self._down)):
            self._down.add_to(x[rows], self._expand(x[rows], slot), slot)
            yield len(x[rows]) * flops

    def _project(self, x: Tensor, slot: int) -> Tensor:
        return self._qkv(self._attention_norm(x), slot)

    def _expand(self, x: Tensor, slot: int) -> Tensor:
        normed = self._mlp_norm(x)
        if not self._activation:
            return self._up.silu_mul(normed, slot)
        return self._up.activate(normed, self._activation, slot)


def load_blocks(
    loader: Loader, config: VisionConfig, names: BlockNames, norm: NormType = LayerNorm
) -> list[Block]:
    return [Block(loader, config, names, index, norm) for index in range(config.num_layers)]


class Merger:
    """Turns each token's patches into one vector of the decoder's width.

    It applies the norms, joins the patches, and runs the linear layers with a GELU between them.
    """

    def __init__(
        self,
        loader: Loader,
        config: VisionConfig,
        norms: Sequence[Norm],
        layers: Sequence[str],
        output_size: int,
        bias: bool = True,
    ) -> None:
        self._kernels, self._norms = loader.kernels, norms
        width = config.hidden_size * config.merge_size**2
        sizes = [*[width] * len(layers), output_size]
        self._layers = [
            Projection(loader, [Part(name, out_features, (in_features,))], bias)
            for name, (in_features, out_features) in zip(layers, pairwise(sizes), strict=True)
        ]
        self.flops_per_token = matmul_flops(*self._layers)

    def __call__(self, x: Tensor, slicer: Slicer, slot: int) -> Pieces[Tensor]:
        by_token = x.view(-1, self._layers[0].in_features)
        return slicer.map_rows(partial(self._merge, slot=slot), by_token, self.flops_per_token)

    def _merge(self, x: Tensor, slot: int) -> Tensor:
        first, *others = self._layers
        for norm in self._norms:
            x = norm(x)
        x = first(x.view(-1, first.in_features), slot)
        for layer in others:
            x = layer(self._kernels.activate(x, "gelu"), slot)
        return x
