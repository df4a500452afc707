"""Builds that this processor may not run give the bits of the AVX2 one, which other tests prove.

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
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
SOURCES = [f"-I{HERE.parents[1] / 'mmserve/kernels/csrc'}", HERE / "every_kernel.cpp"]

pytestmark = pytest.mark.skipif(
    not (shutil.which(CROSS_COMPILER) and shutil.which(EMULATOR) and "avx2" in instruction_sets()),
    reason=f"needs AVX2, {CROSS_COMPILER} and {EMULATOR}",
)


def hashes(program, compiler, flags, emulator=(), sources=SOURCES):
    subprocess.run([compiler, *FLAGS, *flags, *sources, "-o", program], check=True)
    return subprocess.check_output([*emulator, program], text=True).splitlines()


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    lines = hashes(tmp_path_factory.mktemp("avx2") / "run", "g++", AVX2)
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


@pytest.mark.skipif("avx512" not in instruction_sets(), reason="needs AVX-512 with VNNI")
def test_avx_vnni_gives_the_bits_of_avx2(expected, tmp_path):
    # The emulator lacks AVX-VNNI, but AVX-512 has the same instructions in another encoding.
    command = ["g++", *FLAGS, *AVX2, "-mavxvnni", *SOURCES, "-S", "-o", "-"]
    assembly = subprocess.check_output(command, text=True)
    assert "{vex} vpdpwssd" in assembly and "{vex} vpdpbusd" in assembly
    (source := tmp_path / "run.s").write_text(assembly.replace("{vex}", "{evex}"))
    assert hashes(tmp_path / "run", "g++", [], sources=[source]) == expected
