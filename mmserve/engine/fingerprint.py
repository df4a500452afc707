"""The parts of `system_fingerprint`: digests of all that decides an answer, apart from the request.

No path, name or time goes in, so copies of the same files give the same digests on any machine.
"""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from mmserve.config import ConfigError, EngineOptions, ModelConfig
from mmserve.loading.folder import read_json, weight_files
from mmserve.request import EngineInfo

# These go in as they are written. Others, such as `device`, go in by what they resolve to.
OPTIONS = (
    "attention",
    "quantization",
    "mm_processor_kwargs",
    "allowed_special_tokens",
    "default_chat_template_kwargs",
)

# Tokenisers, processors, decoders, resizers, grammars and the runtime.
_LIBRARIES = (
    "av",
    "jinja2",
    "num2words",
    "numpy",
    "pillow",
    "pillow-heif",
    "pypdfium2",
    "qwen-vl-utils",
    "tokenizers",
    "torch",
    "torchvision",
    "transformers",
    "xgrammar",
)
_INPUT_FILES = ("*token*.json", "tokenizer.model", "vocab.json", "merges.txt", "*processor*.json")
_BLOCK_BYTES = 2**20


class _Place(NamedTuple):
    file: Path
    start: int
    size: int
    kind: str  # the tensor's type and shape


def digest(*parts: object) -> bytes:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).digest()


def setup_digest(options: EngineOptions, config: ModelConfig, info: EngineInfo) -> bytes:
    """Of what stays the same until the engine stops."""
    from mmserve.inputs.template import find_template

    libraries = [*_LIBRARIES]
    if info.kernels != "cpu":
        libraries.append("triton")
    if options.attention == "flashinfer":
        libraries.append("flashinfer-python")
    input_files = {file for pattern in _INPUT_FILES for file in config.path.glob(pattern)}
    return digest(
        _source_digest(),
        {name: _version(name) for name in libraries},
        [info.device, info.device_name, info.kernels, info.dtype, info.products],
        # On a CPU, dtype also chooses how weights are held, which `info` does not tell.
        options.dtype if info.kernels == "cpu" else None,
        {name: getattr(options, name) or None for name in OPTIONS},
        {file.name: _file_digest(file) for file in input_files if file.is_file()},
        find_template(config, options.chat_template),
        sorted(config.eos_token_ids),
        config.default_sampling,
    )


def weights_digest(folder: Path, is_dummy: bool = False) -> bytes:
    """Of what a reload replaces. It does not depend on how the tensors are split into files."""
    files = [] if is_dummy else weight_files(folder)
    try:
        places = {name: place for file in files for name, place in _read_header(file).items()}
        with ThreadPoolExecutor() as pool:  # Reading and hashing both release the GIL.
            tensors = dict(zip(places, pool.map(_tensor_digest, places.values()), strict=True))
    except OSError as error:
        raise ConfigError(f"the weights in {folder} cannot be read: {error}") from None
    return digest(read_json(folder, "config.json"), tensors)


def _read_header(file: Path) -> dict[str, _Place]:
    """The safetensors package checks a header, but does not tell where a tensor lies."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(file, "np"), file.open("rb") as stream:
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            base = stream.tell()
    except SafetensorError as error:
        raise ConfigError(f"{file} cannot be read: {error}") from None
    header.pop("__metadata__", None)
    places = {}
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        places[name] = _Place(file, base + start, end - start, f"{entry['dtype']}{entry['shape']}")
    return places


def _tensor_digest(place: _Place) -> bytes:
    hasher = hashlib.sha256(place.kind.encode())
    with place.file.open("rb") as stream:
        stream.seek(place.start)
        for offset in range(0, place.size, _BLOCK_BYTES):
            hasher.update(stream.read(min(_BLOCK_BYTES, place.size - offset)))
    return hasher.digest()


@cache
def _source_digest() -> bytes:
    """Releases may share a version number. The compiled kernels would differ by compiler."""
    package = Path(__file__).resolve().parents[1]
    files = {file for file in package.rglob("*") if not file.is_relative_to(package / "datasets")}
    # In a checkout, the API's package lies beside the engine's, and not inside it.
    if (api := find_spec("mmserve.api")) and api.origin:
        files.update(Path(api.origin).resolve().parent.rglob("*"))
    return digest(sorted(_file_digest(f) for f in files if f.suffix in (".py", ".h", ".cpp")))


def _file_digest(file: Path) -> bytes:
    return hashlib.sha256(file.read_bytes()).digest()


@cache
def _version(library: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(library)
    return None
