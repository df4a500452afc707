"""The state of an online softmax in base 2, and how two states merge.

A state is (best score, denominator, numerator) for each row. Merging the empty one changes no bit.
"""

import triton
import triton.language as tl

# Finite, so that a row which has seen no key yet is rescaled by exp2(0) and not by NaN.
NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def empty_state(ROWS: tl.constexpr, DIMS: tl.constexpr):
    return (
        tl.full((ROWS,), NO_SCORE, tl.float32),
        tl.full((ROWS,), 0.0, tl.float32),
        tl.full((ROWS, DIMS), 0.0, tl.float32),
    )


@triton.jit
def softmax_weights(scores, best, denominator, SCALE: tl.constexpr):
    """A tile's weights, the factor that rescales earlier sums, and the new best and denominator."""
    new_best = tl.maximum(best, tl.max(scores, 1) * SCALE)
    decay = tl.exp2(best - new_best)
    weights = tl.exp2(tl.fma(scores, SCALE, -new_best[:, None]))
    return weights, decay, new_best, denominator * decay + tl.sum(weights, 1)


@triton.jit
def merge(earlier, later):
    best = tl.maximum(earlier[0], later[0])
    left, right = tl.exp2(earlier[0] - best), tl.exp2(later[0] - best)
    denominator = earlier[1] * left + later[1] * right
    return best, denominator, tl.fma(earlier[2], left[:, None], later[2] * right[:, None])


@triton.jit
def result(state):
    """A row that saw no key gives zeros."""
    _, denominator, numerator = state
    return numerator * (1.0 / tl.where(denominator == 0, 1.0, denominator))[:, None]
