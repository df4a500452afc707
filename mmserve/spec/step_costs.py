"""Estimates what a step costs with each size of draft tree, from times that jitter and drift."""

import math

import numpy as np

# All of these are in natural logarithms of time, so 0.02 is 2%.
# At first, time is taken to grow as a power of the tokens: one below the first size, one above it.
_POWER_BELOW, _POWER_ABOVE, _POWER_SPREAD = 0.3, 0.55, 0.3
_BEND = 0.15  # how far the curve may stray from that, as the tokens grow by a factor of e
_BUMP = 0.025  # and how far one size may stray alone, since kernels work on blocks of tokens
_DRIFT, _CURVE_DRIFT = 0.02, 0.003  # per step: of all sizes together, and of their differences
_FIRST_JITTER, _MIN_JITTER, _JITTER_RATE = 0.2, 0.01, 0.05
_OUTLIER = 2  # in standard deviations
_DOUBT = 0.25  # the share of a slow step's squared excess that counts as noise
_JUMP = 0.3  # how far an outlier is taken as a sign that the whole machine's speed has changed


class StepCosts:
    """A Kalman filter, whose state is the logarithm of a step's time at each size.

    Most of the drift is common to all sizes, so a growing context or a busy machine does not skew
    their ratios. Similar sizes have similar costs, so a step also informs those that did not run.
    """

    def __init__(self, num_tokens: list[int], first: int) -> None:
        """`num_tokens` has each size's tokens, in rising order. `first` is an index into it."""
        logs = np.log(num_tokens)
        offsets = logs - logs[first]
        curve = _BEND**2 * np.minimum.outer(logs, logs) + _BUMP**2 * np.eye(len(logs))
        self._mean = offsets * np.where(offsets > 0, _POWER_ABOVE, _POWER_BELOW)
        # The first time says nothing of the ratios, and may be in any range.
        self._covariance = 1e3 + _POWER_SPREAD**2 * np.outer(offsets, offsets) + curve
        self._drift = _DRIFT**2 + (_CURVE_DRIFT / _BEND) ** 2 * curve
        self._jitter = _FIRST_JITTER**2  # a variance, learned from the steps

    def observe(self, size: int, seconds: float) -> None:
        covariance = self._covariance
        covariance += self._drift
        error = math.log(max(seconds, 1e-9)) - self._mean.item(size)
        variance = covariance.item(size, size) + self._jitter
        surprise = error**2 / variance
        # With the outliers cut off, a true estimate gives a mean surprise of 0.9.
        change = _JITTER_RATE * self._jitter / variance * (min(surprise, _OUTLIER**2) - 0.9)
        self._jitter = max(_MIN_JITTER**2, self._jitter * (1 + change))

        # Even at a size whose cost is not yet known, twice the expected time may be a stall.
        is_stall = error > min(_OUTLIER * math.sqrt(variance), math.log(2))
        if is_stall:
            variance += _DOUBT * error**2
        elif error < 0 and surprise > (1.5 * _OUTLIER) ** 2:  # No accident makes a step fast.
            covariance += _JUMP * error**2
            variance += _JUMP * error**2
        row = covariance[size] / math.sqrt(variance)
        self._mean += row * (error / math.sqrt(variance))
        covariance -= row[:, None] * row
        if is_stall:  # If stalls go on, they are the new speed.
            covariance += _JUMP * self._jitter

    def relative_to(self, size: int) -> tuple[list[float], list[float]]:
        """The logarithm of each size's cost over this one's, and its standard deviation."""
        means, row = self._mean.tolist(), self._covariance[size].tolist()
        variances = zip(self._covariance.diagonal().tolist(), row, strict=True)
        spreads = [math.sqrt(abs(own + row[size] - 2 * shared)) for own, shared in variances]
        return [mean - means[size] for mean in means], spreads
