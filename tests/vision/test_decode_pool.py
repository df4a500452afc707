"""A decoder that crashes, spins or freezes fails its own job and no other."""

import os
import signal
from contextlib import closing

import psutil
import pytest

from mmserve import RequestError
from mmserve.request import Cancelled
from mmserve.vision.decode_pool import DecodePool
from mmserve.vision.video_timeline import VideoLimits
from support.media import clip_bytes, endless_pdf, pan, pdf_bytes
from support.server import wait_until_gone

PAGE = [(0, (64, 64))]


def render(pool, data, check=lambda: None):
    return [page.tobytes() for page in pool.run("pdf_file.render", data, PAGE, check=check)]


@pytest.fixture(scope="module")
def shared_pool():
    with closing(DecodePool(timeout=0.5)) as pool:
        yield pool, render(pool, pdf_bytes())


@pytest.fixture
def pool(shared_pool):
    pool, expected = shared_pool
    yield pool
    assert render(pool, pdf_bytes()) == expected


def test_a_file_that_takes_too_long_is_refused(pool):
    with pytest.raises(RequestError, match=r"over 0.5 seconds .*\(decode_timeout\)"):
        render(pool, endless_pdf())


@pytest.mark.parametrize(
    ("event", "error", "message"),
    [
        (signal.SIGSEGV, RequestError, "crashed"),
        (signal.SIGSTOP, RequestError, "froze"),
        (None, Cancelled, None),
    ],
)
def test_a_job_that_is_cut_off_leaves_no_process(pool, event, error, message):
    process = psutil.Process(pool._idle[-1]._process.pid)
    frames = [0] * 10**4  # More than the socket holds, so the fork waits until it is signalled.
    data, is_cancelled = clip_bytes(pan(1)), False

    def check():
        if is_cancelled:
            raise Cancelled

    job = pool.run("video_file.decode", data, VideoLimits(9, 10**4), frames, check=check)
    next(job)
    (fork,) = process.children()
    is_cancelled = event is None
    if event:
        fork.send_signal(event)
    with pytest.raises(error, match=message):
        list(job)
    wait_until_gone([process, fork])


def test_an_idle_process_that_died_is_replaced(pool):
    process = psutil.Process(pool._idle[-1]._process.pid)
    os.kill(process.pid, signal.SIGKILL)
    wait_until_gone([process])


def test_a_process_outlives_good_and_bad_files_and_ends_with_its_pool():
    pool = DecodePool(60)
    render(pool, pdf_bytes())
    (process,) = pool._idle
    with pytest.raises(RequestError, match="not a PDF"):
        render(pool, b"?" * 3 * 2**20)
    assert render(pool, pdf_bytes()) and pool._idle == [process]
    pool.close()
    assert not process.is_alive()
