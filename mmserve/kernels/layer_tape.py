"""The tape of a decoder's layers: which inputs they take, and how a range of them is replayed."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmserve.config import PAGE_SIZE, DeltaNetConfig
from mmserve.kernels.interface import (
    STATE_COLUMNS,
    AttentionBatch,
    AttentionMetadata,
    CacheGroups,
    KVCache,
    Layer,
    LayerShape,
    StateCache,
)
from mmserve.kernels.native import new_output
from mmserve.kernels.placeholders import Input, InputAddress, InputSize, Placeholder, TokenCount
from mmserve.kernels.tape import Program, Recorder, Segment


class _Arguments(NamedTuple):
    """What one replay is given. An input names its place in here by a dotted path."""

    residual: Tensor
    x: Tensor
    caches: CacheGroups
    metadata: AttentionMetadata
    out: Tensor


def _address_of(path: str, dtype: torch.dtype = torch.float32) -> Input:
    return InputAddress(f"the address of {path}", path, dtype)


def _input_tensor(path: str, dtype: torch.dtype, *shape: Any) -> Tensor:
    """A dimension given as None may differ from one replay to the next."""
    sizes = (
        InputSize(f"{path}.shape[{axis}]", path, axis) if size is None else size
        for axis, size in enumerate(shape)
    )
    return Placeholder(_address_of(path, dtype), dtype, *sizes)


def _input_metadata(num_tokens: TokenCount, rotary_dim: int) -> AttentionMetadata:
    def table(name: str, *shape: Any) -> Tensor:
        return _input_tensor(f"metadata.attention.{name}", torch.int32, *shape)

    def number(name: str) -> Any:
        return Input(name, f"metadata.attention.{name}")

    batch = AttentionBatch(
        query_starts=table("query_starts", None),
        req_indexes=table("req_indexes", None),
        page_table=table("page_table", None, None),
        lengths=table("lengths", num_tokens),
        tree_starts=table("tree_starts", None),
        paths=table("paths", num_tokens, None),
        max_query_len=number("max_query_len"),
        first_key=number("first_key"),
    )
    cos_sin = _input_tensor("metadata.cos_sin", torch.float32, num_tokens, rotary_dim)
    slots = _input_tensor("metadata.slots", torch.int32, num_tokens)
    state_slots = _input_tensor("metadata.state_slots", torch.int32, num_tokens, STATE_COLUMNS)
    adapter_slots = _input_tensor("metadata.adapter_slots", torch.int32, num_tokens)
    return AttentionMetadata(cos_sin, slots, batch, state_slots, adapter_slots)


def _input_states(config: DeltaNetConfig) -> StateCache:
    def tensor(name: str, *shape: Any) -> Tensor:
        return _input_tensor(f"caches.states.{name}", torch.float32, *shape)

    head_size = config.key_dim * config.value_dim
    return StateCache(
        recurrent=tensor("recurrent", None, None, config.num_value_heads, head_size),
        conv=tensor("conv", None, None, config.conv_size - 1, config.conv_width),
        drafts=tensor("drafts", None, None, None),
        config=config,
    )


class LayerTape:
    def __init__(
        self,
        recorder: Recorder,
        layers: Sequence[Layer],
        shape: LayerShape,
        cache_dtype: torch.dtype,
        wrap_cache: Callable[[Tensor, Tensor, int, int], KVCache],
    ) -> None:
        self._layers = tuple(layers)  # the tape holds their weights' addresses
        self._shape = shape
        hidden_size, num_kv_heads, head_dim, rotary_dim, delta_net = shape
        num_tokens = TokenCount("the number of tokens", "x", 0)
        residual = _input_tensor("residual", torch.float32, num_tokens, hidden_size)
        pool = None, None, num_kv_heads, head_dim * PAGE_SIZE
        keys, values = (
            _input_tensor(f"caches.kv.{n}", cache_dtype, *pool) for n in ("keys", "values")
        )
        kv = wrap_cache(keys, values, num_kv_heads, head_dim)
        caches = CacheGroups(kv, _input_states(delta_net) if delta_net else None)
        metadata = _input_metadata(num_tokens, rotary_dim)

        def record(index: int) -> Segment:
            x = new_output(num_tokens, hidden_size)
            assert isinstance(x, Placeholder)
            return recorder.record(
                f"layer {index}", lambda x: layers[index](residual, x, caches, metadata), x
            )

        self._segments = [record(index) for index in range(len(layers))]
        self._programs: dict[range, Program] = {}
        self.program(range(len(layers)))  # so that a call that cannot be encoded fails at load

    def program(self, layers: range) -> Program:
        if layers not in self._programs:
            segments = [self._segments[index] for index in layers]
            self._programs[layers] = Program(segments, _address_of("x"), _address_of("out"))
        return self._programs[layers]

    def replay(
        self,
        extension: ModuleType,
        layers: range,
        residual: Tensor,
        x: Tensor,
        caches: CacheGroups,
        metadata: AttentionMetadata,
    ) -> Tensor:
        num_tokens, hidden_size = x.shape
        (kv, states), rotary_dim = caches, metadata.cos_sin.shape[1]
        shape = hidden_size, kv.num_kv_heads, kv.head_dim, rotary_dim, states and states.config
        if shape != self._shape:
            raise ValueError(f"the layers were recorded for {self._shape}, not for {shape}")
        out = torch.empty_like(x)
        arguments = _Arguments(residual, x, caches, metadata, out)
        self.program(layers).replay(extension, arguments, num_tokens)
        return out
