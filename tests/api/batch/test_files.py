"""The input and output files of `mmserve run-batch`. No test here loads a model."""

import codecs
import json
import logging
import os
from contextlib import closing

import pytest

from mmserve.api.batch.duplicates import with_unique_keys
from mmserve.api.batch.folder import FolderReader
from mmserve.api.batch.jsonl import read_jsonl
from mmserve.api.batch.output import OutputFile
from mmserve.api.batch.rows import RequestRow, answered
from mmserve.api.cli import main

GOOD = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "é"}}


def line(**fields):
    return json.dumps(GOOD | fields, ensure_ascii=False).encode()


BAD_LINES = [
    (b"{oops", None, "invalid_json_line", "not valid JSON"),
    (b"{oops", None, "invalid_json_line", "column 2"),
    (b"[1]", None, "invalid_json_line", "not a JSON object"),
    (b"[" * 2000, None, "invalid_json_line", "cannot be read"),
    (b'{"custom_id": "caf\xe9"}', None, "invalid_encoding", "byte 19 is not valid UTF-8"),
    (b"x" * 5000, None, "line_too_long", "--max-body-bytes"),
    (line(custom_id=None), None, "invalid_custom_id", "is missing"),
    (line(custom_id=7), None, "invalid_custom_id", "is 7"),
    (line(custom_id="m", method="GET"), "m", "invalid_method", "not 'GET'"),
    (line(custom_id="u", url="/v1/embeddings"), "u", "invalid_url", "not '/v1/embeddings'"),
    (line(custom_id="b", body="hi"), "b", "invalid_request", "body must be"),
    (line(custom_id="s", body={"stream": True}), "s", "unsupported_parameter", "stream"),
    (line(custom_id="m"), None, "duplicate_custom_id", "'m' is already used by line 9"),
    (line(custom_id="m"), None, "duplicate_custom_id", "'m' is already used by line 9"),
]
SAVED_AS = {
    "byte-order mark": lambda lines: codecs.BOM_UTF8 + b"\n".join(lines) + b"\n",
    "Windows line ends": lambda lines: b"\r\n".join(lines) + b"\r\n",
    "blank lines": lambda lines: b"\n" + b"\n \t\n".join(lines) + b"\n\n",
    "no last line end": b"\n".join,
    "all at once": lambda lines: codecs.BOM_UTF8 + b"\r\n" + b"\r\n\r\n".join(lines),
}


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.jsonl"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(source, out, monkeypatch):
    monkeypatch.setattr("mmserve.api.launch.set_up_process", lambda *options: None)
    monkeypatch.setattr(
        "mmserve.api.batch.command.started_frontend", lambda *options: pytest.fail("it loads")
    )

    def run(*flags, source=source, out=out):
        paths = "-i", str(source), "-o", str(out)
        main(["run-batch", "org/model", *paths, "--max-body-bytes", "4096", *flags])
        return [json.loads(text) for text in out.read_bytes().splitlines()]

    return run


def rows_of(source):
    return list(with_unique_keys(read_jsonl(source, 4096)))


def finish(source, out, *lines):
    """Writes the lines, and the output of a run that answered them."""
    source.write_bytes(b"\n".join(lines))
    out.write_bytes(b"".join(answered(row, b"{}").line for row in rows_of(source)))
    return out.read_bytes()


def test_each_bad_line_is_one_error_row_that_names_its_line_and_cause(run, source):
    source.write_bytes(b"\n".join(text for text, *_ in BAD_LINES))
    rows = run()
    assert len({row["id"] for row in rows}) == len(BAD_LINES)
    for number, (row, (_, custom_id, code, cause)) in enumerate(
        zip(rows, BAD_LINES, strict=True), 1
    ):
        assert (row["custom_id"], row["response"], row["error"]["code"]) == (custom_id, None, code)
        assert row["error"]["message"].startswith(f"line {number}: ")
        assert cause in row["error"]["message"]
    assert run() == rows


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_the_way_a_file_is_saved_changes_no_row(source, save):
    def contents():
        return [vars(row) | {"place": "", "problem": ""} for row in rows_of(source)]

    lines = [line(), *(text for text, *_ in BAD_LINES), line(custom_id="z")]
    source.write_bytes(b"\n".join(lines) + b"\n")
    expected = contents()
    assert len(expected) == len(lines)
    source.write_bytes(save(lines))
    assert contents() == expected


def test_a_missing_seed_follows_the_custom_id(source):
    bodies = {"a": {}, "b": {"seed": None}, "c": {"seed": 0}}
    source.write_bytes(b"\n".join(line(custom_id=id, body=body) for id, body in bodies.items()))
    seeds = [json.loads(row.body)["seed"] for row in rows_of(source)]
    # These are fixed, since a batch may be resumed by a later release.
    assert seeds == [0xCA978112CA1BBDCA >> 1, 0x3E23E8160039594A >> 1, 0]


def test_a_cut_at_any_byte_is_repaired(run, source, out):
    source.write_bytes(b"{oops\n{oops\n")
    run()
    whole = out.read_bytes()
    first = whole.index(b"\n")
    for size in [*range(20), *range(first - 3, first + 20), *range(len(whole) - 3, len(whole))]:
        out.write_bytes(whole[:size])
        run()
        assert out.read_bytes() == whole


@pytest.mark.parametrize(
    "content",
    [b"notes", b"notes\n", b'{"id":1}', b'{"a": ', line() + b"\n", b"\x89PNG\r\n", b"[]\n"],
)
def test_another_file_is_refused_and_left_alone(run, source, out, content):
    source.write_bytes(line())
    out.write_bytes(content)
    with pytest.raises(SystemExit, match=r"line 1 of .* is not a row"):
        run()
    assert out.read_bytes() == content


def test_only_the_last_line_may_be_cut(run, source, out):
    first, second = finish(source, out, line(), line(custom_id="b")).splitlines(keepends=True)
    out.write_bytes(damaged := first[:40] + b"\n" + second)
    with pytest.raises(SystemExit, match="line 1 of"):
        run()
    assert out.read_bytes() == damaged


def test_the_output_of_another_batch_is_refused(run, source, out):
    out.write_bytes(content := finish(source, out, line()) + b'{"id":"bat')
    source.write_bytes(line(custom_id="b"))
    with pytest.raises(SystemExit, match="another batch"):
        run()
    assert out.read_bytes() == content


def test_removed_and_changed_rows_are_kept_with_a_warning(run, source, out, caplog):
    content = finish(source, out, line(), line(custom_id="b"), line(custom_id="c"))
    source.write_bytes(line() + b"\n" + line(custom_id="b", body={"prompt": "other"}))
    with caplog.at_level(logging.INFO, "mmserve"):
        run()
    assert out.read_bytes() == content
    assert "not in the input: 1" in caplog.text
    assert "changed since they were written: 1" in caplog.text
    assert "2 rows: 2 answered, 0 failed, 0 remaining" in caplog.text


def test_retry_failed_replaces_only_the_error_rows(run, source, out, tmp_path):
    answer = finish(source, out, line())
    out.chmod(0o640)
    source.write_bytes(line() + b"\n{oops")
    run()
    source.write_bytes(line() + b"\n[]")
    _, error_row = run("--retry-failed")
    assert "JSON object" in error_row["error"]["message"]
    assert out.read_bytes().startswith(answer)
    assert out.stat().st_mode & 0o777 == 0o640
    assert set(tmp_path.iterdir()) == {source, out}


@pytest.mark.parametrize("drop_failed", [False, True])
def test_two_runs_cannot_share_an_output(run, source, out, drop_failed):
    finish(source, out, line())
    with closing(OutputFile(out)) as first:
        list(first.read())
        first.prepare_to_append(drop_failed)
        with pytest.raises(SystemExit, match="another run"):
            run()
    assert len(run()) == 1


def test_paths_and_flags_are_checked_before_the_model_loads(run, source, out, tmp_path):
    source.write_bytes(line())
    os.link(source, tmp_path / "link")
    os.mkfifo(tmp_path / "pipe")
    ask = "--prompt", "Hi", "--extra-body"
    for message, flags, paths in [
        ("cannot read .*nothing: No such", (), {"source": tmp_path / "nothing"}),
        ("needs --prompt", (), {"source": tmp_path}),
        ("needs a folder", ("--prompt", "Hi"), {}),
        ("input .* regular file", (), {"source": tmp_path / "pipe"}),
        ("is the input", (), {"out": tmp_path / "link"}),
        ("output .* regular file", (), {"out": tmp_path}),
        ("cannot write to .*: No such", (), {"out": tmp_path / "nothing" / "out"}),
        ("no use without prompt", ("--extra-body", "{}"), {}),
        ("JSON object", (*ask, "[]"), {"source": tmp_path}),
        ("cannot have messages", (*ask, '{"messages": []}'), {"source": tmp_path}),
        ("extra_body: max_tokens", (*ask, '{"max_tokens": 0}'), {"source": tmp_path}),
        ("extra_body: stream", (*ask, '{"stream": true}'), {"source": tmp_path}),
    ]:
        with pytest.raises(SystemExit, match=message):
            run(*flags, **paths)
    assert source.read_bytes() == line() and not out.exists()


def test_a_folder_gives_a_row_for_each_visible_file_in_order(out, tmp_path):
    names = "z.pdf", "b/2.MP4", "b/1.jpg", "notes.txt", ".hidden.png", ".git/a.png", "c\udce9.png"
    for name in (*names, out.name):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"123")
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    (tmp_path / "gone.png").symlink_to("nothing")
    os.mkfifo(tmp_path / "pipe.png")

    def describe(row):
        if not isinstance(row, RequestRow):
            return row.code
        body = json.loads(row.body)
        media, text = body["messages"][0]["content"]
        assert (text["text"], body["max_tokens"], row.media_bytes) == ("Hi", 5, 3)
        return media

    rows, url = FolderReader(tmp_path, "Hi", {"max_tokens": 5}, out).rows(), tmp_path.as_uri()
    assert [(row.custom_id, describe(row)) for row in rows] == [
        ("b/1.jpg", {"type": "image_url", "image_url": {"url": f"{url}/b/1.jpg"}}),
        ("b/2.MP4", {"type": "video_url", "video_url": {"url": f"{url}/b/2.MP4"}}),
        ("b/loop", "unsupported_file"),
        ("c\\xe9.png", {"type": "image_url", "image_url": {"url": f"{url}/c\udce9.png"}}),
        ("gone.png", "unreadable_file"),
        ("notes.txt", "unsupported_file"),
        ("pipe.png", "unsupported_file"),
        ("z.pdf", {"type": "file", "file": {"filename": "z.pdf", "file_data": f"{url}/z.pdf"}}),
    ]
