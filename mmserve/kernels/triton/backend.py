"""The `Kernels` protocol on Triton. No operation reads device memory from the host."""

import torch
from torch import Tensor

from mmserve.kernels.interface import Activation, AttentionBatch, Filters, KVCache, Matrix, Noise
from mmserve.kernels.triton.activation import activate
from mmserve.kernels.triton.attention import attention
from mmserve.kernels.triton.cache import move_slots, new_cache
from mmserve.kernels.triton.matmul import matmul
from mmserve.kernels.triton.noise import perturb
from mmserve.kernels.triton.norm import rms_norm
from mmserve.kernels.triton.quantize import quantize_rows
from mmserve.kernels.triton.rotary import rotate_and_store
from mmserve.kernels.triton.sampling import sample
from mmserve.kernels.triton.tiles import Tiles, default_tiles
from mmserve.kernels.triton.vocabulary import log_sum_exp, top_k
from mmserve.kernels.triton.windows import attend_windows


class TritonKernels:
    """Weights, activations and the cache are all held in `dtype`."""

    name = "triton"

    def __init__(
        self, device: torch.device, dtype: torch.dtype, tiles: Tiles | None = None
    ) -> None:
        self.device = device
        self.dtype = self.cache_dtype = self.product_dtype = dtype
        self.tiles = tiles or default_tiles(device, dtype)

    def pack(self, weight: Tensor, bias: Tensor | None = None, quantize: bool = False) -> Matrix:
        out_features, in_features = weight.shape
        # Copied even if it need not be converted, as a view of a checkpoint may be misaligned.
        data = weight.to(self.device, self.dtype, copy=True).contiguous()
        if bias is not None:
            bias = bias.to(self.device, torch.float32, copy=True).contiguous()
        scales = None
        if quantize:
            data, scales = quantize_rows(data, self.tiles.quantize)
        return Matrix(data, bias, out_features, in_features, scales)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return matmul(x, matrix, self.dtype, self.tiles)

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        return matmul(x, matrix, torch.float32, self.tiles)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rms_norm(x, None, weight, eps, self.tiles.norm)

    def add_rms_norm(self, residual: Tensor, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rms_norm(x, residual, weight, eps, self.tiles.norm)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        out = gate_up.new_empty((gate_up.shape[0], gate_up.shape[1] // 2))
        return activate(gate_up, out, "silu_mul", self.tiles.elementwise)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return activate(x, x, activation, self.tiles.elementwise)

    def attend_windows(
        self, qkv: Tensor, rotation: Tensor | None, starts: Tensor, longest: int
    ) -> Tensor:
        return attend_windows(qkv, rotation, starts, longest, self.tiles)

    def new_cache(self, layers: int, pages: int, num_kv_heads: int, head_dim: int) -> KVCache:
        return new_cache(layers, pages, num_kv_heads, head_dim, self.device, self.cache_dtype)

    def rotate_and_store(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        qk_norm: Tensor | None,
        eps: float,
        cache: KVCache,
        layer: int,
        slots: Tensor,
    ) -> Tensor:
        return rotate_and_store(qkv, cos_sin, qk_norm, eps, cache, layer, slots, self.tiles.rotary)

    def plan_attention(
        self, batch: AttentionBatch, cache: KVCache, num_heads: int, replayed: bool
    ) -> None:
        pass

    def attention(self, q: Tensor, cache: KVCache, layer: int, batch: AttentionBatch) -> Tensor:
        return attention(q, cache, layer, batch, self.tiles.attention)

    def move_slots(self, cache: KVCache, sources: Tensor, targets: Tensor) -> None:
        move_slots(cache, sources, targets)

    def sample(self, logits: Tensor, noise: Noise, filters: Filters) -> Tensor:
        return sample(logits, noise, filters, self.tiles)

    def perturb(self, logits: Tensor, noise: Noise, token_ids: Tensor) -> Tensor:
        return perturb(logits, noise, token_ids, self.tiles.elementwise)

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        return log_sum_exp(logits, self.tiles)

    def top_k(self, logits: Tensor, k: int) -> Tensor:
        return top_k(logits, k, self.tiles)
