"""Tools, reasoning and limits from end to end, and the grammars of tool calls."""

import json
from contextlib import closing

import jsonschema
import pytest

from mmserve import LLM, RequestError, SamplingParams
from mmserve.config import EngineOptions
from mmserve.grammar.compiler_process import compile_source
from mmserve.grammar.constraint import constrain
from mmserve.grammar.matcher import Matcher, Vocabulary
from mmserve.inputs import PromptBuilder
from mmserve.inputs.tools import choose_tools, parse_functions
from mmserve.reply_format import HERMES, LLAMA, XML
from support.images import photo, user_turn
from support.templates import XML_TOOLS_TEMPLATE

HELLO = [{"role": "user", "content": "hello"}]
SCHEMA = {"properties": {"n": {"enum": [1, 2]}, "s": {"maxLength": 2}}, "required": ["n"]}
BYTES = Vocabulary([bytes([byte]) for byte in range(256)] + [b""])
LIMITS = {"max_n": 4, "max_stop_strings": 1, "max_top_logprobs": 2, "max_images": 1}


def tool(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


TOOLS = [tool("count", parameters=SCHEMA), tool("rest")]
LOOSE = tool("loose", parameters={"not": {}})


def language(form, tools, choice=None, parallel=True, thinking="never", **params):
    """A test of whether a text is allowed, or None if nothing is enforced."""
    chosen = choose_tools(parse_functions(tools), choice, parallel, form)
    source = constrain(SamplingParams(**params), chosen, EngineOptions("")).source(thinking)
    grammar = source and compile_source(source, BYTES)

    def allows(text):
        matcher = Matcher(BYTES, grammar)
        is_prefix = all(matcher.allowed([], [])[b] and matcher.advance(b) for b in text.encode())
        return is_prefix and matcher.allowed([256], [])[256]

    return grammar and allows


@pytest.mark.parametrize("form", [HERMES, LLAMA, XML])
def test_what_each_tool_choice_allows(form):
    def call(name, arguments):
        if form is XML:
            values = json.loads(arguments).items()
            arguments = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values)
        return form.head(name) + arguments + form.tail

    good, bad, rest = call("count", '{"n": 1}'), call("count", '{"n": 3}'), call("rest", "{}")
    texts = [good, bad, rest, good + form.separator + rest, "words", '{"a": 1}']

    def allowed(*arguments, **options):
        allows = language(form, *arguments, **options)
        return [i for i, text in enumerate(texts) if allows(text)]

    assert language(form, [*TOOLS, LOOSE]) is language(form, TOOLS, "none") is None
    assert allowed(TOOLS, "required") == [0, 2, 3]
    assert allowed(TOOLS, "required", parallel=False) == [0, 2]
    assert allowed([*TOOLS, LOOSE], tool("count")) == [0]
    json_is_text = [] if form is LLAMA else [5]
    assert allowed([*TOOLS, LOOSE], parallel=False) == [0, 1, 2, 4, *json_is_text]
    strict = [tool("count", parameters=SCHEMA, strict=True), TOOLS[1], LOOSE]
    assert allowed(strict) == [0, 2, 3, 4, *json_is_text]
    assert allowed(strict, structured_outputs={"choice": ['{"a": 1}']}) == [0, 2, 3, 5]
    with pytest.raises(RequestError, match=r"'loose' has \"not\""):
        language(form, [tool("loose", parameters={"not": {}}, strict=True)], "required")


@pytest.mark.parametrize(
    ("field", "allowed", "forbidden"),
    [
        ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, [1, 2], ["a"]),
        ({"type": "string", "pattern": "(?!a)b", "maxLength": 2}, "xy", "xyz"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1, "a"),
        ({"type": "float", "enum": [1.5]}, 1.5, 2),
        ({"$ref": "elsewhere.json", "type": "null"}, None, 1),
    ],
)
@pytest.mark.parametrize("choice", ["required", tool("f")])
def test_a_tool_that_is_not_strict_is_held_to_all_that_can_be(field, allowed, forbidden, choice):
    parameters = {"properties": {"a": field}, "required": ["a"]}
    before = json.dumps(parameters)
    allows = language(HERMES, [tool("f", parameters=parameters)], choice)
    values = [{"a": allowed}, {"a": forbidden}, {}]
    calls = [HERMES.head("f") + json.dumps(value) + HERMES.tail for value in values]
    assert list(map(allows, calls)) == [True, False, False]
    assert json.dumps(parameters) == before
    with pytest.raises(RequestError, match="the tool 'f' has"):
        language(HERMES, [tool("f", parameters=parameters, strict=True)], choice)


def test_a_strict_tool_needs_a_keyword():
    with pytest.raises(RequestError, match="no JSON Schema keyword"):
        language(HERMES, [tool("f", parameters={"city": "string"}, strict=True)])


@pytest.mark.parametrize(
    "fields", [{}, {"parameters": {}}, {"parameters": {"properties": {}, "nullable": True}}]
)
def test_a_tool_without_parameters_gets_no_arguments(fields):
    allows = language(HERMES, [tool("rest", **fields)], "required")
    calls = [HERMES.head("rest") + text + HERMES.tail for text in ("{}", '{"a": 1}', "null")]
    assert list(map(allows, calls)) == [True, False, False]


def test_thinking_is_free_and_the_answer_is_not():
    texts = [
        "yes",
        "<think>no?</think>\n\nyes",
        "no?</think>\n\nyes",
        "<think>yes",
        "</think>\n\nno",
    ]
    for thinking, expected in (("never", [0]), ("optional", [0, 1]), ("open", [1, 2])):
        allows = language(HERMES, None, thinking=thinking, structured_outputs={"choice": ["yes"]})
        assert [i for i, text in enumerate(texts) if allows(text)] == expected


@pytest.fixture(scope="module")
def llm(checkpoint, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "thinking.jinja"
    source = (checkpoint("qwen3_vl") / "chat_template.jinja").read_text()
    template.write_text(source + "{{ '<think>' if think else '<think></think>' }}")
    options = {"chat_template": str(template), "max_image_pixels": 10000, "max_model_len": 1024}
    with closing(LLM(checkpoint("qwen3_vl"), draft="ngram", **options, **LIMITS)) as llm:
        yield llm


def test_required_calls_fit_their_schemas_and_repeat(llm):
    def choices():
        params = SamplingParams(seed=3, temperature=1, n=4)
        options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
        outputs = llm.chat(HELLO, params, **options)[0].outputs
        assert {(o.text, o.finish_reason) for o in outputs} == {("", "tool_calls")}
        return [call for output in outputs for call in output.tool_calls]

    calls = choices()
    assert calls == choices()
    assert len({call.id for call in calls}) == 4
    for call in calls:
        schema = SCHEMA if call.name == "count" else {"const": {}}
        jsonschema.validate(json.loads(call.arguments), schema)


@pytest.mark.parametrize("effort", ["none", "high"])
def test_xml_calls_fit_their_schemas(llm, effort, tmp_path, monkeypatch):
    (template := tmp_path / "xml.jinja").write_text(XML_TOOLS_TEMPLATE)
    frontend = llm._frontend
    monkeypatch.setattr(frontend, "_prompts", PromptBuilder(frontend._model, str(template)))
    (end,) = frontend.tokenize("</think>")
    params = SamplingParams(seed=3, temperature=1, n=4, logit_bias={end: 3})
    options = {"tools": TOOLS, "tool_choice": TOOLS[0], "reasoning_effort": effort}
    outputs = llm.chat(HELLO, params, **options)[0].outputs
    assert any(output.reasoning_content for output in outputs) == (effort == "high")
    for output in outputs:
        (call,) = output.tool_calls
        assert (output.text, output.finish_reason) == ("", "tool_calls")
        assert XML.head("count") in frontend.detokenize(output.token_ids)
        jsonschema.validate(json.loads(call.arguments), SCHEMA)


def test_a_template_that_opens_the_reasoning(llm):
    (end,) = llm._frontend.tokenize("</think>")
    asked = {"structured_outputs": {"choice": ["yes"]}, "temperature": 0}
    params = SamplingParams(**asked, max_tokens=3)
    (cut,) = llm.chat(HELLO, params, chat_template_kwargs={"think": True})[0].outputs
    assert (bool(cut.reasoning_content), cut.text, cut.finish_reason) == (True, "", "length")
    params = SamplingParams(**asked, logit_bias={end: 100})
    (done,) = llm.chat(HELLO, params, chat_template_kwargs={"think": True})[0].outputs
    assert (done.token_ids[0], done.text, done.finish_reason) == (end, "yes", "stop")
    assert llm.generate("hello", params)[0].outputs[0].text == "yes"


def test_tokenize_and_detokenize(llm):
    frontend, text = llm._frontend, "猫 the<|im_end|>"
    assert frontend.detokenize(frontend.tokenize(text)) == text
    messages, options = [user_turn(photo("cat", (96, 64)))], {"tools": TOOLS, "tool_choice": "none"}
    request = frontend.prepare_chat(messages, SamplingParams(), **options)
    assert frontend.tokenize_chat(messages, **options) == list(request.prompt.token_ids)
    assert len(frontend.tokenize_chat([user_turn("X" * 5000)])) > 5000
    with pytest.raises(RequestError, match="characters"):
        frontend.tokenize("X" * 10**6)
    with pytest.raises(RequestError, match="token id -1"):
        frontend.detokenize([-1])


@pytest.mark.parametrize(
    ("sizes", "params", "message"),
    [
        ([], {"n": 5}, "max_n"),
        ([], {"stop": ["a", "b"]}, "max_stop_strings"),
        ([], {"logprobs": True, "top_logprobs": 3}, "max_top_logprobs"),
        ([(64, 64)] * 2, {}, "max_images"),
        ([(101, 100)], {}, "10,000 pixels"),
    ],
)
def test_limits(llm, sizes, params, message):
    with pytest.raises(RequestError, match=message):
        llm.chat([user_turn("hi", *(photo("cat", s) for s in sizes))], SamplingParams(**params))
