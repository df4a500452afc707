"""The KV pool's layout: [layers, pages, KV heads, PAGE_SIZE, head_dim] for keys and for values."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmserve.config import PAGE_SIZE
from mmserve.kernels.interface import KVCache
from mmserve.kernels.triton.tiles import block_size_for

PAGE = tl.constexpr(PAGE_SIZE)


@triton.jit
def head_offset(page, place, kv_head, kv_heads, HEAD_DIM: tl.constexpr):
    """Where one slot's head starts in a layer. In int64, as a layer may exceed 2**31 elements."""
    return ((page.to(tl.int64) * kv_heads + kv_head) * PAGE + place) * HEAD_DIM


def new_cache(
    layers: int, pages: int, kv_heads: int, head_dim: int, device: torch.device, dtype: torch.dtype
) -> KVCache:
    keys = torch.empty((layers, pages, kv_heads, PAGE_SIZE, head_dim), device=device, dtype=dtype)
    return KVCache(keys, torch.empty_like(keys), kv_heads, head_dim)


@triton.jit(do_not_specialize=["num_moves"], do_not_specialize_on_alignment=["sources", "targets"])
def move_slots_kernel(
    keys, values, sources, targets, layer_size, num_moves,
    HEAD_DIM: tl.constexpr, DIMS: tl.constexpr, MOVES: tl.constexpr,
):  # fmt: skip
    """The grid is (sequences, KV heads, layers), so moves that overlap are in one program."""
    moves, dims = tl.arange(0, MOVES)[:, None], tl.arange(0, DIMS)[None, :]
    source = tl.load(sources + tl.program_id(0) * num_moves + moves, moves < num_moves, other=0)
    target = tl.load(targets + tl.program_id(0) * num_moves + moves, moves < num_moves, other=0)
    mask = (source != target) & (dims < HEAD_DIM)
    kv_head, kv_heads = tl.program_id(1), tl.num_programs(1)
    layer = tl.program_id(2).to(tl.int64) * layer_size + dims
    reads = layer + head_offset(source // PAGE, source % PAGE, kv_head, kv_heads, HEAD_DIM)
    writes = layer + head_offset(target // PAGE, target % PAGE, kv_head, kv_heads, HEAD_DIM)
    moved_keys, moved_values = tl.load(keys + reads, mask), tl.load(values + reads, mask)
    tl.debug_barrier()
    tl.store(keys + writes, moved_keys, mask)
    tl.store(values + writes, moved_values, mask)


def move_slots(cache: KVCache, sources: Tensor, targets: Tensor) -> None:
    if sources.numel() == 0:
        return
    keys, num_moves = cache.keys, sources.shape[-1]
    move_slots_kernel[sources.numel() // num_moves, cache.num_kv_heads, len(keys)](
        keys, cache.values, sources, targets, keys.stride(0), num_moves,
        HEAD_DIM=cache.head_dim, DIMS=block_size_for(cache.head_dim),
        MOVES=block_size_for(num_moves),
    )  # fmt: skip
