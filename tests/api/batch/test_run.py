"""`mmserve run-batch` on a small model. All but the killed run share one engine."""

import codecs
import contextlib
import errno
import json
import os
import random
import signal
import socket
import subprocess
import time

import psutil
import pytest

from mmserve.api.batch.output import OutputFile
from mmserve.api.batch.window import MAX_BACKLOG
from mmserve.api.cli import build_parser, main, read_options
from mmserve.config import EngineOptions
from mmserve.engine.client import ProcessClient
from mmserve.engine.frontend import Frontend
from mmserve.request import OUT_OF_MEMORY, Delta
from support.images import encoded, photo, user_turn
from support.media import encoded_video, pdf_bytes, pdf_part, video_part
from support.server import CHAT, DEADLINE_SECONDS, MMSERVE, url_part, wait_for, wait_until_gone

NUM_ROWS, MAX_NUM_SEQS = 90, 4
# Those of the shared server, so that answers can be compared.
FLAGS = ["--served-model-name", "org/tiny", "--chat-template", "qwen2-vl", "--device", "cpu"]
FLAGS += ["--max-total-tokens", "4096", "--max-num-seqs", str(MAX_NUM_SEQS)]
SAMPLED = {"max_tokens": 4, "temperature": 1.0, "ignore_eos": True}


def request(custom_id, url=CHAT, **body):
    fields = {"custom_id": custom_id, "method": "POST", "url": url, "body": SAMPLED | body}
    return json.dumps(fields).encode()


def about(part):
    return {"messages": [user_turn(part, "What is it?")], "logprobs": True}


def about_image(source):
    return about(url_part(source))


def mixed_lines():
    """The command seeds each row by its custom_id."""
    picture = encoded(photo("cat", (56, 56)))
    lines = [
        request(f"row-{i}", "/v1/completions", prompt="Once", logprobs=0)
        if i % 6
        else request(f"row-{i}", **about_image(picture))
        for i in range(NUM_ROWS)
    ]
    for index, bad in enumerate([b"{oops", lines[1], b"{oops", request("empty", messages=[])]):
        lines.insert(5 + 15 * index, bad)
    return lines


def outcome(row):
    """What two runs must agree on. Cache hits, times and the answer's own id may differ."""
    if row["error"]:
        return row["custom_id"], row["error"]["code"], (row["response"] or {}).get("body")
    return row["custom_id"], row["response"]["body"]["choices"]


def read_rows(out):
    return [json.loads(line) for line in out.read_bytes().splitlines()]


def outcomes(out):
    rows = read_rows(out)
    by_id = {row["id"]: outcome(row) for row in rows}
    assert len(by_id) == len(rows)
    return by_id


@pytest.fixture(scope="module")
def arguments(checkpoint):
    model = str(checkpoint("qwen2_vl"))
    return lambda source, out: ["run-batch", model, "-i", str(source), "-o", str(out), *FLAGS]


@pytest.fixture(scope="module")
def frontend(arguments):
    options = read_options(EngineOptions, build_parser().parse_args(arguments("in", "out")))
    with contextlib.closing(Frontend(options, ProcessClient())) as frontend:
        frontend.admin.start_fingerprints(frontend.info)
        yield frontend


@pytest.fixture(scope="module")
def run(arguments, frontend):
    """Runs the command in this process, on the shared engine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mmserve.api.launch.set_up_process", lambda *options: None)
        patch.setattr("mmserve.api.batch.command.resume_gc", lambda: None)
        patch.setattr(
            "mmserve.api.batch.command.started_frontend",
            lambda *options: contextlib.nullcontext(frontend),
        )
        yield lambda source, out, *flags: main([*arguments(source, out), *map(str, flags)])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("batch") / "in.jsonl"
    path.write_bytes(b"\n".join(mixed_lines()) + b"\n")
    return path


@pytest.fixture(scope="module")
def unbroken(run, source):
    run(source, path := source.with_name("unbroken.jsonl"))
    return path


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def at_submission(frontend, monkeypatch):
    """at_submission(hook) has hook(count, submit, requests, on_event) submit each row."""

    def install(hook):
        counts, submit = iter(range(1, 1000)), frontend.engine.submit
        monkeypatch.setattr(frontend.engine, "submit", lambda *a: hook(next(counts), submit, *a))

    return install


def test_every_line_has_its_row_in_openais_format(unbroken):
    rows = read_rows(unbroken)
    assert {tuple(row) for row in rows} == {("id", "custom_id", "response", "error")}
    answers = [row for row in rows if row["error"] is None]
    assert sorted(row["custom_id"] for row in answers) == sorted(
        f"row-{i}" for i in range(NUM_ROWS)
    )
    assert {tuple(row["response"]) for row in answers} == {("status_code", "request_id", "body")}
    assert {row["response"]["status_code"] for row in answers} == {200}
    # Equal bodies differ only by their seeds.
    assert len({json.dumps(outcome(row)[1]) for row in answers}) > NUM_ROWS // 2
    places = [row["error"]["message"].partition(":")[0] for row in rows if row["error"]]
    assert sorted(places) == ["line 21", "line 36", "line 51", "line 6"]


def test_a_body_is_what_the_server_returns(run, server, media_folder, image_host, tmp_path, out):
    (file := media_folder / "batch.png").write_bytes(image_host.image)
    bodies = {
        "data": (CHAT, about_image(image_host.image) | {"model": "org/tiny", "n": 2}),
        "http": (CHAT, about_image(f"{image_host.url}/cat")),
        "file": (CHAT, about_image(file.as_uri())),
        "text": ("/v1/completions", {"prompt": ["a", "b"], "logprobs": 2}),
        "outside": (CHAT, about_image(out.as_uri())),
        "model": (CHAT, about_image(file.as_uri()) | {"model": "other"}),
        "invalid": ("/v1/completions", {"prompt": "a", "temperature": -1}),
    }
    lines = [request(id, url, seed=1, **body) for id, (url, body) in bodies.items()]
    (source := tmp_path / "in.jsonl").write_bytes(b"\n".join(lines))
    allowed = "--allowed-local-media-path", media_folder, "--allowed-media-networks", "127.0.0.1"
    run(source, out, *allowed)

    def stable(body):
        return body | {"id": "", "created": 0, "usage": body.get("usage", {}).get("total_tokens")}

    responses = {row["custom_id"]: row["response"] for row in read_rows(out)}
    assert [responses[id]["status_code"] for id in bodies] == [200] * 4 + [400, 404, 400]
    for id, (url, body) in bodies.items():
        expected = server.http.post(url, json=SAMPLED | body | {"seed": 1})
        assert stable(responses[id]["body"]) == stable(expected.json())


def test_resuming_from_random_cuts_gives_the_unbroken_run(run, source, unbroken, out):
    whole = unbroken.read_bytes()
    for size in random.Random(0).sample(range(len(whole)), 5):
        out.write_bytes(whole[:size])
        run(source, out)
        assert outcomes(out) == outcomes(unbroken)
        assert out.read_bytes().startswith(whole[: whole.rfind(b"\n", 0, size) + 1])


def test_a_killed_run_leaves_no_engine_and_resumes_from_a_resaved_input(
    arguments, run, source, unbroken, tmp_path, out
):
    # The last row waits for a download that never comes, so the kill cannot be too late.
    saved = tmp_path / "in.jsonl"
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/"
        saved.write_bytes(source.read_bytes() + request("stalls", **about_image(url)))
        flags = "--allowed-media-networks", "127.0.0.1", "--fetch-timeout", "600"
        with subprocess.Popen([MMSERVE, *arguments(saved, out), *flags]) as process:

            def has_written():
                assert process.poll() is None
                return out.exists() and out.read_bytes().count(b"\n") >= 10

            try:
                wait_for(has_written, "ten rows")
                children = psutil.Process(process.pid).children(recursive=True)
            finally:
                process.kill()
    wait_until_gone(children)
    saved.write_bytes(codecs.BOM_UTF8 + b"\r\n\r\n".join(mixed_lines()))
    run(saved, out)
    assert outcomes(out) == outcomes(unbroken)


def test_rows_in_flight_are_bounded_by_the_window(run, source, at_submission, out):
    held, in_flight = [], []

    def hold_until_full(count, submit, *submission):
        in_flight.append(count - out.read_bytes().count(b'"error":null'))
        held.append(submission)
        while count >= MAX_BACKLOG and held:
            submit(*held.pop(0))

    at_submission(hold_until_full)
    run(source, out)
    assert MAX_BACKLOG <= max(in_flight) <= MAX_BACKLOG + MAX_NUM_SEQS


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_records_nothing_for_the_rows_in_flight(
    run, source, unbroken, at_submission, out, stop_signal
):
    def interrupt(count, submit, *submission):
        submit(*submission)
        if count == NUM_ROWS - 10:
            signal.raise_signal(stop_signal)

    at_submission(interrupt)
    with pytest.raises(SystemExit, match="interrupted"):
        run(source, out)
    assert outcomes(out) and len(outcomes(out)) < len(outcomes(unbroken))
    run(source, out)
    assert outcomes(out) == outcomes(unbroken)


def test_a_signal_waits_for_the_rows_that_are_being_prepared(
    run, frontend, tmp_path, out, monkeypatch
):
    ended = []

    def build_texts(*arguments, ctx, **options):
        os.kill(os.getpid(), signal.SIGINT)
        ctx.cancelled.wait(DEADLINE_SECONDS)
        time.sleep(0.2)  # A job notices only at its next check.
        ended.append(True)
        ctx.check_cancelled()

    monkeypatch.setattr(frontend, "build_texts", build_texts)
    (source := tmp_path / "in.jsonl").write_bytes(request("a", "/v1/completions", prompt="a"))
    with pytest.raises(SystemExit, match="interrupted"):
        run(source, out)
    assert ended and not out.read_bytes()


def test_a_row_that_runs_out_of_memory_is_left_for_the_next_run(
    run, source, unbroken, at_submission, out, caplog
):
    def fail_one(count, submit, requests, on_event):
        if count == 3:
            on_event(Delta(requests[0].id, 0, "", [], "abort", problem=OUT_OF_MEMORY))
        else:
            submit(requests, on_event)

    at_submission(fail_one)
    with pytest.raises(SystemExit, match="unfinished"):
        run(source, out)
    assert OUT_OF_MEMORY in caplog.text
    assert len(outcomes(out)) == len(outcomes(unbroken)) - 1
    run(source, out)
    assert outcomes(out) == outcomes(unbroken)


def test_nothing_is_written_after_half_a_line(run, source, unbroken, out, monkeypatch):
    append, counts = OutputFile.append, iter(range(1000))

    def fill_the_disk_once(output, line):
        is_full = next(counts) == 10
        append(output, line[:50] if is_full else line)
        if is_full:
            with output._explaining_errors():
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(OutputFile, "append", fill_the_disk_once)
    with pytest.raises(SystemExit, match="No space left"):
        run(source, out)
    assert out.read_bytes().count(b"\n") == 10
    run(source, out)
    assert outcomes(out) == outcomes(unbroken)


def test_a_failed_fetch_is_kept_until_retry_failed(run, image_host, tmp_path, out):
    (source := tmp_path / "in.jsonl").write_bytes(
        request("a", **about_image(f"{image_host.url}/cat"))
    )
    allowed = "--allowed-media-networks", "127.0.0.1"
    run(source, out)
    run(source, out, *allowed)
    (row,) = read_rows(out)
    assert "--allowed-media-networks" in row["error"]["message"] and not image_host.hits
    run(source, out, *allowed, "--retry-failed")
    (row,) = read_rows(out)
    assert row["error"] is None


def test_a_folder_gets_the_answers_of_its_files_as_requests(run, tmp_path, out):
    folder = tmp_path / "my #1 folder"
    (folder / "sub").mkdir(parents=True)
    files = {
        "100% cat?.png": (url_part, encoded(photo("cat", (56, 56)))),
        "sub/caf\udce9.JPG": (url_part, encoded(photo("coffee", (56, 84)), "JPEG")),
        "sub/video.mp4": (video_part, encoded_video()),
        "document.pdf": (pdf_part, pdf_bytes(size=(60, 80))),
        "damaged.png": (url_part, b"\x89PNG"),
    }
    lines = []
    for name, (make_part, data) in files.items():
        (folder / name).write_bytes(data)
        lines.append(request(name.replace("\udce9", "\\xe9"), **about(make_part(data))))
    with (folder / "sub/video.mp4").open("ab") as file:  # Padding takes it past --max-fetch-bytes.
        file.write((65 * 2**20).to_bytes(4) + b"free")
        file.truncate(file.tell() + 65 * 2**20 - 8)
    (folder / "notes.txt").write_text("Not a picture")
    (source := tmp_path / "in.jsonl").write_bytes(b"\n".join(lines))
    run(source, out)
    expected = {row["custom_id"]: outcome(row) for row in read_rows(out)}
    assert [row["custom_id"] for row in read_rows(out) if row["error"]] == ["damaged.png"]
    expected["notes.txt"] = "notes.txt", "unsupported_file", None

    inside, extra_body = folder / "out.jsonl", json.dumps(SAMPLED | {"logprobs": True})
    for _ in range(2):
        run(folder, inside, "--prompt", "What is it?", "--extra-body", extra_body)
        assert sorted(map(outcome, read_rows(inside))) == sorted(expected.values())


def test_the_engines_death_stops_the_run_and_records_nothing(
    run, source, unbroken, frontend, at_submission, out
):
    """It ends the shared engine, so it must stay the last test."""

    def kill(count, submit, *submission):
        if count == NUM_ROWS - 10:
            os.kill(frontend.engine.pid, signal.SIGKILL)
        submit(*submission)

    at_submission(kill)
    with pytest.raises(SystemExit, match="died"):
        run(source, out)
    assert outcomes(out) and len(outcomes(out)) < len(outcomes(unbroken))
    assert all(outcomes(unbroken)[id] == value for id, value in outcomes(out).items())
