"""Finding a checkpoint's folder, on disk or on the hub, and reading its small files."""

import json
import logging
from pathlib import Path
from typing import Any

from mmserve.config import ConfigError

logger = logging.getLogger("mmserve")

_SINGLE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SMALL_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "merges.txt",
    _INDEX,
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)


def is_local_path(name: str) -> bool:
    """Whether the user means a path, so that the hub is not to be asked for it."""
    return name.startswith(("/", ".", "~")) or Path(name).exists()


def find_folder(model: str, revision: str | None = None, download_dir: str | None = None) -> Path:
    """The folder of `model`, with every file but the weights."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        if is_local_path(model):
            raise ConfigError(f"the model {model} is not a folder")
        folder = download(model, list(_SMALL_FILES), revision, download_dir)
    if not (folder / "config.json").exists():
        raise ConfigError(f"the model {model} has no config.json")
    return folder.resolve()


def fetch_weights(model: str, folder: Path, download_dir: str | None = None) -> None:
    """Add a hub model's weights to its folder, from the commit that the folder holds."""
    if Path(model).expanduser().is_dir():
        return
    files = _weight_names(folder)
    if not all((folder / file).exists() for file in files):
        # The index may be stale, with its shards gone from the repository.
        download(model, sorted({*files, _SINGLE_FILE}), folder.name, download_dir)


def has_weights(folder: Path) -> bool:
    return all((folder / file).exists() for file in _weight_names(folder))


def weight_files(folder: Path) -> list[Path]:
    """Where two of these hold a tensor of one name, the later file counts."""
    if not (folder / _INDEX).exists():
        files = sorted(folder.glob("*.safetensors"), key=lambda f: (f.name == _SINGLE_FILE, f))
        if not files:
            raise ConfigError(f"{folder} has no .safetensors file (load format dummy needs none)")
        return files
    files = [folder / name for name in _weight_names(folder)]
    if missing := [file.name for file in files if not file.exists()]:
        raise ConfigError(f"{folder} lacks {', '.join(missing)}, which its {_INDEX} names")
    if len(files) == 1 and set(folder.glob("model-*-of-*.safetensors")) - set(files):
        logger.warning("%s is loaded, and not the shards beside it", files[0])
    return files


def _weight_names(folder: Path) -> list[str]:
    """A single file outranks an index, as in transformers, which leaves old indexes behind."""
    has_single_file = (folder / _SINGLE_FILE).exists()
    try:
        shards = _read_index(folder) if (folder / _INDEX).exists() else [_SINGLE_FILE]
    except ConfigError:
        if has_single_file:
            return [_SINGLE_FILE]
        raise
    return [_SINGLE_FILE] if has_single_file and _SINGLE_FILE not in shards else shards


def _read_index(folder: Path) -> list[str]:
    weight_map = read_json(folder, _INDEX).get("weight_map")
    if not (weight_map and isinstance(weight_map, dict)):
        raise ConfigError(f"{folder / _INDEX} has no weight_map of tensors to files")
    return sorted(set(map(str, weight_map.values())))


def download(
    model: str, files: list[str], revision: str | None = None, download_dir: str | None = None
) -> Path:
    from huggingface_hub import snapshot_download

    try:
        # Falls back on the cache when the hub is out of reach.
        return Path(
            snapshot_download(
                model, allow_patterns=files, revision=revision, cache_dir=download_dir
            )
        )
    except Exception as error:  # the hub's errors share no base class
        raise ConfigError(
            f"the model {model} is not a folder, and cannot be fetched from the hub: "
            + _hub_reason(error)
        ) from error


def _hub_reason(error: Exception) -> str:
    from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError

    # The library words some refusals as a lost connection, with the hub's answer as the cause.
    answer = next((e for e in (error, error.__cause__) if isinstance(e, HfHubHTTPError)), None)
    reason = " ".join(str(answer or error).split())
    status = getattr(getattr(answer, "response", None), "status_code", None)
    if status in (401, 403) or isinstance(answer, RepositoryNotFoundError):
        reason += (
            " (For a gated or private model, get access on its page, and set HF_TOKEN to a token "
            "that may read it.)"
        )
    return reason


def read_json(folder: Path, name: str) -> dict[str, Any]:
    """An absent file reads as empty."""
    file = folder / name
    if not file.exists():
        return {}
    try:
        value = json.loads(file.read_bytes(), parse_float=_parse_float)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {file}: {error}") from error
    if not isinstance(value, dict):
        raise ConfigError(f"{file} must hold a JSON object")
    return value


def _parse_float(text: str) -> int | float:
    """JSON has one type of number, and some tools write a count of 20 as 20.0."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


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
