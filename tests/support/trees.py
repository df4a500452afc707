"""Draft trees as plain lists."""

import torch

from mmserve.spec.tree import ABSENT, TreeSearch


def node_paths(trees, index=0):
    """For each node that is there, its ancestors and then itself."""
    nodes = zip(
        *(t[index].tolist() for t in (trees.token_ids, trees.depths, trees.paths)), strict=True
    )
    return [path[: depth + 1] for token_id, depth, path in nodes if token_id != ABSENT]


def token_paths(trees, index=0):
    token_ids = trees.token_ids[index].tolist()
    return [tuple(token_ids[node] for node in path[1:]) for path in node_paths(trees, index)]


def search(tree_config, children_of, max_depth=99):
    """One tree, and the count of expanded nodes. children_of(path) is {id: logprob}, best first."""
    searching, frontier, expanded = TreeSearch(torch.tensor([7]), tree_config), [()], 0
    for depth in range(tree_config.depth):
        rows = [list(children_of(path).items())[: tree_config.width(depth)] for path in frontier]
        token_ids, logprobs = torch.tensor([rows]).unbind(3)
        parents = searching.expand(token_ids.long(), logprobs.float())[0].tolist()
        expanded += len(frontier)
        tokens = searching.frontier[0].tolist()
        frontier = [
            (*frontier[parent], token) for parent, token in zip(parents, tokens, strict=True)
        ]
    return searching.trees(torch.tensor([max_depth])), expanded
