"""The layers that every vision tower is made of."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mmserve.config import VisionConfig
from mmserve.kernels.interface import Activation, Kernels, Matrix
from mmserve.kernels.transfer import upload
from mmserve.model.weights import Weights
from mmserve.vision.patches import Windows

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}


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

    def tensor(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.weights.get(name, *shape).to(self.kernels.device, dtype, copy=True)

    def matrix(self, names: list[str], rows: int, *columns: int, bias: bool = True) -> Matrix:
        """Stacks the named layers, of `rows` outputs each. A convolution's kernel is flattened."""
        weight = torch.cat([self.weights.get(f"{name}.weight", rows, *columns) for name in names])
        biases = [self.weights.get(f"{name}.bias", rows) for name in names if bias]
        return self.kernels.pack(
            weight.flatten(1), torch.cat(biases) if bias else None, self.quantize
        )


class Norm:
    """RMSNorm in the towers that have a gated MLP, and LayerNorm in the others."""

    def __init__(self, loader: TowerLoader, name: str, width: int) -> None:
        self._kernels = loader.kernels
        self._eps = loader.config.norm_eps
        is_rms = loader.config.activation == "silu"
        dtype = torch.float32 if is_rms else loader.kernels.dtype
        self._weight = loader.tensor(f"{name}.weight", width, dtype=dtype)
        self._bias = None if is_rms else loader.tensor(f"{name}.bias", width, dtype=dtype)

    def __call__(self, x: Tensor) -> Tensor:
        x = x.view(-1, len(self._weight))
        if self._bias is None:
            return self._kernels.rms_norm(x, self._weight, self._eps)
        return F.layer_norm(x, self._weight.shape, self._weight, self._bias, self._eps)


class Attention:
    """The attention within one image's windows."""

    def __init__(self, kernels: Kernels, rotation: Tensor | None, windows: Windows) -> None:
        self._kernels, self._rotation = kernels, rotation
        counts, lengths = zip(*windows, strict=True)
        self._longest = max(lengths)
        self._starts = upload(np.cumsum([0, *np.repeat(lengths, counts)]), kernels.device, np.int32)

    def __call__(self, qkv: Tensor) -> Tensor:
        return self._kernels.attend_windows(qkv, self._rotation, self._starts, self._longest)


class Block:
    def __init__(self, loader: TowerLoader, names: BlockNames, index: int) -> None:
        config, prefix = loader.config, f"{names.prefix}.{index}"
        width, inner = config.hidden_size, config.intermediate_size

        def matrix(parts: tuple[str, ...], rows: int, columns: int) -> Matrix:
            return loader.matrix([f"{prefix}.{part}" for part in parts], rows, columns)

        self._kernels = loader.kernels
        self._num_heads = config.num_heads
        self._activation = _ACTIVATIONS.get(config.activation)
        self._attention_norm = Norm(loader, f"{prefix}.{names.norms[0]}", width)
        self._qkv = matrix(names.qkv, 3 * width // len(names.qkv), width)
        self._output = matrix((names.output,), width, width)
        self._mlp_norm = Norm(loader, f"{prefix}.{names.norms[1]}", width)
        self._up = matrix(names.up, inner, width)
        self._down = matrix((names.down,), width, inner)

    def __call__(self, x: Tensor, attention: Attention) -> None:
        """Updates x in place."""
        kernels = self._kernels
        qkv = kernels.linear(self._attention_norm(x), self._qkv)
        x += kernels.linear(attention(qkv.view(len(x), 3, self._num_heads, -1)), self._output)
        up = kernels.linear(self._mlp_norm(x), self._up)
        up = kernels.activate(up, self._activation) if self._activation else kernels.silu_mul(up)
        x += kernels.linear(up, self._down)


class Merger:
    """Turns each token's patches into one vector of the decoder's width."""

    def __init__(self, kernels: Kernels, norm: Norm, matrices: list[Matrix]) -> None:
        self._kernels = kernels
        self._norm = norm
        self._matrices = matrices

    def __call__(self, x: Tensor) -> Tensor:
        first, *others = self._matrices
        x = self._kernels.linear(self._norm(x).view(-1, first.in_features), first)
        for matrix in others:
            x = self._kernels.linear(self._kernels.activate(x, "gelu"), matrix)
        return x
