from dataclasses import replace
from types import SimpleNamespace

import pytest

from mmserve.check.scale import SCALES
from mmserve.kernels.cpu import CpuKernels


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    smaller = {"context": 128, "uncached_bytes": 2**20, "timing_seconds": 0.001}
    smaller |= {"compared_tokens": 10}
    monkeypatch.setitem(SCALES, "cpu", replace(SCALES["cpu"], **smaller))
    # A full collection walks all that the tests have imported.
    monkeypatch.setattr("mmserve.check.report.gc", SimpleNamespace(collect=lambda: None))


@pytest.fixture
def damage(monkeypatch):
    """damage(operation, fault), where `fault` takes the right result and the arguments."""

    def plant(operation, fault):
        sound = getattr(CpuKernels, operation)
        monkeypatch.setattr(
            CpuKernels, operation, lambda self, *a, **named: fault(sound(self, *a, **named), *a)
        )

    return plant
