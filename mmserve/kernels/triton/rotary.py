"""QK norm, rotary embedding and the KV write, in one pass over the QKV projection."""

import triton
import triton.language as tl
from torch import Tensor

from mmserve.kernels.interface import KVCache
from mmserve.kernels.triton.cache import PAGE, head_offset
from mmserve.kernels.triton.tiles import Tile, block_size_for, cdiv


@triton.jit(do_not_specialize=["num_tokens"], do_not_specialize_on_alignment=["slots"])
def rotate_and_store_kernel(
    qkv,
    cos_sin,
    qk_norm,
    slots,
    q,
    keys,
    values,
    num_tokens,
    eps,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Each row of the tile is one head of one token: a query, a key or a value."""
    HALF: tl.constexpr = HEAD_DIM // 2
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    token = rows // (HEADS + 2 * KV_HEADS)
    head = rows % (HEADS + 2 * KV_HEADS)
    is_query = head < HEADS
    is_value = head >= HEADS + KV_HEADS
    mask = (token < num_tokens) & (columns < HALF)
    # Each column holds two dimensions of the head: `lows`, and the one `gap` after it.
    lows, gap, turns = columns, HALF, columns < ROTARY_DIM // 2
    if ROTARY_DIM < HEAD_DIM:
        lows = columns + tl.where(turns, 0, ROTARY_DIM // 2)
        gap = tl.where(turns, ROTARY_DIM // 2, HALF - ROTARY_DIM // 2)

    source = qkv + rows * HEAD_DIM + lows
    raw_low = tl.load(source, mask, other=0.0)
    raw_high = tl.load(source + gap, mask, other=0.0)
    low = raw_low.to(tl.float32)
    high = raw_high.to(tl.float32)
    if qk_norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / HEAD_DIM + eps)
        weights = qk_norm + tl.where(is_query, 0, HEAD_DIM) + lows
        low = low * scale * tl.load(weights, mask, other=0.0)
        high = high * scale * tl.load(weights + gap, mask, other=0.0)

    angles = cos_sin + token * ROTARY_DIM + columns
    cos = tl.load(angles, mask & turns, other=0.0)
    sin = tl.load(angles + ROTARY_DIM // 2, mask & turns, other=0.0)
    turned_low = low * cos - high * sin
    turned_high = high * cos + low * sin
    if ROTARY_DIM < HEAD_DIM:
        turned_low = tl.where(turns, turned_low, low)
        turned_high = tl.where(turns, turned_high, high)

    query = q + (token * HEADS + head) * HEAD_DIM + lows
    tl.store(query, turned_low, mask & is_query)
    tl.store(query + gap, turned_high, mask & is_query)

    slot = tl.load(slots + token, token < num_tokens, other=-1)
    kv_head = head - tl.where(is_value, HEADS + KV_HEADS, HEADS)
    offsets = head_offset(slot // PAGE, slot % PAGE, kv_head, KV_HEADS, HEAD_DIM) + lows
    key_mask = mask & (slot >= 0) & ~is_query & ~is_value
    value_mask = mask & (slot >= 0) & is_value
    tl.store(keys + offsets, turned_low, key_mask)
    tl.store(keys + offsets + gap, turned_high, key_mask)
    tl.store(values + offsets, raw_low, value_mask)
    tl.store(values + offsets + gap, raw_high, value_mask)


def rotate_and_store(
    qkv: Tensor,
    cos_sin: Tensor,
    qk_norm: Tensor | None,
    eps: float,
    cache: KVCache,
    layer: int,
    slots: Tensor,
    tile: Tile,
) -> Tensor:
    num_tokens, all_heads = qkv.shape[0], qkv.shape[1] // cache.head_dim
    heads = all_heads - 2 * cache.num_kv_heads
    q = qkv.new_empty((num_tokens, heads * cache.head_dim))
    rotate_and_store_kernel[(cdiv(num_tokens * all_heads, tile.rows),)](
        qkv,
        cos_sin,
        qk_norm,
        slots,
        q,
        cache.keys[layer],
        cache.values[layer],
        num_tokens,
        eps,
        HEADS=heads,
        KV_HEADS=cache.num_kv_heads,
        HEAD_DIM=cache.head_dim,
        ROTARY_DIM=cos_sin.shape[1],
        ROWS=tile.rows,
        COLUMNS=block_size_for(cache.head_dim // 2),
        **tile.options,
    )
    return q
