import itertools
import math
import random

import pytest
import torch

from mmserve.spec.tree import DraftTreeConfig
from support import trees


def search(*arguments):
    tree, expanded = trees.search(*arguments)
    assert tree.token_ids[0, 0] == 7
    return trees.token_paths(tree), expanded


def plain_search(tree_config, children_of):
    scores, frontier = {(): 0.0}, [()]
    for _ in range(tree_config.max_depth):
        level = {
            (*path, token_id): scores[path] + logprob
            for path in frontier
            for token_id, logprob in children_of(path).items()
        }
        scores |= level
        frontier = sorted(level, key=level.get, reverse=True)[: tree_config.topk]
    return sorted(scores, key=scores.get, reverse=True)[: tree_config.num_tokens]


@pytest.mark.parametrize(
    ("sampled", "path"),
    [
        ([9, 1, 1, 1, 1], [0]),
        ([1, 1, 1, 1, 1], [0, 1, 2, 3]),
        ([1, 2, 1, 1, 1], [0, 1]),  # 2 was drafted, but under another parent
        ([2, 1, 1, 1, 1], [0, 4]),  # the 1s below node 1 match, but node 1 does not
    ],
)
def test_a_walk_follows_the_sampled_tokens(sampled, path):
    tree, _ = trees.search(
        DraftTreeConfig(3, 2, 5), lambda path: {1: math.log(0.7), 2: math.log(0.25)}
    )
    nodes, counts = tree.match(torch.tensor([sampled]))
    assert nodes[0, : counts[0]].tolist() == path


def test_a_likely_grandchild_outranks_an_unlikely_child():
    paths, _ = search(DraftTreeConfig(3, 2, 5), lambda path: {1: math.log(0.7), 2: math.log(0.25)})
    assert paths == [(), (1,), (1, 1), (1, 1, 1), (2,)]


@pytest.mark.parametrize("logprobs", ["distinct", "tied"])
def test_pruning_changes_no_tree(logprobs):
    for steps, topk, tokens, seed in itertools.product(
        (1, 2, 3, 6), (1, 2, 4), (1, 2, 3, 4, 8, 30), range(5)
    ):

        def children_of(path, topk=topk, seed=seed):
            draw = random.Random(f"{seed}{path}")
            values = [-draw.expovariate(1) for _ in range(topk)]
            if logprobs == "tied":  # also with the parent, as for a head that is certain
                values = map(round, values)
            return dict(enumerate(sorted(values, reverse=True)))

        tree_config = DraftTreeConfig(steps, topk, tokens)
        paths, expanded = search(tree_config, children_of)
        assert paths == plain_search(tree_config, children_of)
        assert max(len(paths), expanded) <= 1 + tree_config.num_lookahead_slots


def test_nodes_whose_children_could_not_be_kept_are_not_expanded():
    assert search(DraftTreeConfig(5, 2, 3), lambda path: {1: -0.1, 2: -3.0}) == (
        [(), (1,), (1, 1)],
        2,
    )


@pytest.mark.parametrize("max_depth", [0, 1, 2])
def test_a_draft_stops_at_the_depth_left(max_depth):
    paths, _ = search(DraftTreeConfig(4, 2, 8), lambda path: {1: -0.1, 2: -3.0}, max_depth)
    assert max(map(len, paths)) == max_depth
