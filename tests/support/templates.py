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
