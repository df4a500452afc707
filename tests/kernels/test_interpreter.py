"""The rest of this folder again, on Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="already interpreting")
def test_the_suite_passes_on_the_interpreter():
    pytest.importorskip("triton")
    # The interpreter's tl.dot is OpenBLAS's, and under its newer cores a row's bits follow the
    # row's place in the tile.
    environment = os.environ | {"TRITON_INTERPRET": "1", "OPENBLAS_CORETYPE": "Nehalem"}
    # -P keeps the working directory, and so datasets/, off the path.
    command = [sys.executable, "-P", "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
    result = subprocess.run(
        [*command, "-k", "interpreted", str(Path(__file__).parent)],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert " passed" in result.stdout.splitlines()[-1]
