"""Everything that a recorded release offered still works. Additions are allowed.

A failure here means that users' clients, scripts or files would break. Fix the product, and
leave the recording as it is. These tests are in one file so that they share one server.
"""

import json
import re
import shutil
import tomllib
from pathlib import Path

import pytest

import mmserve
from release.probe_cli import observe_commands, run_mmserve
from release.probe_files import TRAIN_COMMAND, accepted_draft_tokens, run_bench
from release.probe_http import (
    CHAT_TEMPLATE,
    observe_field,
    observe_metrics,
    observe_response,
    probed_server,
)
from release.probe_python import observe_call, observe_names
from release.shapes import differences, shape_of

ROOT = Path(__file__).parents[2]
RELEASES = sorted(Path(__file__).with_name("data").iterdir())

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


@pytest.fixture(scope="module")
def server(checkpoint):
    with probed_server(checkpoint("qwen2_vl")) as server:
        yield server


def read(file):
    return json.loads(file.read_text())


def assert_kept(released, current):
    assert released
    if found := differences(released, current):
        pytest.fail("\n".join(found))


def assert_replays(file, observe):
    """Each entry of the file has a request, and the release's response to it."""
    entries = read(file).items()
    assert_kept(
        {name: entry["response"] for name, entry in entries},
        {name: observe(entry["request"]) for name, entry in entries},
    )


def test_routes_and_their_responses(release, server):
    assert_replays(release / "responses.json", lambda request: observe_response(server, request))


def test_request_fields(release, server):
    assert_replays(
        release / "request_fields.json", lambda request: observe_field(server, **request)
    )


def test_metrics(release, server):
    for entry in read(release / "responses.json").values():
        observe_response(server, entry["request"])
    assert_kept(read(release / "metrics.json"), observe_metrics(server))


def test_commands_and_flags(release):
    assert_kept(read(release / "commands.json"), observe_commands())


def test_python_names_and_signatures(release):
    assert_kept(read(release / "python_names.json"), observe_names())


def test_llm_options_calls_and_errors(release, checkpoint):
    model, options = str(checkpoint("qwen2_vl")), read(release / "llm_options.json")
    options |= {"chat_template": str(CHAT_TEMPLATE), "max_total_tokens": 4096}
    with mmserve.LLM(model, **options) as llm:
        assert_replays(release / "llm_calls.json", lambda call: observe_call(llm, call))
        llm.flush_cache()
    with pytest.raises(mmserve.EngineError):
        llm.generate("hello")
    with pytest.raises(mmserve.ConfigError, match="tensor_parallel_size"):
        mmserve.LLM(model, tp=0)


def test_a_released_head_drafts(release):
    training = release / "training"
    # Another machine or release may round differently, and leave the memorised answers early.
    accepted = accepted_draft_tokens(training, training / "head")
    assert accepted >= 0.7 * read(training / "drafts.json")["accepted_draft_tokens"] > 0


def test_an_interrupted_training_run_resumes(release, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(release / "training", tmp_path / "training"))
    answers = Path("interrupted/work/answers")
    before = {file: file.stat().st_mtime_ns for file in answers.iterdir()}
    run_mmserve(*TRAIN_COMMAND)

    assert {file: file.stat().st_mtime_ns for file in answers.iterdir()} == before
    first_step, steps = re.search(r"Training:.*?(\d+)/(\d+)", capsys.readouterr().err).groups()
    assert 0 < int(first_step) < int(steps)
    assert_kept(read(Path("head/config.json")), read(Path("interrupted/config.json")))
    released, current = (read(Path(folder, "report.json")) for folder in ("head", "interrupted"))
    assert_kept(shape_of(released), shape_of(current))


def test_check_results_open(release, capsys):
    run_mmserve("check", "--show", release / "check.json")
    shown, stored = capsys.readouterr().out, read(release / "check.json")
    for check in stored["checks"]:
        assert check["name"] in shown and check["detail"] in shown
    for timing in stored["timings"]:
        assert timing["name"] in shown and timing["implementation"] in shown


def test_bench_results_open_and_keep_their_fields(release, server, tmp_path, monkeypatch):
    stored = read(release / "bench.json")
    run_mmserve("bench", release / "bench.json", "--json", tmp_path / "copy.json")
    copy = read(tmp_path / "copy.json")
    assert_kept(shape_of(stored), shape_of(copy))
    assert_kept(stored["runs"][0]["figures"], copy["runs"][0]["figures"])

    monkeypatch.chdir(release / "training")
    run_bench(server, tmp_path / "new.json")
    assert_kept(shape_of(stored), shape_of(read(tmp_path / "new.json")))


def test_the_example_replica_config_keeps_the_released_settings(release):
    """Starting Ray is slow, and tests/api/test_replicas.py already serves with the example."""
    released, example = (
        tomllib.loads((folder / "replicas.toml").read_text())
        for folder in (release, ROOT / "examples")
    )
    assert_kept(released, example)
