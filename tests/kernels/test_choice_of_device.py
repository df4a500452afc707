"""Old drivers and old cards."""

import logging

import pytest
import torch

from mmserve.config import ConfigError
from mmserve.kernels import driver, load_kernels


def pretend(monkeypatch, driver_version):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(driver, "_driver_version", lambda: driver_version)


def test_an_old_driver_is_named_beside_torchs_cuda(monkeypatch, caplog):
    pretend(monkeypatch, 12020)
    assert load_kernels().device.type == "cpu"
    ((_, level, message),) = caplog.record_tuples
    assert level == logging.WARNING
    assert all(words in message for words in ("GPU IS NOT USED", "CUDA 12.2", "CUDA 13.0"))
    with pytest.raises(ConfigError, match=r"CUDA 12\.2.*CUDA 13\.0"):
        load_kernels(device="cuda")


@pytest.mark.parametrize(("version", "device"), [(0, "auto"), (13010, "auto"), (12020, "cpu")])
def test_no_driver_a_new_one_or_a_chosen_cpu_needs_no_warning(monkeypatch, caplog, version, device):
    pretend(monkeypatch, version)
    assert load_kernels(device=device).device.type == "cpu"
    assert not caplog.records


def test_a_card_before_ampere_gets_float16(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("mmserve.kernels.triton.backend.TritonKernels", lambda _, dtype: dtype)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 0))
    assert load_kernels() == torch.bfloat16
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 5))
    assert load_kernels() == torch.float16
    with pytest.raises(ConfigError, match="sm_75: use float16"):
        load_kernels(dtype="bfloat16")
