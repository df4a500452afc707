import base64
import contextlib
import io
import json
import re
import sys
from pathlib import Path

import compare
import psutil
import pytest
from compare_servers import read_servers
from compare_table import report
from compare_workloads import FIRST_TOKEN, LARGE_ONE_STREAM, MANY_STREAMS, TILES, headings
from PIL import Image

from mmserve.api.bench.results import read_runs
from mmserve.config import ConfigError
from support.mock_chat import mock_chat, words
from support.server import wait_until_gone

ROOT = Path(__file__).parents[2]
SAVED = read_runs(ROOT / "tests/api/bench/results_v1.json")[0]


def saved(name, workload, *values, **settings):
    """A run for each value, which is its rate, its time to a first token and its time a token."""
    runs = []
    for value in values:
        spread = SAVED.figures.ttft.model_copy(update={"p50": value, "mean": value})
        figures = {"tokens_per_second": value, "ttft": spread, "tpot": spread}
        fields = {"name": name, "dataset": workload, "settings": settings}
        runs.append(
            SAVED.model_copy(update=fields | {"figures": SAVED.figures.model_copy(update=figures)})
        )
    return runs


def cells(text, start):
    """Those of the last row that starts so, which for a workload is its row of ratios."""
    rows = [re.split(r"\s{3,}", line.strip()) for line in text.splitlines()]
    return next(row[1:] for row in reversed(rows) if row[0] == start)


def test_each_of_ours_is_compared_with_the_best_peer_of_its_precision_or_a_named_one():
    rates = {"mmserve": 60, "mmserve-int8": 80, "slow": 10, "fast": 30, "fast-q8": 50}
    runs = [run for name, rate in rates.items() for run in saved(name, MANY_STREAMS, rate)]
    runs += saved("mmserve-forced", MANY_STREAMS, 15, against="slow")
    assert cells(report(runs), MANY_STREAMS) == ["2.00x fast", "1.60x fast-q8", "1.50x slow"]


def test_a_shorter_time_is_better_and_a_ratio_spans_the_extremes():
    runs = saved("mmserve", TILES, 2, 1, 4) + saved("a", TILES, 4, 6, 8) + saved("b", TILES, 9)
    text = report(runs)
    assert cells(text, "mmserve")[:2] == ["2 (1 to 4)", "3"]
    assert cells(text, TILES) == ["3.00x (1.00x to 8.00x) a"]


def test_a_ratio_between_unequal_prompts_is_marked():
    ours, theirs = saved("mmserve", TILES, 1) + saved("peer", TILES, 17)
    theirs.requests = [ours.requests[0].model_copy(update={"prompt_tokens": 100_000})]
    assert cells(report([ours, theirs]), TILES) == ["17.00x peer, UNEQUAL PROMPTS"]


def test_the_photographs_of_a_round_do_not_count_as_spread():
    runs = saved("mmserve", FIRST_TOKEN, 1, 2, 9, turn="a")
    runs += saved("mmserve", FIRST_TOKEN, 1, 4, 9, turn="b")
    assert cells(report(runs), "mmserve")[:2] == ["3 (2 to 4)", "2"]


def test_the_share_of_the_floor_is_its_time_over_that_of_a_token():
    floor = {"step_bytes": 3e9, "bandwidth": 30e9}
    text = report(saved("mmserve", LARGE_ONE_STREAM, 0.125, memory_floor=floor))
    assert cells(text, "share of the memory floor") == ["80%"]


def test_the_processor_is_the_one_that_was_saved():
    old, new = saved("a", TILES, 1), saved("b", TILES, 1, processor="Z80")
    assert report(new).startswith("Processor: Z80\n\n")
    assert report(old + new).startswith("Processor: not recorded; Z80\nRatios between different")


def test_the_new_workloads_send_what_their_names_say(tmp_path):
    def picture_size(body):
        url = body["messages"][0]["content"][0]["image_url"]["url"]
        return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).size

    file = tmp_path / "runs.json"
    with mock_chat() as mock:
        mock.reply = lambda n: (200, words(*"a" * mock.bodies[n]["max_completion_tokens"]))
        compare.main([f"peer={mock.url}", "--workloads", "17-tiles", "2b", "--json", str(file)])
    shapes = [(len(run.requests), run.requests[0].tokens) for run in read_runs(file)]
    assert shapes == [(1, 1), (1, 32), (16, 64), (1, 1)]
    tiles, large = (body for body in mock.bodies if body["max_completion_tokens"] == 1)
    assert tiles["mm_processor_kwargs"] == {"do_image_splitting": True}
    assert (picture_size(tiles), picture_size(large)) == ((512, 512), (644, 644))


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Runs compare.py on two mocks, and returns the labels of those that it started."""
    monkeypatch.setenv("FOLDER", str(tmp_path))
    monkeypatch.setenv("PYTHON", sys.executable)
    monkeypatch.setenv("MOCK", str(Path(__file__).with_name("launched_mock.py")))
    entries = (
        f"[[server]]\nname = '{name}'\nworkloads = ['first-token', 'text']\n"
        f"command = '$PYTHON $MOCK $HOST $PORT $FOLDER'\nenv.LABEL = '{name}'\n"
        for name in ("mmserve", "peer")
    )
    (tmp_path / "servers.toml").write_text("version = 1\n" + "".join(entries))

    def run(*flags):
        (tmp_path / "starts").write_text("")
        files = "--servers", tmp_path / "servers.toml", "--json", tmp_path / "runs.json"
        compare.main([*map(str, files), *flags])
        starts = [json.loads(line) for line in (tmp_path / "starts").read_text().splitlines()]
        for start in starts:
            assert start["host"] == "127.0.0.1"
            for pid in start["pids"]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    wait_until_gone([psutil.Process(pid)])
        return [start["label"] for start in starts]

    return run


def test_servers_take_turns_and_a_resumed_run_adds_only_what_is_missing(launch, tmp_path, capsys):
    assert launch("--only", "peer", "--workloads", "text") == ["peer"]
    assert launch("--resume", "--rounds", "2") == ["mmserve", "peer"] * 2
    assert launch("--resume", "--rounds", "2") == []
    runs = read_runs(tmp_path / "runs.json")
    assert len(runs) == 2 * 2 * (3 + 1)
    assert {run.settings["processor"] for run in runs} == {compare.processor_name()}
    capsys.readouterr()
    compare.main([str(tmp_path / "runs.json")])
    assert cells(capsys.readouterr().out, "peer")[1:] == ["2", "10", "128"]


def test_a_failure_keeps_whole_workloads_and_the_others_go_on(launch, tmp_path):
    file = tmp_path / "servers.toml"
    after_one_photograph = 1 + 32 + 1
    failing = f"env.FAIL_AFTER = '{after_one_photograph}'\nenv.LABEL"
    file.write_text(file.read_text().replace("env.LABEL", failing, 1))
    with pytest.raises(ConfigError, match=r"mmserve, First token.*broken"):
        launch()
    assert {run.name for run in read_runs(tmp_path / "runs.json")} == {"peer"}


def test_a_server_that_cannot_start_shows_its_log(launch, monkeypatch, capsys):
    monkeypatch.setenv("MOCK", "missing.py")
    with pytest.raises(ConfigError, match="peer exited with status 2"):
        launch("--only", "peer")
    assert "missing.py" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "version = 2", "has version 2"),
        ("'text'", "'txet'", "no workload is named txet"),
        ("$HOST", "0.0.0.0", "must listen on"),
        ("$FOLDER", "$NOT_SET", "set the variable NOT_SET"),
        ("$PYTHON", "not-installed", "no program not-installed"),
        ("env.LABEL", "environment.LABEL", "server.0.environment"),
        ("'peer'", "'other'", "no server named peer"),
    ],
)
def test_a_bad_file_is_refused_before_any_server_starts(launch, tmp_path, old, new, message):
    file = tmp_path / "servers.toml"
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(ConfigError, match=message):
        launch("--only", "mmserve", "peer")
    assert not (tmp_path / "starts").read_text()


def test_the_example_covers_the_whole_table(monkeypatch):
    for name in "QWEN_2B", "SMOLVLM_GGUF", "VLLM_PRELOAD", "VLLM", "LLAMA_SERVER":
        monkeypatch.setenv(name, sys.executable)
    covered = {}
    for server in read_servers(ROOT / "examples/compare.toml", (), None):
        covered.setdefault(server.name, set()).update(server.workloads)
    assert covered.pop("mmserve-novnni") == headings(["one-tile"])
    assert list(covered.values()) == [headings(["one-tile", "17-tiles", "2b"])] * 5
