"""The ARM builds, under emulation, give the bits of the AVX2 build that the other tests prove.

Needs Debian's g++-aarch64-linux-gnu and qemu-user.
"""

import shutil
import subprocess
from pathlib import Path

import pytest

from mmserve.kernels.cpu import instruction_sets

CROSS_COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
HERE = Path(__file__).parent
FLAGS = ["-std=c++17", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"]
FLAGS += ["-fno-schedule-insns"]  # all as in setup.py

pytestmark = pytest.mark.skipif(
    not (shutil.which(CROSS_COMPILER) and shutil.which(EMULATOR) and "avx2" in instruction_sets()),
    reason=f"needs AVX2, {CROSS_COMPILER} and {EMULATOR}",
)


def hashes(program, compiler, flags, emulator=()):
    sources = [f"-I{HERE.parents[1] / 'mmserve/kernels/csrc'}", HERE / "every_kernel.cpp"]
    subprocess.run([compiler, *FLAGS, *flags, *sources, "-o", program], check=True)
    return subprocess.check_output([*emulator, program], text=True).splitlines()


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    lines = hashes(tmp_path_factory.mktemp("avx2") / "run", "g++", ["-mavx2", "-mfma", "-mf16c"])
    assert len({line.split()[-1] for line in lines}) == len(lines) > 50
    return lines


@pytest.mark.parametrize(
    ("architecture", "processor"),
    [("armv8-a", "cortex-a72"), ("armv8.2-a+dotprod", "neoverse-n1")],
    ids=["portable", "neon"],
)
def test_arm_gives_the_bits_of_avx2(expected, tmp_path, architecture, processor):
    flags = [f"-march={architecture}", "-static", "-Wno-psabi"]
    emulator = [EMULATOR, "-cpu", processor]
    assert hashes(tmp_path / "run", CROSS_COMPILER, flags, emulator) == expected
