"""The requests that the recorder sends. It stores them with a release, for the tests to replay.

A new route or request field needs an example here before the next release can be recorded.
"""

from release.probe_http import MODEL_NAME
from support.images import user_turn
from support.server import CHAT, image_part, url_part

COMPLETIONS, RESPONSES, MESSAGES = "/v1/completions", "/v1/responses", "/v1/messages"
# Ids in the tokenizer of the tests' small Qwen2-VL.
LETTER_A, LETTER_B, EOS = 64, 65, 375

HELLO = [{"role": "user", "content": "hello"}]
PICTURE = [user_turn(image_part(112, 112), "what is this")]
SAMPLED = {"max_tokens": 12, "temperature": 1.0, "seed": 1}
ONLY_A = {"logit_bias": {str(LETTER_A): 100}}
ONLY_EOS = {"logit_bias": {str(EOS): 100}}
# The second token wins once the first has been penalised a few times.
MOSTLY_A = {"logit_bias": {str(LETTER_A): 100, str(LETTER_B): 92}, "temperature": 0}
SCHEMA = {"type": "object", "properties": {"ok": {"const": True}}, "required": ["ok"]}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": SCHEMA}}]
ONE_CALL = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
ENDLESS_CALLS = ONE_CALL | {"max_tokens": 200, "ignore_eos": True}
TOOL_RESULT = [
    *HELLO,
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        ],
    },
    {"role": "tool", "tool_call_id": "1", "content": "a cat"},
]

# For each route, a valid body to which one field at a time is added.
BODIES = {
    CHAT: {"messages": HELLO, **SAMPLED},
    COMPLETIONS: {"prompt": "hello", **SAMPLED},
    "/tokenize": {"messages": HELLO},
    "/detokenize": {"tokens": [LETTER_A]},
}

# For each field, a value that changes the answer if any does, and the other fields that this takes.
FIELDS = {
    "model": {"value": MODEL_NAME},
    "messages": {"value": PICTURE},
    "prompt": {"value": "a story", "beside": {"messages": None}},
    "tokens": {"value": [LETTER_B]},
    "max_tokens": {"value": 2, "beside": ONLY_A | {"max_completion_tokens": 8}},
    "max_completion_tokens": {"value": 2, "beside": ONLY_A},
    "min_tokens": {"value": 4, "beside": ONLY_EOS},
    "stop": {"value": "aaa", "beside": ONLY_A},
    "stop_token_ids": {"value": [LETTER_A], "beside": ONLY_A},
    "ignore_eos": {"value": True, "beside": ONLY_EOS},
    "temperature": {"value": 50},
    "top_p": {"value": 0.001, "beside": {"temperature": 5}},
    "top_k": {"value": 1, "beside": {"temperature": 5}},
    "min_p": {"value": 1.0, "beside": {"temperature": 5}},
    "presence_penalty": {"value": -2, "beside": {"max_tokens": 100, "ignore_eos": True}},
    "frequency_penalty": {"value": 2, "beside": MOSTLY_A},
    "repetition_penalty": {"value": 0.01, "beside": {"max_tokens": 40, "ignore_eos": True}},
    "logit_bias": {"value": ONLY_A["logit_bias"]},
    "seed": {"value": 2},
    "n": {"value": 2},
    "response_format": {"value": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    "structured_outputs": {"value": {"choice": ["yes", "no"]}},
    "stream": {"value": True},
    "stream_options": {"value": {"include_usage": True}, "beside": {"stream": True}},
    "cache_salt": {"value": "salt"},
    "logprobs": {"value": True},
    f"{COMPLETIONS} logprobs": {"value": 2},
    "top_logprobs": {"value": 2, "beside": {"logprobs": True}},
    "add_special_tokens": {"value": False},
    "tools": {"value": TOOLS},
    "tool_choice": {"value": "required", "beside": {"tools": TOOLS}},
    "parallel_tool_calls": {"value": False, "beside": ENDLESS_CALLS},
    "add_generation_prompt": {"value": False},
    "chat_template_kwargs": {"value": {"think": True}},
    "mm_processor_kwargs": {"value": {"max_pixels": 3136}, "beside": {"messages": PICTURE}},
    "max_new_tokens": {"value": 2, "beside": ONLY_A},
    "include_stop_str_in_output": {"value": True, "beside": ONLY_A | {"stop": "aaa"}},
    "skip_special_tokens": {
        "value": False,
        "beside": {"logit_bias": {str(EOS): 100}, "ignore_eos": True},
    },
    "continue_final_message": {"value": True},
    "continue_token_ids": {"value": [LETTER_A, LETTER_B]},
    "reasoning_effort": {"value": "high"},
    "media_io_kwargs": {"value": {"video": {"fps": 1}}},
    "video_config": {"value": {"fps": 1}},
    "echo": {"value": True},
    "prompt_logprobs": {"value": 1},
    "return_token_ids": {"value": True},
    "guided_json": {"value": SCHEMA},
    "json_schema": {"value": SCHEMA},
    "guided_regex": {"value": "[0-9]+"},
    "regex": {"value": "[0-9]+"},
    "guided_choice": {"value": ["yes", "no"]},
    "guided_grammar": {"value": 'root ::= "yes"'},
    "ebnf": {"value": 'root ::= "yes"'},
}

_CHAT = BODIES[CHAT] | ONLY_A
_COMPLETION = BODIES[COMPLETIONS] | ONLY_A
_SCORES = {"prompt_logprobs": 1, "return_token_ids": True}
_RESPONSE = {"input": "hello", **SAMPLED, **ONLY_A}
_RESPONSE_CALL = {"input": "hello", **SAMPLED, **ONE_CALL, "max_tokens": 200}
_RESPONSE_CALL["tools"] = [{"type": "function", "name": "look", "parameters": SCHEMA}]
_MESSAGE_CALL = BODIES[CHAT] | {"max_tokens": 200, "tool_choice": {"type": "tool", "name": "look"}}
_MESSAGE_CALL["tools"] = [{"name": "look", "input_schema": SCHEMA}]
# These are sent both whole and streamed.
_GENERATIONS = {
    "chat": (CHAT, _CHAT),
    "chat about a picture": (CHAT, _CHAT | {"messages": PICTURE, "n": 2}),
    "chat that stops": (CHAT, _CHAT | {"stop": ["aaa"]}),
    "chat with logprobs": (CHAT, _CHAT | {"logprobs": True, "top_logprobs": 2}),
    "chat with reasoning": (CHAT, _CHAT | {"chat_template_kwargs": {"think": True}}),
    "chat with a tool call": (CHAT, BODIES[CHAT] | ONE_CALL | {"max_tokens": 200}),
    "chat after a tool's result": (CHAT, _CHAT | {"messages": TOOL_RESULT, "tools": TOOLS}),
    "completion": (COMPLETIONS, _COMPLETION),
    "completion of token ids": (COMPLETIONS, _COMPLETION | {"prompt": [[5, 6], [7]]}),
    "completion with logprobs": (COMPLETIONS, _COMPLETION | {"logprobs": 2}),
    "chat with scores": (CHAT, _CHAT | _SCORES),
    "completion with scores": (COMPLETIONS, _COMPLETION | _SCORES | {"echo": True, "logprobs": 1}),
    "response": (RESPONSES, _RESPONSE),
    "response with reasoning": (RESPONSES, _RESPONSE | {"chat_template_kwargs": {"think": True}}),
    "response with a call": (RESPONSES, _RESPONSE_CALL),
    "message": (MESSAGES, _CHAT),
    "message with reasoning": (MESSAGES, _CHAT | {"chat_template_kwargs": {"think": True}}),
    "message with a call": (MESSAGES, _MESSAGE_CALL),
}


def post(url, body):
    return {"method": "POST", "url": url, "json": body}


def _get(url):
    return {"method": "GET", "url": url}


REQUESTS = {
    **{name: post(url, body) for name, (url, body) in _GENERATIONS.items()},
    **{
        f"{name}, streamed": post(url, body | {"stream": True})
        for name, (url, body) in _GENERATIONS.items()
    },
    **{
        f"{option} in {url}": post(
            url, body | {"stream": True, "stream_options": {"include_usage": True, option: True}}
        )
        for url, body in ((CHAT, _CHAT), (COMPLETIONS, _COMPLETION))
        for option in ("include_usage", "continuous_usage_stats", "include_tokens")
    },
    "tokenize": post("/tokenize", {"prompt": "hello"}),
    "detokenize": post("/detokenize", BODIES["/detokenize"]),
    "tokens of a response": post(f"{RESPONSES}/input_tokens", _RESPONSE),
    "tokens of a message": post(f"{MESSAGES}/count_tokens", _CHAT),
    **{
        f"{method} a stored response": {
            "method": method,
            "url": RESPONSES + "/{id}",
            "after": post(RESPONSES, _RESPONSE),
        }
        for method in ("GET", "DELETE")
    },
    "version": _get("/version"),
    "openapi": _get("/openapi.json"),
    "models": _get("/v1/models"),
    "model": _get(f"/v1/models/{MODEL_NAME}"),
    "health": _get("/health"),
    "metrics": _get("/metrics"),
    "flush_cache by GET": _get("/flush_cache"),
    "flush_cache by POST": post("/flush_cache", {}),
    "playground": _get("/"),
    "playground file": _get("/playground/style.css"),
    "error: not JSON": {"method": "POST", "url": CHAT, "content": "{"},
    "error: out of range": post(CHAT, _CHAT | {"temperature": -1}),
    "error: out of range, streamed": post(CHAT, _CHAT | {"temperature": -1, "stream": True}),
    "error: prompt too long": post(COMPLETIONS, {"prompt": "x" * 5000}),
    "error: bad image": post(CHAT, _CHAT | {"messages": [user_turn(url_part(b"no image"))]}),
    "error: unsupported field": post(CHAT, _CHAT | {"use_beam_search": True}),
    "error: bad schema": post(CHAT, _CHAT | {"structured_outputs": {"json": {"type": "float"}}}),
    "error: wrong key": post(CHAT, _CHAT) | {"headers": {"Authorization": "Bearer wrong"}},
    "error: unknown model": post(CHAT, _CHAT | {"model": "other"}),
    "error: unknown model of a message": post(MESSAGES, _CHAT | {"model": "other"}),
    "error: unknown previous response": post(RESPONSES, _RESPONSE | {"previous_response_id": "a"}),
    "error: unknown route": _get("/v1/nothing"),
    "error: wrong method": _get(CHAT),
    "error: body too large": {"method": "POST", "url": CHAT, "padding": 20_001},
}


def _call(method, prompt, params=None, **keywords):
    params = SAMPLED | ONLY_A if params is None else params
    return {"method": method, "prompt": prompt, "params": params, "keywords": keywords}


_EVERY_PARAM = SAMPLED | ONLY_A | {"max_completion_tokens": 8, "min_tokens": 1, "n": 2}
_EVERY_PARAM |= {"stop": ["b"], "stop_token_ids": [LETTER_B], "ignore_eos": True}
_EVERY_PARAM |= {"top_p": 0.9, "top_k": 5, "min_p": 0.1, "logprobs": True, "top_logprobs": 2}
_EVERY_PARAM |= {"presence_penalty": 0.1, "frequency_penalty": 0.1, "repetition_penalty": 1.1}
_EVERY_PARAM |= {"response_format": {"type": "text"}, "structured_outputs": None}
_CHAT_KEYWORDS = {"add_generation_prompt": True, "chat_template_kwargs": {"think": True}}
_CHAT_KEYWORDS |= {"mm_processor_kwargs": {"max_pixels": 3136}, "cache_salt": "salt"}

LLM_CALLS = {
    "chat": _call("chat", PICTURE, _EVERY_PARAM, **_CHAT_KEYWORDS),
    "chat about a PIL image": _call("chat", HELLO) | {"with_pil_image": True},
    "chat in a batch": _call("chat", [HELLO, PICTURE]),
    "chat with a tool call": _call("chat", HELLO, SAMPLED | {"max_tokens": 200}, **ONE_CALL),
    "stream_chat": _call("stream_chat", PICTURE, _EVERY_PARAM, **_CHAT_KEYWORDS),
    "generate": _call("generate", "hello", _EVERY_PARAM, add_special_tokens=False, cache_salt="s"),
    "generate from token ids": _call("generate", [5, 6]),
    "generate in a batch": _call("generate", ["a", "b"]),
    "error: out of range": _call("generate", "hello", {"temperature": -1}),
    "error: too many choices": _call("generate", "hello", {"n": 1000}),
}
