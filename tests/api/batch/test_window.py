import asyncio

from mmserve.api.batch.window import MAX_BACKLOG, MAX_PREPARING_BYTES, MAX_PREPARING_ROWS, Window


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
    limit = MAX_PREPARING_BYTES
    for size, count in ((1, MAX_PREPARING_ROWS), (limit // 3, 3), (limit * 2, 1)):
        assert asyncio.run(num_admitted(Window(lambda: 256), size)) == count


def test_large_rows_still_fill_the_batch_and_each_end_admits_one_more():
    async def check():
        window = Window(lambda: 256)
        assert await num_admitted(window, MAX_PREPARING_BYTES, prepare=True) == 256 + MAX_BACKLOG
        window.finished()
        assert await num_admitted(window, 1) == 1

    asyncio.run(check())


def test_a_row_that_starts_to_run_admits_one_more():
    async def check():
        running = []
        window = Window(lambda: len(running))
        assert await num_admitted(window, 1, prepare=True) == MAX_BACKLOG
        admission = asyncio.create_task(window.admit(1))
        await asyncio.sleep(0)
        running.append("row")
        await admission
        assert await num_admitted(window, 1) == 0

    asyncio.run(check())
