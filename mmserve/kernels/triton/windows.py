"""A vision tower's attention: every window of several images in one launch."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mmserve.kernels.triton.softmax import empty_state, result, softmax_weights
from mmserve.kernels.triton.tiles import Tile, Tiles, block_size_for, cdiv


class WindowShape(NamedTuple):
    """The tuner picks a tile for each of these shapes and each size of the largest window."""

    heads: int
    head_dim: int

    def allows(self, tile: Tile, longest: int) -> bool:
        return True


@triton.jit(do_not_specialize=["num_patches", "heads"])
def rotate_patches_kernel(
    qkv, rotation, num_patches, heads, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """Each row of the tile is one query head or key head of one patch."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    patch, head = rows // (2 * heads), rows % (2 * heads)
    mask = (patch < num_patches) & (columns < HALF)
    source = qkv + (patch * 3 * heads + head).to(tl.int64) * (2 * HALF) + columns
    low = tl.load(source, mask, other=0.0).to(tl.float32)
    high = tl.load(source + HALF, mask, other=0.0).to(tl.float32)
    cos = tl.load(rotation + patch * HALF + columns, mask, other=0.0)
    sin = tl.load(rotation + (num_patches + patch) * HALF + columns, mask, other=0.0)
    tl.debug_barrier()  # in a small tile, several threads may hold one element
    tl.store(source, low * cos - high * sin, mask)
    tl.store(source + HALF, high * cos + low * sin, mask)


@triton.jit
def _load_dims(heads, exists, FIRST: tl.constexpr, COUNT: tl.constexpr, HEAD_DIM: tl.constexpr):
    dims = FIRST + tl.arange(0, COUNT)[None, :]
    return tl.load(heads[:, None] + dims, exists[:, None] & (dims < HEAD_DIM), other=0.0)


@triton.jit(do_not_specialize_on_alignment=["starts"])
def window_attention_kernel(
    qkv, out, starts, SCALE: tl.constexpr, HEAD_DIM: tl.constexpr,
    LOW: tl.constexpr, HIGH: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """The grid is (tiles of rows, heads, windows).

    A head is taken as LOW + HIGH dimensions, as one power of two would pad 72 or 80 to 128.
    """
    start = tl.load(starts + tl.program_id(2))
    length = tl.load(starts + tl.program_id(2) + 1) - start
    if tl.program_id(0) * ROWS >= length:
        return
    width = tl.num_programs(1) * HEAD_DIM
    head = qkv + start.to(tl.int64) * 3 * width + tl.program_id(1) * HEAD_DIM
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    queries = head + rows.to(tl.int64) * 3 * width
    low_queries = _load_dims(queries, rows < length, 0, LOW, HEAD_DIM)
    best, denominator, low_sum = empty_state(ROWS, LOW)
    if HIGH:
        high_queries = _load_dims(queries, rows < length, LOW, HIGH, HEAD_DIM)
        high_sum = tl.full((ROWS, HIGH), 0.0, tl.float32)

    for first in range(0, length, KEYS):
        places = first + tl.arange(0, KEYS)
        keys, exists = head + places.to(tl.int64) * 3 * width + width, places < length
        low_keys = _load_dims(keys, exists, 0, LOW, HEAD_DIM)
        scores = tl.dot(low_queries, tl.trans(low_keys), input_precision="ieee")
        if HIGH:
            high_keys = _load_dims(keys, exists, LOW, HIGH, HEAD_DIM)
            scores = tl.dot(high_queries, tl.trans(high_keys), scores, input_precision="ieee")
        if first + KEYS > length:
            scores = tl.where(exists[None, :], scores, -float("inf"))
        weights, decay, best, denominator = softmax_weights(scores, best, denominator, SCALE)
        weights = weights.to(low_keys.dtype)
        values = _load_dims(keys + width, exists, 0, LOW, HEAD_DIM)
        low_sum = tl.dot(weights, values, low_sum * decay[:, None], input_precision="ieee")
        if HIGH:
            values = _load_dims(keys + width, exists, LOW, HIGH, HEAD_DIM)
            high_sum = tl.dot(weights, values, high_sum * decay[:, None], input_precision="ieee")

    targets = out + (start + rows).to(tl.int64)[:, None] * width + tl.program_id(1) * HEAD_DIM
    dims, exists = tl.arange(0, LOW)[None, :], (rows < length)[:, None]
    tl.store(targets + dims, result((best, denominator, low_sum)), exists & (dims < HEAD_DIM))
    if HIGH:
        dims = LOW + tl.arange(0, HIGH)[None, :]
        tl.store(targets + dims, result((best, denominator, high_sum)), exists & (dims < HEAD_DIM))


def varlen_attention(
    qkv: Tensor, rotation: Tensor | None, starts: Tensor, longest: int, tile: Tile, tiles: Tiles
) -> Tensor:
    num_patches, _, heads, head_dim = qkv.shape
    if rotation is not None:
        rotary = tiles.rotary
        rotate_patches_kernel[(cdiv(num_patches * 2 * heads, rotary.rows),)](
            qkv, rotation, num_patches, heads,
            HALF=head_dim // 2, ROWS=rotary.rows, COLUMNS=block_size_for(head_dim // 2),
            **rotary.options,
        )  # fmt: skip
    low = block_size_for(head_dim // 2 + 1)
    out = qkv.new_empty((num_patches, heads * head_dim))
    window_attention_kernel[cdiv(longest, tile.rows), heads, len(starts) - 1](
        qkv, out, starts, SCALE=head_dim**-0.5 * math.log2(math.e), HEAD_DIM=head_dim,
        LOW=low, HIGH=block_size_for(head_dim - low) if head_dim > low else 0,
        ROWS=tile.rows, KEYS=tile.columns, **tile.options,
    )  # fmt: skip
    return out
