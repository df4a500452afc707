from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from mmserve.check.random_model import write_model
from mmserve.check.scale import SCALES
from mmserve.kernels.cpu import CpuKernels
from mmserve.kernels.placeholders import Placeholder
from mmserve.models.model_config import load_model_config


def random_model(tmp_path_factory, family):
    folder = tmp_path_factory.mktemp("check") / "model"
    write_model(folder, CpuKernels(torch.float32), family)
    return load_model_config(str(folder))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return random_model(tmp_path_factory, "qwen2_vl")


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return random_model(tmp_path_factory, "qwen3_5_moe")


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

        def damaged(self, *arguments, **named):
            result = sound(self, *arguments, **named)
            # A fault is torch arithmetic, which the tape of the decoder's layers would refuse.
            return result if isinstance(result, Placeholder) else fault(result, *arguments)

        monkeypatch.setattr(CpuKernels, operation, damaged)

    return plant
