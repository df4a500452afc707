"""Draft trees, and their shapes. A batch's trees are tensors, and no size follows their values."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

ABSENT = -1  # the token of a node that only pads its tree


@dataclass(frozen=True)
class DraftTreeConfig:
    steps: int  # the longest draft
    topk: int  # the nodes that each step expands, and the children that each of them gets
    tokens: int  # the nodes that the target verifies, the root included

    @property
    def slots(self) -> int:
        """The KV slots that drafting and verifying take after the root's."""
        return max(self.tokens - 1, (self.steps - 1) * self.topk)

    @property
    def depth(self) -> int:
        return min(self.steps, self.tokens - 1)

    def width(self, depth: int) -> int:
        """How many nodes at this depth, or children of each, could still be of use."""
        return min(self.topk, self.tokens - 1 - depth)

    def as_chain(self) -> "DraftTreeConfig":
        return DraftTreeConfig(self.depth, topk=1, tokens=self.depth + 1)


NO_DRAFT = DraftTreeConfig(steps=0, topk=1, tokens=1)


@dataclass(frozen=True)
class Trees:
    """Node 0 is the token sampled last. The others are drafts, likeliest first. All int64."""

    token_ids: Tensor  # [sequences, nodes]
    parents: Tensor  # the root is its own
    depths: Tensor
    paths: Tensor  # [sequences, nodes, levels]: the ancestors, then the node itself to the end

    @classmethod
    def chains(cls, token_ids: Tensor) -> "Trees":
        count, size = token_ids.shape
        nodes = torch.arange(size, device=token_ids.device)
        paths = torch.minimum(nodes[:, None], nodes).expand(count, -1, -1)
        parents = (nodes - 1).clamp_(min=0).expand(count, -1)
        return cls(token_ids, parents, nodes.expand(count, -1), paths)

    def trimmed(self) -> "Trees":
        """Without the nodes that every tree lacks. This reads the device."""
        size = int((self.token_ids != ABSENT).sum(1).max())
        if size == self.token_ids.shape[1]:
            return self
        kept = slice(None), slice(size)
        paths = self.paths[:, :size, :size]
        return Trees(self.token_ids[kept], self.parents[kept], self.depths[kept], paths)

    def along(self, values: Tensor) -> Tensor:
        """[sequences, nodes] values, along each node's path."""
        return values.gather(1, self.paths.flatten(1)).view(self.paths.shape)

    def match(self, sampled: Tensor) -> tuple[Tensor, Tensor]:
        """Walk into the child that holds each sampled token. Gives the paths and their lengths."""
        guessed = self.token_ids == sampled.gather(1, self.parents)
        guessed[:, 0].fill_(True)
        depths, leaves = (self.depths * self.along(guessed).all(2)).max(1)
        return pick(self.paths, leaves[:, None])[:, 0], depths + 1


def pick(values: Tensor, nodes: Tensor) -> Tensor:
    """values[i, nodes[i, j], :] for each i and j."""
    return values.gather(1, nodes[:, :, None].expand(-1, -1, values.shape[2]))


class TreeSearch:
    """EAGLE-2's dynamic tree: expand the best of each depth, then keep the best of all."""

    def __init__(self, roots: Tensor, shape: DraftTreeConfig) -> None:
        self._shape, zeros = shape, torch.zeros_like(roots)[:, None]
        # The nodes to expand next: their tokens, scores, and numbers among all the candidates.
        self.frontier, self._scores, self._numbers = roots[:, None], zeros.float(), zeros
        self._levels = [(self.frontier, self._scores, zeros, zeros)]
        self._num_candidates = 1

    def expand(self, token_ids: Tensor, logprobs: Tensor) -> Tensor:
        """Take [sequences, frontier, children], and choose the next frontier.

        Returns the place in the old frontier of each new node's parent.
        """
        depth, children = len(self._levels), token_ids.shape[2]
        parents = self._numbers[:, :, None].expand_as(token_ids).flatten(1)
        token_ids, scores = token_ids.flatten(1), (self._scores[:, :, None] + logprobs).flatten(1)
        self._levels.append((token_ids, scores, parents, torch.full_like(parents, depth)))
        self._scores, best = _best(scores, self._shape.width(depth))
        self.frontier, self._numbers = token_ids.gather(1, best), best + self._num_candidates
        self._num_candidates += scores.shape[1]
        return best // children

    def trees(self, max_depths: Tensor) -> Trees:
        token_ids, scores, parents, depths = (
            torch.cat(level, dim=1) for level in zip(*self._levels, strict=True)
        )
        scores.masked_fill_(depths > max_depths[:, None], -math.inf)
        # No child scores above its parent, and the sort is stable: parents stay first.
        scores, kept = _best(scores, self._shape.tokens)
        nodes = torch.arange(kept.shape[1], device=kept.device).expand_as(kept)
        renumbered = torch.zeros_like(parents).scatter_(1, kept, nodes)
        parents, depths = renumbered.gather(1, parents.gather(1, kept)), depths.gather(1, kept)
        ancestors = [nodes]
        for _ in self._levels[1:]:
            ancestors.append(parents.gather(1, ancestors[-1]))
        heights = depths[:, :, None] - torch.arange(len(ancestors), device=kept.device)
        paths = torch.stack(ancestors, dim=2).gather(2, heights.clamp_(min=0))
        token_ids = token_ids.gather(1, kept).masked_fill_(scores == -math.inf, ABSENT)
        return Trees(token_ids, parents, depths, paths)


def _best(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    ranked, order = scores.sort(dim=1, descending=True, stable=True)
    return ranked[:, :count], order[:, :count]
