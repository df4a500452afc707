"""Finds the families in this package, so that adding one takes no edit elsewhere."""

import pkgutil
from functools import cache
from importlib import import_module

from mmserve import models
from mmserve.config import ConfigError, ModelConfig
from mmserve.models.family import Family, TextFamily, VisionFamily


@cache
def all_families() -> dict[str, Family]:
    """By `model_type`."""
    families: dict[str, Family] = {}
    for entry in pkgutil.iter_modules(models.__path__, f"{models.__name__}."):
        for value in vars(import_module(entry.name)).values():
            is_defined_here = isinstance(value, type) and value.__module__ == entry.name
            if is_defined_here and issubclass(value, Family) and hasattr(value, "model_type"):
                if value.model_type in families:
                    raise TypeError(f"{value.__name__} repeats the model_type {value.model_type}")
                families[value.model_type] = value()
    return families


def servable_families() -> dict[str, Family]:
    """Without the text models that exist only inside a VLM."""
    return {name: family for name, family in all_families().items() if family.title}


def find_text_family(model_type: str) -> TextFamily:
    family = all_families().get(model_type)
    if not isinstance(family, TextFamily):
        names = [name for name, f in servable_families().items() if isinstance(f, TextFamily)]
        raise ConfigError(f"the text model must be one of {', '.join(names)}, not {model_type}")
    return family


def vision_family(config: ModelConfig) -> VisionFamily:
    family = all_families()[config.family]
    assert isinstance(family, VisionFamily)
    return family
