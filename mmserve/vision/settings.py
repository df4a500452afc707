"""Reads the settings that most towers have, from a checkpoint's configs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmserve.config import ConfigError
from mmserve.loading.folder import read_json
from mmserve.vision.layers import ACTIVATIONS

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


def activation(name: str, gated: bool = False) -> str:
    """Returns transformers' name, if the kernels have that activation for this kind of MLP."""
    supported = ["silu"] if gated else list(ACTIVATIONS)
    if name not in supported:
        known = ", ".join(supported)
        raise ConfigError(f"the vision activation {name!r} is not supported; these are: {known}")
    return name


def rope_theta(vision_config: Any) -> float:
    """Older releases of transformers have no such setting for a tower, and use 10,000."""
    parameters = getattr(vision_config, "rope_parameters", None) or {}
    return float(parameters.get("rope_theta", 1e4))


def pixel_statistics(
    folder: Path, default_mean: Sequence[float], default_std: Sequence[float]
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The image processor's rescaling and normalising, as one mean and deviation of raw bytes.

    The tower applies them on its device, so that a pixel travels there as one byte.
    """
    nested = read_json(folder, "processor_config.json").get("image_processor")
    settings = nested or read_json(folder, "preprocessor_config.json")
    mean, std = settings.get("image_mean", default_mean), settings.get("image_std", default_std)
    if not settings.get("do_normalize", True):
        mean, std = (0.0,) * 3, (1.0,) * 3
    scale = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    return tuple(value / scale for value in mean), tuple(value / scale for value in std)
