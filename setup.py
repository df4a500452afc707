"""Builds the CPU kernels, once for each instruction set. The rest is in pyproject.toml."""

import platform
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

SOURCES = Path("mmserve/kernels/csrc")
INSTRUCTION_SETS = {"portable": []}
if platform.machine() == "x86_64":
    AVX2 = ["-mavx2", "-mfma", "-mf16c"]
    AVX512 = AVX2 + [f"-mavx512{part}" for part in ("f", "bw", "dq", "vl")]
    INSTRUCTION_SETS["avx2"] = AVX2
    INSTRUCTION_SETS["avx2_vnni"] = [*AVX2, "-mavxvnni"]
    INSTRUCTION_SETS["avx512_novnni"] = AVX512
    INSTRUCTION_SETS["avx512"] = [*AVX512, "-mavx512vnni"]
elif platform.machine() == "aarch64":
    INSTRUCTION_SETS["neon"] = ["-march=armv8.2-a+dotprod"]
# Contraction would let the compiler fuse an expression in one place and not in another.
FLAGS = ["-std=c++17", "-O2", "-g0", "-ffp-contract=off", "-fno-math-errno", "-Wno-psabi"]
# The same scratch memory is read as floats and as integers.
FLAGS += ["-fno-strict-aliasing"]
# On ARM, GCC would hoist so many loads that a tile's sums no longer fit in the registers.
FLAGS += ["-fno-schedule-insns"]

NO_COMPILER = """
mmserve builds its CPU kernels with a C++17 compiler and Python's headers, and found none working.
Install them (Debian, Ubuntu: apt install g++ python3-dev; Fedora: dnf install gcc-c++
python3-devel; macOS: xcode-select --install), or name a compiler in CXX, and try again.
"""


class BuildKernels(build_ext):
    def build_extensions(self) -> None:
        if not self.builds("#include <Python.h>\n#include <optional>", ["-std=c++17"]):
            raise SystemExit(NO_COMPILER)
        if self.builds("#include <omp.h>", ["-fopenmp"]):
            for extension in self.extensions:
                extension.extra_compile_args.append("-fopenmp")
                extension.extra_link_args.append("-fopenmp")
        else:
            self.warn("this compiler has no OpenMP: the CPU kernels will use one thread")
        self.parallel = self.parallel or len(self.extensions)
        super().build_extensions()

    def builds(self, code: str, flags: list[str]) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.cpp")
            source.write_text(f"{code}\nint main() {{}}\n")
            try:
                objects = self.compiler.compile([str(source)], folder, extra_postargs=flags)
                self.compiler.link_executable(
                    objects, "probe", folder, extra_postargs=flags, target_lang="c++"
                )
            except (CompileError, LinkError, OSError):
                return False
        return True


setup(
    cmdclass={"build_ext": BuildKernels},
    ext_modules=[
        Extension(
            f"mmserve.kernels._{name}",
            [str(SOURCES / f"{name}.cpp")],
            depends=[str(header) for header in sorted(SOURCES.glob("*.h"))],
            extra_compile_args=FLAGS + flags,
            language="c++",
            optional=name == "avx2_vnni",  # it needs GCC 11 or Clang 12
        )
        for name, flags in INSTRUCTION_SETS.items()
    ],
)
