"""The `Kernels` protocol on Triton. No operation reads device memory from the host."""

from typing import Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from mmserve.kernels.interface import (
    Activation,
    AttentionBatch,
    Filters,
    KVCache,
    Matrix,
    Noise,
    Penalties,
)
from mmserve.kernels.triton.activation import activate
from mmserve.kernels.triton.attention import AttentionShape, attention, fill_schedule, new_schedule
from mmserve.kernels.triton.cache import move_slots, new_cache
from mmserve.kernels.triton.choices import TileChoices
from mmserve.kernels.triton.matmul import MatmulShape, add_parts, matmul, part_length
from mmserve.kernels.triton.noise import perturb
from mmserve.kernels.triton.norm import layer_norm, rms_norm
from mmserve.kernels.triton.penalties import apply_bitmask, apply_penalties
from mmserve.kernels.triton.quantize import quantize_rows
from mmserve.kernels.triton.rotary import rotate_and_store
from mmserve.kernels.triton.sampling import sample
from mmserve.kernels.triton.tiles import Tile, Tiles, default_tiles
from mmserve.kernels.triton.vocabulary import log_sum_exp, top_k
from mmserve.kernels.triton.windows import WindowShape, varlen_attention


class TritonKernels:
    """Weights, activations and the cache are all held in `dtype`."""

    name = "triton"

    def __init__(
        self, device: torch.device, dtype: torch.dtype, tiles: Tiles | None = None
    ) -> None:
        self.device = device
        self.dtype = self.cache_dtype = self.matmul_dtype = dtype
        self.tiles = tiles or default_tiles(device, dtype)
        self.choices = TileChoices()
        self._schedules: WeakKeyDictionary[AttentionBatch, Tensor] = WeakKeyDictionary()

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
        return self._matmul(x, matrix, "linear")

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._matmul(x, matrix, "logits")

    def linear_silu_mul(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._matmul(x, matrix, "gated")

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix) -> Tensor:
        return self._matmul(x, matrix, "linear", residual=residual)

    def part_length(self, in_features: int) -> int:
        return part_length(in_features, self.dtype.itemsize, self.tiles.matmul)

    def partial_sums(self, x: Tensor, matrix: Matrix, part_length: int) -> Tensor:
        return self._matmul(x, matrix, "parts", part_length)

    def add_parts(self, parts: Tensor, bias: Tensor | None) -> Tensor:
        out = parts.new_empty(parts.shape[1:], dtype=self.dtype)
        return add_parts(parts, bias, out, self.tiles.elementwise)

    def _matmul(
        self,
        x: Tensor,
        matrix: Matrix,
        output: Literal["linear", "logits", "gated", "parts"],
        length: int = 0,
        residual: Tensor | None = None,
    ) -> Tensor:
        (n, k), tiles = matrix.data.shape, self.tiles
        length = length or part_length(k, matrix.data.itemsize, tiles.matmul)
        shape = MatmulShape(n, k, matrix.scales is not None, output, length)
        tile = self.choices.pick(shape, x.shape[0], tiles.matmul.reference)
        return matmul(x, matrix, shape, tile, tiles, residual)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rms_norm(x, None, weight, eps, self.tiles.norm)

    def add_rms_norm(self, residual: Tensor, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rms_norm(x, residual, weight, eps, self.tiles.norm)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return layer_norm(x, weight, bias, eps, self.tiles.norm)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        out = gate_up.new_empty((gate_up.shape[0], gate_up.shape[1] // 2))
        return activate(gate_up, out, "silu_mul", self.tiles.elementwise)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return activate(x, x, activation, self.tiles.elementwise)

    def varlen_attention(
        self, qkv: Tensor, rotation: Tensor | None, starts: Tensor, longest: int
    ) -> Tensor:
        tile = self.choices.pick(WindowShape(*qkv.shape[2:]), longest, self.tiles.window.reference)
        return varlen_attention(qkv, rotation, starts, longest, tile, self.tiles)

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
        if batch not in self._schedules:  # a CUDA graph keeps reading the same tensor
            self._schedules[batch] = new_schedule(batch)
        shape, tile = self._attention_tile(batch, cache, num_heads)
        fill_schedule(self._schedules[batch], batch, shape, tile, self.tiles.attention)

    def attention(self, q: Tensor, cache: KVCache, layer: int, batch: AttentionBatch) -> Tensor:
        shape, tile = self._attention_tile(batch, cache, q.shape[1] // cache.head_dim)
        tiles = self.tiles.attention
        if (schedule := self._schedules.get(batch)) is None:  # a draft head's, never planned
            schedule = fill_schedule(new_schedule(batch), batch, shape, tile, tiles)
        return attention(q, cache, layer, batch, schedule, shape, tile, tiles)

    def _attention_tile(
        self, batch: AttentionBatch, cache: KVCache, num_heads: int
    ) -> tuple[AttentionShape, Tile]:
        has_trees = batch.paths.shape[1] > 0
        shape = AttentionShape(num_heads, cache.num_kv_heads, cache.head_dim, has_trees)
        return shape, self.choices.pick(shape, batch.max_query_len, self.tiles.attention.reference)

    def move_slots(self, cache: KVCache, sources: Tensor, targets: Tensor) -> None:
        move_slots(cache, sources, targets)

    def apply_penalties(self, logits: Tensor, penalties: Penalties) -> Tensor:
        return apply_penalties(logits, penalties, self.tiles.elementwise)

    def apply_bitmask(self, logits: Tensor, rows: Tensor, bitmask: Tensor) -> Tensor:
        return apply_bitmask(logits, rows, bitmask, self.tiles.elementwise)

    def sample(self, logits: Tensor, noise: Noise, filters: Filters) -> Tensor:
        return sample(logits, noise, filters, self.tiles)

    def perturb(self, logits: Tensor, noise: Noise, token_ids: Tensor) -> Tensor:
        return perturb(logits, noise, token_ids, self.tiles.elementwise)

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        return log_sum_exp(logits, self.tiles)

    def top_k(self, logits: Tensor, k: int) -> Tensor:
        return top_k(logits, k, self.tiles)
