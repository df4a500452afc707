"""The layers that every vision tower is made of."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mmserve.config import VisionConfig
from mmserve.kernels.interface import Activation, AttendsInParts, Kernels, Matrix
from mmserve.kernels.transfer import upload
from mmserve.loading.weights import Weights
from mmserve.vision.patches import Windows
from mmserve.vision.slicing import Pieces, Slicer

_ALIGNMENT = 16  # a GPU loads rows of another width, such as 3,420, in narrow pieces
_SOFTMAX_FLOPS = 64  # what one score's softmax takes, in the time of a matmul's FLOPs
_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}


def matmul_flops(*matrices: Matrix) -> int:
    """For one row."""
    return sum(2 * matrix.in_features * matrix.out_features for matrix in matrices)


def attention_flops(config: VisionConfig, num_pairs: int) -> int:
    return num_pairs * (4 * config.hidden_size + _SOFTMAX_FLOPS * config.num_heads)


@dataclass(frozen=True)
class BlockNames:
    """What a family calls a block's parts. Several names in one field are fused into one matrix."""

    prefix: str
    norms: tuple[str, str]
    qkv: tuple[str, ...]
    output: str
    up: tuple[str, ...]
    down: str


@dataclass(frozen=True)
class TowerLoader:
    """Reads tensors and puts them where the kernels want them."""

    config: VisionConfig
    weights: Weights
    kernels: Kernels
    quantize: bool

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.weights.get(name, *shape).to(self.kernels.device, torch.float32, copy=True)

    def matrix(
        self,
        names: list[str],
        rows: int,
        *columns: int,
        bias: bool = True,
        padding: tuple[int, int] = (0, 0),
    ) -> Matrix:
        """Stacks the named layers, of `rows` outputs each. A convolution's kernel is flattened.

        Each layer gets `padding` more outputs and inputs, whose weights are zero.
        """
        get, (more_rows, more_columns) = self.weights.get, padding
        weights = [get(f"{name}.weight", rows, *columns).flatten(1) for name in names]
        weight = torch.cat([F.pad(part, (0, more_columns, 0, more_rows)) for part in weights])
        biases = [F.pad(get(f"{name}.bias", rows), (0, more_rows)) for name in names if bias]
        return self.kernels.pack(weight, torch.cat(biases) if bias else None, self.quantize)


class Norm:
    """RMSNorm in the towers that have a gated MLP, and LayerNorm in the others."""

    def __init__(self, loader: TowerLoader, name: str, width: int) -> None:
        self._kernels = loader.kernels
        self._eps = loader.config.norm_eps
        is_rms = loader.config.activation == "silu"
        self._weight = loader.tensor(f"{name}.weight", width)
        self._bias = None if is_rms else loader.tensor(f"{name}.bias", width)

    def __call__(self, x: Tensor) -> Tensor:
        x = x.view(-1, len(self._weight))
        if self._bias is None:
            return self._kernels.rms_norm(x, self._weight, self._eps)
        return self._kernels.layer_norm(x, self._weight, self._bias, self._eps)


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
    def __init__(self, loader: TowerLoader, names: BlockNames, index: int) -> None:
        config, prefix = loader.config, f"{names.prefix}.{index}"
        width, inner = config.hidden_size, config.intermediate_size

        def matrix(
            parts: tuple[str, ...], rows: int, columns: int, padding: tuple[int, int] = (0, 0)
        ) -> Matrix:
            layers = [f"{prefix}.{part}" for part in parts]
            return loader.matrix(layers, rows, columns, padding=padding)

        self._kernels = loader.kernels
        self._num_heads = config.num_heads
        self._activation = _ACTIVATIONS.get(config.activation)
        self._attention_norm = Norm(loader, f"{prefix}.{names.norms[0]}", width)
        self._qkv = matrix(names.qkv, 3 * width // len(names.qkv), width)
        self._output = matrix((names.output,), width, width)
        self._mlp_norm = Norm(loader, f"{prefix}.{names.norms[1]}", width)
        self._up = matrix(names.up, inner, width, (-inner % _ALIGNMENT, 0))
        self._down = matrix((names.down,), width, inner, (0, -inner % _ALIGNMENT))
        self.flops_per_patch = matmul_flops(self._qkv, self._output, self._up, self._down)

    def __call__(self, x: Tensor, attention: Attention, slicer: Slicer) -> Pieces[None]:
        """Updates x in place."""
        qkv = yield from slicer.map_rows(self._project, x, matmul_flops(self._qkv))
        attended = yield from attention(qkv.view(len(x), 3, self._num_heads, -1), slicer)
        del qkv
        for rows in slicer.split(len(x), flops := matmul_flops(self._output)):
            self._kernels.add_linear(x[rows], attended[rows], self._output)
            yield len(x[rows]) * flops
        del attended
        for rows in slicer.split(len(x), flops := matmul_flops(self._up, self._down)):
            self._kernels.add_linear(x[rows], self._expand(x[rows]), self._down)
            yield len(x[rows]) * flops

    def _project(self, x: Tensor) -> Tensor:
        return self._kernels.linear(self._attention_norm(x), self._qkv)

    def _expand(self, x: Tensor) -> Tensor:
        kernels, normed = self._kernels, self._mlp_norm(x)
        if not self._activation:
            return kernels.linear_silu_mul(normed, self._up)
        return kernels.activate(kernels.linear(normed, self._up), self._activation)


class Merger:
    """Turns each token's patches into one vector of the decoder's width."""

    def __init__(self, kernels: Kernels, norm: Norm, matrices: list[Matrix]) -> None:
        self._kernels = kernels
        self._norm = norm
        self._matrices = matrices
        self.flops_per_token = matmul_flops(*matrices)

    def __call__(self, x: Tensor, slicer: Slicer) -> Pieces[Tensor]:
        by_token = x.view(-1, self._matrices[0].in_features)
        return slicer.map_rows(self._merge, by_token, self.flops_per_token)

    def _merge(self, x: Tensor) -> Tensor:
        first, *others = self._matrices
        x = self._kernels.linear(self._norm(x).view(-1, first.in_features), first)
        for matrix in others:
            x = self._kernels.linear(self._kernels.activate(x, "gelu"), matrix)
        return x
