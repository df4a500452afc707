"""Measures what a video costs a server: peak memory at two lengths, and a second question's time.

Each length gets a fresh server on loopback. The run fails if ten times the length takes 1.5 times
the memory.
"""

import argparse
import contextlib
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.media import encoded_video, looped, pan, video_part
from support.server import running_server

FPS, SIZE, BITS_PER_SECOND = 30, (1280, 720), 2_000_000
MAX_RATIO = 1.5


def resident_mib(server):
    """Of the front end, the decoder's processes, and all of the server's."""
    sizes = {"front end": 0, "decoder": 0, "all": 0}
    front_end = psutil.Process(server.process.pid)
    for process in [front_end, *front_end.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            command = process.cmdline()
            # Until a new child runs its own program, it reports its parent's memory.
            if process == front_end or command != front_end.cmdline():
                mib = process.memory_info().rss / 2**20
                sizes["all"] += mib
                sizes["front end"] += mib * (process == front_end)
                sizes["decoder"] += mib * ("mmserve.vision.decode_process" in command)
    return sizes


def seconds_to_answer(server, part, question):
    start = time.perf_counter()
    server.answer(part, question, max_tokens=1)
    return time.perf_counter() - start


def measure(server, part):
    peaks = resident_mib(server)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(server.answer, part, "What is this?", max_tokens=1)
        while not answer.done():
            peaks = {name: max(mib, peaks[name]) for name, mib in resident_mib(server).items()}
            time.sleep(0.005)
        answer.result()
    server.http.post("/flush_cache")  # The questions are timed without the sampling beside them.
    times = [seconds_to_answer(server, part, text) for text in ("What moves?", "Describe it.")]
    return peaks, times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    parser.add_argument("--frames", type=int, default=8)
    arguments = parser.parse_args()
    rate = {"b": str(BITS_PER_SECOND), "g": str(2 * FPS), "x264-params": "nal-hrd=cbr"}
    rate |= dict.fromkeys(("maxrate", "minrate", "bufsize"), str(BITS_PER_SECOND))
    two_seconds = encoded_video(pan(2 * FPS, SIZE), FPS, options=rate)

    for way in "data URL", "file URL":
        results = []
        for seconds in 20, 200:
            data = looped(two_seconds, seconds // 2)
            with (
                tempfile.TemporaryDirectory() as folder,
                running_server(arguments.model, "--allowed-local-media-path", folder) as server,
            ):
                part = video_part(data, num_frames=arguments.frames)
                if way == "file URL":
                    (file := Path(folder, "video.mp4")).write_bytes(data)
                    part["video_url"]["url"] = file.as_uri()
                peaks, (first, second) = measure(server, part)
            results.append(peaks)
            memory = ", ".join(f"{name} {mib:,.0f}" for name, mib in peaks.items())
            print(
                f"{way}, {seconds} s, {len(data) / 2**20:.0f} MiB: peak MiB of {memory}; "
                f"first question {first:.2f} s, second {second:.2f} s",
                flush=True,
            )
        if any(results[1][name] >= MAX_RATIO * mib for name, mib in results[0].items()):
            sys.exit(f"ten times the length took {MAX_RATIO} times the memory, or more")


if __name__ == "__main__":
    main()
