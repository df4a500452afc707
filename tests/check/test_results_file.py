"""The JSON file: it is whole after every line, and `--show` opens it."""

import json
import os
from pathlib import Path

import pytest

from mmserve.api.cli import main
from mmserve.check import command
from mmserve.check.report import Report
from mmserve.check.results import OURS
from mmserve.check.results_file import ResultsFile, read_results
from mmserve.config import ConfigError

# Written by the release that had no sections.
FORMAT_1 = Path(__file__).parent / "data" / "format_1.json"


def test_a_file_from_before_sections_still_opens(capsys):
    main(["check", "--show", str(FORMAT_1)])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    old = json.loads(FORMAT_1.read_text())
    assert lines[0] == "model random weights at small Qwen2-VL shapes"
    assert all(f"passed {check['name']} {check['detail']}" in lines for check in old["checks"])
    assert "matmul qkv 256 420.3 us 634.8 us 0.66 torch" in lines
    assert lines[-1] == "passed in 13 s"


def test_a_new_file_keeps_every_old_field(tmp_path):
    report = Report(ResultsFile(tmp_path / "out.json"))
    report.check("a check", str)
    report.time("a timing", 1, OURS, float)
    report.finish()
    old, new = (json.loads(file.read_text()) for file in (FORMAT_1, tmp_path / "out.json"))
    for was, now in (old, new), *((old[key][0], new[key][0]) for key in ("checks", "timings")):
        assert all(type(now[name]) is type(value) for name, value in was.items())
    assert new["format_version"] == old["format_version"]


def test_an_interrupted_run_leaves_all_that_was_done(monkeypatch, tmp_path, capsys):
    file, seen = tmp_path / "out.json", []

    def section(report, _):
        report.check("first", str)
        seen.append(read_results(file))
        report.time("second", 1, OURS, lambda: 0.5)
        seen.append(read_results(file))
        raise KeyboardInterrupt

    monkeypatch.setattr(command, "SECTIONS", {"only": command.Section(section, 60)})
    with pytest.raises(KeyboardInterrupt):
        main(["check", "--device", "cpu", "--json", str(file)])
    counts = [(each.result, len(each.checks), len(each.timings)) for each in seen]
    assert counts == [("incomplete", 1, 0), ("incomplete", 1, 1)]
    capsys.readouterr()
    main(["check", "--show", str(file)])
    shown = capsys.readouterr().out
    assert "passed   first" in shown and "500.00 ms" in shown and "incomplete in" in shown


def test_a_failure_shows_in_the_result_before_the_run_ends(tmp_path):
    Report(ResultsFile(tmp_path / "out.json")).check("first", lambda: 1 / 0)
    assert read_results(tmp_path / "out.json").result == "failed"


def test_a_write_that_fails_leaves_the_last_file(monkeypatch, tmp_path):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    report = Report(ResultsFile(tmp_path / "out.json"))
    report.check("first", str)
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(ConfigError, match=r"cannot write .* No space"):
        report.check("second", str)
    assert [check.name for check in read_results(tmp_path / "out.json").checks] == ["first"]
    assert os.listdir(tmp_path) == ["out.json"]


def test_a_link_and_a_pipe_are_written_through(tmp_path):
    link, pipe = tmp_path / "link", tmp_path / "pipe"
    link.symlink_to(tmp_path / "target")
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        for path in (link, pipe):
            report = Report(ResultsFile(path))
            report.check("first", str)
            report.finish()
        assert json.load(reader)["result"] == read_results(tmp_path / "target").result == "passed"
    assert link.is_symlink() and pipe.is_fifo()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:500], "damaged: it is not valid JSON"),
        (lambda text: "[]", "not a results file"),
        (lambda text: '{"format_version": 1, "runs": []}', "not a results file"),
        (lambda text: '{"format_version": 2}', "has format 2, .* upgrade"),
        (lambda text: text.replace('"timings"', '"other"'), "damaged: timings is missing"),
        (lambda text: text.replace('"status": "passed"', '"status": 3'), r"checks\[0\].status"),
        (lambda text: text.replace('"requests": 32', '"requests": "x"'), 'requests cannot be "x"'),
    ],
)
def test_a_file_that_cannot_be_shown_gets_a_clear_error(tmp_path, change, message):
    (tmp_path / "bad.json").write_text(change(FORMAT_1.read_text()))
    with pytest.raises(SystemExit, match=message):
        main(["check", "--show", str(tmp_path / "bad.json")])


def test_fields_of_a_later_release_are_ignored(tmp_path):
    (tmp_path / "later.json").write_text(FORMAT_1.read_text().replace('"name"', '"new": 1, "name"'))
    assert read_results(tmp_path / "later.json") == read_results(FORMAT_1)


def test_show_needs_a_file_and_nothing_else(tmp_path):
    with pytest.raises(SystemExit, match="cannot read"):
        main(["check", "--show", str(tmp_path / "absent.json")])
    for extra in (["model"], ["--sections", "speed"], ["--json", "x"], ["--device", "cpu"]):
        with pytest.raises(SystemExit, match="only prints a file"):
            main(["check", "--show", str(FORMAT_1), *extra])
