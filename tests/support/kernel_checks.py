"""Inputs and comparisons that the kernel tests share."""

import torch

from mmserve.check.pool import int32 as int32
from mmserve.check.pool import normal as normal
from mmserve.check.reference import float64 as float64

# Relative and absolute, for values near 1. The 16-bit ones are one unit in the last place.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}
SAME_SIZE_INTEGER = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def assert_close(actual, expected, precision=None):
    """Compare with a float64 reference, to the precision of `actual` unless another is given."""
    tolerance = TOLERANCE[precision or actual.dtype]
    torch.testing.assert_close(float64(actual), expected, rtol=tolerance, atol=tolerance)


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    integer = SAME_SIZE_INTEGER[actual.element_size()]
    torch.testing.assert_close(actual.view(integer), expected.view(integer), rtol=0, atol=0)


def assert_rows_are_independent(kernels, operation, *inputs):
    """Rows keep their bits in other batches, at other places and on other numbers of threads."""

    def run(rows):
        return operation(*(tensor[rows].clone() for tensor in inputs))

    count = len(inputs[0])
    whole = run(slice(None))
    for size in (1, 2, 3, 7, 17, 65, count):
        if size <= count:
            rows = torch.randperm(count)[:size]
            assert_same_bits(run(rows), whole[rows])
    assert_threads_do_not_matter(kernels, lambda: run(slice(None)))
    assert_threads_do_not_matter(kernels, lambda: run(slice(1)))


def assert_threads_do_not_matter(kernels, operation, counts=(1, 2, 3, 5)):
    if kernels.name != "cpu":
        return
    original = torch.get_num_threads()
    results = []
    try:
        for threads in counts:
            torch.set_num_threads(threads)
            results.append(operation())
    finally:
        torch.set_num_threads(original)
    for result in results[1:]:
        assert_same_bits(result, results[0])
