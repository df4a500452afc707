"""The engine's threads spin only briefly, or one busy core would slow it many times over."""

import re
import sys
from contextlib import closing

import pytest

from mmserve.engine.client import EngineClient
from mmserve.engine.openmp import SPIN_COUNT, openmp_environment
from support.server import wait_for

SETTINGS = {"GOMP_SPINCOUNT": "7", "OMP_WAIT_POLICY": "active"}


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in SETTINGS:
        monkeypatch.delenv(name, raising=False)


@pytest.mark.skipif(sys.platform != "linux", reason="only there does torch use GCC's OpenMP")
def test_the_engines_runtime_reads_the_short_spin(monkeypatch, capfd):
    monkeypatch.setenv("OMP_DISPLAY_ENV", "verbose")
    printed = []

    def reported_count():
        printed.append(capfd.readouterr().err)
        return re.search(r"GOMP_SPINCOUNT = '(\d+)'", "".join(printed))

    with closing(EngineClient()):
        assert int(wait_for(reported_count, "OpenMP to print its settings")[1]) == SPIN_COUNT


@pytest.mark.parametrize("name", SETTINGS)
def test_an_operators_setting_stands(monkeypatch, name):
    monkeypatch.setenv(name, SETTINGS[name])
    assert openmp_environment() == {}
