"""`python -m api check` in a copy of the sources, with no install, network or web packages."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mmserve.api.cli import main
from mmserve.check import command

ROOT = Path(__file__).parents[2]
FORMAT_1 = json.loads((Path(__file__).parent / "data" / "format_1.json").read_text())

# Both runs share a process, since importing torch takes longer than the first of them.
BARE_MACHINE = """
import contextlib, gc, importlib.util, io, os, runpy, shutil, sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

gc.set_threshold(50_000)  # as in conftest.py
sys.meta_path[:] = [finder for finder in sys.meta_path if "__editable__" not in repr(finder)]
sys.path[:] = [entry for entry in sys.path if "__editable__" not in entry]
absent = ("fastapi", "pydantic", "xgrammar", "qwen_vl_utils", "uvicorn", "aiohttp", "cachetools")
for name in absent:
    sys.modules[name] = None

def refuse_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print("used the network", flush=True)
        raise OSError("no network")

sys.addaudithook(refuse_network)

from mmserve.check import report, sections
from mmserve.check.scale import SCALES

assert sections.__file__.startswith(os.getcwd())
report.gc = SimpleNamespace(collect=lambda: None)
SCALES["cpu"] = replace(
    SCALES["cpu"], rows=33, keys=256, context=64, compared_tokens=10, prompt_tokens=2,
    answer_tokens=8, uncached_bytes=2**18, timing_seconds=0.001,
)
built = sys.argv[1:]

def run(*flags):
    sys.argv[1:] = ["check", *flags]
    runpy.run_module("api", run_name="__main__")

if importlib.util.find_spec("triton"):
    # The interpreter takes minutes over a whole section, so this runs one kernel's lines only.
    check = report.Report.check
    one = lambda self, name, *a: name == "rms_norm" and check(self, name, *a)
    with mock.patch.object(report.Report, "check", one), contextlib.redirect_stdout(io.StringIO()):
        run("--kernels", "triton", "--sections", "kernels", "--json", "triton.json")

for file in built:
    shutil.copy(file, "mmserve/kernels")
importlib.invalidate_caches()
sections._QUANTIZATIONS = ("int8",)  # halves the lines; test_check.py checks the full list
run("--device", "cpu", "--json", "cpu.json")
found = importlib.util.find_spec("datasets")
assert not found or os.getcwd() not in str(found), "transformers would find our datasets/"
"""


@pytest.fixture(scope="module")
def bare_run(tmp_path_factory):
    """The checkout's folder, and what the run on the CPU kernels printed."""
    folder = tmp_path_factory.mktemp("bare")
    ignored = shutil.ignore_patterns("__pycache__", "api", "*.so")
    for name in ("mmserve", "api", "datasets"):
        shutil.copytree(ROOT / name, folder / name, ignore=ignored)
    env = os.environ | {"PYTHONPATH": "", "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    arguments = [sys.executable, "-c", BARE_MACHINE, *ROOT.glob("mmserve/kernels/*.so")]
    result = subprocess.run(arguments, cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "used the network" not in result.stdout
    return folder, result.stdout


def test_the_triton_kernels_need_no_build(bare_run):
    if not importlib.util.find_spec("triton"):
        pytest.skip("needs triton")
    written = json.loads((bare_run[0] / "triton.json").read_text())
    assert written["setup"]["kernels"] == "triton"
    assert [check["status"] for check in written["checks"]] == ["passed"] * 3


def test_every_section_passes_on_the_cpu_kernels(bare_run, capsys):
    folder, printed = bare_run
    written = json.loads((folder / "cpu.json").read_text())
    assert (written["format_version"], written["result"]) == (1, "passed")
    assert (written["setup"]["device"], written["setup"]["kernels"]) == ("cpu", "cpu")
    for check in written["checks"]:
        needs_gpu = check["name"].startswith(("tuner", "memory"))
        assert check["status"] == ("skipped" if needs_gpu else "passed"), check
    assert all(row["name"] in printed for row in written["checks"] + written["timings"])
    assert all(timing["seconds"] for timing in written["timings"]), written["timings"]
    others = ("mmserve", "torch", "SDPA", "transformers", "bandwidth floor")
    assert {(t["implementation"], t["requests"]) for t in written["timings"]} == {
        *((implementation, requests) for implementation in others for requests in (1, 32, 256)),
        *(("a quarter as many experts", requests) for requests in (1, 32)),
        *(("the layer's matmul", requests) for requests in (1, 32, 256)),
        ("a dense MLP of equal work", 1),
        ("the layer's two matmuls", 1),
    }
    names = [check["name"] for check in written["checks"]]
    assert len(set(names)) == len(names)
    assert {row["section"] for row in written["checks"] + written["timings"]} == {*command.SECTIONS}
    assert written["sections"] == list(command.SECTIONS)
    assert {check["name"] for check in FORMAT_1["checks"]} <= set(names)
    assert FORMAT_1["setup"].keys() <= written["setup"].keys()
    assert {
        "matmul down, 256 x 512, int8",
        "matmul 256 x 512, int4 g128 f16 zp",
        "experts_sum, 256 x 64, fp8 g128 f32 [Qwen3.5-MoE]",
        "add_lora down, 256 x 512",
        "engine: a head's trees, overlap [Qwen3.5-MoE int4 LoRA]",
        "logprobs against transformers [Qwen3.5-MoE int4]",
        "rotate_and_store [Qwen3-VL]",
        "engine: a head's trees, overlap [Qwen3-VL int8]",
        "replay_delta_net [Qwen3.5-MoE]",
        "experts_sum, 256 x 64, int8 [Qwen3.5-MoE]",
        "engine: a head's trees, overlap [Qwen3.5-MoE int8]",
        *(
            f"logprobs against transformers [{family} int8]"
            for family in ("Qwen2-VL", "Qwen2.5-VL", "Qwen3-VL", "Qwen3.5-MoE")
        ),
    } <= set(names)
    assert {
        "matmul down, 288 rows",
        "matmul down, int8, 288 rows",
        "matmul 256 x 512, fp8 g128 f32, 300 rows",
        "add_lora qkv, 300 rows",
        "prefill attention, 300 tokens",
        "tower attention, 2 x 80, 256 patches",
        "tower attention, 2 x 72, 256 patches in windows of 64",
        "recurrence, decoding",
        "recurrence, 300 tokens",
        "experts, 4 of 16 in use",
    } <= {timing["name"] for timing in written["timings"]}
    timings = [(t["name"], t["requests"], t["implementation"]) for t in written["timings"]]
    assert len(set(timings)) == len(timings)
    main(["check", "--show", str(folder / "cpu.json")])
    assert capsys.readouterr().out == printed
