"""A decoder that crashes, spins or freezes fails its own job and no other."""

import os
import random
import re
import signal
from contextlib import closing
from itertools import islice
from pathlib import Path

import psutil
import pytest
from PIL import Image

from mmserve import RequestError
from mmserve.request_errors import Cancelled
from mmserve.vision.decode_pool import DecodePool
from mmserve.vision.video_timeline import VideoLimits
from support.media import encoded_video, endless_pdf, looped, lossless_video, pan, pdf_bytes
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
    data, is_cancelled = encoded_video(pan(1)), False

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


def test_ten_times_the_length_takes_no_more_memory():
    noise = Image.frombytes("RGB", (320, 240), random.Random(0).randbytes(320 * 240 * 3))
    frame = lossless_video([noise], fps=30)

    def peak_kib(seconds):
        data, limits = looped(frame, 30 * seconds), VideoLimits(999, 10**6)
        # The repeats keep the fork waiting once it has decoded the last frame.
        indices = [*range(0, 30 * seconds, 4 * seconds), *[30 * seconds - 1] * 99]
        with closing(DecodePool(60)) as pool:
            before = set(psutil.Process().children())
            with closing(
                pool.run("video_file.decode", data, limits, indices, check=lambda: None)
            ) as job:
                assert len(list(islice(job, 9))) == 9
                (process,) = set(psutil.Process().children()) - before
                status = [Path(f"/proc/{p.pid}/status") for p in (process, *process.children())]
                peaks = [re.search(r"VmHWM:\s*(\d+)", file.read_text())[1] for file in status]
        return len(data) // 1024, sum(map(int, peaks))

    (short_size, short_peak), (long_size, long_peak) = peak_kib(1), peak_kib(10)
    assert long_size - short_size > short_peak / 2  # So holding the file would show.
    assert long_peak < 1.1 * short_peak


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
