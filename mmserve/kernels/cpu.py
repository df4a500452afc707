"""The CPU back end: allocates outputs and hands addresses to the extension built from csrc/.

A kernel can be recorded in a tape if its method touches tensors only through `shape` and the
functions of native.py.
"""

import platform
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mmserve.config import PAGE_SIZE, ConfigError, DeltaNetConfig
from mmserve.kernels.cpu_lora import LoraPacker, PackedLora, fill_slot
from mmserve.kernels.cpu_weights import PANEL_WIDTH, PackedMatrix, WeightPacker
from mmserve.kernels.huge_pages import HugePages
from mmserve.kernels.interface import (
    Activation,
    AttentionBatch,
    AttentionMetadata,
    CacheGroups,
    DeltaNetWeights,
    Experts,
    Filters,
    KVCache,
    Layer,
    LayerShape,
    LoraFactors,
    LoraSlots,
    Matrix,
    Noise,
    Penalties,
    Routing,
    StateCache,
)
from mmserve.kernels.layer_tape import LayerTape
from mmserve.kernels.native import (
    STORAGE_CODES,
    address,
    choose_instruction_set,
    load_extension,
    new_output,
    new_output_like,
    pack_struct,
)
from mmserve.kernels.native import instruction_sets as instruction_sets
from mmserve.kernels.quantized import QuantizedWeight, Weight
from mmserve.kernels.tape import Recorder

# Numbered as in csrc/rowwise.h.
_EPILOGUES = {"none": 0, "silu_mul": 1, "add": 2, "gelu": 3, "gelu_tanh": 4, "quick_gelu": 5}
_FLOAT = torch.float32


def _noise_addresses(noise: Noise) -> tuple[int, int, int]:
    return (
        address(noise.temperatures),
        address(noise.rng_keys, torch.int64),
        address(noise.output_indexes, torch.int32),
    )


def _batch_struct(batch: AttentionBatch) -> bytes:
    tables = batch.query_starts, batch.req_indexes, batch.page_table
    rows = batch.lengths, batch.tree_starts, batch.paths
    return pack_struct(
        *[address(tensor, torch.int32) for tensor in tables + rows],
        batch.req_indexes.shape[0],
        batch.page_table.shape[1],
        batch.paths.shape[1],
        batch.first_key,
    )


def _states_struct(states: StateCache) -> bytes:
    config = states.config
    return pack_struct(
        *map(address, (states.recurrent, states.conv, states.drafts)),
        *states.drafts.shape[:2],
        config.num_key_heads,
        config.num_value_heads,
        config.key_dim,
        config.value_dim,
        config.conv_size,
    )


def _delta_net_struct(weights: DeltaNetWeights) -> bytes:
    return pack_struct(*map(address, (weights.conv, weights.a_log, weights.dt_bias, weights.norm)))


def _check_width(x: Tensor, in_features: int) -> None:
    if x.shape[1] != in_features:
        raise ValueError(f"{x.shape[1]} input features for a layer of {in_features}")


def _check_rows(*tensors: Tensor) -> None:
    # Tuples compare by identity first, which a tape's variable number of rows allows.
    if any(tensor.shape[:1] != tensors[0].shape[:1] for tensor in tensors):
        raise ValueError(f"unequal numbers of rows: {[tensor.shape[0] for tensor in tensors]}")


@dataclass(frozen=True)
class _Cache(KVCache):
    struct: bytes  # the AnyCache of csrc/dispatch.h, so that no call has to build one


def _wrap_cache(keys: Tensor, values: Tensor, num_kv_heads: int, head_dim: int) -> KVCache:
    addresses, head_shape = (keys.data_ptr(), values.data_ptr()), (num_kv_heads, head_dim)
    packed = pack_struct(STORAGE_CODES[keys.dtype], *addresses, *keys.shape[:2], *head_shape)
    return _Cache(keys, values, *head_shape, packed)


class CpuKernels:
    """Activations are always float32.

    `dtype` is the type that float32 weights are held in, and the default for `cache_dtype`. With
    `in_int16`, which a 16-bit `dtype` implies, linear layers and a vision tower's attention
    multiply in 16-bit integers on x86: see csrc/integers.h.
    """

    name = "cpu"
    device = torch.device("cpu")
    dtype = _FLOAT

    def __init__(
        self,
        dtype: torch.dtype,
        instruction_set: str | None = None,
        in_int16: bool = False,
        cache_dtype: torch.dtype | None = None,
    ) -> None:
        self._weight_dtype, self.cache_dtype = dtype, cache_dtype or dtype
        self.instruction_set = choose_instruction_set(instruction_set)
        self._native: Any = load_extension(self.instruction_set)
        self._packer = WeightPacker(self._native)
        in_16_bits = in_int16 or dtype is not _FLOAT
        self._lora_packer = LoraPacker(torch.float16 if in_16_bits else _FLOAT)
        # Only x86 has an instruction that makes 16-bit integers faster than floats. All of its
        # builds use them, so that they give the same bits.
        in_int16 = in_16_bits and platform.machine() == "x86_64"
        self.matmul_dtype = torch.int16 if in_int16 else _FLOAT

    def pack(self, weight: Weight, bias: Tensor | None = None, quantize: bool = False) -> Matrix:
        return self._packer.pack(weight, bias, self._storage_dtype(weight, quantize))

    def _storage_dtype(self, weight: Weight, quantize: bool) -> torch.dtype:
        if isinstance(weight, QuantizedWeight):
            return _FLOAT if weight.scheme.code_type == "fp8" else self.matmul_dtype
        if quantize or self.matmul_dtype is torch.int16:
            return torch.int8 if quantize else torch.int16
        return self._weight_dtype if weight.dtype is _FLOAT else weight.dtype

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._linear(x, matrix, "none", new_output(x.shape[0], matrix.out_features))

    def _linear(self, x: Tensor, matrix: Matrix, epilogue: str, out: Tensor) -> Tensor:
        _check_width(x, matrix.in_features)
        assert isinstance(matrix, PackedMatrix)
        rows = x.shape[0]
        self._native.linear(matrix.struct, address(x), rows, address(out), _EPILOGUES[epilogue])
        return out

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self.linear(x, matrix)

    def linear_silu_mul(self, x: Tensor, matrix: Matrix) -> Tensor:
        if matrix.out_features % (2 * PANEL_WIDTH):  # fusing needs `up` to start on a panel
            return self.silu_mul(self.linear(x, matrix))
        return self._linear(x, matrix, "silu_mul", new_output(x.shape[0], matrix.out_features // 2))

    def linear_activate(self, x: Tensor, matrix: Matrix, activation: Activation) -> Tensor:
        return self._linear(x, matrix, activation, new_output(x.shape[0], matrix.out_features))

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix) -> Tensor:
        _check_rows(residual, x)
        _check_width(residual, matrix.out_features)
        return self._linear(x, matrix, "add", residual)

    def add(self, x: Tensor, addend: Tensor) -> Tensor:
        if x.shape != addend.shape:
            raise ValueError(f"cannot add {addend.shape} to a residual of {x.shape}")
        self._native.add(address(x), address(addend), *x.shape)
        return x

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        _check_rows(*parts)
        out = new_output(parts[0].shape[0], sum(part.shape[1] for part in parts))
        fields = [field for part in parts for field in (address(part), part.shape[1])]
        self._native.concat(pack_struct(*fields), len(parts), out.data_ptr(), *out.shape)
        return out

    def new_lora(
        self, slots: int, max_rank: int, in_features: int, part_sizes: Sequence[int]
    ) -> LoraSlots:
        return self._lora_packer.allocate(slots, max_rank, in_features, part_sizes)

    def set_lora(self, lora: LoraSlots, slot: int, parts: Sequence[LoraFactors | None]) -> None:
        fill_slot(lora, slot, parts)

    def add_lora(self, out: Tensor, x: Tensor, lora: LoraSlots, slots: Tensor) -> Tensor:
        _check_rows(out, x, slots)
        _check_width(x, lora.in_features)
        if out.shape[1] != sum(lora.part_sizes):
            raise ValueError(f"{out.shape[1]} output features for parts of {lora.part_sizes}")
        assert isinstance(lora, PackedLora)
        rows = address(out), address(x), address(slots, torch.int32), x.shape[0]
        self._native.add_lora(lora.struct, pack_struct(*lora.part_sizes), *rows)
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = new_output_like(x)
        self._native.rms_norm(address(x), 0, address(weight), out.data_ptr(), *x.shape, eps)
        return out

    def add_rms_norm(self, residual: Tensor, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = new_output_like(x)
        self._native.rms_norm(
            address(residual), address(x), address(weight), out.data_ptr(), *x.shape, eps
        )
        return out

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        out = new_output_like(x)
        self._native.layer_norm(*map(address, (x, weight, bias, out)), *x.shape, eps)
        return out

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        rows, width = gate_up.shape
        out = new_output(rows, width // 2)
        self._native.silu_mul(address(gate_up), out.data_ptr(), rows, width // 2)
        return out

    def sigmoid_mul(self, x: Tensor, gate: Tensor, addend: Tensor | None = None) -> Tensor:
        if gate.shape[1] not in (1, x.shape[1]):
            raise ValueError(f"a gate of {gate.shape[1]} columns for {x.shape[1]} features")
        if addend is not None:
            _check_width(addend, x.shape[1])
        inputs = address(x), address(gate), gate.shape[1], address(addend)
        self._native.sigmoid_mul(*inputs, *x.shape)
        return x

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        self._native.activate(address(x), *x.shape, _EPILOGUES[activation])
        return x

    def varlen_attention(
        self, qkv: Tensor, rotation: Tensor | None, starts: Tensor, longest: int
    ) -> Tensor:
        patches, _, heads, head_dim = qkv.shape
        out = torch.empty(patches, heads * head_dim, dtype=_FLOAT)
        self.varlen_attention_part(qkv, rotation, starts, out, 0, 1)
        return out

    def varlen_attention_part(
        self,
        qkv: Tensor,
        rotation: Tensor | None,
        starts: Tensor,
        out: Tensor,
        part: int,
        parts: int,
    ) -> None:
        heads, head_dim = qkv.shape[2:]
        native, in_int16 = self._native, self.matmul_dtype is torch.int16
        (native.varlen_attention_in_int16 if in_int16 else native.varlen_attention_in_float32)(
            address(qkv),
            address(rotation),
            address(starts, torch.int32),
            len(starts) - 1,
            heads,
            head_dim,
            address(out),
            part,
            parts,
        )

    def new_cache(self, layers: int, pages: int, num_kv_heads: int, head_dim: int) -> KVCache:
        if head_dim % PANEL_WIDTH:
            raise ConfigError(f"head_dim must be a multiple of {PANEL_WIDTH}, not {head_dim}")
        shape = layers, pages, num_kv_heads, head_dim * PAGE_SIZE
        keys, values = (HugePages().empty(*shape, dtype=self.cache_dtype) for _ in range(2))
        return _wrap_cache(keys, values, num_kv_heads, head_dim)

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
        rows, width = qkv.shape
        heads = width // cache.head_dim - 2 * cache.num_kv_heads
        q = new_output(rows, heads * cache.head_dim)
        assert isinstance(cache, _Cache)
        self._native.rotate_and_store(
            cache.struct,
            layer,
            address(qkv),
            address(cos_sin),
            cos_sin.shape[1],
            address(qk_norm),
            eps,
            address(slots, torch.int32),
            q.data_ptr(),
            rows,
            heads,
        )
        return q

    def plan_attention(
        self, batch: AttentionBatch, cache: KVCache, num_heads: int, replayed: bool
    ) -> None:
        pass

    def attention(self, q: Tensor, cache: KVCache, layer: int, batch: AttentionBatch) -> Tensor:
        out = new_output_like(q)
        assert isinstance(cache, _Cache)
        heads = q.shape[1] // cache.head_dim
        self._native.attention(
            cache.struct, layer, address(q), _batch_struct(batch), heads, out.data_ptr()
        )
        return out

    def record_layers(self, layers: Sequence[Layer], shape: LayerShape) -> LayerTape:
        extension = self._native
        self._native = recorder = Recorder(extension)
        try:
            return LayerTape(recorder, layers, shape, self.cache_dtype, _wrap_cache)
        finally:
            self._native = extension

    def run_layers(
        self,
        tape: LayerTape,
        layers: range,
        residual: Tensor,
        x: Tensor,
        caches: CacheGroups,
        metadata: AttentionMetadata,
    ) -> Tensor:
        return tape.replay(self._native, layers, residual, x, caches, metadata)

    def move_slots(self, cache: KVCache, sources: Tensor, targets: Tensor) -> None:
        assert isinstance(cache, _Cache)
        slots = address(sources, torch.int32), address(targets, torch.int32)
        self._native.move_slots(cache.struct, *slots, sources.numel())

    def new_states(
        self, config: DeltaNetConfig, layers: int, slots: int, draft_rows: int
    ) -> StateCache:
        if config.key_dim % PANEL_WIDTH or config.value_dim % PANEL_WIDTH:
            raise ConfigError(
                f"Gated DeltaNet's key_dim and value_dim must be multiples of {PANEL_WIDTH}, "
                f"not {config.key_dim} and {config.value_dim}"
            )
        shapes = (
            (slots, layers, config.num_value_heads, config.key_dim * config.value_dim),
            (slots, layers, config.conv_size - 1, config.conv_width),
            (layers, draft_rows, config.input_width - config.output_width),  # a replay needs no z
        )
        recurrent, conv, drafts = (HugePages().empty(*shape, dtype=_FLOAT) for shape in shapes)
        return StateCache(recurrent, conv, drafts, config)

    def delta_net(
        self,
        x: Tensor,
        weights: DeltaNetWeights,
        states: StateCache,
        layer: int,
        batch: AttentionBatch,
        state_slots: Tensor,
    ) -> Tensor:
        _check_width(x, states.config.input_width)
        out = new_output(x.shape[0], states.config.output_width)
        self._native.delta_net(
            address(x),
            _delta_net_struct(weights),
            weights.eps,
            _states_struct(states),
            layer,
            _batch_struct(batch),
            address(state_slots, torch.int32),
            out.data_ptr(),
            x.shape[0],
        )
        return out

    def replay_delta_net(
        self, weights: DeltaNetWeights, states: StateCache, layer: int, state_slots: Tensor
    ) -> None:
        paths = address(state_slots, torch.int32), *state_slots.shape[:2]
        self._native.replay_delta_net(
            _delta_net_struct(weights), _states_struct(states), layer, *paths
        )

    def pack_experts(self, weight: Weight, quantize: bool = False) -> Experts:
        matrix = self._packer.pack_stack(weight, self._storage_dtype(weight, quantize))
        return Experts(matrix, *weight.shape[:2])

    def route(self, logits: Tensor, k: int, normalize: bool) -> Routing:
        rows, width = logits.shape
        if not 0 < k <= width:
            raise ValueError(f"cannot route to {k} of {width} experts")
        experts, weights = new_output(rows, k, torch.int32), new_output(rows, k)
        outputs = experts.data_ptr(), weights.data_ptr()
        self._native.route(address(logits), *outputs, rows, width, k, normalize)
        return Routing(experts, weights)

    def experts_silu_mul(self, x: Tensor, routing: Routing, experts: Experts) -> Tensor:
        return self._grouped_linear(x, routing, experts, gated=True)

    def experts_sum(self, x: Tensor, routing: Routing, experts: Experts) -> Tensor:
        parts = self._grouped_linear(x, routing, experts, gated=False)
        rows, k, width = x.shape[0], routing.experts.shape[1], experts.out_features
        out = new_output(rows, width)
        inputs = parts.data_ptr(), address(routing.weights)
        self._native.weighted_sum(*inputs, out.data_ptr(), rows, k, width)
        return out

    def _grouped_linear(self, x: Tensor, routing: Routing, experts: Experts, gated: bool) -> Tensor:
        """A row's experts share its input if `gated`, and otherwise each has a part of it."""
        rows, k, matrix = x.shape[0], routing.experts.shape[1], experts.matrix
        _check_width(x, matrix.in_features * (1 if gated else k))
        assert isinstance(matrix, PackedMatrix)
        out = new_output(rows, k * (experts.out_features // 2 if gated else experts.out_features))
        self._native.grouped_linear(
            matrix.struct,
            experts.num_experts,
            experts.out_features,
            address(x),
            address(routing.experts, torch.int32),
            rows,
            k,
            out.data_ptr(),
            gated,
        )
        return out

    def apply_penalties(self, logits: Tensor, penalties: Penalties) -> Tensor:
        p = penalties
        settings = pack_struct(
            address(p.token_states, torch.int32),
            address(p.biases),
            address(p.state_indexes, torch.int64),
            *map(address, (p.repetition, p.frequency, p.presence)),
            address(p.bans_stops, torch.int32),
            address(p.drafts, torch.int64),
            p.drafts.shape[1],
        )
        self._native.apply_penalties(address(logits), settings, *logits.shape)
        return logits

    def apply_bitmask(self, logits: Tensor, rows: Tensor, bitmask: Tensor) -> Tensor:
        masks = address(rows, torch.int64), address(bitmask, torch.int32), *bitmask.shape
        self._native.apply_bitmask(address(logits), *masks, logits.shape[1])
        return logits

    def sample(self, logits: Tensor, noise: Noise, filters: Filters) -> Tensor:
        out = torch.empty(logits.shape[0], dtype=torch.int64)
        self._native.sample(
            address(logits),
            *_noise_addresses(noise),
            address(filters.top_k, torch.int32),
            address(filters.top_p),
            address(filters.min_p),
            out.data_ptr(),
            *logits.shape,
        )
        return out

    def perturb(self, logits: Tensor, noise: Noise, token_ids: Tensor) -> Tensor:
        out = torch.empty_like(logits)
        self._native.perturb(
            address(logits),
            *_noise_addresses(noise),
            address(token_ids, torch.int32),
            out.data_ptr(),
            *logits.shape,
        )
        return out

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        out = torch.empty(logits.shape[0], dtype=_FLOAT)
        self._native.log_sum_exp(address(logits), out.data_ptr(), *logits.shape)
        return out

    def top_k(self, logits: Tensor, k: int) -> Tensor:
        rows, width = logits.shape
        if not 0 < k <= width:
            raise ValueError(f"cannot take the best {k} of {width} columns")
        out = torch.empty(rows, k, dtype=torch.int64)
        self._native.top_k(address(logits), out.data_ptr(), rows, width, k)
        return out
