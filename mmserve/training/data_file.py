"""Reads the training data: a JSONL file with one chat request on each line."""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from mmserve.config import ConfigError
from mmserve.request import RequestError, SamplingParams

_DEFAULT_MAX_TOKENS = 512
_UNUSED_FIELDS = {"n", "logprobs", "top_logprobs", "response_format", "structured_outputs"}
_SAMPLING_FIELDS = {f.name for f in fields(SamplingParams)} - _UNUSED_FIELDS
_PROMPT_FIELDS = ("mm_processor_kwargs", "chat_template_kwargs")


@dataclass(frozen=True)
class Example:
    place: str  # file and line, for errors
    name: str  # of its content, so that a recorded answer outlives edits to other lines
    group: str  # its first picture, or else its text: a group is held out whole or not at all
    messages: list[dict[str, Any]]
    params: SamplingParams
    tools: object
    prompt_options: dict[str, Any]


def read_examples(file: Path) -> list[Example]:
    try:
        data = file.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{file}:{line} is not UTF-8: save the file as UTF-8") from error
    examples = []
    copies: Counter[str] = Counter()
    # Not splitlines, which also splits on characters that JSON allows inside strings.
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    for number, content in enumerate(lines, 1):
        if content := content.lstrip("\ufeff").strip():  # joined files keep their marks
            place = f"{file}:{number}"
            try:
                examples.append(_parse(json.loads(content), place, file.parent, copies))
            except json.JSONDecodeError as error:
                raise ConfigError(f"{place} is not one JSON object: {error.msg}") from error
            except RequestError as error:
                raise ConfigError(f"{place}: {error}") from error
            except (AttributeError, TypeError, ValueError) as error:
                raise ConfigError(f"{place} is not a chat request: {error}") from error
    if not examples:
        raise ConfigError(f"{file} has no requests")
    return examples


def _parse(body: Any, place: str, folder: Path, copies: Counter[str]) -> Example:
    if isinstance(body, dict):
        body = body.get("body", body)  # OpenAI's batch files wrap each request
    if not isinstance(body, dict) or not isinstance(body.get("messages"), list):
        raise RequestError('each line must be an object with a list of "messages"')
    content = json.dumps(body, sort_keys=True)
    copies[content] += 1
    name = _digest(f"{copies[content]}{content}")

    messages = body["messages"]
    while messages and messages[-1].get("role") == "assistant":
        messages.pop()  # the head must learn the model's own answer
    if not messages:
        raise RequestError("there is no message to answer")
    parts = [part for m in messages if isinstance(m.get("content"), list) for part in m["content"]]
    pictures = [
        _anchor_picture(p, folder) for p in parts if p.get("type") in ("image", "image_url")
    ]
    group = _digest(pictures[0] if pictures else json.dumps(messages, sort_keys=True))

    settings = {k: v for k, v in body.items() if k in _SAMPLING_FIELDS and v is not None}
    # Data frames write 20 as 20.0 once a column has a gap.
    settings |= {k: int(v) for k, v in settings.items() if isinstance(v, float) and v.is_integer()}
    settings["logit_bias"] = {int(k): v for k, v in settings.get("logit_bias", {}).items()}
    settings.setdefault("seed", int(name[:15], 16))
    if "max_completion_tokens" not in settings:
        settings.setdefault("max_tokens", _DEFAULT_MAX_TOKENS)
    options = {key: body[key] for key in _PROMPT_FIELDS if key in body}
    return Example(
        place, name, group, messages, SamplingParams(**settings), body.get("tools"), options
    )


def _anchor_picture(part: dict[str, Any], folder: Path) -> str:
    """Make a picture's path start from the data file's folder. Returns it as it was written."""
    source = part.pop(part["type"], None)
    if isinstance(source, dict):
        part |= {"detail": source["detail"]} if "detail" in source else {}
        source = source.get("url")
    if not isinstance(source, str):
        raise RequestError("a picture must be given as a path or a URL")
    part.update(type="image", image=source)
    if not source.startswith(("data:", "file:", "http:", "https:")):
        part["image"] = str(folder / Path(source).expanduser())
        if not Path(part["image"]).is_file():
            raise RequestError(f"there is no picture at {part['image']!r}")
    return source


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]
