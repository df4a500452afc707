"""The order of the work: correctness first, then timings for as long as the time limit allows."""

import importlib.metadata
import json
import os
import platform
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from mmserve.check.attention_kernels import check_attention_kernels
from mmserve.check.engine_speed import time_engine, time_transformers
from mmserve.check.kernel_speed import time_flashinfer, time_kernels
from mmserve.check.random_model import write_head, write_model
from mmserve.check.report import Report, release_memory
from mmserve.check.row_kernels import check_row_kernels
from mmserve.check.same_answer import check_same_answer
from mmserve.check.stopwatch import memory_bandwidth
from mmserve.check.workload import Subject
from mmserve.config import ConfigError, EngineOptions, ModelConfig
from mmserve.kernels.interface import Kernels
from mmserve.model.checkpoint import load_model_config
from mmserve.runner.loading import kernels_for, load_model

TIME_LIMIT = 420  # seconds; what is under way may run over, and the whole must end in 8 minutes
_PACKAGES = ("mmserve", "torch", "triton", "transformers", "flashinfer-python")


def run_check(options: EngineOptions, json_file: Path | None) -> Report:
    """An empty `options.model` stands for random weights."""
    if json_file and (json_file.is_dir() or not _is_writable(json_file)):
        raise ConfigError(f"cannot write {json_file}")
    report = Report(TIME_LIMIT)
    kernels = kernels_for(options)
    with tempfile.TemporaryDirectory(prefix="mmserve-check-") as temporary:
        folder, title = Path(temporary), options.model
        if not options.model:
            title = write_model(folder / "model", kernels)
            options = replace(options, model=str(folder / "model"), load_format="dummy")
        config = load_model_config(options.model, with_weights=options.load_format != "dummy")
        bandwidth = memory_bandwidth(kernels.device)
        report.describe(
            model=title, **_machine(kernels), memory_gb_per_second=round(bandwidth / 1e9)
        )
        print()
        check_row_kernels(report, kernels, config)
        check_attention_kernels(report, kernels, config, options.attention == "auto")

        write_head(folder / "head", config.decoder)
        _check_and_time_engine(
            report, config, replace(options, draft=str(folder / "head")), bandwidth
        )
        release_memory()
        ours = kernels_for(replace(options, attention="auto"))
        time_kernels(report, ours, config.decoder)
        time_transformers(report, ours, config)
        release_memory()
        time_flashinfer(report, ours, config.decoder)

    print(f"\n{report.timing_table()}\n\n{report.result} in {report.elapsed:.0f} s")
    if json_file:
        json_file.write_text(json.dumps(report.as_json(), indent=2) + "\n")
    return report


def _check_and_time_engine(
    report: Report, config: ModelConfig, options: EngineOptions, bandwidth: float
) -> None:
    """The model lives only for this call, so that what follows has the device to itself."""
    release_memory()
    try:
        subject = Subject(load_model(config, options), options)
    except torch.OutOfMemoryError as error:
        raise ConfigError("the model does not fit on this device: name a smaller one") from error
    check_same_answer(report, subject)
    time_engine(report, subject, bandwidth)


def _is_writable(file: Path) -> bool:
    if file.exists():
        return os.access(file, os.W_OK)
    return file.parent.is_dir() and os.access(file.parent, os.W_OK)


def _machine(kernels: Kernels) -> dict[str, Any]:
    facts: dict[str, Any] = {"processor": _processor(), "threads": torch.get_num_threads()}
    if kernels.device.type == "cuda":
        card = torch.cuda.get_device_properties(kernels.device)
        size = f"{card.total_memory / 2**30:.0f} GiB"
        facts["gpu"] = f"{card.name}, sm_{card.major}{card.minor}, {size}"
        facts["cuda"] = torch.version.cuda
    facts |= {"device": kernels.device.type, "kernels": kernels.name}
    facts["dtype"] = str(kernels.cache_dtype).removeprefix("torch.")
    facts["products"] = str(kernels.product_dtype).removeprefix("torch.")
    facts["python"] = sys.version.split()[0]
    for package in _PACKAGES:
        found = next(iter(importlib.metadata.distributions(name=package)), None)
        facts[package] = found.version if found else "not installed"
    return facts


def _processor() -> str:
    file = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", file.read_text()) if file.exists() else None
    return found[1] if found else platform.processor() or platform.machine()
