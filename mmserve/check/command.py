"""`mmserve check`: its sections, and the command that runs them."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mmserve.check import sections
from mmserve.check.context import Context
from mmserve.check.machine import machine_facts
from mmserve.check.report import Report, release_memory
from mmserve.check.results_file import ResultsFile
from mmserve.config import ConfigError, EngineOptions
from mmserve.engine.threads import limit_threads
from mmserve.runner.loading import kernels_for


@dataclass(frozen=True)
class Section:
    run: Callable[[Report, Context], None]
    seconds: float  # No check starts after this time, but a running one may overrun.


# Sections run in this order. Each limit leaves time to start and finish within ten minutes.
SECTIONS = {
    "kernels": Section(sections.check_kernels, 480),
    "engine": Section(sections.check_engine, 480),
    "memory": Section(sections.check_memory_plan, 480),
    "transformers": Section(sections.check_against_transformers, 480),
    "speed": Section(sections.measure_speed, 420),
}


def run_check(options: EngineOptions, json_file: Path | None, chosen: str | None = None) -> Report:
    """An empty `options.model` means random weights. `chosen` is the value of --sections."""
    names = _section_names(chosen)
    report = Report(ResultsFile(json_file) if json_file else None, names)
    limit_threads()
    kernels = kernels_for(options)
    with tempfile.TemporaryDirectory(prefix="mmserve-check-") as folder:
        context = Context(options, kernels, Path(folder))
        main, *others = context.models
        report.describe(model=main.title)
        if others:
            report.describe(other_models="; ".join(case.title for case in others))
        report.describe(**machine_facts(kernels, options.quantization))
        report.describe(memory_gb_per_second=round(context.bandwidth / 1e9))
        for name in names:
            report.start_section(name, SECTIONS[name].seconds)
            with report.guard(f"the rest of the {name} section"):
                release_memory()
                SECTIONS[name].run(report, context)
    report.finish()
    return report


def _section_names(chosen: str | None) -> list[str]:
    names = list(SECTIONS) if chosen is None else [name.strip() for name in chosen.split(",")]
    for name in names:
        if name not in SECTIONS:
            raise ConfigError(f"there is no section {name!r}: choose from {', '.join(SECTIONS)}")
    return [name for name in SECTIONS if name in names]
