"""FlashInfer's paged attention as its documentation lays it out, in plain float64."""

import contextlib
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import torch


def paged_attention(q, keys, values, qo_indptr, kv_indptr, indices, last_page_len, causal, masks):
    """Pages are HND. `masks(i, size)` gives request i's flat booleans; None is no custom mask."""
    out, page_size = torch.empty_like(q), keys.shape[2]
    assert len(q) == qo_indptr[-1]
    for i, last in enumerate(last_page_len.tolist()):
        rows, pages = slice(*qo_indptr[i : i + 2]), indices[slice(*kv_indptr[i : i + 2])]
        assert len(pages) and 1 <= last <= page_size
        length, count = (len(pages) - 1) * page_size + last, len(q[rows])
        k, v = (pool[pages].transpose(1, 2).flatten(0, 1)[:length] for pool in (keys, values))
        k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        visible = torch.ones(count, length, dtype=torch.bool)
        if masks:
            visible = masks(i, count * length).view(count, length)
        elif causal:
            visible = visible.tril(length - count)
        scores = torch.einsum("qhd,khd->hqk", q[rows].double(), k) * q.shape[2] ** -0.5
        weights = scores.masked_fill(~visible, -torch.inf).softmax(-1).nan_to_num()
        out[rows] = torch.einsum("hqk,khd->qhd", weights, v)
    return out


def pack_segments(mask, indptr, bitorder):
    """segment_packbits: each request's bits start at a whole byte."""
    parts = [np.packbits(part, bitorder=bitorder) for part in np.split(mask.numpy(), indptr[1:-1])]
    starts = torch.tensor([0, *map(len, parts)]).cumsum(0).int()
    return torch.from_numpy(np.concatenate(parts)), starts


def unpacking(packed, starts):
    def masks(i, size):
        bits = np.unpackbits(packed[starts[i] : starts[i + 1]].numpy(), bitorder="little")
        return torch.from_numpy(bits[:size]).bool()

    return masks


class PrefillWrapper:
    """With a graph, it runs from the buffers that it was given and from nothing else."""

    def __init__(self, workspace, kv_layout, use_cuda_graph, backend, **buffers):
        assert (kv_layout, backend) == ("HND", "fa2")
        self.in_graph, self.buffers, self.kind = use_cuda_graph, buffers, None

    def plan(self, *arguments, custom_mask, causal, uniform_q_len, q_data_type, kv_data_type):
        qo_indptr, kv_indptr, indices, last_page_len, *self.shape = arguments
        arrays = {"qo_indptr": qo_indptr, "paged_kv_indptr": kv_indptr}
        arrays |= {"paged_kv_indices": indices, "paged_kv_last_page_len": last_page_len}
        assert all(array.dtype == torch.int32 for array in arrays.values())
        assert uniform_q_len is None or (qo_indptr.diff() == uniform_q_len).all()
        if custom_mask is not None:
            sizes = qo_indptr.diff() * ((kv_indptr.diff() - 1) * self.shape[3] + last_page_len)
            assert custom_mask.shape == (sizes.sum(),)
            packed = pack_segments(custom_mask, [0, *sizes.cumsum(0).tolist()], "little")
            arrays |= dict(zip(["custom_mask", "mask_indptr"], packed, strict=True))
        kind = causal, custom_mask is not None, q_data_type, kv_data_type
        assert not self.in_graph or self.kind in (None, kind), "a graph holds one kernel"
        self.kind = kind
        for name, array in arrays.items():
            if not self.in_graph:
                self.buffers[f"{name}_buf"] = array
                continue
            buffer = self.buffers[f"{name}_buf"]
            assert name in ("paged_kv_indices", "custom_mask") or buffer.shape == array.shape
            assert buffer.dtype == array.dtype
            buffer[: len(array)] = array

    def run(self, q, cache, out=None):
        (causal, masked, *dtypes), buffers = self.kind, self.buffers
        assert [q.shape[1], *(cache[0].shape[i] for i in (1, 3, 2))] == self.shape
        assert [q.dtype, cache[0].dtype] == dtypes
        names = ("qo_indptr", "paged_kv_indptr", "paged_kv_indices", "paged_kv_last_page_len")
        masks = masked and unpacking(buffers["custom_mask_buf"], buffers["mask_indptr_buf"])
        result = paged_attention(q, *cache, *(buffers[f"{n}_buf"] for n in names), causal, masks)
        return result if out is None else out.copy_(result)


class DecodeWrapper(PrefillWrapper):
    def __init__(self, workspace, kv_layout, use_cuda_graph, use_tensor_cores, backend, **buffers):
        assert use_tensor_cores, "the other kernel refuses a group of 7"
        buffers = {name.removesuffix("fer"): buffer for name, buffer in buffers.items()}
        if use_cuda_graph:
            buffers["qo_indptr_buf"] = buffers["paged_kv_indptr_buf"].clone()
        super().__init__(workspace, kv_layout, use_cuda_graph, backend, **buffers)

    def plan(self, indptr, *rest, **types):
        one_each = torch.arange(len(indptr), dtype=torch.int32)
        settings = {"custom_mask": None, "causal": False, "uniform_q_len": 1}
        super().plan(one_each, indptr, *rest, **settings, **types)


LIBRARY = SimpleNamespace(
    BatchPrefillWithPagedKVCacheWrapper=PrefillWrapper,
    BatchDecodeWithPagedKVCacheWrapper=DecodeWrapper,
)


def replace_cuda(flashinfer, monkeypatch):
    """Let the real wrappers run on a CPU, with `paged_attention` for their compiled module."""
    from flashinfer.utils import MaskMode, TensorLayout

    def paged_run(_, __, ___, q, k, v, qo, kv, indices, last, out, lse, mode, layout, *rest):
        assert layout == TensorLayout.HND.value
        masks = mode == MaskMode.CUSTOM.value and unpacking(*rest[2:4])
        causal = mode == MaskMode.CAUSAL.value
        out.copy_(paged_attention(q, k, v, qo, kv, indices, last, causal, masks))

    def unpinned(*arguments, pin_memory=False, empty=torch.empty, **options):
        return empty(*arguments, **options)

    module = SimpleNamespace(plan=lambda *_: [0], paged_run=paged_run)
    for part in (flashinfer.prefill, flashinfer.decode):
        monkeypatch.setattr(part, "get_batch_prefill_module", lambda *_: module)
        monkeypatch.setattr(part, "device_support_pdl", lambda _: False)
        monkeypatch.setattr(part, "get_compute_capability", lambda _: (9, 0))
    monkeypatch.setattr(flashinfer.prefill, "segment_packbits", pack_segments)
    monkeypatch.setattr(torch, "empty", unpinned)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "Event", MagicMock())
    monkeypatch.setattr(torch.cuda, "current_stream", MagicMock())
