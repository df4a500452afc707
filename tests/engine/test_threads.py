"""The engine's thread count, on a made-up machine where torch would take 32."""

import pytest
import torch

from mmserve.engine import threads


@pytest.mark.parametrize(
    ("cores", "ranks", "variable", "expected"),
    [
        (4, 1, "", 4),
        (64, 1, "", 32),  # torch leaves out the second thread of each core.
        (64, 2, "", 16),
        (5, 2, "", 2),
        (1, 2, "", 1),
        (4, 2, "32", 32),
    ],
)
def test_each_rank_takes_its_share_of_the_cores(monkeypatch, cores, ranks, variable, expected):
    counts = [32]
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    monkeypatch.setattr(threads, "usable_cores", lambda: cores)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    threads.limit_threads(ranks)
    assert counts[-1] == expected
