import pytest
import torch

from mmserve.spec.ngram import lookup_drafts
from mmserve.spec.tree import ABSENT


def chain(token_ids, max_depth=99, after=()):
    """`after` lies in the table behind the sequence's tokens."""
    history, length = torch.tensor([[*token_ids, *after]]), torch.tensor([len(token_ids)])
    trees = lookup_drafts(history, torch.tensor([0]), length, 10**6, 3, torch.tensor([max_depth]))
    assert trees.paths[0, -1].tolist() == [0, 1, 2, 3]
    return [token_id for token_id in trees.token_ids[0].tolist() if token_id != ABSENT]


@pytest.mark.parametrize(
    ("token_ids", "draft"),
    [
        pytest.param([5], [], id="one token"),
        pytest.param([1, 2, 3, 4, 5], [], id="no repeat"),
        pytest.param([1, 2, 3, 1], [], id="one token is too weak a match"),
        pytest.param([1, 2, 3, 4, 5, 6, 1, 2], [3, 4, 5], id="a pair"),
        pytest.param([1, 2, 3, 0, 1, 2, 4, 5, 6, 1, 2], [4, 5, 6], id="the latest copy"),
        pytest.param([9, 1, 2, 3, 4, 1, 2, 5, 9, 1, 2], [3, 4, 1], id="the longest match"),
        pytest.param([1, 2, 1, 2], [1, 2, 1], id="a loop goes on"),
        pytest.param([7, 7, 7], [7, 7, 7], id="a run goes on"),
        pytest.param([1, 2, 3, *range(10, 20000), 1, 2], [], id="beyond the window"),
        pytest.param([*range(10, 20000), 1, 2, 3, 4, 1, 2], [3, 4, 1], id="a long context"),
    ],
)
def test_lookup(token_ids, draft):
    assert chain(token_ids) == chain(token_ids, after=token_ids) == [token_ids[-1], *draft]


def test_a_draft_stops_at_the_depth_left():
    assert [chain([1, 2, 1, 2], max_depth) for max_depth in (0, 1)] == [[2], [2, 1]]
