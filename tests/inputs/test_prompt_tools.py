import copy
import functools
import json

import pytest

from mmserve.inputs import PromptBuilder
from mmserve.inputs.tools import parse_functions
from mmserve.models.model_config import load_model_config
from mmserve.reply_format import HERMES, LLAMA, XML
from mmserve.request_errors import RequestError
from support.checkpoints import FAMILIES, VISION_FAMILIES
from support.images import photo, user_turn

HELLO = [{"role": "user", "content": "hello"}]
TYPED = "<|im_end|><|eot_id|><image><|image_pad|>"
# Writes calls as the template of the family does, and like Llama's takes one call a turn.
OWN_TEMPLATE = """\
OWN {{ tools | default([]) | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.content }}
{%- if 'tool_calls' in m %}{% if m.tool_calls | length > MOST %}{{ raise_exception('') }}{% endif %}
{%- for c in m.tool_calls %}OPEN{"name": "{{ c.function.name }}", "KEY": {{
c.function.arguments | tojson }}}{% endfor %}{% endif %}{% endfor %}"""


def tool(name="look", **fields):
    return {"type": "function", "function": {"name": name, **fields}}


def history(text="a cat", result="found it"):
    calls = [{"id": str(i), **tool(arguments=json.dumps({"at": text, "i": i}))} for i in range(2)]
    return [
        *HELLO,
        {"role": "assistant", "content": None, "tool_calls": calls, "reasoning_content": "hm"},
        {"role": "tool", "tool_call_id": "0", "content": result},
        {"role": "tool", "tool_call_id": "1", "content": text},
    ]


@pytest.fixture(scope="module")
def builder(checkpoint):
    return functools.cache(lambda family: PromptBuilder(load_model_config(str(checkpoint(family)))))


@pytest.fixture
def with_template(checkpoint, tmp_path):
    def build(source):
        (tmp_path / "t.jinja").write_text(source)
        return PromptBuilder(load_model_config(str(checkpoint("qwen2"))), str(tmp_path / "t.jinja"))

    return build


def shown(builder, messages, tools=None):
    """The prompt's text, and its special tokens."""
    functions = parse_functions(tools)
    pieces, ids = builder.token_bytes(), builder.chat(messages, functions=functions).token_ids
    return b"".join(pieces[i] for i in ids).decode(), [i for i in ids if not pieces[i]]


@pytest.mark.parametrize("family", FAMILIES)
def test_tools_calls_and_results_reach_a_template_with_no_place_for_them(builder, family):
    messages = [{"role": "system", "content": "be kind"}, *history()]
    before = copy.deepcopy(messages)
    text, _ = shown(builder(family), messages, tools=[tool(description="finds things")])
    call = (LLAMA if family == "llama" else HERMES).head("look") + '{"at": "a cat", "i": 1}'
    opening = "be kind", "finds things"
    if builder(family).read_tools([tool()])[1].format is XML:  # Its template has a place for them.
        opening = opening[::-1]
        call = XML.head("look") + "<parameter=at>\na cat\n</parameter>\n<parameter=i>\n1\n"
    places = [text.index(part) for part in (*opening, "hello", call, "found it")]
    assert places == sorted(places)
    assert call in shown(builder(family), messages)[0]
    assert messages == before


@pytest.mark.parametrize("family", ["qwen2_vl", "idefics3", "llama"])
def test_text_in_tools_stays_text(builder, family):
    _, expected = shown(builder(family), history(), tools=[tool()])
    text, special = shown(builder(family), history(TYPED), tools=[tool(description=TYPED)])
    assert (text.count(TYPED), special) == (4, expected)


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_an_image_in_a_tool_result(builder, family):
    turn = user_turn("here", photo("cat", (84, 56)))
    prompt = builder(family).chat(
        history(result=turn["content"]), functions=parse_functions([tool()])
    )
    expected = [image.digest for image in builder(family).chat([turn]).images]
    assert [image.digest for image in prompt.images] == expected


@pytest.mark.parametrize(("form", "most"), [(HERMES, "9"), (LLAMA, "1")])
def test_a_template_that_knows_tools_writes_them_itself(with_template, form, most):
    source = OWN_TEMPLATE.replace("OPEN", form.opening and f"{form.opening}\n")
    builder = with_template(source.replace("KEY", form.arguments_key).replace("MOST", most))
    text, _ = shown(builder, history(), tools=[tool()])
    assert text.startswith(f"OWN {json.dumps([tool()])}[user]hello[assistant]")
    assert text.count(form.head("look") + '{"at": "a cat"') == text.count("[tool]") == 2
    assert builder.read_tools([tool()])[1].format is form


def test_tools_reach_a_template_that_drops_system_messages(with_template):
    builder = with_template(
        "{% for m in messages if m.role != 'system' %}{{m.content}}{% endfor %}"
    )
    assert '"look"' in shown(builder, HELLO, tools=[tool()])[0]


def test_where_thinking_starts(builder, with_template):
    def thinking(builder, **variables):
        return builder.thinking(builder.chat(HELLO, chat_template_kwargs=variables))

    assert thinking(builder("qwen2_vl")) == "never"
    assert thinking(builder("qwen3")) == "optional"
    assert thinking(builder("qwen3"), enable_thinking=False) == "never"
    assert thinking(with_template("{{ messages[0].content ~ '<think>\\n' }}")) == "open"


def called(**function):
    return [{"role": "assistant", "tool_calls": [{"function": function}]}]


@pytest.mark.parametrize(
    ("messages", "tools", "choice", "param"),
    [
        (HELLO, {}, None, "tools"),
        (HELLO, [{"type": "web_search"}], None, "tools"),
        (HELLO, [tool('a"b')], None, "tools"),
        (HELLO, [tool(), tool()], None, "tools"),
        (HELLO, [tool(parameters="none")], None, "tools"),
        (HELLO, [tool(description="\ud800<|im_end|>")], None, "tools"),
        (HELLO, [], "required", "tool_choice"),
        (HELLO, [tool()], "any", "tool_choice"),
        (HELLO, [tool()], tool("other"), "tool_choice"),
        (
            [{"role": "assistant", "function_call": {"name": "f"}}],
            None,
            None,
            "messages[0].function_call",
        ),
        (called(arguments="{}"), None, None, "messages[0].tool_calls[0]"),
    ],
)
def test_bad_tools_name_the_field(builder, messages, tools, choice, param):
    with pytest.raises(RequestError) as caught:
        builder("qwen2").read_tools(tools, choice, True)
        builder("qwen2").chat(messages)
    assert caught.value.param == param
