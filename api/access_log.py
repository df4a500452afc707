"""The log's line for each request, in logfmt."""

import json
import logging
import re

from .request_record import RequestRecord

logger = logging.getLogger("mmserve")

_NEEDS_NO_QUOTES = re.compile(r"[\w/.,:@+-]+", re.ASCII)


def log_request(record: RequestRecord, model_name: str) -> None:
    fields: dict[str, object] = {
        "id": record.id,
        "id_replaced": "true" if record.id_was_replaced else None,
        "method": record.method,
        "path": record.path,
        "status": record.status,
        "error": record.error or None,
    }
    if generation := record.generation:
        fields |= {
            "model": generation.adapter or model_name,
            "prompt_tokens": generation.counts.prompt,
            "cached_tokens": generation.counts.cached,
            "completion_tokens": generation.counts.completion,
            "finish_reason": ",".join(sorted(generation.finish_reasons)) or None,
            **generation.seconds,
            "first_token": record.time_to_first_token,
        }
    fields["total"] = record.seconds
    pairs = (f"{name}={_text(value)}" for name, value in fields.items() if value is not None)
    logger.info("Request %s", " ".join(pairs))


def _text(value: object) -> str:
    """Quotes a client's text, so that it cannot pass for another field or another line."""
    text = f"{value:.3f}s" if isinstance(value, float) else str(value)
    return text if _NEEDS_NO_QUOTES.fullmatch(text) else json.dumps(text)
