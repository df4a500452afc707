from types import SimpleNamespace

import pytest

from mmserve.distributed.ranks import Ranks


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (28, 4), (32, 8), (12, 2), (6, 6)])
def test_each_rank_holds_just_the_kv_heads_of_its_query_heads(heads, kv_heads):
    config, group = SimpleNamespace(num_heads=heads, num_kv_heads=kv_heads), heads // kv_heads
    for size in range(1, heads + 1):
        covered = []
        for rank in range(size):
            shares, own_kv = Ranks(rank, size).split_heads(config)
            own, held = range(heads)[Ranks(rank, size).shard(shares)], range(kv_heads)[own_kv]
            assert len(own) and len(own) % len(held) == 0
            assert [head // group for head in own] == sorted(list(held) * (len(own) // len(held)))
            covered += own
        assert covered == list(range(heads))
