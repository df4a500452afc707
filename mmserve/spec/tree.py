"""Draft trees as batched tensors. No size depends on their values, so CUDA graphs can hold them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

ABSENT = -1  # the token of a node that only pads its tree


@dataclass(frozen=True)
class DraftTreeConfig:
    max_depth: int  # the most draft steps; `depth` is how many of them `num_tokens` leaves room for
    topk: int  # the nodes that are expanded at each depth, and the children that each of them gets
    num_tokens: int  # the nodes that the target verifies, the root included

    @property
    def num_lookahead_slots(self) -> int:
        """The KV slots that drafting and verifying take after the root's."""
        return max(self.num_tokens - 1, (self.max_depth - 1) * self.topk)

    @property
    def depth(self) -> int:
        return min(self.max_depth, self.num_tokens - 1)

    def width(self, depth: int) -> int:
        """How many nodes at this depth, or children of each, could still end up in the tree."""
        return min(self.topk, self.num_tokens - 1 - depth)

    def as_chain(self) -> "DraftTreeConfig":
        return DraftTreeConfig(self.depth, topk=1, num_tokens=self.depth + 1)


NO_DRAFT = DraftTreeConfig(max_depth=0, topk=1, num_tokens=1)


@dataclass(frozen=True)
class Trees:
    """One tree for each sequence, in int64 tensors.

    Node 0, the root, is the last sampled token. The other nodes are drafts, the likeliest first.
    """

    token_ids: Tensor  # [sequences, nodes]
    parents: Tensor  # The root is its own parent.
    depths: Tensor
    paths: Tensor  # [sequences, nodes, path length]: the ancestors, then the node, repeated

    @classmethod
    def chains(cls, token_ids: Tensor) -> "Trees":
        num_seqs, num_nodes = token_ids.shape
        nodes = torch.arange(num_nodes, device=token_ids.device)
        paths = torch.minimum(nodes[:, None], nodes).expand(num_seqs, -1, -1)
        parents = (nodes - 1).clamp_(min=0).expand(num_seqs, -1)
        return cls(token_ids, parents, nodes.expand(num_seqs, -1), paths)

    def trimmed(self) -> "Trees":
        """Drop the nodes that are padding in every tree. This waits for the device."""
        num_nodes = int((self.token_ids != ABSENT).sum(1).max())
        if num_nodes == self.token_ids.shape[1]:
            return self
        kept = slice(None), slice(num_nodes)
        paths = self.paths[:, :num_nodes, :num_nodes]
        return Trees(self.token_ids[kept], self.parents[kept], self.depths[kept], paths)

    def along_paths(self, values: Tensor) -> Tensor:
        """Gather [sequences, nodes] values along each node's path, in the shape of `paths`."""
        return values.gather(1, self.paths.flatten(1)).view(self.paths.shape)

    def match(self, sampled: Tensor) -> tuple[Tensor, Tensor]:
        """From the root, keep moving to the child that holds the token sampled at the node.

        Returns each tree's accepted path and its length.
        """
        matches = self.token_ids == sampled.gather(1, self.parents)
        matches[:, 0].fill_(True)
        depths, leaves = (self.depths * self.along_paths(matches).all(2)).max(1)
        return gather_nodes(self.paths, leaves[:, None])[:, 0], depths + 1


def gather_nodes(values: Tensor, nodes: Tensor) -> Tensor:
    """values[i, nodes[i, j], :] for each i and j."""
    return values.gather(1, nodes[:, :, None].expand(-1, -1, values.shape[2]))


class TreeSearch:
    """EAGLE-2's dynamic tree: expand the best nodes of each depth, then keep the best overall."""

    def __init__(self, roots: Tensor, tree_config: DraftTreeConfig) -> None:
        self._config, zeros = tree_config, torch.zeros_like(roots)[:, None]
        # The nodes to expand next: their tokens, scores, and indexes among all the candidates.
        self.frontier, self._scores, self._candidate_ids = roots[:, None], zeros.float(), zeros
        self._candidates = [(self.frontier, self._scores, zeros, zeros)]
        self._num_candidates = 1

    def expand(self, token_ids: Tensor, logprobs: Tensor) -> Tensor:
        """Add [sequences, frontier, children] candidates, and choose the next frontier from them.

        Returns the index in the old frontier of each new node's parent.
        """
        depth, children = len(self._candidates), token_ids.shape[2]
        parents = self._candidate_ids[:, :, None].expand_as(token_ids).flatten(1)
        token_ids, scores = token_ids.flatten(1), (self._scores[:, :, None] + logprobs).flatten(1)
        self._candidates.append((token_ids, scores, parents, torch.full_like(parents, depth)))
        self._scores, best = _best(scores, self._config.width(depth))
        self.frontier, self._candidate_ids = token_ids.gather(1, best), best + self._num_candidates
        self._num_candidates += scores.shape[1]
        return best // children

    def trees(self, max_depths: Tensor) -> Trees:
        token_ids, scores, parents, depths = (
            torch.cat(values, dim=1) for values in zip(*self._candidates, strict=True)
        )
        scores.masked_fill_(depths > max_depths[:, None], -math.inf)
        # No child scores above its parent, and the sort is stable, so parents come first.
        scores, kept = _best(scores, self._config.num_tokens)
        nodes = torch.arange(kept.shape[1], device=kept.device).expand_as(kept)
        renumbered = torch.zeros_like(parents).scatter_(1, kept, nodes)
        parents, depths = renumbered.gather(1, parents.gather(1, kept)), depths.gather(1, kept)
        ancestors = [nodes]
        for _ in self._candidates[1:]:
            ancestors.append(parents.gather(1, ancestors[-1]))
        heights = depths[:, :, None] - torch.arange(len(ancestors), device=kept.device)
        paths = torch.stack(ancestors, dim=2).gather(2, heights.clamp_(min=0))
        token_ids = token_ids.gather(1, kept).masked_fill_(scores == -math.inf, ABSENT)
        return Trees(token_ids, parents, depths, paths)


def _best(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    ranked, order = scores.sort(dim=1, descending=True, stable=True)
    return ranked[:, :count], order[:, :count]
