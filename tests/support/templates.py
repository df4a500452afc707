"""Chat templates with the habits of published ones, and builders that use them."""

import functools
import shutil
from dataclasses import replace
from pathlib import Path

from tokenizers import Tokenizer

from mmserve.inputs import PromptBuilder
from mmserve.loading.folder import read_chat_template
from mmserve.models.model_config import load_model_config

PUBLISHED = Path(__file__).parents[3] / "shared" / "model-configs"

# Like DeepSeek's: the last system message goes first, its markers are not special tokens, it drops
# earlier reasoning, and it always opens <think>.
LAST_SYSTEM = """\
{% for m in messages if m.role == 'system' %}{{ m.content if loop.last }}{% endfor %}
{%- for m in messages %}
{% if m.role == 'user' %}{{ '<|User|>' + m.content }}{% endif %}
{% if m.role == 'assistant' %}<|Bot|>{{ m.content.split('</think>')[-1] }}<|im_end|>{% endif %}
{% if m.role == 'tool' %}{{ '<|Output|>' + m.content }}{% endif %}
{% endfor %}{% if add_generation_prompt %}<|Bot|><think>{{ '\\n' }}{% endif %}"""

# Like Llama 3's: it trims, and shows a call in place of its message's text.
CALL_OR_TEXT = """\
{{ tools | default('') | tojson }}{% for m in messages if m.role != 'function' %}
<|im_start|>{{ m.role }} {% if 'tool_calls' in m %}{% set call = m.tool_calls[0].function %}
{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}
{%- else %}{{ m.content | trim }}{% endif %}<|im_end|>{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant {% endif %}"""

# Like Gemma's and Mistral's.
ALTERNATING = """\
{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}
{{ raise_exception('roles must alternate') }}{% endif %}{{ '[' + m.role + ']' + m.content }}
{% endfor %}"""

# It reads the first text part alone, and of the assistant only parts.
FIRST_PART = """\
{% for m in messages if m.role in ('system', 'user', 'assistant') %}[{{ m.role }}]
{% if m.content is string and m.role != 'assistant' %}{{ m.content }}
{% elif m.content %}{{ m.content[0].text }}{% endif %}{% endfor %}"""

# Like Qwen3's: the final assistant's turn gets a <think> part, and thinking has a switch.
THINKING = """\
{% if reasoning_effort == 'max' %}{{ raise_exception('too much') }}{% endif %}
{{ reasoning_effort }}{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}
{%- if m.role == 'assistant' and loop.last %}
{{ '<think>\\n' + m.reasoning_content | default('') + '\\n</think>\\n\\n' }}{% endif %}
{{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}{% endif %}"""

# Like Qwen3.5's: calls are XML with Python's scalars, reasoning before the last question is dropped
# unless `preserve_thinking`, and the prompt opens <think>. Like 3.8's, it takes only some efforts.
XML_TOOLS_TEMPLATE = """\
{% macro show(m) %}
{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}
{% if part.type == 'text' %}{{ part.text }}
{%- elif m.role == 'system' %}{{ raise_exception('no pictures in instructions') }}
{%- elif part.type == 'video' %}<|vision_start|><|video_pad|><|vision_end|>
{%- else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}
{% endfor %}{% endif %}
{% endmacro %}
{% set thinks = enable_thinking is not false %}
{% if thinks and reasoning_effort is defined %}
{% if reasoning_effort not in ('low', 'medium', 'xhigh') %}{{ raise_exception('no such effort') }}
{% endif %}
<|im_start|>system
Effort: {{ reasoning_effort }}<|im_end|>
{% endif %}
{% if tools %}
<|im_start|>system
Tools: {{ tools | tojson }}<|im_end|>
{% endif %}
{% set question = namespace(index=-1) %}
{% for m in messages %}{% if m.role == 'user' %}{% set question.index = loop.index0 %}{% endif %}
{% endfor %}
{% if question.index < 0 %}{{ raise_exception('nobody asked') }}{% endif %}
{% for m in messages %}
{% set text = show(m) | trim %}
{% if m.role == 'user' or (m.role == 'system' and loop.first) %}
<|im_start|>{{ m.role }}
{{ text }}<|im_end|>
{% elif m.role == 'tool' %}
<|im_start|>user
<tool_response>
{{ text }}
</tool_response><|im_end|>
{% elif m.role == 'assistant' %}
{% set thought, _, text = text.rpartition('</think>') %}
{% set text = text | trim %}
<|im_start|>assistant
{% if preserve_thinking or loop.index0 > question.index %}
<think>
{{ m.reasoning_content | default(thought.replace('<think>', '')) | trim }}
</think>

{% endif %}
{{ text }}{% for call in m.tool_calls %}
{{ '\\n' if not loop.first else '\\n\\n' if text }}<tool_call>
<function={{ call.function.name }}>
{% for key, value in call.function.arguments | items %}
<parameter={{ key }}>
{{ value | tojson if value is iterable and value is not string else value }}
</parameter>
{% endfor %}
</function>
</tool_call>{% endfor %}<|im_end|>
{% else %}{{ raise_exception('no place for this role') }}{% endif %}
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
<think>
{{ '' if thinks else '\\n</think>\\n\\n' }}{% endif %}"""


def published_templates():
    """Each different one, by the name of a model that has it."""
    folders = sorted(PUBLISHED.iterdir()) if PUBLISHED.exists() else []
    names = {read_chat_template(folder): folder.name for folder in folders}
    return {name: source for source, name in names.items() if source}


def make_builder(model, folder, template, added_tokens=(), **options):
    """For a copy of `model` with another template, and more tokens that are not special."""
    shutil.copytree(model, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safet*"))
    (folder / "chat_template.jinja").write_text(template)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(list(added_tokens))
    tokenizer.save(str(folder / "tokenizer.json"))
    return PromptBuilder(replace(load_model_config(str(model)), path=folder), **options)


@functools.cache
def _spellings(builder):
    names = builder.special_token_bytes()
    return [names.get(i, data) for i, data in enumerate(builder.token_bytes())]


def prompt_text(builder, prompt):
    """With special tokens by name."""
    return b"".join(_spellings(builder)[i] for i in prompt.token_ids).decode()
