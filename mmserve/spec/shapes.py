"""Chooses each step's draft shape. No choice can change a token, so it may follow the clock."""

import math
from collections import deque
from functools import cache
from itertools import accumulate
from statistics import median, median_low
from typing import Protocol

from mmserve.config import EngineOptions
from mmserve.spec.tree import NO_DRAFT, DraftTreeConfig


def shape_of_size(tokens: int) -> DraftTreeConfig:
    steps = min(tokens - 1, 1 + int(math.log2(tokens)))
    return DraftTreeConfig(steps, topk=max(1, min(tokens - 1, max(2, tokens // 4))), tokens=tokens)


LADDER = [shape_of_size(tokens) for tokens in (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32)]

_REACH = 2  # rungs: kernels pay for rows in blocks, so the next alone may be a step down
_PROBE_SHARE = 0.002  # of the time, that trying one other rung may waste
_PROBE_EVERY = 4  # steps, at the most often
_MIN_COSTS, _MAX_COSTS = 3, 7  # measurements behind a rung's cost
_MEMORY = 0.993  # of the acceptance counts, per step
_PRIOR_WEIGHT = 1


class ShapePolicy(Protocol):
    max_slots: int

    def choose(self, load: int) -> DraftTreeConfig:
        """The shape for a step in which `load` sequences decode."""

    def shapes(self, load: int) -> list[DraftTreeConfig]:
        """All that it may choose at this load."""

    def observe(self, shape: DraftTreeConfig, seconds: float, paths: list[list[int]]) -> None:
        """Learn from a step that only decoded: its time, and each sequence's accepted nodes."""


def shape_policy(options: EngineOptions, cheap_rows: int, max_rows: int) -> ShapePolicy:
    steps, topk, tokens = options.draft_steps, options.draft_topk, options.draft_tokens
    if options.draft == "none":
        return FixedShape(NO_DRAFT)
    if not (steps or topk or tokens):
        return MeasuredShape(cheap_rows, max_rows)
    usual = shape_of_size(tokens) if tokens else DraftTreeConfig(steps=3, topk=1, tokens=4)
    steps, topk = steps or usual.steps, topk or usual.topk
    return FixedShape(DraftTreeConfig(steps, topk, tokens or steps * topk + 1))


class FixedShape:
    def __init__(self, shape: DraftTreeConfig) -> None:
        self._shape, self.max_slots = shape, shape.slots

    def choose(self, load: int) -> DraftTreeConfig:
        return self._shape

    def shapes(self, load: int) -> list[DraftTreeConfig]:
        return [self._shape]

    def observe(self, shape: DraftTreeConfig, seconds: float, paths: list[list[int]]) -> None:
        pass


class MeasuredShape:
    """Climbs the ladder toward the most tokens a second, separately for each band of load."""

    max_slots = LADDER[-1].slots

    def __init__(self, cheap_rows: int, max_rows: int) -> None:
        self._cheap_rows, self._max_rows = cheap_rows, max_rows
        self._climbers: dict[tuple[int, int], DraftSizeTuner] = {}

    def choose(self, load: int) -> DraftTreeConfig:
        return LADDER[self._climber(load).next_rung()] if load else NO_DRAFT

    def shapes(self, load: int) -> list[DraftTreeConfig]:
        return LADDER[: _top_rung(self._max_rows // load) + 1]

    def observe(self, shape: DraftTreeConfig, seconds: float, paths: list[list[int]]) -> None:
        self._climber(len(paths)).observe(LADDER.index(shape), seconds / len(paths), paths)

    def _climber(self, load: int) -> "DraftSizeTuner":
        top = _top_rung(self._max_rows // load)
        band = int(2 * math.log2(load)), top
        if band not in self._climbers:
            self._climbers[band] = DraftSizeTuner(
                min(_top_rung(self._cheap_rows // load), top), top
            )
        return self._climbers[band]


def _top_rung(max_tokens: int) -> int:
    return max((i for i, shape in enumerate(LADDER) if shape.tokens <= max_tokens), default=0)


class DraftSizeTuner:
    """Stands on one rung, and now and then tries another for a step: the worse, the more rarely.

    Costs come from ratios of consecutive steps, which survive a growing context and a busy
    machine. Gains come from the rank and depth of each accepted node: one tree then speaks for
    all smaller ones.
    """

    def __init__(self, rung: int, top: int) -> None:
        self._rung, self._top = rung, top
        self._step = 0
        self._last_steps = [0] * len(LADDER)  # at which each rung was measured
        self._seconds = deque[float](maxlen=3)  # of the latest steps on this rung: one may stall
        # Of a step on each rung, in units of one on the first rung that it stood on.
        self._costs = [deque[float](maxlen=_MAX_COSTS) for _ in LADDER]
        self._costs[rung] += [1.0] * _MIN_COSTS
        # Drafts that reached each rung, and accepted tokens that the rung below would have missed.
        self._offered, self._accepted = [0.0] * len(LADDER), [0.0] * len(LADDER)
        self._probe, self._awaits_probe = rung, False

    def next_rung(self) -> int:
        # A step with a prefill is not measured, and a run of them must not all pay for one probe.
        rung, self._probe = self._probe, self._rung
        self._awaits_probe |= rung != self._rung
        return rung

    def observe(self, rung: int, seconds: float, paths: list[list[int]]) -> None:
        self._step += 1
        self._last_steps[rung] = self._step
        self._count(rung, paths)
        if rung == self._rung:
            self._seconds.append(seconds)
        elif self._seconds:
            self._costs[rung].append(seconds / median_low(self._seconds) * self._cost(self._rung))

        gains = self._tokens_per_step()
        known = [other for other in self._in_reach() if len(self._costs[other]) >= _MIN_COSTS]
        best = max(known, key=lambda other: gains[other] / self._cost(other))
        if best != self._rung:
            self._rung = best
            self._seconds.clear()
        due = (other for other in self._in_reach() if other != best and self._is_due(other, gains))
        self._probe = min(due, key=self._last_steps.__getitem__, default=best)
        # A probe needs a fresh step to be compared with. With overlap, its result comes one late.
        if rung != best or not self._seconds or self._awaits_probe:
            self._probe, self._awaits_probe = best, False

    def _in_reach(self) -> list[int]:
        """The rungs nearby, and always no draft: on a GPU, neighbours differ by less than noise."""
        near = range(max(1, self._rung - _REACH), min(self._rung + _REACH, self._top) + 1)
        return [0, *near]

    def _cost(self, rung: int) -> float:
        return median(self._costs[rung])

    def _is_due(self, rung: int, gains: list[float]) -> bool:
        # One cheap step is enough to bring the next try forward.
        costs = self._costs[rung] or [0.0]
        cost = min(median(costs), costs[-1]) / self._cost(self._rung)
        if len(costs) < _MIN_COSTS:  # perhaps a stall: a step costs no more than its rows explain
            cost = min(cost, max(1, LADDER[rung].tokens / LADDER[self._rung].tokens))
        waste = cost - gains[rung] / gains[self._rung]
        return self._step - self._last_steps[rung] >= max(_PROBE_EVERY, waste / _PROBE_SHARE)

    def _count(self, rung: int, paths: list[list[int]]) -> None:
        # Rungs not offered fade too, or a bad spell would be held against them for ever.
        self._offered = [
            count * _MEMORY + len(paths) * (other <= rung)
            for other, count in enumerate(self._offered)
        ]
        self._accepted = [count * _MEMORY for count in self._accepted]
        for path in paths:
            for depth, node in enumerate(path):
                self._accepted[_lowest_rung(node, depth)] += 1

    def _tokens_per_step(self) -> list[float]:
        """For each rung. An untried one is taken to add nearly as much as the one below did."""
        added = [1.0]
        for rung in range(1, self._top + 1):
            prior = _PRIOR_WEIGHT * added[-1] * rung / (rung + 1)
            added.append((self._accepted[rung] + prior) / (self._offered[rung] + _PRIOR_WEIGHT))
        return list(accumulate(added))


@cache
def _lowest_rung(node: int, depth: int) -> int:
    """The first shape that would have held this node."""
    return next(i for i, shape in enumerate(LADDER) if node < shape.tokens and depth <= shape.steps)
