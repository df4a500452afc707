"""Keeps recent responses in memory, for `previous_response_id` and references to their items."""

from dataclasses import dataclass

from mmserve.bounded_cache import BoundedCache
from mmserve.inputs.context import PreprocessContext
from mmserve.inputs.media_parts import invalid
from mmserve.request_errors import excerpt

from ..errors import ApiError
from ..json_text import Json, to_json
from ..parsing import parsed_size

MAX_RESPONSES = 10_000
_REFERENCE = "item_reference"
_FORGOTTEN = "it was deleted, sent with store false, or dropped for newer ones (--max-stored-bytes)"


@dataclass(frozen=True)
class Turn:
    """A response's input or its output. Each is stored once, and linked to the turn before it."""

    items: list[Json]
    previous: str | None
    size: int  # An estimate of its memory, in bytes.
    response: Json | None = None


class ResponseStore:
    """Thread-safe. The turns that were used longest ago are dropped first."""

    def __init__(self, max_bytes: int) -> None:
        self._turns = BoundedCache[Turn](max_bytes, 2 * MAX_RESPONSES, lambda turn: turn.size)

    def put_input(self, response_id: str, turn: Turn) -> bool:
        """Called before generating, so that an open request holds no input outside the bound."""
        return self._put(_input_key(response_id), turn)

    def put_response(self, response: Json) -> bool:
        turn = Turn(response["output"], _input_key(response["id"]), _size_of(response), response)
        return self._put(response["id"], turn)

    def _put(self, key: str, turn: Turn) -> bool:
        self._turns.put(key, turn)
        return self._turns.get(key) is not None

    def get(self, response_id: str) -> Json:
        if (turn := self._turns.get(response_id)) and turn.response:
            return turn.response
        message = f"The response {excerpt(response_id)} is not stored: {_FORGOTTEN}"
        raise ApiError(404, message, "response_id")

    def delete(self, response_id: str) -> None:
        self.get(response_id)
        self._turns.pop(response_id)
        self._turns.pop(_input_key(response_id))

    def history(self, response_id: str | None) -> list[Turn]:
        """The turns up to that response's output, oldest first. A part of them is never given."""
        turns: list[Turn] = []
        key = response_id
        while key is not None:
            if not (turn := self._turns.get(key)) or not (turns or turn.response):
                message = f"The response {excerpt(response_id)}, or one before it, is not stored"
                code = "previous_response_not_found"
                raise ApiError(400, f"{message}: {_FORGOTTEN}", "previous_response_id", code)
            turns.append(turn)
            key = turn.previous
        return turns[::-1]

    def resolve(self, items: list[Json], ctx: PreprocessContext) -> tuple[list[Json], int]:
        """Puts each item in the place of its reference. Also returns the memory that this adds."""
        resolved, size = [], 0
        seen: set[str] = set()
        for index, item in enumerate(items):
            ctx.check_cancelled()
            if (item.get("type") or ("message" if "role" in item else _REFERENCE)) == _REFERENCE:
                name, param = item.get("id"), f"input[{index}]"
                if not isinstance(name, str) or name in seen:
                    raise invalid(param, "needs a role, or an id that no earlier reference has")
                seen.add(name)
                item = self._item(name, param)
                size += _size_of(item)
            resolved.append(item)
        return resolved, size

    def _item(self, name: str, param: str) -> Json:
        turn = self._turns.get(_response_id_of(name))
        for item in turn.items if turn else ():
            if item["id"] == name:
                return item
        raise invalid(param, f"names no stored item: {_FORGOTTEN}")


def _size_of(value: Json) -> int:
    text = to_json(value)
    return parsed_size(len(text), text.count(","))


def response_id(request_id: str) -> str:
    return f"resp_{request_id}"


def item_id(prefix: str, request_id: str, index: int) -> str:
    return f"{prefix}_{request_id}_{index}"


def _response_id_of(item_id: str) -> str:
    return response_id(item_id.partition("_")[2].partition("_")[0])


def _input_key(response_id: str) -> str:
    return f"input of {response_id}"
