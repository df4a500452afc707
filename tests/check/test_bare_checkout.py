"""`python -m api check` in a copy of the sources, with no install, network or web packages."""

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

BARE_MACHINE = """
import importlib.util, os, runpy, sys
from dataclasses import replace
from types import SimpleNamespace

sys.meta_path[:] = [finder for finder in sys.meta_path if "__editable__" not in repr(finder)]
sys.path[:] = [entry for entry in sys.path if "__editable__" not in entry]
for name in ("fastapi", "pydantic", "xgrammar", "qwen_vl_utils", "uvicorn", "aiohttp"):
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
{changes}
runpy.run_module("api", run_name="__main__")
found = importlib.util.find_spec("datasets")
assert not found or os.getcwd() not in str(found), "transformers would find our datasets/"
"""

# The interpreter takes minutes over a whole section, so this runs one line only.
ONE_LINE = """
SCALES["cpu"] = replace(SCALES["cpu"], rows=3)
check = report.Report.check
report.Report.check = lambda self, name, *a: name == "rms_norm" and check(self, name, *a)
"""


def copy_checkout(folder, *without):
    ignored = shutil.ignore_patterns("__pycache__", "api", *without)
    for name in ("mmserve", "api", "datasets"):
        shutil.copytree(ROOT / name, folder / name, ignore=ignored)
    return folder


def run_check(checkout, *flags, changes="", **variables):
    env = os.environ | {"PYTHONPATH": "", "CUDA_VISIBLE_DEVICES": ""} | variables
    script = BARE_MACHINE.format(changes=changes)
    arguments = [sys.executable, "-c", script, "check", "--json", "out.json", *flags]
    result = subprocess.run(arguments, cwd=checkout, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "used the network" not in result.stdout
    return result.stdout, json.loads((checkout / "out.json").read_text())


def test_the_triton_kernels_need_no_build(tmp_path):
    pytest.importorskip("triton")
    _, written = run_check(
        copy_checkout(tmp_path, "*.so"),
        *("--kernels", "triton", "--sections", "kernels"),
        changes=ONE_LINE,
        TRITON_INTERPRET="1",
    )
    assert written["setup"]["kernels"] == "triton"
    assert [check["status"] for check in written["checks"]] == ["passed"] * 2


def test_every_section_passes_on_the_cpu_kernels(tmp_path, capsys):
    printed, written = run_check(copy_checkout(tmp_path), "--device", "cpu")
    assert (written["format_version"], written["result"]) == (1, "passed")
    assert (written["setup"]["device"], written["setup"]["kernels"]) == ("cpu", "cpu")
    assert {check["status"] for check in written["checks"]} == {"passed"}
    assert all(row["name"] in printed for row in written["checks"] + written["timings"])
    assert all(timing["seconds"] for timing in written["timings"]), written["timings"]
    others = ("mmserve", "torch", "SDPA", "transformers", "bandwidth floor")
    assert {(t["implementation"], t["requests"]) for t in written["timings"]} == {
        (implementation, requests) for implementation in others for requests in (1, 32, 256)
    }
    names = [check["name"] for check in written["checks"]]
    assert len(set(names)) == len(names)
    assert {row["section"] for row in written["checks"] + written["timings"]} == {*command.SECTIONS}
    assert written["sections"] == list(command.SECTIONS)
    assert {check["name"] for check in FORMAT_1["checks"]} <= set(names)
    assert FORMAT_1["setup"].keys() <= written["setup"].keys()
    assert {
        "matmul down, 256 x 512, int8",
        "rotate_and_store [Qwen3-VL]",
        "engine: a head's trees, overlap [Qwen3-VL]",
        "engine: a head's trees, overlap [Qwen3-VL int8]",
        *(
            f"logprobs against transformers [{family}{quantization}]"
            for family in ("Qwen2-VL", "Qwen2.5-VL", "Qwen3-VL")
            for quantization in ("", " int8")
        ),
    } <= set(names)
    assert {
        "matmul down, 288 rows",
        "matmul down, int8, 288 rows",
        "prefill attention, 300 tokens",
        "tower attention, 2 x 80, 256 patches",
        "tower attention, 2 x 72, 256 patches in windows of 64",
    } <= {timing["name"] for timing in written["timings"]}
    main(["check", "--show", str(tmp_path / "out.json")])
    assert capsys.readouterr().out == printed
