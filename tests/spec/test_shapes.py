"""The shape policy on simulated machines: made-up costs and acceptance, with noise and no clock."""

import functools
import math
import random
from dataclasses import dataclass, replace

import pytest

from mmserve.config import EngineOptions
from mmserve.spec.shapes import LADDER, MeasuredShape, shape_policy
from mmserve.spec.tree import NO_DRAFT, DraftTreeConfig
from support.trees import node_paths, search


@functools.cache
def simulated_tree(shape, acceptance):
    """The paths of a tree whose token ids are ranks, and the chance that a step ends at each."""
    chances = [acceptance, *(acceptance * (1 - acceptance) * 0.5**k for k in range(1, shape.topk))]
    tree, _ = search(shape, lambda path: dict(enumerate(map(math.log, chances))))
    paths, ranks = node_paths(tree), tree.token_ids[0].tolist()
    reached = [math.prod(chances[ranks[node]] for node in path[1:]) for path in paths]
    ends = list(reached)
    for node, path in enumerate(paths[1:], 1):
        ends[path[-2]] -= reached[node]
    return paths, ends


@dataclass(frozen=True)
class Machine:
    free_rows: int  # beyond these, a pass takes time in proportion to its rows
    cheap_rows: int  # the policy's first guess at that
    max_rows: int
    acceptance: float = 0.7
    head_cost: float = 0.06  # beside the target's
    row_block: int = 1  # rows are paid for in whole blocks
    overlap: bool = False  # a step is chosen before the last is measured

    def seconds(self, shape, load):
        def one_pass(rows):
            paid = math.ceil(rows / self.row_block) * self.row_block
            return math.hypot(1, paid / self.free_rows)

        drafting = shape.steps * self.head_cost * one_pass(load * shape.topk)
        return one_pass(load * shape.tokens) + drafting

    def tokens(self, shape):
        paths, ends = simulated_tree(shape, self.acceptance)
        return sum(len(path) * chance for path, chance in zip(paths, ends, strict=True))

    def best_speed(self, load):
        fitting = [s for s in LADDER if s == NO_DRAFT or s.tokens * load <= self.max_rows]
        return max(self.tokens(shape) / self.seconds(shape, load) for shape in fitting)


CPU = Machine(free_rows=5, cheap_rows=4, max_rows=512)
GPU = Machine(free_rows=128, cheap_rows=16, max_rows=8192, overlap=True)
USELESS = 0.001


class Simulation:
    def __init__(self, machine, seed):
        self.policy = MeasuredShape(machine.cheap_rows, machine.max_rows)
        self.random, self.drift, self._unread = random.Random(seed), 1.0, []

    def run(self, machine, loads, steps):
        """The speed reached, as a share of the best shape's. `loads` take turns."""
        best_speeds = {load: machine.best_speed(load) for load in loads}
        ideal = spent = 0.0
        for step in range(steps):
            load = loads[step // 20 % len(loads)]
            shape = self.policy.choose(load)
            assert shape.slots <= self.policy.max_slots
            assert shape == NO_DRAFT or shape.tokens * load <= machine.max_rows
            nodes, ends = simulated_tree(shape, machine.acceptance)
            seconds = machine.seconds(shape, load)
            paths = self.random.choices(nodes, ends, k=load)
            self._unread.append((shape, seconds * self._noise(), paths))
            if len(self._unread) > machine.overlap:
                self.policy.observe(*self._unread.pop(0))
            ideal += machine.tokens(shape) / best_speeds[load]
            spent += seconds
        return ideal / spent

    def _noise(self):
        """Jitter, a rare stall, and the sawtooth of contexts that grow and are replaced."""
        self.drift = self.drift * 1.001 if self.drift < 1.5 else 1.0
        stall = 4 if self.random.random() < 0.02 else 1
        return self.drift * stall * self.random.lognormvariate(0, 0.05)


def simulations(machine):
    return [Simulation(machine, seed) for seed in range(3)]


@pytest.mark.parametrize("load", [1, 2, 8, 32])
@pytest.mark.parametrize("acceptance", [0.3, 0.6, 0.85])
@pytest.mark.parametrize(
    "machine", [CPU, replace(CPU, row_block=4), GPU], ids=["cpu", "blocks", "gpu"]
)
def test_it_settles_near_the_best_shape(machine, acceptance, load):
    machine = replace(machine, acceptance=acceptance)
    for simulation in simulations(machine):
        simulation.run(machine, [load], 300)
        assert simulation.run(machine, [load], 1000) > 0.96


def test_each_load_keeps_its_own_shape():
    for simulation in simulations(CPU):
        simulation.run(CPU, [1, 32, 3], 600)
        assert simulation.run(CPU, [1, 32, 3], 1200) > 0.96


@pytest.mark.parametrize(
    ("machine", "load"),
    [
        (replace(CPU, acceptance=USELESS), 1),
        (replace(CPU, acceptance=USELESS), 4),
        (replace(CPU, acceptance=USELESS), 32),
        (replace(CPU, acceptance=USELESS, head_cost=0.3), 32),
        (replace(CPU, acceptance=USELESS, max_rows=4), 1),
        (replace(GPU, acceptance=USELESS), 1),
        (CPU, 32),
        (CPU, 200),
        (replace(GPU, acceptance=0.5), 256),
    ],
)
def test_drafts_that_do_not_pay_cost_under_two_percent(machine, load):
    assert machine.best_speed(load) == 1 / machine.seconds(NO_DRAFT, load)
    for simulation in simulations(machine):
        simulation.run(machine, [load], 300)
        assert simulation.run(machine, [load], 1500) > 0.98


def test_a_short_burst_of_full_batches_loses_under_three_percent():
    for simulation in simulations(CPU):
        assert simulation.run(CPU, [32], 128) > 0.97


@pytest.mark.parametrize(
    ("machine", "load", "change"),
    [
        (CPU, 1, {"acceptance": USELESS}),
        (GPU, 1, {"acceptance": USELESS}),
        (GPU, 32, {"acceptance": USELESS}),
        (CPU, 1, {"head_cost": 1.0}),
    ],
)
def test_it_follows_a_change_both_ways(machine, load, change):
    worse = replace(machine, **change)
    for simulation in simulations(machine):
        simulation.run(worse, [load], 3000)
        for now in (machine, worse):
            simulation.run(now, [load], 800)
            assert simulation.run(now, [load], 500) > 0.94


def test_steps_that_are_not_measured_do_not_repeat_a_probe():
    policy = MeasuredShape(cheap_rows=4, max_rows=512)
    while (shape := policy.choose(32)) == NO_DRAFT:
        policy.observe(shape, 1.0, [[0]] * 32)
    assert {policy.choose(32) for _ in range(10)} == {NO_DRAFT}


def test_a_batch_that_fills_the_budget_gets_no_draft():
    policy = MeasuredShape(cheap_rows=4096, max_rows=512)
    assert [policy.choose(load).tokens for load in (0, 600, 300, 256, 64)] == [1, 1, 1, 2, 8]


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({"draft": "none"}, NO_DRAFT),
        ({"draft_steps": 4, "draft_topk": 2, "draft_tokens": 8}, DraftTreeConfig(4, 2, 8)),
        ({"draft_steps": 5}, DraftTreeConfig(5, 1, 6)),
        ({"draft_topk": 2}, DraftTreeConfig(3, 2, 7)),
        ({"draft_tokens": 8}, DraftTreeConfig(4, 2, 8)),
        ({"draft_tokens": 1}, NO_DRAFT),
    ],
)
def test_options_fix_the_shape(options, shape):
    policy = shape_policy(EngineOptions("model", **options), cheap_rows=4, max_rows=512)
    assert {policy.choose(load) for load in (0, 1, 500)} == {shape}
    assert policy.max_slots == shape.slots
