"""Headless Chromium, for the tests of pages."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.server import DEADLINE_SECONDS

CHROMIUM = shutil.which("chromium")
needs_chromium = pytest.mark.skipif(CHROMIUM is None, reason="there is no chromium on PATH")
expect.set_options(timeout=DEADLINE_SECONDS * 1000 / 4)

PHONE = {"width": 390, "height": 800}


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)
