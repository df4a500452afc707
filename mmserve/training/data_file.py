"""Reads a JSONL file with one chat request on each line, for draft training and benchmarks."""

import hashlib
import json
import logging
from collections import Counter
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from mmserve.config import ConfigError
from mmserve.engine.unsupported_fields import UNSUPPORTED_FIELDS
from mmserve.inputs.conversation import Conversation
from mmserve.inputs.messages import MessageParser
from mmserve.request_errors import RequestError, excerpt
from mmserve.sampling_params import SamplingParams
from mmserve.training.data_messages import MESSAGE_FIELDS, read_conversation

logger = logging.getLogger("mmserve")

_DEFAULT_MAX_TOKENS = 512
_MAX_IGNORED_SHOWN = 20
_SAMPLING_FIELDS = {f.name for f in fields(SamplingParams)}
_SAMPLING_FIELDS -= {"n", "logprobs", "top_logprobs", "prompt_logprobs"}
_TOOL_FIELDS = {"tools", "tool_choice", "parallel_tool_calls"}
_PROMPT_FIELDS = {
    "mm_processor_kwargs",
    "media_io_kwargs",
    "video_config",
    "chat_template_kwargs",
    "add_generation_prompt",
    "continue_final_message",
    "reasoning_effort",
}
_BOOLEAN_FIELDS = {f.name for f in fields(SamplingParams) if f.type is bool} - {"logprobs"}
_BOOLEAN_FIELDS |= {"parallel_tool_calls", "add_generation_prompt", "continue_final_message"}
_REQUEST_FIELDS = _SAMPLING_FIELDS | _TOOL_FIELDS | _PROMPT_FIELDS
_OTHER_MEDIA: dict[str, tuple[Any, ...]] = {"video": (), "videos": ([],), "audios": ([],)}
_REFUSED_FIELDS = UNSUPPORTED_FIELDS | _OTHER_MEDIA | {"max_new_tokens": ()}
# Earlier releases ignored these fields when they recorded answers. A line that has one is hashed
# differently, so that those answers are not reused for it.
_ONCE_IGNORED = {
    *("images", "image", "system", "extra_body", "response_format", "structured_outputs"),
    *("tool_choice", "parallel_tool_calls", "reasoning_effort"),
    *("add_generation_prompt", "continue_final_message"),
}


@dataclass(frozen=True)
class Example:
    place: str  # The file and line, for errors.
    name: str  # A hash of the line, so its recorded answer is found after other lines are edited.
    group: str  # A hash of its first image, or else of its text. A group is held out as a whole.
    conversation: Conversation
    params: SamplingParams  # With a default seed and token limit, where the line sets none.
    request_fields: dict[str, Any]  # Every supported field of the line but its messages.
    ignored_fields: list[str]

    @property
    def prompt_options(self) -> dict[str, Any]:
        return {k: v for k, v in self.request_fields.items() if k in _PROMPT_FIELDS}


def read_examples(file: Path, keeps_opaque_parts: bool = False) -> list[Example]:
    parser = MessageParser("dataset", keeps_opaque_parts=keeps_opaque_parts)
    examples: list[Example] = []
    copies: Counter[str] = Counter()
    for number, line in _lines(file):
        place = f"{file}:{number}"
        if line.startswith("[") and not examples:
            raise ConfigError(
                f"{place} starts a JSON array, but the file must be JSON Lines, with one object "
                "on each line: jq -c '.[]' converts it"
            )
        try:
            examples.append(_parse(json.loads(line), place, file.parent, parser, copies))
        except json.JSONDecodeError as error:
            raise ConfigError(
                f"{place} is not one JSON object ({error.msg}: column {error.colno}). "
                "JSON Lines has a whole object on each line, and no comma after it"
            ) from error
        except RequestError as error:
            raise ConfigError(f"{place}: {error}") from error
        except (AttributeError, TypeError, ValueError, RecursionError) as error:
            raise ConfigError(f"{place} is not a chat request: {error}") from error
    if not examples:
        raise ConfigError(f"{file} has no requests")
    if ignored := list(dict.fromkeys(name for e in examples for name in e.ignored_fields)):
        names = ", ".join(map(excerpt, ignored[:_MAX_IGNORED_SHOWN]))
        more = " and others" if ignored[_MAX_IGNORED_SHOWN:] else ""
        logger.warning("%s: ignoring the fields %s%s", file, names, more)
    return examples


def _lines(file: Path) -> list[tuple[int, str]]:
    """Returns the non-blank lines with their numbers."""
    try:
        data = file.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{file}:{line} is not UTF-8: save the file as UTF-8") from error
    # Not splitlines, which also splits on characters that JSON allows inside strings.
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    # Concatenated files have several byte-order marks.
    lines = [line.lstrip("\ufeff").strip() for line in lines]
    return [(number, line) for number, line in enumerate(lines, 1) if line]


def _parse(
    body: Any, place: str, folder: Path, parser: MessageParser, copies: Counter[str]
) -> Example:
    if not isinstance(body, dict):
        raise RequestError('each line must be an object with a list of "messages"')
    if isinstance(body.get("body"), dict):
        body = body["body"]  # OpenAI's batch files wrap each request
    content = json.dumps(body, sort_keys=True)
    copies[content] += 1

    body = {key: value for key, value in body.items() if value is not None}
    revision = "2" if body.keys() & _ONCE_IGNORED else ""
    name = _digest(f"{copies[content]}{content}{revision}")
    body |= body.pop("extra_body", {})  # as OpenAI's client does
    for key, value in body.items():
        if key in _REFUSED_FIELDS and value not in _REFUSED_FIELDS[key]:
            raise RequestError(f"{key} is not supported")
    conversation, group_key = read_conversation(body, folder, parser)

    request = {key: value for key, value in body.items() if key in _REQUEST_FIELDS}
    # Data frames write 20 as 20.0 if a column has missing values.
    request |= {k: int(v) for k, v in request.items() if isinstance(v, float) and v.is_integer()}
    for key in sorted(request.keys() & _BOOLEAN_FIELDS):
        if request[key] not in (False, True):  # the text "false" would count as true
            raise RequestError(f"{key} must be true or false, not {excerpt(request[key])}")
        request[key] = bool(request[key])
    if isinstance(request.get("tools"), str):
        request["tools"] = _tools_from_text(request["tools"])
    if not request.get("tools"):
        request.pop("tools", None)  # some servers refuse an empty list
    ignored = sorted(body.keys() - _REQUEST_FIELDS - MESSAGE_FIELDS - _REFUSED_FIELDS.keys())
    params = _params(request, name)
    return Example(place, name, _digest(group_key), conversation, params, request, ignored)


def _tools_from_text(text: str) -> list[Any]:
    """LLaMA-Factory keeps them as JSON text, and without the wrapper around each function."""
    try:
        tools = json.loads(text or "[]")
    except json.JSONDecodeError as error:
        raise RequestError(f"tools is text that is not JSON: {error.msg}") from error
    return [
        tool if "function" in tool else {"type": "function", "function": tool} for tool in tools
    ]


def _params(request: dict[str, Any], name: str) -> SamplingParams:
    settings = {key: value for key, value in request.items() if key in _SAMPLING_FIELDS}
    settings["logit_bias"] = {int(k): v for k, v in settings.get("logit_bias", {}).items()}
    settings.setdefault("seed", int(name[:15], 16))
    if "max_completion_tokens" not in settings:
        settings.setdefault("max_tokens", _DEFAULT_MAX_TOKENS)
    return SamplingParams(**settings)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]
