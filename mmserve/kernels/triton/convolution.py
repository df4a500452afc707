"""Gated DeltaNet before its recurrence: the convolution, the L2 norms and the gates of all rows."""

import triton
import triton.language as tl
from torch import Tensor

from mmserve.kernels.interface import DeltaNetWeights, StateCache
from mmserve.kernels.triton.states import (
    BETA,
    DECAY,
    DRAFT,
    GATE_COLUMNS,
    Q_DOT_K,
    SNAPSHOT,
    STATE_COLUMNS,
    WRITE,
    Sequences,
    Tokens,
)
from mmserve.kernels.triton.sums import pairwise_sum
from mmserve.kernels.triton.tiles import Tiles, block_size_for, cdiv


@triton.jit
def _load_tap(inputs, source, read_state, channels, mask, WIDTH: tl.constexpr):
    """`read_state` is where the READ slot's conv state ends, and whether there is one."""
    x, x_width = inputs
    state_end, has_state = read_state
    fresh = tl.load(x + source.to(tl.int64) * x_width + channels, mask & (source >= 0), other=0.0)
    stored = tl.load(state_end + source * WIDTH + channels, mask & (source < 0) & has_state, 0.0)
    return tl.where(source >= 0, fresh.to(tl.float32), stored)


@triton.jit
def _convolve(
    inputs, weights, taps, read_state, kept, channels, mask, WIDTH: tl.constexpr
):  # fmt: skip
    """Also stores the conv states and the draft rows that `kept` asks for."""
    written, writes, snapshot, takes_snapshot, draft, is_draft = kept
    total = tl.full(channels.shape, 0.0, tl.float32)
    for tap in tl.static_range(len(taps)):
        value = _load_tap(inputs, taps[tap], read_state, channels, mask, WIDTH)
        total = tl.fma(value, tl.load(weights + tap * WIDTH + channels, mask, other=0.0), total)
        if tap > 0:
            tl.store(written + (tap - 1) * WIDTH + channels, value, mask & writes)
            tl.store(snapshot + (tap - 1) * WIDTH + channels, value, mask & takes_snapshot)
    tl.store(draft + channels, value, mask & is_draft)
    return total * tl.sigmoid(total)


@triton.jit
def _l2_norm(x):
    return x * tl.rsqrt(pairwise_sum(x * x) + 1e-6)[:, None]


@triton.jit
def _softplus(x):
    """1 + e would round a small e away, so that takes the logarithm's series."""
    e = tl.exp(-tl.abs(x))
    log1p = tl.where(e < 0.015625, e * (1.0 - e * (0.5 - e * (1 / 3 - 0.25 * e))), tl.log(1.0 + e))
    return tl.maximum(x, 0.0) + log1p


@triton.jit(do_not_specialize=["num_rows"], do_not_specialize_on_alignment=["state_slots"])
def convolution_kernel(
    x, weights, a_log, dt_bias, conv, drafts, sources, state_slots, qkv, gates, num_rows,
    X_WIDTH: tl.constexpr, B_COLUMN: tl.constexpr, DRAFT_WIDTH: tl.constexpr,
    SLOT_SIZE: tl.constexpr, KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, TAPS: tl.constexpr, KEEPS_DRAFTS: tl.constexpr, ROWS: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    """A row of the tile is one token's key head, with the value heads that share it."""
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    V_COLUMN: tl.constexpr = 2 * KEY_HEADS * KEY_DIM
    WIDTH: tl.constexpr = V_COLUMN + HEADS * VALUE_DIM
    # Neighbours are tokens of one head, which share weights and most of their inputs.
    pairs = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    rows, key_head = (pairs % num_rows).to(tl.int64), pairs // num_rows
    exists = key_head < KEY_HEADS

    taps: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        taps += (tl.load(sources + rows * (TAPS + 1) + tap),)
    read = tl.load(sources + rows * (TAPS + 1) + TAPS).to(tl.int64)
    write = tl.load(state_slots + rows * STATE_COLUMNS + WRITE).to(tl.int64)
    snapshot = tl.load(state_slots + rows * STATE_COLUMNS + SNAPSHOT).to(tl.int64)
    draft = tl.load(state_slots + rows * STATE_COLUMNS + DRAFT).to(tl.int64)
    draft_row, is_draft = drafts + draft * DRAFT_WIDTH, (draft >= 0) & KEEPS_DRAFTS
    read_state = conv + read * SLOT_SIZE + (TAPS - 1) * WIDTH, read >= 0
    # Other programs still read the READ slot, so `overwrite_conv_kernel` writes that one later.
    kept = (
        conv + write * SLOT_SIZE, (write >= 0) & (write != read),
        conv + snapshot * SLOT_SIZE, snapshot >= 0, draft_row, is_draft,
    )  # fmt: skip
    inputs, out = (x, X_WIDTH), qkv + rows * WIDTH

    dims = tl.arange(0, KEYS)[None, :]
    q_channels, mask = key_head * KEY_DIM + dims, exists & (dims < KEY_DIM)
    k_channels = q_channels + KEY_HEADS * KEY_DIM
    q = _l2_norm(_convolve(inputs, weights, taps, read_state, kept, q_channels, mask, WIDTH))
    k = _l2_norm(_convolve(inputs, weights, taps, read_state, kept, k_channels, mask, WIDTH))
    q *= KEY_DIM**-0.5
    tl.store(out + q_channels, q, mask)
    tl.store(out + k_channels, k, mask)
    q_dot_k = pairwise_sum(q * k)[:, None]

    value_dims, own = tl.arange(0, VALUES)[None, :], taps[TAPS - 1]
    for member in range(GROUP):
        head = key_head * GROUP + member
        channels = V_COLUMN + head * VALUE_DIM + value_dims
        v_mask = exists & (value_dims < VALUE_DIM)
        v = _convolve(inputs, weights, taps, read_state, kept, channels, v_mask, WIDTH)
        tl.store(out + channels, v, v_mask)

        raw_gates = x + own.to(tl.int64) * X_WIDTH + B_COLUMN + head
        b = tl.load(raw_gates, exists & (own >= 0), other=0.0)
        a = tl.load(raw_gates + HEADS, exists & (own >= 0), other=0.0)
        tl.store(draft_row + WIDTH + head, b, exists & is_draft)
        tl.store(draft_row + WIDTH + HEADS + head, a, exists & is_draft)
        step = _softplus(a.to(tl.float32) + tl.load(dt_bias + head, exists, other=0.0))
        rate = tl.exp(tl.load(a_log + head, exists, other=0.0))
        entry = gates + (rows * HEADS + head) * GATE_COLUMNS
        tl.store(entry + DECAY, tl.exp(-rate * step), exists)
        tl.store(entry + BETA, tl.sigmoid(b.to(tl.float32)), exists)
        tl.store(entry + Q_DOT_K, q_dot_k, exists)


@triton.jit(do_not_specialize_on_alignment=["state_slots", "starts", "ends"])
def overwrite_conv_kernel(
    x, conv, sources, state_slots, starts, ends, X_WIDTH: tl.constexpr, SLOT_SIZE: tl.constexpr,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The grid is (sequences, channel tiles). It serves those that WRITE the slot they READ."""
    last = tl.load(ends + tl.program_id(0)) - 1
    if last < tl.load(starts + tl.program_id(0)):
        return
    slot = tl.load(state_slots + last * STATE_COLUMNS + WRITE)
    if (slot < 0) | (slot != tl.load(sources + last * (TAPS + 1) + TAPS)):
        return
    channels = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    state, mask = conv + slot.to(tl.int64) * SLOT_SIZE, channels < WIDTH
    read_state = state + (TAPS - 1) * WIDTH, slot >= 0
    values: tl.tuple = ()
    for tap in tl.static_range(1, TAPS):
        source = tl.load(sources + last * (TAPS + 1) + tap)
        values += (_load_tap((x, X_WIDTH), source, read_state, channels, mask, WIDTH),)
    tl.debug_barrier()
    for entry in tl.static_range(TAPS - 1):
        tl.store(state + entry * WIDTH + channels, values[entry], mask)


def convolve(
    x: Tensor | None,
    weights: DeltaNetWeights,
    states: StateCache,
    layer: int,
    sources: Tensor,
    sequences: Sequences,
    tiles: Tiles,
) -> Tokens:
    """Advances the conv states too. Without `x`, the inputs are the layer's draft rows."""
    config, conv, drafts = states.config, states.conv[:, layer], states.drafts[layer]
    num_rows, width, heads = len(sources), config.conv_width, config.num_value_heads
    inputs, b_column = (drafts, width) if x is None else (x, width + config.output_width)
    tile, elementwise = tiles.convolution, tiles.elementwise
    qkv = conv.new_empty((num_rows, width))
    gates = conv.new_empty((num_rows, heads, GATE_COLUMNS.value))
    sizes = {"X_WIDTH": inputs.shape[1], "SLOT_SIZE": conv.stride(0), "TAPS": config.conv_size}
    convolution_kernel[(cdiv(num_rows * config.num_key_heads, tile.rows),)](
        inputs, weights.conv, weights.a_log, weights.dt_bias, conv, drafts, sources,
        sequences.state_slots, qkv, gates, num_rows,
        B_COLUMN=b_column, DRAFT_WIDTH=drafts.shape[1], KEY_HEADS=config.num_key_heads,
        GROUP=heads // config.num_key_heads, KEY_DIM=config.key_dim, VALUE_DIM=config.value_dim,
        KEEPS_DRAFTS=x is not None, ROWS=tile.rows, KEYS=block_size_for(config.key_dim),
        VALUES=block_size_for(config.value_dim), **sizes, **tile.options,
    )  # fmt: skip
    columns = elementwise.columns_for(width)
    overwrite_conv_kernel[len(sequences.starts), cdiv(width, columns)](
        inputs, conv, sources, sequences.state_slots, sequences.starts, sequences.ends,
        WIDTH=width, COLUMNS=columns, **sizes, **elementwise.options,
    )  # fmt: skip
    return Tokens(qkv, gates)
