"""Reads the file that `--replica-config` names."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmserve.config import ConfigError

VERSION = 1

# All but the first two are options of a Ray Serve deployment, whose values Ray checks.
_KINDS: dict[str, tuple[str, tuple[type, ...]]] = {
    "version": ("an integer", (int,)),
    "address": ("a string", (str,)),
    "health_check_period_s": ("a number", (int, float)),
    "health_check_timeout_s": ("a number", (int, float)),
    "max_replicas_per_node": ("an integer", (int,)),
    "ray_actor_options": ("a table", (dict,)),
}


@dataclass(frozen=True)
class ReplicaConfig:
    address: str | None = None  # of a running Ray cluster; None starts a private one
    deployment: dict[str, Any] = field(default_factory=dict)


def read_config(path: Path | None) -> ReplicaConfig:
    if path is None:
        return ReplicaConfig()
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path} as TOML: {error}") from None
    if values.get("version") != VERSION:
        raise ConfigError(f"{path} must say version = {VERSION}, the only one that can be read")
    for name, value in values.items():
        if name not in _KINDS:
            raise ConfigError(f"{path}: {name!r} is not one of {', '.join(_KINDS)}")
        noun, kinds = _KINDS[name]
        if type(value) not in kinds:
            raise ConfigError(f"{path}: {name} must be {noun}, not {value!r}")
    del values["version"]
    # Ray takes "" and "local" to mean a new cluster, which would then not be a private one.
    if (address := values.pop("address", None)) in ("", "local"):
        raise ConfigError(f"{path}: leave address out to start Ray on this machine")
    return ReplicaConfig(address, values)
