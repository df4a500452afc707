from mmserve.scheduler.pages import PagePool


def cache(pool, *keys):
    pages = pool.allocate(len(keys))
    for page, key in zip(pages, keys, strict=True):
        pool.publish(page, key)
    pool.free(pages)
    return pages


def test_eviction_takes_unkeyed_pages_then_the_end_of_the_least_recent_prefix():
    pool = PagePool(5)
    first, second = cache(pool, b"a1", b"a2"), cache(pool, b"b1", b"b2")
    pool.free(pool.allocate(0, first))
    pool.allocate(2)
    assert pool.lookup([b"a1", b"a2"]) == first
    assert pool.lookup([b"b1", b"b2"]) == second[:1]


def test_a_capped_cache_reuses_its_pages_and_keeps_a_shared_prefix():
    pool = PagePool(100, max_cached=3)
    used = set(shared := cache(pool, b"shared"))
    for row in range(50):
        pages = pool.allocate(1, pool.lookup([b"shared"]))
        pool.publish(pages[1], b"%d" % row)
        pool.free(pages)
        used.update(pages)
    assert (len(used), pool.num_free, pool.lookup([b"shared"])) == (4, 100, shared)


def test_a_refused_request_takes_nothing():
    pool = PagePool(3)
    cached = cache(pool, b"a1", b"a2")
    assert pool.allocate(2, cached) is None
    assert (pool.num_free, pool.lookup([b"a1", b"a2"])) == (3, cached)


def test_a_shared_page_outlives_a_flush_and_its_first_holder():
    pool = PagePool(2)
    cached = cache(pool, b"a")
    holds = [pool.allocate(0, cached) for _ in range(2)]
    pool.reset_prefix_cache()
    pool.free(holds[0])
    assert (pool.lookup([b"a"]), pool.num_free) == ([], 1)
    pool.free(holds[1])
    assert pool.num_free == 2
