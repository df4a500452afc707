"""A sum whose order is in the source. That of `tl.sum` follows the layout the compiler picks."""

import triton
import triton.language as tl


@triton.constexpr_function
def _log2(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def as_pairs(x, WIDTH: tl.constexpr):
    """[rows, WIDTH] to [rows, 2, 2, ...], or [rows, 1] to a shape that broadcasts to that."""
    return tl.reshape(x, [x.shape[0]] + [2 if x.shape[1] > 1 else 1] * _log2(WIDTH))


@triton.jit
def sum_pairs(x):
    """[rows, 2, 2, ...] to [rows, 1, 1, ...]. It adds two terms at a time, which have no order."""
    for axis in tl.static_range(len(x.shape) - 1, 0, -1):
        x = tl.sum(x, axis, keep_dims=True)
    return x


@triton.jit
def pairwise_sum(x):
    """[rows, width] to [rows]."""
    return tl.reshape(sum_pairs(as_pairs(x, x.shape[1])), [x.shape[0]])
