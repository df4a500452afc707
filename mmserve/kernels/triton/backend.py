"""The `Kernels` protocol on Triton. No operation reads device memory from the host."""

from collections.abc import Sequence
from typing import Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from mmserve.config import DeltaNetConfig
from mmserve.kernels.interface import (
    Activation,
    AttentionBatch,
    DeltaNetWeights,
    Experts,
    Filters,
    KVCache,
    LoraFactors,
    LoraSlots,
    Matrix,
    Noise,
    Penalties,
    Routing,
    StateCache,
)
from mmserve.kernels.quantized import QuantizedWeight, Weight
from mmserve.kernels.triton.activation import activate, sigmoid_mul
from mmserve.kernels.triton.attention import AttentionShape, attention, fill_schedule, new_schedule
from mmserve.kernels.triton.cache import move_slots, new_cache
from mmserve.kernels.triton.choices import TileChoices
from mmserve.kernels.triton.convolution import convolve
from mmserve.kernels.triton.experts import ExpertsShape, experts_matmul, weighted_sum
from mmserve.kernels.triton.lineage import trace_batch, trace_paths
from mmserve.kernels.triton.lora import add_lora, new_lora, set_lora
from mmserve.kernels.triton.matmul import MatmulShape, add_parts, matmul, part_length, summed_shape
from mmserve.kernels.triton.noise import perturb
from mmserve.kernels.triton.norm import gated_norm, layer_norm, rms_norm
from mmserve.kernels.triton.penalties import apply_bitmask, apply_penalties
from mmserve.kernels.triton.quantize import quantize_rows
from mmserve.kernels.triton.recurrence import RecurrenceShape, recur
from mmserve.kernels.triton.rotary import rotate_and_store
from mmserve.kernels.triton.routing import SortedRouting, route
from mmserve.kernels.triton.sampling import sample
from mmserve.kernels.triton.states import Sequences, Tokens, new_states
from mmserve.kernels.triton.tiles import Tile, Tiles, default_tiles
from mmserve.kernels.triton.vocabulary import log_sum_exp, top_k
from mmserve.kernels.triton.weight_only import pack_quantized
from mmserve.kernels.triton.windows import WindowShape, varlen_attention


class TritonKernels:
    """Activations, the cache and any weights that are not quantised are all held in `dtype`."""

    name = "triton"

    def __init__(
        self, device: torch.device, dtype: torch.dtype, tiles: Tiles | None = None
    ) -> None:
        self.device = device
        self.dtype = self.cache_dtype = self.matmul_dtype = dtype
        self.tiles = tiles or default_tiles(device, dtype)
        self.choices = TileChoices()
        self._schedules: WeakKeyDictionary[AttentionBatch, Tensor] = WeakKeyDictionary()

    def pack(self, weight: Weight, bias: Tensor | None = None, quantize: bool = False) -> Matrix:
        if bias is not None:
            bias = bias.to(self.device, torch.float32, copy=True).contiguous()
        if isinstance(weight, QuantizedWeight):
            return pack_quantized(weight, bias, self.device)
        out_features, in_features = weight.shape
        # Copied even if it need not be converted, as a view of a checkpoint may be misaligned.
        data = weight.to(self.device, self.dtype, copy=True).contiguous()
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

    def linear_activate(self, x: Tensor, matrix: Matrix, activation: Activation) -> Tensor:
        return self.activate(self.linear(x, matrix), activation)

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix) -> Tensor:
        return self._matmul(x, matrix, "linear", residual=residual)

    def add(self, x: Tensor, addend: Tensor) -> Tensor:
        return x.add_(addend)

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)

    def new_lora(
        self, slots: int, max_rank: int, in_features: int, part_sizes: Sequence[int]
    ) -> LoraSlots:
        return new_lora(slots, max_rank, in_features, part_sizes, self.device, self.dtype)

    def set_lora(self, lora: LoraSlots, slot: int, parts: Sequence[LoraFactors | None]) -> None:
        set_lora(lora, slot, parts)

    def add_lora(self, out: Tensor, x: Tensor, lora: LoraSlots, slots: Tensor) -> Tensor:
        return add_lora(out, x, lora, slots, self.tiles.lora)

    def part_length(self, in_features: int) -> int:
        return part_length(in_features, self.dtype.itemsize, self.tiles.matmul)

    def partial_sums(self, x: Tensor, matrix: Matrix, part_length: int) -> Tensor:
        if matrix.scheme:
            raise ValueError("a quantised matrix cannot be summed in parts")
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
        (n, k, quantized), tiles = summed_shape(matrix), self.tiles
        length = length or part_length(k, 1 if quantized else self.dtype.itemsize, tiles.matmul)
        shape = MatmulShape(n, k, quantized, output, length, matrix.scheme)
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

    def sigmoid_mul(self, x: Tensor, gate: Tensor, addend: Tensor | None = None) -> Tensor:
        return sigmoid_mul(x, gate, addend, self.tiles.elementwise)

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
        reference = self.tiles.attention.tiles_for(cache.head_dim)[0]
        return shape, self.choices.pick(shape, batch.max_query_len, reference)

    def move_slots(self, cache: KVCache, sources: Tensor, targets: Tensor) -> None:
        move_slots(cache, sources, targets)

    def new_states(
        self, config: DeltaNetConfig, layers: int, slots: int, draft_rows: int
    ) -> StateCache:
        return new_states(config, layers, slots, draft_rows, self.device, self.dtype)

    def delta_net(
        self,
        x: Tensor,
        weights: DeltaNetWeights,
        states: StateCache,
        layer: int,
        batch: AttentionBatch,
        state_slots: Tensor,
    ) -> Tensor:
        config, tiles = states.config, self.tiles
        sources, sequences = trace_batch(batch, state_slots, config.conv_size, tiles.lineage)
        tokens = convolve(x, weights, states, layer, sources, sequences, tiles)
        out = self.recurrence(tokens, states, layer, sequences)
        del tokens  # The norm's result may then take their memory.
        return gated_norm(out, x, config.conv_width, weights.norm, weights.eps, tiles.gated_norm)

    def recurrence(
        self, tokens: Tokens, states: StateCache, layer: int, sequences: Sequences
    ) -> Tensor:
        """Each row's q @ S, in float32. The tuner compares these, before any rounding."""
        tiles, shape = self.tiles.recurrence, RecurrenceShape.of(states.config)
        tile = self.choices.pick(shape, sequences.max_query_len, tiles.reference)
        out = tokens.qkv.new_empty((len(tokens.qkv), states.config.output_width))
        recur(tokens, states, layer, sequences, tile, tiles, out)
        return out

    def replay_delta_net(
        self, weights: DeltaNetWeights, states: StateCache, layer: int, state_slots: Tensor
    ) -> None:
        if state_slots.numel() == 0:
            return
        tiles = self.tiles
        sources, sequences = trace_paths(state_slots, states.config.conv_size)
        tokens = convolve(None, weights, states, layer, sources, sequences, tiles)
        # The tuner compiles no binary for replays, so they keep to one tile.
        recur(tokens, states, layer, sequences, tiles.recurrence.reference, tiles.recurrence)

    def pack_experts(self, weight: Weight, quantize: bool = False) -> Experts:
        num_experts, out_features, in_features = weight.shape
        if isinstance(weight, QuantizedWeight):
            return Experts(pack_quantized(weight, None, self.device), num_experts, out_features)
        data = torch.empty(weight.shape, dtype=self.dtype, device=self.device)
        data, scales = data.copy_(weight).flatten(0, 1), None
        if quantize:
            data, scales = quantize_rows(data, self.tiles.quantize)
        return Experts(
            Matrix(data, None, len(data), in_features, scales), num_experts, out_features
        )

    def route(self, logits: Tensor, k: int, normalize: bool) -> Routing:
        return route(logits, k, normalize, self.tiles.route, self.tiles.sort)

    def experts_silu_mul(self, x: Tensor, routing: Routing, experts: Experts) -> Tensor:
        out = self.experts_matmul(x, routing, experts, "gated")
        return out.view(len(x), routing.experts.shape[1] * out.shape[1])

    def experts_sum(self, x: Tensor, routing: Routing, experts: Experts) -> Tensor:
        parts = x.view(routing.experts.numel(), experts.matrix.in_features)
        terms = self.experts_matmul(parts, routing, experts, "logits")
        return weighted_sum(terms, routing.weights, self.dtype, self.tiles.elementwise)

    def experts_matmul(
        self, x: Tensor, routing: Routing, experts: Experts, output: Literal["gated", "logits"]
    ) -> Tensor:
        """A row for each (row, choice) pair. The tuner compares these, before they are added."""
        assert isinstance(routing, SortedRouting)
        (num_rows, k), matrix = routing.experts.shape, experts.matrix
        _, in_features, quantized = summed_shape(matrix)
        sizes = experts.num_experts, k, experts.out_features, in_features
        shape = ExpertsShape(*sizes, quantized, output, matrix.scheme)
        tile = self.choices.pick(shape, num_rows, self.tiles.experts.reference)
        return experts_matmul(x, routing, experts, shape, tile, self.tiles)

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
