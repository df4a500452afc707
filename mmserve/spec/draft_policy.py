"""Selects the size of each step's draft trees. No size changes a token, so timings may decide."""

import math
from functools import cache
from itertools import accumulate
from typing import Protocol

from mmserve.config import EngineOptions
from mmserve.spec.step_costs import StepCosts
from mmserve.spec.tree import NO_DRAFT, DraftTreeConfig


def tree_config_for(tokens: int) -> DraftTreeConfig:
    steps = min(tokens - 1, 1 + int(math.log2(tokens)))
    return DraftTreeConfig(steps, max(1, min(tokens - 1, max(2, tokens // 4))), tokens)


# The trees that the adaptive policy selects from. A level is an index into this list.
DRAFT_LEVELS = [tree_config_for(tokens) for tokens in (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32)]

# How many levels up and down are tried. Kernels work on blocks of tokens, so the next level may be
# slower while one after it is faster.
_NEIGHBOURS = 3
_PROBE_SHARE = 0.001  # the share of the time that probing one other level may waste
_MAX_PROBE_GAP, _STEPS_PER_GAP = 9, 40  # The gap between probes grows by one after so many steps.
# Standard deviations of a level's cost: in its favour for a probe, and against it for a move.
_OPTIMISM, _CAUTION = 0.8, 0.35
_MIN_GAIN = 0.01  # in speed, for a move
_MIN_DRAFTS = 2  # the recent drafts that a level's acceptance must rest on, for a move
_FIRST_DRAFTS = 5  # before any move, since a good drafter may miss a few times in a row
_DECAY = 0.993  # of the acceptance counts, per step
_PRIOR_WEIGHT = 1


class DraftPolicy(Protocol):
    max_lookahead_slots: int

    def select(self, batch_size: int) -> DraftTreeConfig:
        """The tree for a step in which `batch_size` sequences decode."""

    def candidates(self, batch_size: int) -> list[DraftTreeConfig]:
        """Every tree that it may select at this batch size, the smallest first."""

    def observe(self, tree_config: DraftTreeConfig, seconds: float, paths: list[list[int]]) -> None:
        """Learn from a step that only decoded: its time, and each sequence's accepted nodes."""


def draft_policy(options: EngineOptions, cheap_tokens: int, max_tokens: int) -> DraftPolicy:
    """A step's trees may have `max_tokens` in all. The search starts at about `cheap_tokens`."""
    steps, topk, tokens = options.draft_steps, options.draft_topk, options.draft_tokens
    if options.draft == "none":
        return FixedDraftPolicy(NO_DRAFT)
    if not (steps or topk or tokens):
        return AdaptiveDraftPolicy(cheap_tokens, max_tokens)
    default = tree_config_for(tokens) if tokens else DraftTreeConfig(3, topk=1, num_tokens=4)
    steps, topk = steps or default.max_depth, topk or default.topk
    return FixedDraftPolicy(DraftTreeConfig(steps, topk, tokens or steps * topk + 1))


class FixedDraftPolicy:
    def __init__(self, tree_config: DraftTreeConfig) -> None:
        self._tree_config, self.max_lookahead_slots = tree_config, tree_config.num_lookahead_slots

    def select(self, batch_size: int) -> DraftTreeConfig:
        return self._tree_config

    def candidates(self, batch_size: int) -> list[DraftTreeConfig]:
        return [self._tree_config]

    def observe(self, tree_config: DraftTreeConfig, seconds: float, paths: list[list[int]]) -> None:
        pass


class AdaptiveDraftPolicy:
    """Seeks the level with the most tokens a second, with a tuner for each band of batch sizes."""

    max_lookahead_slots = DRAFT_LEVELS[-1].num_lookahead_slots

    def __init__(self, cheap_tokens: int, max_tokens: int) -> None:
        self._cheap_tokens, self._max_tokens = cheap_tokens, max_tokens
        self._tuners: dict[tuple[int, int], DraftSizeTuner] = {}

    def select(self, batch_size: int) -> DraftTreeConfig:
        return DRAFT_LEVELS[self._tuner(batch_size).next_level()] if batch_size else NO_DRAFT

    def candidates(self, batch_size: int) -> list[DraftTreeConfig]:
        return DRAFT_LEVELS[: _max_level_for(self._max_tokens // batch_size) + 1]

    def observe(self, tree_config: DraftTreeConfig, seconds: float, paths: list[list[int]]) -> None:
        level, batch_size = DRAFT_LEVELS.index(tree_config), len(paths)
        self._tuner(batch_size).observe(level, seconds / batch_size, paths)

    def _tuner(self, batch_size: int) -> "DraftSizeTuner":
        max_level = _max_level_for(self._max_tokens // batch_size)
        band = int(2 * math.log2(batch_size)), max_level
        if band not in self._tuners:
            first_level = min(_max_level_for(self._cheap_tokens // batch_size), max_level)
            self._tuners[band] = DraftSizeTuner(first_level, max_level)
        return self._tuners[band]


def _max_level_for(max_tokens: int) -> int:
    fitting = (i for i, config in enumerate(DRAFT_LEVELS) if config.num_tokens <= max_tokens)
    return max(fitting, default=0)


class DraftSizeTuner:
    """Uses one level, now and then probes another for a step, and moves to one clearly faster.

    The worse a level looks, the more rarely it is probed. Tokens per step are estimated from the
    rank and depth of each accepted node, so one tree also measures all smaller ones.
    """

    def __init__(self, level: int, max_level: int) -> None:
        self._level, self._max_level = level, max_level
        self._step = self._last_probed = 0
        self._last_measured = [0] * len(DRAFT_LEVELS)  # the step in which each level last ran
        self._costs = StepCosts([tree.num_tokens for tree in DRAFT_LEVELS[: max_level + 1]], level)
        # For each level, the drafts that were at least that large, and the accepted tokens that
        # the level below would have missed.
        self._offered, self._accepted = [0.0] * len(DRAFT_LEVELS), [0.0] * len(DRAFT_LEVELS)
        self._probe = level

    def next_level(self) -> int:
        # A step with a prefill is not measured, so a probe is handed out only once. Otherwise a
        # run of such steps would all pay for it.
        level, self._probe = self._probe, self._level
        if level != self._level:
            self._last_probed = self._step + 1
        return level

    def observe(self, level: int, seconds: float, paths: list[list[int]]) -> None:
        self._step += 1
        self._last_measured[level] = self._step
        self._count_acceptance(level, paths)
        self._costs.observe(level, seconds)

        tokens_per_step = self._tokens_per_step()
        log_costs, spreads = self._costs.relative_to(self._level)
        gains, overdue = {self._level: 1 + _MIN_GAIN}, {self._level: 0.0}
        for other in self._other_levels():
            tokens = tokens_per_step[other] / tokens_per_step[self._level]
            if self._offered[other] >= _MIN_DRAFTS and self._offered[0] >= _FIRST_DRAFTS:
                gains[other] = tokens / math.exp(log_costs[other] + _CAUTION * spreads[other])
            waste = math.exp(log_costs[other] - _OPTIMISM * spreads[other]) - tokens
            overdue[other] = (self._step - self._last_measured[other]) * _PROBE_SHARE - waste
        best = max(gains, key=gains.__getitem__)
        # A gap also lets the last probe's result arrive, which is a step late with overlap.
        gap = min(_MAX_PROBE_GAP, 1 + self._step // _STEPS_PER_GAP)
        may_probe = best == self._level and self._step - self._last_probed >= gap
        self._level, self._probe = (
            best,
            max(overdue, key=overdue.__getitem__) if may_probe else best,
        )

    def _other_levels(self) -> list[int]:
        """These always include no draft, since on a GPU neighbours differ by less than noise."""
        lowest = max(1, self._level - _NEIGHBOURS)
        highest = min(self._level + _NEIGHBOURS, self._max_level)
        return [level for level in (0, *range(lowest, highest + 1)) if level != self._level]

    def _count_acceptance(self, level: int, paths: list[list[int]]) -> None:
        # The counts of unused levels decay too, or one bad period would rule them out for ever.
        self._offered = [
            count * _DECAY + len(paths) * (other <= level)
            for other, count in enumerate(self._offered)
        ]
        self._accepted = [count * _DECAY for count in self._accepted]
        for path in paths:
            for depth, node in enumerate(path):
                self._accepted[_lowest_level(node, depth)] += 1

    def _tokens_per_step(self) -> list[float]:
        """For each level. An untried one is assumed to add nearly as much as the one below did."""
        added = [1.0]
        for level in range(1, self._max_level + 1):
            prior = _PRIOR_WEIGHT * added[-1] * level / (level + 1)
            added.append((self._accepted[level] + prior) / (self._offered[level] + _PRIOR_WEIGHT))
        return list(accumulate(added))


@cache
def _lowest_level(node: int, depth: int) -> int:
    """The first level whose tree would have held this node."""
    return next(
        i
        for i, tree_config in enumerate(DRAFT_LEVELS)
        if node < tree_config.num_tokens and depth <= tree_config.max_depth
    )
