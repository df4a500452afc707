"""The options of `mmserve run-batch`, beside the engine's and the server's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmserve.config import ConfigError, option


@dataclass(frozen=True)
class BatchOptions:
    input_file: Path
    output_file: Path
    prompt: str | None = option(
        None, "what to ask about each image, video and PDF in the folder IN"
    )
    extra_body: dict[str, Any] | None = option(
        None, 'with --prompt, further fields of each request, such as {"max_tokens": 100}'
    )
    retry_failed: bool = option(False, "remove the error rows from OUT, and run them again")

    def __post_init__(self) -> None:
        if self.extra_body is None:
            return
        if self.prompt is None:
            raise ConfigError("extra_body has no use without prompt")
        if not isinstance(self.extra_body, dict):
            raise ConfigError("extra_body must be a JSON object")
        if "messages" in self.extra_body:
            raise ConfigError("extra_body cannot have messages: they are made from prompt")
