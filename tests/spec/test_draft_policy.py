"""The draft policy on simulated machines: made-up costs and acceptance, with noise and no clock."""

import functools
import itertools
import math
import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace

import pytest

from mmserve.config import EngineOptions
from mmserve.spec.draft_policy import DRAFT_LEVELS, AdaptiveDraftPolicy, draft_policy
from mmserve.spec.tree import NO_DRAFT, DraftTreeConfig
from support.trees import node_paths, search


@functools.cache
def simulated_tree(tree_config, acceptance):
    """The paths of a tree whose token ids are ranks, and the chance that a step ends at each."""
    chances = [
        acceptance,
        *(acceptance * (1 - acceptance) * 0.5**k for k in range(1, tree_config.topk)),
    ]
    tree, _ = search(tree_config, lambda path: dict(enumerate(map(math.log, chances))))
    paths, ranks = node_paths(tree), tree.token_ids[0].tolist()
    reached = [math.prod(chances[ranks[node]] for node in path[1:]) for path in paths]
    ends = list(reached)
    for node, path in enumerate(paths[1:], 1):
        ends[path[-2]] -= reached[node]
    return paths, ends


@dataclass(frozen=True)
class Machine:
    free_tokens: int  # beyond these, a pass takes time in proportion to its tokens
    cheap_tokens: int  # the policy's first guess at that
    max_tokens: int
    acceptance: float = 0.7
    head_cost: float = 0.06  # beside the target's
    token_block: int = 1  # tokens are paid for in whole blocks
    overlap: bool = False  # a step is chosen before the last is measured

    def seconds(self, tree_config, batch_size):
        def one_pass(num_tokens):
            paid = math.ceil(num_tokens / self.token_block) * self.token_block
            return math.hypot(1, paid / self.free_tokens)

        drafting = tree_config.max_depth * self.head_cost * one_pass(batch_size * tree_config.topk)
        return one_pass(batch_size * tree_config.num_tokens) + drafting

    def tokens_per_step(self, tree_config):
        paths, ends = simulated_tree(tree_config, self.acceptance)
        return sum(len(path) * chance for path, chance in zip(paths, ends, strict=True))

    def best_speed(self, batch_size):
        fitting = [
            s for s in DRAFT_LEVELS if s == NO_DRAFT or s.num_tokens * batch_size <= self.max_tokens
        ]
        return max(
            self.tokens_per_step(tree_config) / self.seconds(tree_config, batch_size)
            for tree_config in fitting
        )


CPU = Machine(free_tokens=5, cheap_tokens=4, max_tokens=512)
GPU = Machine(free_tokens=128, cheap_tokens=16, max_tokens=8192, overlap=True)
USELESS = 0.001


class Simulation:
    def __init__(self, machine, seed):
        self.policy = AdaptiveDraftPolicy(machine.cheap_tokens, machine.max_tokens)
        self.random, self.drift, self._unread = random.Random(seed), 1.0, []

    def run(self, machine, batch_sizes, steps):
        """The speed reached, as a share of the best tree's. The `batch_sizes` alternate."""
        best_speeds = {batch_size: machine.best_speed(batch_size) for batch_size in batch_sizes}
        ideal = spent = 0.0
        for step in range(steps):
            batch_size = batch_sizes[step // 20 % len(batch_sizes)]
            tree_config = self.policy.select(batch_size)
            assert tree_config.num_lookahead_slots <= self.policy.max_lookahead_slots
            assert (
                tree_config == NO_DRAFT or tree_config.num_tokens * batch_size <= machine.max_tokens
            )
            nodes, ends = simulated_tree(tree_config, machine.acceptance)
            seconds = machine.seconds(tree_config, batch_size)
            paths = self.random.choices(nodes, ends, k=batch_size)
            self._unread.append((tree_config, seconds * self._noise(), paths))
            if len(self._unread) > machine.overlap:
                self.policy.observe(*self._unread.pop(0))
            ideal += machine.tokens_per_step(tree_config) / best_speeds[batch_size]
            spent += seconds
        return ideal / spent

    def _noise(self):
        """Jitter, a rare stall, and the sawtooth of contexts that grow and are replaced."""
        self.drift = self.drift * 1.001 if self.drift < 1.5 else 1.0
        stall = 4 if self.random.random() < 0.02 else 1
        return self.drift * stall * self.random.lognormvariate(0, 0.05)


def simulations(machine):
    return [Simulation(machine, seed) for seed in range(3)]


@pytest.mark.parametrize("batch_size", [1, 2, 8, 32])
@pytest.mark.parametrize("acceptance", [0.3, 0.6, 0.85])
@pytest.mark.parametrize(
    "machine", [CPU, replace(CPU, token_block=4), GPU], ids=["cpu", "blocks", "gpu"]
)
def test_it_settles_near_the_best_tree(machine, acceptance, batch_size):
    machine = replace(machine, acceptance=acceptance)
    for simulation in simulations(machine):
        simulation.run(machine, [batch_size], 300)
        assert simulation.run(machine, [batch_size], 1000) > 0.96


def test_each_batch_size_keeps_its_own_tree():
    for simulation in simulations(CPU):
        simulation.run(CPU, [1, 32, 3], 600)
        assert simulation.run(CPU, [1, 32, 3], 1200) > 0.96


@pytest.mark.parametrize(
    ("machine", "batch_size"),
    [
        (replace(CPU, acceptance=USELESS), 1),
        (replace(CPU, acceptance=USELESS), 4),
        (replace(CPU, acceptance=USELESS), 32),
        (replace(CPU, acceptance=USELESS, head_cost=0.3), 32),
        (replace(CPU, acceptance=USELESS, max_tokens=4), 1),
        (replace(GPU, acceptance=USELESS), 1),
        (CPU, 32),
        (CPU, 200),
        (replace(GPU, acceptance=0.5), 256),
    ],
)
def test_drafts_that_do_not_pay_cost_under_two_percent(machine, batch_size):
    assert machine.best_speed(batch_size) == 1 / machine.seconds(NO_DRAFT, batch_size)
    for simulation in simulations(machine):
        simulation.run(machine, [batch_size], 300)
        assert simulation.run(machine, [batch_size], 1500) > 0.98


def test_a_short_burst_of_full_batches_loses_under_three_percent():
    for simulation in simulations(CPU):
        assert simulation.run(CPU, [32], 128) > 0.97


@pytest.mark.parametrize(
    ("machine", "batch_size", "change"),
    [
        (CPU, 1, {"acceptance": USELESS}),
        (GPU, 1, {"acceptance": USELESS}),
        (GPU, 32, {"acceptance": USELESS}),
        (CPU, 1, {"head_cost": 1.0}),
    ],
)
def test_it_follows_a_change_both_ways(machine, batch_size, change):
    worse = replace(machine, **change)
    for simulation in simulations(machine):
        simulation.run(worse, [batch_size], 3000)
        for now in (machine, worse):
            simulation.run(now, [batch_size], 800)
            assert simulation.run(now, [batch_size], 500) > 0.94


@dataclass(frozen=True)
class ProfiledMachine(Machine):
    cost: Callable[[int, int], float] | None = None  # of a tree's depth and tokens

    def seconds(self, tree_config, batch_size):
        return self.cost(tree_config.depth, tree_config.num_tokens)


def memory_bound(depth, tokens):
    return 1 + 0.08 * depth + 0.03 * (tokens - 1) + 0.25 * ((tokens >= 7) + (tokens >= 13))


def compute_bound(depth, tokens):
    return 0.6 + 0.05 * depth + 0.4 * tokens


def nearly_flat(depth, tokens):
    return 1 + 0.04 * depth + 0.002 * tokens


# This acceptance gives 2.7 tokens a step with 8 tokens, as SmolVLM's head does.
SHARED_CPU = ProfiledMachine(0, 8, 512, acceptance=0.63, cost=memory_bound)
SHARED_GPU = ProfiledMachine(0, 16, 1024, acceptance=0.63, overlap=True, cost=nearly_flat)


class NoisySimulation(Simulation):
    """On a shared machine, with jitter of 10 to 30%, long stalls, and a speed that wanders."""

    def __init__(self, machine, seed):
        super().__init__(machine, seed)
        self._jitter = (0.1, 0.2, 0.3)[seed % 3]

    def _noise(self):
        self.drift = self.drift**0.995 * self.random.lognormvariate(0, 0.02)
        stall = self.random.uniform(3, 10) if self.random.random() < 0.02 else 1
        return self.drift * stall * self.random.lognormvariate(0, self._jitter)


@pytest.mark.parametrize(
    ("machine", "batch_size", "steps", "share"),
    [
        (replace(SHARED_CPU, acceptance=0.3), 1, 50, 0.89),
        (replace(SHARED_CPU, acceptance=USELESS), 1, 50, 0.9),
        (replace(SHARED_CPU, cost=compute_bound), 32, 200, 0.96),
        (SHARED_GPU, 8, 200, 0.88),
        (replace(SHARED_GPU, acceptance=USELESS), 1, 50, 0.91),
    ],
)
def test_a_short_noisy_run_comes_near_the_best_tree(machine, batch_size, steps, share):
    runs = (NoisySimulation(machine, seed).run(machine, [batch_size], steps) for seed in range(15))
    assert statistics.mean(runs) > share


@pytest.mark.parametrize(
    "machine", [SHARED_CPU, SHARED_GPU, replace(SHARED_GPU, acceptance=USELESS)]
)
def test_noise_seldom_changes_the_usual_tree(machine):
    changes = 0
    for seed in range(3):
        simulation, usual = NoisySimulation(machine, seed), []
        simulation.run(machine, [1], 200)
        for _ in range(50):
            simulation.run(machine, [1], 20)
            simulation.policy.select(1)  # This takes any probe that is due.
            usual.append(simulation.policy.select(1))
        changes += sum(one != other for one, other in itertools.pairwise(usual))
    assert changes <= 15


def test_a_few_misses_at_the_start_do_not_stop_the_drafts():
    policy, trees = AdaptiveDraftPolicy(cheap_tokens=8, max_tokens=512), []
    for _ in range(4):
        trees.append(tree_config := policy.select(1))
        policy.observe(tree_config, SHARED_CPU.seconds(tree_config, 1), [[0]])
    policy.select(1)  # This takes any probe that is due.
    assert policy.select(1) == trees[0]


def test_steps_that_are_not_measured_do_not_repeat_a_probe():
    policy = AdaptiveDraftPolicy(cheap_tokens=4, max_tokens=512)
    while (tree_config := policy.select(32)) == NO_DRAFT:
        policy.observe(tree_config, 1.0, [[0]] * 32)
    assert {policy.select(32) for _ in range(10)} == {NO_DRAFT}


def test_a_batch_that_fills_the_budget_gets_no_draft():
    policy = AdaptiveDraftPolicy(cheap_tokens=4096, max_tokens=512)
    assert [policy.select(batch_size).num_tokens for batch_size in (0, 600, 300, 256, 64)] == [
        1,
        1,
        1,
        2,
        8,
    ]


@pytest.mark.parametrize(
    ("options", "tree_config"),
    [
        ({"draft": "none"}, NO_DRAFT),
        ({"draft_steps": 4, "draft_topk": 2, "draft_tokens": 8}, DraftTreeConfig(4, 2, 8)),
        ({"draft_steps": 5}, DraftTreeConfig(5, 1, 6)),
        ({"draft_topk": 2}, DraftTreeConfig(3, 2, 7)),
        ({"draft_tokens": 8}, DraftTreeConfig(4, 2, 8)),
        ({"draft_tokens": 1}, NO_DRAFT),
    ],
)
def test_options_fix_the_tree(options, tree_config):
    policy = draft_policy(EngineOptions("model", **options), cheap_tokens=4, max_tokens=512)
    assert {policy.select(batch_size) for batch_size in (0, 1, 500)} == {tree_config}
    assert policy.max_lookahead_slots == tree_config.num_lookahead_slots
