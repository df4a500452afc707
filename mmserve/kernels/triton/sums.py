"""A sum whose order is in the source. That of `tl.sum` follows the layout the compiler picks."""

import triton
import triton.language as tl


@triton.constexpr_function
def _log2(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def pairwise_sum(x):
    """[rows, width] to [rows]. It adds only two terms at a time, and those have no order."""
    LEVELS: tl.constexpr = _log2(x.shape[1])
    x = tl.reshape(x, [x.shape[0]] + [2] * LEVELS)
    for level in tl.static_range(LEVELS):
        x = tl.sum(x, LEVELS - level)
    return x
