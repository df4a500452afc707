"""What a data file's line asks for reaches the answer that is recorded."""

import json

import pytest
import torch

from mmserve.config import ConfigError, EngineOptions
from mmserve.training.answers import AnswerStore
from mmserve.training.data_file import read_examples
from mmserve.training.recording import record_answers
from support.harness import Harness
from support.images import photo, user_turn


def test_pictures_formats_and_tool_choices_are_honoured(checkpoint, tmp_path):
    harness, store = Harness(checkpoint("qwen2_vl")), AnswerStore(tmp_path / "answers")
    options = EngineOptions(str(checkpoint("qwen2_vl")), draft="none", max_total_tokens=2048)

    def record(*lines):
        (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, lines)))
        examples = read_examples(tmp_path / "data.jsonl")
        record_answers(harness.model, options, harness.prompts, examples, store)
        return [store.load(example.name, torch.device("cpu")) for example in examples]

    def text(answer):
        token_bytes = harness.prompts.token_bytes()
        return b"".join(token_bytes[i] for i in answer.token_ids[answer.prompt_length :]).decode()

    def with_schema(schema):
        return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}

    (cat := photo("cat", (84, 56))).save(tmp_path / "cat.png")
    ask = {"messages": [{"role": "user", "content": "<image>Who?"}], "images": ["cat.png"]}
    tools = [{"type": "function", "function": {"name": "look"}}]
    formatted, called = record(
        ask | with_schema({"enum": ["a cat"]}),
        ask | {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False},
    )
    prompt = harness.prompts.chat([user_turn(cat, "Who?")])
    assert formatted.token_ids[: formatted.prompt_length].tolist() == prompt.token_ids
    assert json.loads(text(formatted)) == "a cat"
    assert text(called).startswith('<tool_call>\n{"name": "look"')

    with pytest.raises(ConfigError, match=r"data.jsonl:1: response_format.*float"):
        record(ask | with_schema({"type": "float"}))
