"""The comparisons that make a check pass or fail."""

from collections.abc import Callable

import torch
from torch import Tensor

from mmserve.check.reference import float64
from mmserve.check.report import Mismatch
from mmserve.kernels.interface import Kernels

# Relative and absolute, for values near 1. The 16-bit ones are two units in the last place, and
# float32's allows for 30,000 additions in a row.
_TOLERANCE = {torch.float32: 2e-4, torch.float16: 2**-9, torch.bfloat16: 2**-6}
# The reference rounds to int8 too, but a value near a tie may round the other way. One of those
# moves a row of a small matrix by about 2e-3, and so does rounding the result to bfloat16.
_INT8_TOLERANCE = 5e-3


def matmul_precision(kernels: Kernels) -> torch.dtype:
    """float16's tolerance covers the tensor cores' truncated sums and int16's rounded operands."""
    return torch.float32 if kernels.matmul_dtype == torch.float32 else torch.float16


def rounded_precision(kernels: Kernels) -> torch.dtype:
    """For a matmul that rounds its results, or its unpacked weights, to the activations' type."""
    return coarser(matmul_precision(kernels), kernels.dtype)


def coarser(*dtypes: torch.dtype) -> torch.dtype:
    return max(dtypes, key=_TOLERANCE.__getitem__)


def require_close(actual: Tensor, expected: Tensor, precision: torch.dtype | None = None) -> str:
    """Compare within the tolerance of the type of `actual`, or of `precision` if given."""
    if actual.shape != expected.shape:
        raise Mismatch(f"the shape is {list(actual.shape)}, not {list(expected.shape)}")
    expected, tolerance = float64(expected), _TOLERANCE[precision or actual.dtype]
    error = ((float64(actual) - expected).abs() / (1 + expected.abs())).max().item()
    verdict = f"error {error:.1e} (limit {tolerance:.1e})"
    if not error <= tolerance:  # so that NaN fails
        raise Mismatch(verdict)
    return verdict


def require_close_in_int8(actual: Tensor, expected: Tensor) -> str:
    """Bound the RMS error of each row and column, for results with a standard deviation of 1."""
    squares = (float64(actual) - float64(expected)).square()
    # The mean of a short column is too noisy to hold to the limit.
    means = [squares.mean(1), squares.mean(0)] if len(squares) >= 128 else [squares.mean(1)]
    error = torch.cat(means).max().sqrt().item()
    verdict = f"RMS error {error:.1e} (limit {_INT8_TOLERANCE:.1e})"
    if not error <= _INT8_TOLERANCE:
        raise Mismatch(verdict)
    return verdict


def require_same_bits(actual: Tensor, expected: Tensor, where: str) -> None:
    if not torch.equal(*(tensor.contiguous().view(torch.uint8) for tensor in (actual, expected))):
        raise Mismatch(f"the bits differ {where}")


def require_independent_rows(operation: Callable[..., Tensor], *inputs: Tensor) -> str:
    """Tiles are chosen by the row count, so this tries both sides of every power of two."""
    count = len(inputs[0])
    whole = operation(*(tensor.clone() for tensor in inputs))
    sizes = {2**power + extra for power in range(count.bit_length()) for extra in (0, 1)}
    for size in sorted(size for size in sizes | {count} if size <= count):
        rows = torch.randperm(count)[:size].to(whole.device)
        part = operation(*(tensor[rows] for tensor in inputs))
        require_same_bits(part, whole[rows], f"between {size} and {count} rows")
    return f"same bits from 1 to {count} rows"
