"""How attention divides a context, and how programs share the splits of a long one.

Positions are cut into splits. Each split is one online softmax, and the splits merge in order, so
the order of a sum depends only on positions. The first 2 * PER_DOUBLING splits have SPLIT keys
each. After that their size doubles whenever the context does, which keeps their number small.

A sequence that would take one program much longer than the rest of the batch gets several workers,
as in flash-decoding. They write each split's state to a workspace as a record, and a second kernel
merges the records in the order that a single worker would.
"""

import triton
import triton.language as tl

from mmserve.kernels.triton.softmax import NO_SCORE, empty_state, merge, result

SEQUENCES = tl.constexpr(256)  # how many sequences a loop reads at once
# The columns of the schedule, which has a row for each sequence.
FIRST_PROGRAM, WORKERS, KEYS_EACH, FIRST_RECORD, RECORDS_EACH, SCHEDULE_WIDTH = map(
    tl.constexpr, range(6)
)


@triton.jit
def split_start(split, SPLIT: tl.constexpr, PER_DOUBLING: tl.constexpr):
    doublings = tl.maximum(split // PER_DOUBLING - 1, 0)
    return ((split - doublings * PER_DOUBLING) << doublings) * SPLIT


@triton.jit
def count_splits(end, SPLIT: tl.constexpr, PER_DOUBLING: tl.constexpr):
    """How many splits start before position `end`."""
    last = tl.maximum(end - 1, 0) // SPLIT
    # A float's exponent is the floor of its base-2 logarithm.
    exponent = (last // PER_DOUBLING).to(tl.float32).to(tl.int32, bitcast=True) >> 23
    doublings = tl.maximum(exponent - 127, 0)
    return tl.where(end > 0, doublings * PER_DOUBLING + (last >> doublings) + 1, 0)


@triton.jit
def _measure(batch, first, ROWS: tl.constexpr):
    """For some sequences: their rows, their tiles of rows, and a bound on their lengths."""
    query_starts, tree_starts, num_sequences, path_width, group = batch
    sequences = first + tl.arange(0, SEQUENCES)
    exists = sequences < num_sequences
    starts = query_starts + sequences
    rows = (tl.load(starts + 1, exists, other=0) - tl.load(starts, exists, other=0)) * group
    keys = tl.load(tree_starts + sequences, exists, other=0) + path_width
    return sequences, exists, rows, (rows + ROWS - 1) // ROWS, keys


@triton.jit(
    do_not_specialize=["num_sequences", "path_width", "group", "kv_heads", "programs", "records"],
    do_not_specialize_on_alignment=["query_starts", "tree_starts"],
)
def schedule_kernel(
    schedule, query_starts, tree_starts, num_sequences, path_width, group, kv_heads,
    programs, records, ROWS: tl.constexpr, SPLIT: tl.constexpr, PER_DOUBLING: tl.constexpr,
):  # fmt: skip
    """Give each sequence workers in proportion to its keys, aiming at `programs` equal loads.

    That adds at most `programs` to the grid. A sequence whose states would not fit in the
    workspace's `records` gets one worker.
    """
    batch = query_starts, tree_starts, num_sequences, path_width, group
    total = tl.full((), 0, tl.int64)
    for first in range(0, num_sequences, SEQUENCES):
        _, _, _, row_tiles, keys = _measure(batch, first, ROWS)
        total += tl.sum(row_tiles.to(tl.int64) * keys, 0)
    share = tl.maximum((total + programs - 1) // programs, 1)

    programs_before, records_before = tl.full((), 0, tl.int32), tl.full((), 0, tl.int64)
    for first in range(0, num_sequences, SEQUENCES):
        sequences, exists, rows, row_tiles, keys = _measure(batch, first, ROWS)
        splits = count_splits(keys, SPLIT, PER_DOUBLING)
        workers = tl.minimum((keys + share - 1) // share, splits).to(tl.int32)
        wanted = tl.where(workers > 1, rows.to(tl.int64) * kv_heads * splits, 0)
        wanted = tl.where(wanted <= records, wanted, 0)  # or later ones would get no room
        records_after = records_before + tl.cumsum(wanted, 0)
        workers = tl.where((wanted > 0) & (records_after <= records), workers, 1)
        own = row_tiles * workers
        row = schedule + sequences * SCHEDULE_WIDTH
        tl.store(row + FIRST_PROGRAM, programs_before + tl.cumsum(own, 0) - own, exists)
        tl.store(row + WORKERS, workers, exists)
        tl.store(row + KEYS_EACH, (keys + workers - 1) // workers, exists)
        tl.store(row + FIRST_RECORD, records_after - wanted, exists)
        tl.store(row + RECORDS_EACH, splits, exists)
        programs_before += tl.sum(own, 0)
        records_before += tl.sum(wanted, 0)


@triton.jit
def find_sequence(schedule, num_sequences):
    """The last sequence whose first program is not after this one."""
    count = 0
    for first in range(0, num_sequences, SEQUENCES):
        sequences = first + tl.arange(0, SEQUENCES)
        exists = sequences < num_sequences
        first_programs = tl.load(schedule + sequences * SCHEDULE_WIDTH + FIRST_PROGRAM, exists)
        count += tl.sum((exists & (first_programs <= tl.program_id(0))).to(tl.int32), 0)
    return count - 1


@triton.jit
def first_records(entry, pairs):
    """Where the records of a sequence's (token, head) pairs start. Each has one for each split."""
    return tl.load(entry + FIRST_RECORD) + pairs * tl.load(entry + RECORDS_EACH)


@triton.jit
def store_state(state, workspace, records, exists, DIMS: tl.constexpr):
    """A record is a numerator, its best score and its denominator, padded to stay aligned."""
    record = workspace + records * (DIMS + 4)
    tl.store(record + DIMS, state[0], exists)
    tl.store(record + DIMS + 1, state[1], exists)
    tl.store(record[:, None] + tl.arange(0, DIMS)[None, :], state[2], exists[:, None])


@triton.jit(do_not_specialize=["heads"], do_not_specialize_on_alignment=["query_starts", "lengths"])
def merge_splits_kernel(
    workspace, schedule, query_starts, lengths, out, heads,
    HEAD_DIM: tl.constexpr, DIMS: tl.constexpr, SPLIT: tl.constexpr, PER_DOUBLING: tl.constexpr,
    ROWS: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    """The grid is (sequences, programs that share a sequence's (token, head) pairs)."""
    entry = schedule + tl.program_id(0) * SCHEDULE_WIDTH
    if tl.load(entry + WORKERS) == 1:
        return
    query_start = tl.load(query_starts + tl.program_id(0))
    num_pairs = (tl.load(query_starts + tl.program_id(0) + 1) - query_start) * heads
    dims = tl.arange(0, DIMS)[None, :]
    for first_pair in range(tl.program_id(1) * ROWS, num_pairs, tl.num_programs(1) * ROWS):
        pairs = first_pair + tl.arange(0, ROWS)
        row_lengths = tl.load(lengths + query_start + pairs // heads, pairs < num_pairs, other=0)
        num_splits = count_splits(row_lengths, SPLIT, PER_DOUBLING)
        records, merged = first_records(entry, pairs), empty_state(ROWS, DIMS)
        for first in range(0, tl.max(num_splits, 0), UNROLL):
            for i in tl.static_range(UNROLL):  # unrolled, so that the loads overlap
                record = workspace + (records + first + i) * (DIMS + 4)
                written = first + i < num_splits
                state = (
                    tl.load(record + DIMS, written, other=NO_SCORE),
                    tl.load(record + DIMS + 1, written, other=0.0),
                    tl.load(record[:, None] + dims, written[:, None], other=0.0),
                )
                merged = merge(merged, state)
        targets = out + (query_start.to(tl.int64) * heads + pairs)[:, None] * HEAD_DIM + dims
        tl.store(targets, result(merged), (pairs < num_pairs)[:, None] & (dims < HEAD_DIM))
