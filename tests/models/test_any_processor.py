"""A request gets the same bits on any x86 processor, so replicas may run on mixed machines."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
from numpy._core._multiarray_umath import __cpu_dispatch__

from mmserve.kernels.native import instruction_sets
from support.checkpoints import FAMILIES, make_checkpoint
from support.pins import PRECISIONS, answer_bits, media_bits, write_model

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")

# Each library then runs the code that it has for the oldest processors.
OLDEST_PROCESSOR = {
    "ATEN_CPU_CAPABILITY": "default",
    "NPY_DISABLE_CPU_FEATURES": " ".join(__cpu_dispatch__),
    "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX512F,-AVX2,-FMA,-FMA4,-AVX",
    "JSIMD_FORCENONE": "1",  # libjpeg-turbo's
}
CHILD = """
import json, os, sys, torch
from pathlib import Path
from mmserve.kernels.native import instruction_sets
from support import harness
from support.pins import answer_bits, media_bits
assert torch.backends.cpu.get_cpu_capability() == "DEFAULT"
cases, bits = json.load(sys.stdin), {}
for build in instruction_sets():
    os.environ["MMSERVE_CPU_KERNELS"] = build
    harness._model.cache_clear()  # A loaded model keeps its build.
    bits[build] = [answer_bits(Path(folder), *options) for folder, *options in cases]
print(json.dumps(bits | {"media": media_bits(cases[0][0])}))
"""


@pytest.fixture(scope="module")
def cases(checkpoint, tmp_path_factory):
    """The arguments of each run, and its bits on this processor."""
    root = tmp_path_factory.mktemp("processors")
    cases = [(checkpoint(family), "auto", "none") for family in FAMILIES]
    drafted = write_model("qwen3_vl", root / "drafted")
    cases += [(drafted, precision, "eagle3") for precision in PRECISIONS]

    # torch's vector code rounds some of these frequencies otherwise than its scalar code.
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    for name, scaling in {"plain": {"rope_type": "default"}, "yarn": yarn}.items():
        rope = {"rope_theta": 1e6, **scaling}
        folder = make_checkpoint("qwen3", root / name, head_dim=128, rope_parameters=rope)
        cases.append((folder, "float32", "none"))

    # torchvision resizes with this filter in integers on some processors, and in floats on others.
    bilinear = make_checkpoint("qwen2_vl", root / "bilinear", published_layout=True)
    file = bilinear / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"resample": 2}))
    cases.append((bilinear, "auto", "none"))
    return cases, [answer_bits(*case) for case in cases]


@pytest.fixture(scope="module")
def oldest_bits(cases):
    """By build. The builds share a process, whose imports take longer than a build's answers."""
    child = subprocess.run(
        [sys.executable, "-c", CHILD],
        input=json.dumps(cases[0], default=str),
        cwd=Path(__file__).parents[1],
        env=os.environ | OLDEST_PROCESSOR,
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout)


@pytest.mark.parametrize("build", instruction_sets())
def test_each_build_gives_the_same_bits_as_on_the_oldest_processor(cases, oldest_bits, build):
    arguments, expected = cases
    results = zip(arguments, oldest_bits[build], expected, strict=True)
    assert [case for case, actual, wanted in results if actual != wanted] == []


def test_videos_and_pdfs_give_the_same_pixels_as_on_the_oldest_processor(cases, oldest_bits):
    assert media_bits(cases[0][0][0]) == oldest_bits["media"]
