"""How a model writes its reasoning and tool calls, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class CallFormat:
    """How a model writes tool calls: each is a JSON object between two tags, if it has tags."""

    opening: str
    closing: str
    arguments_key: str
    separator: str
    one_call_per_message: bool = False  # The format's chat templates refuse a message with more.

    def head(self, name: str) -> str:
        tag = self.opening and f"{self.opening}\n"
        return f'{tag}{{"name": "{name}", "{self.arguments_key}": '

    @property
    def tail(self) -> str:
        return "}" + (self.closing and f"\n{self.closing}")


HERMES = CallFormat("<tool_call>", "</tool_call>", arguments_key="arguments", separator="\n")
LLAMA = CallFormat("", "", arguments_key="parameters", separator="; ", one_call_per_message=True)


@dataclass(frozen=True)
class XmlCallFormat(CallFormat):
    """Qwen3.5's: a tag for the function and for each parameter, whose strings have no quotes."""

    value_end: str = "\n</parameter>"

    def head(self, name: str) -> str:
        return f"{self.opening}\n<function={name}>\n"

    @property
    def tail(self) -> str:
        return f"</function>\n{self.closing}"


XML = XmlCallFormat(HERMES.opening, HERMES.closing, arguments_key="", separator="\n")
# The words that an XML call may have as a value, with their JSON. Some templates print Python's.
XML_WORDS = {"True": "true", "False": "false", "None": "null"}
XML_WORDS |= {word: word for word in XML_WORDS.values()}
JSON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", float: "number"}
JSON_TYPES |= {int: "integer", type(None): "null"}


@dataclass(frozen=True)
class ValueTypes:
    """What the text of one parameter in an XML call may stand for."""

    names: frozenset[str] = frozenset(JSON_TYPES.values())
    strings: frozenset[str] = frozenset()  # An enum's, which stay strings whatever they look like.
    takes_quotes: bool = False  # The grammar may write a string as JSON, to tell it from a number.
    ends_in_line: bool = False  # The grammar cannot demand a line break before </parameter>.


ANY_VALUE = ValueTypes()


@dataclass(frozen=True)
class ParameterTypes:
    """The types of one function's parameters."""

    declared: Mapping[str, ValueTypes] = field(default_factory=dict)
    others: ValueTypes = ANY_VALUE
    are_enforced: bool = False  # A grammar guarantees that each value has one of its types.

    def of(self, name: str) -> ValueTypes:
        return self.declared.get(name, self.others)


@dataclass(frozen=True)
class Tools:
    """The functions that an answer may call."""

    functions: dict[str, dict[str, Any]]  # OpenAI's definitions, by name
    format: CallFormat
    required: bool
    parallel: bool
    types: Mapping[str, ParameterTypes] = field(default_factory=dict)  # By name, for XML calls.


# Whether an answer never has a <think> part, may open one, or starts inside one.
Thinking = Literal["never", "optional", "open"]


@dataclass(frozen=True)
class ReplyFormat:
    """Tells ReplyParser which reasoning and tool calls to look for in a chat answer."""

    thinking: Thinking = "never"
    calls: CallFormat | None = None
    function_names: tuple[str, ...] = ()
    calls_follow_text: bool = False  # If false, calls can only start the answer.
    calls_are_constrained: bool = False  # A grammar guarantees that each call is well formed.
    types: Mapping[str, ParameterTypes] = field(default_factory=dict)  # By name, for XML calls.
