"""The answers of OpenAI's responses."""

import itertools
import json
import time
from collections.abc import Iterator

from mmserve.engine.frontend import Frontend
from mmserve.request import Request

from ..errors import ApiError
from ..json_text import Json
from .blocks import Block, BlockAnswer
from .response_store import ResponseStore, item_id, response_id
from .responses import ResponsesBody

# For each kind of block: the prefix of its id, and the name of its events.
_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_EVENTS = {
    "reasoning": "response.reasoning_text",
    "content": "response.output_text",
    "call": "response.function_call_arguments",
}


class ResponseAnswer(BlockAnswer):
    def __init__(
        self, request: Request, frontend: Frontend, body: ResponsesBody, store: ResponseStore | None
    ) -> None:
        super().__init__(request, frontend, body.stream)
        self._settings = body.settings() | {
            "temperature": request.params.temperature,
            "top_p": request.params.top_p,
        }
        self._call_names, self._store = body.call_names(), store
        self._sequence_numbers = itertools.count()

    def whole(self) -> Json:
        response = self._response(self._status()) | {"usage": self._usage()}
        if self._finish_reason == "length":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            response["completed_at"] = int(time.time())
        if self._store:  # Before the client has the answer, since it may continue at once.
            response["store"] = self._store.put_response(response)
        return response

    def end_stream(self) -> Iterator[str]:
        yield self._event({"type": f"response.{self._status()}", "response": self.whole()})

    def fail_stream(self, error: ApiError) -> Iterator[str]:
        yield from map(self._event, self._start_once())
        # The SDK raises on the field "error". Other clients read the ones beside it.
        problem = {"code": error.code, "message": str(error), "param": error.param}
        yield self._event({"type": "error", **problem, **error.to_json()})
        cause = {"code": "server_error", "message": str(error)}
        response = self._response("failed") | {"error": cause, "store": False}
        yield self._event({"type": "response.failed", "response": response})

    def _event(self, payload: Json) -> str:
        return super()._event(payload | {"sequence_number": next(self._sequence_numbers)})

    def _started(self) -> Iterator[Json]:
        response = self._response("in_progress")
        yield {"type": "response.created", "response": response}
        yield {"type": "response.in_progress", "response": response}

    def _block_started(self, block: Block) -> Iterator[Json]:
        item = self._item(block, "in_progress")
        if block.kind != "call":
            item["content"] = []
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield self._about(block, "response.content_part.added", part=_part(block))

    def _block_grew(self, block: Block, text: str) -> Json:
        return self._about(block, f"{_EVENTS[block.kind]}.delta", delta=text)

    def _block_ended(self, block: Block) -> Iterator[Json]:
        done = f"{_EVENTS[block.kind]}.done"
        if block.kind == "call":
            yield self._about(block, done, name=self._names(block)["name"], arguments=block.text)
        else:
            yield self._about(block, done, text=block.text)
            yield self._about(block, "response.content_part.done", part=_part(block))
        item = self._item(block, self._status())
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _about(self, block: Block, kind: str, **fields: object) -> Json:
        event = {"type": kind, "item_id": self._item_id(block), "output_index": block.index}
        if block.kind != "call":
            fields["content_index"] = 0
        if kind.startswith(_EVENTS["content"]):
            fields["logprobs"] = []
        return event | fields

    def _status(self) -> str:
        return "incomplete" if self._finish_reason == "length" else "completed"

    def _response(self, status: str) -> Json:
        last_status = "completed" if status == "completed" else "incomplete"
        return {
            "id": response_id(self._request_id),
            "object": "response",
            "created_at": self._created,
            "completed_at": None,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "model": self._model,
            "system_fingerprint": self._fingerprint(),
            "output": [
                self._item(block, last_status if block is self._blocks[-1] else "completed")
                for block in self._blocks
            ],
            "usage": None,
            "store": self._store is not None,
            **self._settings,
        }

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        if block.kind == "content":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        call = {"call_id": block.call_id, **self._names(block), "arguments": block.text}
        if status == "completed" and not _is_json(block.text):  # The model broke the call off.
            item["status"] = "incomplete"
        return item | {"type": "function_call", **call}

    def _names(self, call: Block) -> Json:
        return self._call_names[str(call.name)]

    def _item_id(self, block: Block) -> str:
        return item_id(_ID_PREFIXES[block.kind], self._request_id, block.index)

    def _usage(self) -> Json:
        counts = self._counts
        return {
            "input_tokens": counts.prompt,
            "input_tokens_details": {"cached_tokens": counts.cached, "cache_write_tokens": 0},
            "output_tokens": counts.completion,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": counts.prompt + counts.completion,
        }


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
