"""The device memory of FlashInfer's back end, which cannot run on meta tensors to be counted."""

from mmserve.config import MIB, PAGE_SIZE

WORKSPACE_BYTES = 256 * MIB
WRAPPER_BYTES = 9 * MIB  # each has a workspace of 8 MiB for its plan, and some small arrays
LOADED_BYTES = WORKSPACE_BYTES + 3 * WRAPPER_BYTES  # allocated when the model loads


def planning_bytes(
    batches: list[tuple[int, int]], has_graphs: bool, keys: int, query_bytes: int
) -> int:
    """Bytes that planning allocates, for decode batches of (sequences, rows each) and `keys`."""
    pages = max(sequences for sequences, _ in batches) * keys // PAGE_SIZE
    mask_bits = max(sequences * rows * keys * (rows > 1) for sequences, rows in batches)
    # A pass's page list with its two int64 indexes, its mask as booleans and as bits, and a copy of
    # its queries and results.
    needed = 20 * pages + mask_bits + mask_bits // 8 + 2 * query_bytes
    if has_graphs:
        # Their shared buffers are rounded up to powers of two, and one of each size may exist.
        needed += len(batches) * WRAPPER_BYTES + 4 * (4 * pages + mask_bits // 8)
    return needed
