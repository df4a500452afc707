"""Describes the routes at /openapi.json. A body's fields come from the model that validates it."""

from collections.abc import Mapping
from functools import cache
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.routing import Route

from .json_text import Json
from .openapi_fields import STRING, object_with, with_field_schemas
from .protocols import anthropic_answer
from .protocols.anthropic import MessagesBody
from .protocols.chat import ChatBody
from .protocols.completions import CompletionBody
from .protocols.responses import ResponsesBody
from .schemas import DetokenizeBody, GenerationBody, TokenizeBody
from .transport import JsonResponse

_CHAT = {"messages": [{"role": "user", "content": "Name three rivers."}]}
_INPUT = {"input": "Name three rivers."}
_LIMIT = {"max_tokens": 16}

# Each route's summary. The playground's files are left out.
_SUMMARIES = {
    "/v1/chat/completions": "OpenAI's chat completions",
    "/v1/completions": "OpenAI's text completions, and scoring with echo",
    "/v1/responses": "OpenAI's responses",
    "/v1/responses/input_tokens": "The number of tokens in a response's input",
    "/v1/responses/{id}": "A stored response",
    "/v1/messages": "Anthropic's messages",
    "/v1/messages/count_tokens": "The number of tokens in a message's input",
    "/tokenize": "The tokens of a prompt or of messages",
    "/detokenize": "The text of tokens",
    "/v1/models": "The model and its adapters",
    "/v1/models/{name}": "The model or one adapter",
    "/health": "200 once ready, and 503 while draining",
    "/version": "The release and the system fingerprint",
    "/metrics": "Prometheus metrics",
    "/flush_cache": "Empties the prefix and media caches",
    "/v1/load_lora_adapter": "Loads an adapter",
    "/v1/unload_lora_adapter": "Unloads an adapter",
    "/pause": "Holds new requests",
    "/resume": "Ends a pause",
    "/is_paused": "Whether the server is paused",
    "/update_weights_from_disk": "Loads new weights",
}
_BODIES: dict[str, tuple[type[BaseModel], Json | None]] = {  # Each with an example.
    "/v1/chat/completions": (ChatBody, _CHAT | _LIMIT),
    "/v1/completions": (CompletionBody, {"prompt": "Three rivers are"} | _LIMIT),
    "/v1/responses": (ResponsesBody, _INPUT | {"max_output_tokens": 16}),
    "/v1/responses/input_tokens": (ResponsesBody, _INPUT),
    "/v1/messages": (MessagesBody, _CHAT | _LIMIT),
    "/v1/messages/count_tokens": (MessagesBody, _CHAT),
    "/tokenize": (TokenizeBody, _CHAT),
    "/detokenize": (DetokenizeBody, {"tokens": [64, 65]}),
}
_OPTIONAL_STRING = {"type": ["string", "null"]}


def add_openapi_route(app: FastAPI, admin_bodies: Mapping[str, type[BaseModel]]) -> None:
    """Describes the routes that `app` has by now."""
    routes = [route for route in app.routes if isinstance(route, Route)]
    bodies = _BODIES | {path: (body, None) for path, body in admin_bodies.items()}
    describe = cache(lambda: _document(routes, bodies))

    def openapi(http: Request) -> Response:  # Not async, so that it runs on a thread.
        return JsonResponse(describe())

    app.add_route("/openapi.json", openapi, ["GET"])


def _document(routes: list[Route], bodies: dict[str, tuple[type[BaseModel], Json | None]]) -> Json:
    references, schemas = models_json_schema(
        [(body, "validation") for body, _ in bodies.values()],
        ref_template="#/components/schemas/{model}",
    )
    paths = {}
    for route in routes:
        if (path := route.path_format) not in _SUMMARIES:
            continue
        body, example = bodies.get(path, (None, None))
        operation: Json = {"summary": _SUMMARIES[path], "responses": _responses(path, body)}
        operation["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": STRING}
            for name in route.param_convertors
        ]
        if body:
            content = {"schema": references[body, "validation"]}
            content |= {"example": example} if example else {}
            operation["requestBody"] = {"required": True, "content": {"application/json": content}}
        methods = sorted((route.methods or set()) - {"HEAD"})
        paths[path] = {method.lower(): operation for method in methods}
    models = {name: with_field_schemas(name, body) for name, body in schemas["$defs"].items()}
    keys = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "mmserve", "version": version("mmserve")},
        "paths": paths,
        "components": {"schemas": models, "securitySchemes": keys},
        "security": [{}, *({name: []} for name in keys)],  # Without --api-key, none is needed.
    }


def _responses(path: str, body: type[BaseModel] | None) -> Json:
    answer: Json = {"application/json": {"schema": {"type": "object"}}}
    if path == "/metrics":
        answer = {"text/plain": {"schema": STRING}}
    elif body and issubclass(body, GenerationBody) and not path.endswith("tokens"):
        answer["text/event-stream"] = {}
    fields: Json = {"type": STRING, "message": STRING}
    if not path.startswith(anthropic_answer.PATH):
        fields |= {"param": _OPTIONAL_STRING, "code": _OPTIONAL_STRING}
    error = {"application/json": {"schema": object_with(error=object_with(**fields))}}
    return {
        "200": {"description": "The answer", "content": answer},
        "default": {"description": "An error", "content": error},
    }
