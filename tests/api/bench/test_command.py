import json
import re
import socket
import subprocess
import sys
import threading
import time
from html.parser import HTMLParser
from pathlib import Path

import pytest

from mmserve.api.bench.client import Target, arrival_times, parse_target
from mmserve.api.bench.options import Load
from mmserve.api.bench.results import read_runs, to_json
from mmserve.api.cli import build_parser
from support.mock_chat import mock_chat, words
from support.server import DEADLINE_SECONDS

STORED = Path(__file__).with_name("results_v1.json")


def images(server):
    return [body["messages"][0]["content"][0]["image_url"]["url"] for body in server.bodies]


def test_the_default_is_loopback():
    assert build_parser().parse_args(["bench"]).sources == ["http://127.0.0.1:8000"]


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_ways_to_write_a_url(ending):
    url = "http://127.0.0.1:1/proxy"
    assert parse_target(url + ending) == Target("127.0.0.1:1/proxy", url)
    assert parse_target(f"mine={url}{ending}") == Target("mine", url)


def test_a_sweep_of_two_servers_never_repeats_a_picture(bench, mock):
    flags = ("--num-prompts=3", "--request-rate=500,inf", "--max-concurrency=1,2")
    with mock_chat() as other:
        runs = bench(f"a={mock.url}", f"b={other.url}", *flags)
    loads = [Load(500, 1), Load(500, 2), Load(None, 1), Load(None, 2)]
    assert [(run.name, run.load) for run in runs] == [(n, load) for n in "ab" for load in loads]
    bench(mock.url, *flags)
    assert len(set(images(mock) + images(other))) == 3 * (1 + 4 * 3)


def test_what_is_sent(bench, mock, tmp_path):
    flags = ("--reuse-images", "--ignore-eos", "--max-tokens=5", "--api-key=secret")
    bench(mock.url, "--num-prompts=3", *flags, '--extra-body={"temperature": 0.5}')
    assert len(set(images(mock))) == 1
    assert set(mock.keys) == {"Bearer secret"}
    assert "secret" not in (tmp_path / "results.json").read_text()
    assert mock.bodies[-1] | {"messages": None} == {
        "model": "mock",
        "messages": None,
        "temperature": 0.5,
        "max_completion_tokens": 5,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


@pytest.mark.parametrize(("limit", "together"), [("3", 3), ("inf", 120)])
def test_concurrency_is_reached_and_not_passed(bench, mock, limit, together):
    barrier = threading.Barrier(together, timeout=DEADLINE_SECONDS)

    def reply(number):
        if number:
            barrier.wait()
        return 200, words("a")

    mock.reply = reply
    (run,) = bench(mock.url, "--num-prompts=120", f"--max-concurrency={limit}")
    spans = [(request.sent, request.sent + request.end - 2e-6) for request in run.requests]
    assert max(sum(a <= start < b for a, b in spans) for start, _ in spans) == together


def test_the_rate_holds_requests_back(bench, mock):
    started = time.monotonic()
    bench(mock.url, "--num-prompts=10", "--request-rate=10")
    assert time.monotonic() - started > arrival_times(10, 10, seed=0)[-1] > 0.5


def test_failures_and_long_answers_are_counted(bench, mock, capsys):
    script = {
        1: (500, b'{"error": {"message": "out of memory"}}'),
        2: (200, words("a", "b", "c")),
        3: (200, words("a", "b")[:100]),
        4: (307, b""),
    }
    mock.reply = lambda number: script.get(number, (200, words("a", "b")))
    (run,) = bench(mock.url, "--num-prompts=5", "--max-tokens=2", exits="failed or went over")
    assert (run.figures.failed, run.figures.over_limit, len(mock.bodies)) == (3, 1, 6)
    printed = capsys.readouterr().out
    for cause in ("HTTP 500: out of memory", "no finish_reason", "HTTP 307"):
        assert cause in printed


def test_a_stalled_request_times_out(bench, mock):
    released = threading.Event()
    mock.reply = lambda number: (released.wait(DEADLINE_SECONDS) and 200, b"")
    bench(mock.url, "--timeout=0.1", exits=r"not finished in 0\.1 s")
    released.set()


def test_repeatability_counts_the_answers_that_change(bench, mock):
    mock.reply = lambda number: (200, words("b" if number in (21, 25, 30) else "a"))
    (run,) = bench(mock.url, "--num-prompts=20", "--repeatability")
    assert dict(run.repeatability) == {"replayed": 16, "differing": 3}
    assert all(body in mock.bodies[1:21] for body in mock.bodies[21:])


def test_finished_runs_outlive_a_server_that_cannot_answer(bench, mock):
    with mock_chat() as other:
        other.reply = lambda number: (400, b"a text model")
        runs = bench(mock.url, other.url, "--num-prompts=1", exits="warm-up.*a text model")
    assert [run.url for run in runs] == [mock.url]


def test_a_missing_server_is_found_before_any_load(bench, mock):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        bench(mock.url, f"http://127.0.0.1:{unheard.getsockname()[1]}", exits="no server answers")
    bench(f"{mock.url}/wrong", exits="HTTP 404")
    bench(mock.url.replace("//", "//me:secret@"), exits="no password")
    assert mock.bodies == []


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--num-prompts=0", "num_prompts"),
        ("--request-rate=nan", "request_rate"),
        ("--request-rate=1,,2", "request_rate"),
        ("--max-concurrency=1.5", "max_concurrency"),
        ("--max-concurrency=0", "max_concurrency"),
        ("--video-seconds=0", "video_seconds must be"),
        ("--video-seconds=1", "cannot go with dataset"),
        ("--video-size=64x64", "need video_seconds"),
        ("--video-size=641x360", "two even numbers"),
        ('--extra-body={"n": 2}', "cannot set n"),
        ("--html=/no/such/folder/a.html", "cannot write"),
    ],
)
def test_a_bad_flag_is_named(bench, mock, flag, message):
    assert bench(mock.url, flag, exits=message) is None


def test_version_1_is_still_read_and_written(bench):
    runs = bench(STORED)
    assert [(run.name, str(run.load)) for run in runs] == [
        ("tiny", "1 at a time"),
        ("tiny", "all at once"),
    ]
    assert json.loads(to_json(read_runs(STORED))) == json.loads(STORED.read_text())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "has version 2"),
        ("mmserve-bench", "other", "was not written by"),
        ('"peak_running"', '"peak"', r"damaged at runs\.0\.figures\.peak_running"),
        ("{", "", "is not JSON"),
    ],
)
def test_other_files_are_refused(bench, tmp_path, old, new, message):
    (file := tmp_path / "other.json").write_text(STORED.read_text().replace(old, new))
    bench(file, exits=message)


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_text_stays_text(bench, mock, tmp_path, capsys):
    markup = "</title></svg>\"'><script>alert(1)</script>{{ 6 * 7 }}"
    mock.model = f"model{markup}\ud800"
    mock.reply = lambda number: (
        (200, words("a", "b")) if number < 2 else (500, f"\x1b[2Jerror{markup}".encode())
    )
    flags = ("--num-prompts=1", "--max-concurrency=1,2", "--html", tmp_path / "page.html")
    bench(f"name{markup}={mock.url}", STORED, *flags, exits="failed")

    page = Page(tmp_path / "page.html")
    assert all(f"{field}{markup}" in page.text for field in ("model", "name", "error"))
    assert {"svg", "polyline", "circle", "table"} <= page.tags
    assert "script" not in page.tags
    assert not page.attributes & {"src", "href"}
    assert not re.search(r"url\(|@import", page.text)
    assert "\x1b" not in capsys.readouterr().out


def test_it_imports_no_torch(mock, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "mmserve.api", "bench", mock.url]
    command += ["--num-prompts=1", "--html=page.html"]
    result = subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path)
    assert "stand-in" in result.stdout
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "mmserve.api.bench.page" in imported
    assert not imported & {"torch", "transformers", "fastapi", "pyarrow", "av"}


@pytest.mark.parametrize("rate", ["20", "inf"])
def test_a_model_that_never_stops_is_held_to_the_limit(bench, server, rate):
    flags = ("--num-prompts=12", f"--request-rate={rate}", "--ignore-eos", "--repeatability")
    small = '--extra-body={"mm_processor_kwargs": {"max_pixels": 12544}}'
    (run,) = bench(server.url, *flags, small, "--max-tokens=32", dataset=None)
    assert [(request.error, request.tokens) for request in run.requests] == [(None, 32)] * 12
    assert dict(run.repeatability) == {"replayed": 12, "differing": 0}
    assert run.figures.tokens_per_step >= 1
