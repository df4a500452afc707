"""Powers, sines and cosines for RoPE's tables, with the same bits on every processor.

torch, NumPy and libm each choose their code by the instruction set, and the choices round
differently. These functions use only operations whose results IEEE 754 or `decimal` define exactly.
"""

import math
from collections.abc import Iterable
from decimal import Context, Decimal

import numpy as np
from numpy.typing import NDArray

# pi / 2 as a sum. The first two parts have 24 bits, so their multiples up to 2**29 are exact.
_HALF_PI_HIGH = float(np.float32(math.pi / 2))
_HALF_PI_MIDDLE = float(np.float32(math.pi / 2 - _HALF_PI_HIGH))
_HALF_PI_LOW = math.pi / 2 - _HALF_PI_HIGH - _HALF_PI_MIDDLE + 6.123233995736766e-17
# Taylor's series in x * x, highest term first. They reach float64's precision up to pi / 4.
_COSINE = [(-1) ** n / math.factorial(2 * n) for n in range(8, -1, -1)]
_SINE_OVER_X = [(-1) ** n / math.factorial(2 * n + 1) for n in range(7, -1, -1)]


def powers(base: float, exponents: Iterable[float]) -> NDArray[np.float64]:
    context = Context(prec=30)
    return np.array([float(context.power(Decimal(base), Decimal(x))) for x in exponents])


def cos_sin(angles: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    quarter_turns = np.rint(angles * (2 / math.pi))
    x = angles
    for part in _HALF_PI_HIGH, _HALF_PI_MIDDLE, _HALF_PI_LOW:
        x = x - quarter_turns * part
    cos, sin = np.polyval(_COSINE, x * x), np.polyval(_SINE_OVER_X, x * x) * x
    quadrant = quarter_turns.astype(np.int64)
    is_odd, sign = (quadrant & 1) == 1, 1 - (quadrant & 2)
    return np.where(is_odd, -sin, cos) * sign, np.where(is_odd, cos, sin) * sign
