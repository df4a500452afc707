import torch

from mmserve.engine.prefault import Prefaulter
from mmserve.kernels.cpu import CpuKernels
from mmserve.scheduler.pages import PagePool


def test_only_the_next_unused_pages_are_touched():
    cache, pool = CpuKernels(torch.float32).new_cache(2, 1001, 1, 16), PagePool(1000)
    prefaulter = Prefaulter(cache, pool)

    def touched_pages():
        for tensor in (cache.keys, cache.values):
            tensor.fill_(1)
        while prefaulter.touch_more():
            pass
        assert torch.equal(cache.keys, cache.values)
        return (cache.keys == 0).any(dim=(0, 2, 3)).nonzero().flatten().tolist()

    cached = pool.allocate(5)
    pool.publish(cached[-1], b"key")
    pool.free(cached)
    assert touched_pages() == list(range(5, 517))
    assert touched_pages() == []
    pool.allocate(4 + 595)
    assert touched_pages() == list(range(600, 1000))  # The last page is not the pool's.
