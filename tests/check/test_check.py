"""`mmserve check`: it passes on sound code, and each kind of fault makes it fail."""

import json
import math
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from mmserve.api.cli import main
from mmserve.check import command
from mmserve.check.attention_kernels import check_attention_kernels
from mmserve.check.random_model import write_head, write_model
from mmserve.check.report import OURS, Report
from mmserve.check.row_kernels import check_row_kernels, matrix_shapes
from mmserve.check.same_answer import check_same_answer
from mmserve.check.scale import SCALES
from mmserve.check.workload import Subject
from mmserve.config import EngineOptions
from mmserve.kernels.cpu import CpuKernels
from mmserve.model.checkpoint import load_model_config
from mmserve.runner.loading import load_model

BARE_MACHINE = """
import sys

for name in ("fastapi", "pydantic", "xgrammar", "qwen_vl_utils", "uvicorn", "aiohttp"):
    sys.modules[name] = None

def refuse_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print("used the network", flush=True)
        raise OSError("no network")

sys.addaudithook(refuse_network)
from dataclasses import replace
from mmserve.api.cli import main
from mmserve.check.scale import SCALES

SCALES["cpu"] = replace(
    SCALES["cpu"], context=128, prompt_tokens=2, answer_tokens=8, uncached_bytes=2**20
)
main()
"""


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setitem(SCALES, "cpu", replace(SCALES["cpu"], context=128, uncached_bytes=2**20))
    # A full collection walks all that the test session has imported.
    monkeypatch.setattr("mmserve.check.report.gc", SimpleNamespace(collect=lambda: None))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("check") / "model"
    write_model(folder, CpuKernels(torch.float32))
    return load_model_config(str(folder))


def failures(report):
    return [check.name for check in report.checks if check.status == "failed"]


def damage(monkeypatch, operation, fault):
    """`fault` takes the right result and the arguments."""
    sound = getattr(CpuKernels, operation)
    monkeypatch.setattr(
        CpuKernels, operation, lambda self, *a, **named: fault(sound(self, *a, **named), *a)
    )


def last_bit_follows_the_batch(result, *_):
    return result.nextafter(result + 1) if 2 < len(result) <= 64 else result


def check_engine(config, folder, **options):
    write_head(folder / "head", config.decoder)
    options = EngineOptions(
        str(config.path), device="cpu", load_format="dummy", draft=str(folder / "head"), **options
    )
    report = Report()
    # Loaded without `attention`, which only picks the comparison here.
    model = load_model(config, replace(options, attention="auto"))
    check_same_answer(report, Subject(model, options))
    return report


def test_it_passes_with_no_model_network_or_web_packages(tmp_path):
    arguments = ["check", "--device", "cpu", "--json", "out.json"]
    result = subprocess.run(
        [sys.executable, "-c", BARE_MACHINE, *arguments],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "used the network" not in result.stdout
    written = json.loads((tmp_path / "out.json").read_text())
    assert (written["format_version"], written["result"]) == (1, "passed")
    assert (written["setup"]["device"], written["setup"]["kernels"]) == ("cpu", "cpu")
    assert {check["status"] for check in written["checks"]} == {"passed"}
    assert all(row["name"] in result.stdout for row in written["checks"] + written["timings"])
    assert all(timing["seconds"] for timing in written["timings"]), written["timings"]
    others = ("mmserve", "torch", "SDPA", "transformers", "bandwidth floor")
    assert {(t["implementation"], t["requests"]) for t in written["timings"]} == {
        (implementation, requests) for implementation in others for requests in (1, 32, 256)
    }


def test_a_broken_kernel_makes_the_command_fail(monkeypatch, tmp_path, capsys):
    damage(monkeypatch, "silu_mul", lambda result, _: result * 1.01)
    for part in ("check_same_answer", "time_engine", "time_kernels", "time_transformers"):
        monkeypatch.setattr(command, part, lambda *_: None)
    with pytest.raises(SystemExit, match="check failed"):
        main(["check", "--device", "cpu", "--json", str(tmp_path / "out.json")])
    assert "FAILED   silu_mul" in capsys.readouterr().out
    written = json.loads((tmp_path / "out.json").read_text())
    assert written["result"] == "failed"
    assert [c["name"] for c in written["checks"] if c["status"] != "passed"] == ["silu_mul"]


def test_checks_that_ran_out_of_time_are_no_pass(monkeypatch, capsys):
    monkeypatch.setattr(command, "TIME_LIMIT", 0)
    with pytest.raises(SystemExit, match="check incomplete"):
        main(["check", "--device", "cpu"])
    assert "passed" not in capsys.readouterr().out


@pytest.mark.parametrize("file", ["absent/out.json", "."])
def test_a_bad_json_path_is_refused_before_any_work(file, tmp_path, capsys):
    with pytest.raises(SystemExit, match="cannot write"):
        main(["check", "--json", str(tmp_path / file)])
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("fault", "operations"),
    [
        (lambda result, *_: result + 1 if result.dtype == torch.int64 else result + 0.05, None),
        (lambda result, *_: result.roll(int(len(result) == 33), 0), None),
        (last_bit_follows_the_batch, ("logits", "rms_norm", "perturb", "log_sum_exp")),
    ],
    ids=["wrong", "wrong at one row count", "last bit"],
)
def test_each_row_kernel_is_caught(small, monkeypatch, fault, operations):
    every = ("logits", "rms_norm", "add_rms_norm", "silu_mul", "activate", "sample", "perturb")
    operations = operations or (*every, "log_sum_exp", "top_k")
    for operation in operations:
        damage(monkeypatch, operation, fault)
    report = Report()
    check_row_kernels(report, CpuKernels(torch.float32), small)
    failed = {name.split()[0].replace("matmul", "logits") for name in failures(report)}
    assert failed == set(operations)
    assert not any("Error" in check.detail for check in report.checks)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_sound_kernels_pass_in_every_dtype(small, dtype):
    report, kernels = Report(), CpuKernels(getattr(torch, dtype))
    check_row_kernels(report, kernels, small)
    check_attention_kernels(report, kernels, small, same_bits=True)
    assert {check.status for check in report.checks} == {"passed"}


def test_each_attention_fault_is_caught(small, monkeypatch):
    def failed():
        report = Report()
        check_attention_kernels(report, CpuKernels(torch.float32), small, same_bits=True)
        monkeypatch.undo()
        return failures(report)

    damage(monkeypatch, "attention", last_bit_follows_the_batch)
    monkeypatch.setattr(CpuKernels, "move_slots", lambda *_: None)
    assert failed() == ["move_slots", "attention: one row in every kind of step"]
    damage(monkeypatch, "attention", lambda result, *_: result * math.nan)
    assert len(failed()) >= 5


def test_a_last_bit_that_follows_the_batch_fails_the_engine(small, monkeypatch, tmp_path):
    damage(monkeypatch, "add_rms_norm", last_bit_follows_the_batch)
    report = check_engine(small, tmp_path, enforce_eager=True)
    statuses = [check.status for check in report.checks]
    assert statuses == ["passed"] * 2 + ["failed"] * 4 + ["skipped"] * 4
    assert "differs at token" in report.checks[2].detail


def test_with_flashinfer_the_engine_is_held_only_near(small, monkeypatch, tmp_path_factory):
    def run():
        folder = tmp_path_factory.mktemp("near")
        return failures(check_engine(small, folder, enforce_eager=True, attention="flashinfer"))

    damage(monkeypatch, "add_rms_norm", last_bit_follows_the_batch)
    assert not run()
    damage(monkeypatch, "logits", lambda result, *_: result * (1 + (len(result) > 1)))
    assert len(run()) == 4


@pytest.mark.parametrize("family", ["idefics3", "llama"])
def test_other_families_pass(checkpoint, family, tmp_path):
    report = check_engine(load_model_config(str(checkpoint(family))), tmp_path, enforce_eager=True)
    images = "skipped" if family == "llama" else "passed"
    assert [check.status for check in report.checks[:6]] == ["passed", images, *["passed"] * 4]


def test_a_crash_in_a_timing_fails_only_if_it_is_ours():
    report = Report()
    report.time("matmul", 1, "cuBLAS", lambda: 1 / 0)
    assert report.result == "passed"
    report.time("matmul", 1, OURS, lambda: 1 / 0)
    assert report.result == "failed"
    assert "ZeroDivisionError" in report.timing_table()


@pytest.mark.parametrize(("free_gib", "layers"), [(79, 28), (15, 2)])
def test_a_gpu_gets_the_7b_shapes_if_they_fit(monkeypatch, tmp_path, free_gib, layers):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free_gib * 2**30, 0))
    write_model(tmp_path / "m", SimpleNamespace(device=torch.device("cuda"), dtype=torch.bfloat16))
    config = load_model_config(str(tmp_path / "m")).decoder
    assert config.num_layers == layers
    if layers == 28:
        assert matrix_shapes(config)["qkv"] == (4608, 3584)
