"""Finding a checkpoint's folder, on disk or on the hub, and reading its small files."""

import json
from pathlib import Path
from typing import Any

from mmserve.config import ConfigError

_SMALL_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "model.safetensors.index.json",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)


def find_folder(model: str) -> Path:
    """The folder of `model`, with every file but the weights."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        if model.startswith(("/", ".", "~")) or folder.exists():
            raise ConfigError(f"the model {model} is not a folder")
        folder = download(model, list(_SMALL_FILES))
    if not (folder / "config.json").exists():
        raise ConfigError(f"the model {model} has no config.json")
    return folder.resolve()


def fetch_weights(model: str, folder: Path) -> None:
    """Add a hub model's weights to its folder, from the commit that the folder holds."""
    if Path(model).expanduser().is_dir():
        return
    index = read_json(folder, "model.safetensors.index.json")
    files = sorted(set(index["weight_map"].values())) if index else ["model.safetensors"]
    if not all((folder / file).exists() for file in files):
        download(model, files, revision=folder.name)


def download(model: str, files: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        # Falls back on the cache when the hub is out of reach.
        return Path(snapshot_download(model, allow_patterns=files, revision=revision))
    except Exception as error:  # the hub's errors share no base class
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"the model {model} is not a folder, and cannot be fetched from the hub: {reason}"
        ) from error


def read_json(folder: Path, name: str) -> dict[str, Any]:
    """An absent file reads as empty."""
    file = folder / name
    if not file.exists():
        return {}
    try:
        value = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {file}: {error}") from error
    if not isinstance(value, dict):
        raise ConfigError(f"{file} must hold a JSON object")
    return value


def read_chat_template(folder: Path) -> str | None:
    """From the newest of the three places where transformers has kept it."""
    if (file := folder / "chat_template.jinja").exists():
        return file.read_text(encoding="utf-8")
    for name in ("chat_template.json", "tokenizer_config.json"):
        template = read_json(folder, name).get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        if template:
            return str(template)
    return None
