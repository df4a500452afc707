"""Plans and runs the target's attention with FlashInfer's wrappers; all else stays on Triton."""

import os
import weakref
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmserve.config import PAGE_SIZE, ConfigError
from mmserve.kernels.flashinfer.layout import HostBatch, PagedLayout
from mmserve.kernels.flashinfer.memory import WORKSPACE_BYTES
from mmserve.kernels.interface import AttentionBatch, KVCache
from mmserve.kernels.transfer import upload
from mmserve.kernels.triton.backend import TritonKernels

_HEAD_DIMS = (64, 128, 256)
# Of its back ends, fa2 takes masks, runs on Ampere and Hopper, and needs no downloaded binary.
_SETTINGS = {"kv_layout": "HND", "backend": "fa2"}


def _import_flashinfer() -> ModuleType:
    os.environ.setdefault("FLASHINFER_NO_DOWNLOAD", "1")
    try:
        import flashinfer
    except ImportError as error:
        raise ConfigError(
            f"attention flashinfer needs `pip install 'mmserve[flashinfer]'`: {error}"
        ) from error
    library: ModuleType = flashinfer
    return library


class FlashInferKernels(TritonKernels):
    name = "triton+flashinfer"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._library = _import_flashinfer()
        super().__init__(device, dtype)
        self._workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        # The decode wrapper uses tensor cores, as its other kernel refuses GQA groups of 5 or 7.
        self._decode = self._decode_wrapper()
        self._causal, self._masked = self._prefill_wrapper(), self._prefill_wrapper()
        self._graph_wrappers: dict[int, Any] = {}  # by the id of a batch, while it lives
        self._graph_buffers: dict[tuple[int, torch.dtype], Tensor] = {}
        self._planned: AttentionBatch | None = None
        self._parts: list[tuple[Any, Tensor | None]] = []  # wrappers and their rows; None is all

    def new_cache(self, layers: int, pages: int, num_kv_heads: int, head_dim: int) -> KVCache:
        if head_dim not in _HEAD_DIMS:
            raise ConfigError(f"attention flashinfer takes heads of {_HEAD_DIMS}, not {head_dim}")
        cache = super().new_cache(layers, pages, num_kv_heads, head_dim)
        # FlashInfer gives a masked slot a weight of zero, which would not cancel a NaN.
        cache.keys.zero_()
        cache.values.zero_()
        return cache

    @torch.inference_mode()  # or buffers made in one pass might refuse the writes of another
    def plan_attention(
        self, batch: AttentionBatch, cache: KVCache, num_heads: int, replayed: bool
    ) -> None:
        host = HostBatch(batch)
        needs_mask = host.needs_mask
        if replayed:  # a graph fixes its kernel, so all of its sequences are masked or none is
            needs_mask = np.full_like(needs_mask, batch.max_query_len > 1)
        self._planned, self._parts = batch, []
        # Trees get their own call, or a long prefill in the batch would need a huge mask too.
        for masked in (False, True):
            sequences = np.flatnonzero(needs_mask == masked)
            if not len(sequences):
                continue
            layout = host.layout(sequences, masked)
            decodes = not masked and bool((layout.query_starts.diff() == 1).all())
            if replayed:
                wrapper = self._graph_wrapper(batch)
            else:
                wrapper = self._decode if decodes else self._masked if masked else self._causal
            self._plan(wrapper, layout, cache, num_heads, decodes, replayed)
            is_whole = len(sequences) == len(needs_mask)
            rows = None if is_whole else upload(host.rows(sequences), self.device)
            self._parts.append((wrapper, rows))

    def attention(self, q: Tensor, cache: KVCache, layer: int, batch: AttentionBatch) -> Tensor:
        if batch is not self._planned:  # a draft head's batch, which is never planned
            return super().attention(q, cache, layer, batch)
        by_head = q.unflatten(1, (-1, cache.head_dim))
        pages = cache.keys[layer], cache.values[layer]
        out = torch.empty_like(by_head)
        for wrapper, rows in self._parts:
            if rows is None:
                wrapper.run(by_head, pages, out=out)
            else:
                out[rows] = wrapper.run(by_head[rows], pages)
        return out.flatten(1)

    def _plan(
        self,
        wrapper: Any,
        layout: PagedLayout,
        cache: KVCache,
        num_heads: int,
        decodes: bool,
        replayed: bool,
    ) -> None:
        pages = layout.page_starts, layout.pages, layout.last_page_lengths
        shape = num_heads, cache.num_kv_heads, cache.head_dim, PAGE_SIZE
        types = {"q_data_type": self.dtype, "kv_data_type": self.cache_dtype}
        if decodes:
            wrapper.plan(*pages, *shape, **types)
            return
        wrapper.plan(
            layout.query_starts,
            *pages,
            *shape,
            # Not packed here: given a packed mask, 0.7.8 takes its offsets in bits for bytes.
            custom_mask=layout.mask,
            causal=layout.mask is None,
            uniform_q_len=int(layout.query_starts[1]) if replayed else None,
            **types,
        )

    def _decode_wrapper(self, **buffers: Tensor) -> Any:
        return self._library.BatchDecodeWithPagedKVCacheWrapper(
            self._workspace,
            use_cuda_graph=bool(buffers),
            use_tensor_cores=True,
            **_SETTINGS,
            **buffers,
        )

    def _prefill_wrapper(self, **buffers: Tensor) -> Any:
        return self._library.BatchPrefillWithPagedKVCacheWrapper(
            self._workspace, use_cuda_graph=bool(buffers), **_SETTINGS, **buffers
        )

    def _graph_wrapper(self, batch: AttentionBatch) -> Any:
        if id(batch) not in self._graph_wrappers:
            self._graph_wrappers[id(batch)] = self._new_graph_wrapper(batch)
            weakref.finalize(batch, self._graph_wrappers.pop, id(batch))
        return self._graph_wrappers[id(batch)]

    def _new_graph_wrapper(self, batch: AttentionBatch) -> Any:
        def integers(size: int) -> Tensor:
            return torch.zeros(size, dtype=torch.int32, device=self.device)

        sequences = len(batch.req_indexes)
        # Sequences may share pages, so the pool's size is no bound.
        most_pages = sequences * batch.page_table.shape[1]
        pages = self._graph_buffer(most_pages, torch.int32)
        if batch.max_query_len == 1:
            return self._decode_wrapper(
                paged_kv_indptr_buffer=integers(sequences + 1),
                paged_kv_indices_buffer=pages,
                paged_kv_last_page_len_buffer=integers(sequences),
            )
        mask_bytes = most_pages * PAGE_SIZE * batch.max_query_len // 8
        return self._prefill_wrapper(
            qo_indptr_buf=integers(sequences + 1),
            paged_kv_indptr_buf=integers(sequences + 1),
            paged_kv_indices_buf=pages,
            paged_kv_last_page_len_buf=integers(sequences),
            custom_mask_buf=self._graph_buffer(mask_bytes, torch.uint8),
            mask_indptr_buf=integers(sequences + 1),
        )

    def _graph_buffer(self, size: int, dtype: torch.dtype) -> Tensor:
        """Graphs share their large buffers, which every pass's plan fills anew."""
        key = 1 << (size - 1).bit_length(), dtype
        if key not in self._graph_buffers:
            self._graph_buffers[key] = torch.zeros(key[0], dtype=dtype, device=self.device)
        return self._graph_buffers[key]
