import asyncio

from mmserve.api.batch.window import MAX_PREPARING_BYTES, MAX_PREPARING_ROWS, Window


async def num_admitted(window, size, prepare=False):
    """How many rows get in before one has to wait."""
    for count in range(1000):
        admission = asyncio.create_task(window.admit(size))
        await asyncio.sleep(0)
        if admission.cancel():
            return count
        if prepare:
            window.prepared(size)
    return None


def test_rows_being_prepared_are_bounded_by_count_and_by_bytes():
    assert asyncio.run(num_admitted(Window(256), 1)) == MAX_PREPARING_ROWS
    assert asyncio.run(num_admitted(Window(256), MAX_PREPARING_BYTES // 3)) == 3
    assert asyncio.run(num_admitted(Window(256), MAX_PREPARING_BYTES * 2)) == 1


def test_large_rows_still_fill_the_batch_and_each_end_admits_one_more():
    async def check():
        window = Window(256)
        assert 256 < await num_admitted(window, MAX_PREPARING_BYTES, prepare=True) <= 512
        window.finished()
        assert await num_admitted(window, 1) == 1

    asyncio.run(check())
