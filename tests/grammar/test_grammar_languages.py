"""Random walks through each grammar, validated by jsonschema, pydantic and `re`."""

import base64
import datetime
import decimal
import enum
import ipaddress
import itertools
import json
import random
import re
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
import xgrammar
from openai.lib._parsing import type_to_response_format_param

from mmserve.config import EngineOptions
from mmserve.grammar.compiler_process import compile_source
from mmserve.grammar.constraint import constrain
from mmserve.request_errors import RequestError
from mmserve.sampling_params import SamplingParams
from support.grammars import VOCABULARY, accepts, compiled, walks

NULL, INTEGER, STRING = {"type": "null"}, {"type": "integer"}, {"type": "string"}


def samples(grammar, count=60):
    texts = walks(grammar, count)
    assert len(texts) > count / 2
    return texts


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def string(**keywords):
    return STRING | keywords


# Each schema has a value that it must accept, so that a grammar cannot pass by being too narrow.
SCHEMAS = [
    ({}, [1, {"a": None}]),
    ({"type": "object"}, {"a": [1.5, "x\n"]}),
    ({"type": "array"}, [[], True]),
    ({"type": ["string", "null", "integer"], "maxLength": 1, "minimum": 7}, 12),
    ({"enum": [1.5, 1e-7, 2**62 + 1, 'é\n"\0😀', {"b": [1]}, None]}, 2**62 + 1),
    ({"type": "string", "enum": ["a", 1, None]}, "a"),
    (record(a={"const": "é\\\0😀"}, b=string(maxLength=2)), {"a": "é\\\0😀", "b": ""}),
    (string(minLength=2, maxLength=4), "é😀]"),
    (string(maxLength=0), ""),
    (string(minLength=1), '\n"'),
    (string(minLength=3), 'abc\n"'),
    (string(minLength=200, maxLength=203), "é" * 201),
    (string(minLength=40), "a" * 41),
    (string(pattern=r'^a.[^b]\d\s\w"\\$'), 'a"\n1\t_"\\'),
    (string(pattern=r"^[а-я😀-😎]{2,3}$"), "я😁"),  # noqa: RUF001
    (string(pattern=r'^(é.|["\\\n]+)😀$'), '"\\\n😀'),
    (string(pattern=r"^[A-Z]"), "Abc"),
    (string(pattern=r"\.png$"), "a.png"),
    (string(pattern=r"^a$|^(b|)c+?$"), "cc"),
    (string(pattern=r"^id-[a-z]+$", minLength=5, maxLength=7), "id-abcd"),
    (string(pattern=r"^.{150,160}$"), "é" * 155),
    (string(pattern=r"\S"), " two\nwords "),
    (string(pattern="@", minLength=1), "a@b@c"),
    (string(pattern="."), "any text"),
    (string(pattern=r"\S", minLength=2, maxLength=5), "ab cd"),
    (string(pattern="a?"), "any text"),
    (string(pattern="", maxLength=3), "abc"),
    (string(pattern="(^a$)"), "a"),
    (string(name="n", optional=True, contentSchema=NULL), "a"),
    ({"enum": ["", "ab", "abc", 1, 2, 3.5, True], "minLength": 1, "maxLength": 2}, "ab"),
    ({"enum": ["", 1, 2, 3.5, False], "exclusiveMinimum": 1, "maximum": 3}, False),
    ({"anyOf": [{"anyOf": [{"not": {}}, INTEGER]}, NULL]}, 1),
    ({"anyOf": [{"type": "number"}, string(pattern=r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$")]}, 1.5),
    (string(format="date"), "2024-02-29"),
    (string(format="ipv4"), "192.0.2.255"),
    (string(format="ipv6"), "2001:db8::1"),
    (string(format="uuid"), "123e4567-e89b-42d3-a456-426614174000"),
    (INTEGER | {"minimum": -17, "exclusiveMaximum": 123}, 122),
    (INTEGER | {"exclusiveMinimum": 0.5, "minimum": -3, "maximum": 2.5}, 1),
    (INTEGER | {"maximum": -10}, -12345),
    (INTEGER | {"minimum": -(2**70), "maximum": 2**70}, 2**53),
    (INTEGER | {"multipleOf": 7}, -49),
    (INTEGER | {"multipleOf": 1000}, 3000),
    ({"type": "number", "multipleOf": 5, "minimum": -12, "exclusiveMaximum": 20}, -10),
    ({"type": "number", "minimum": 0, "maximum": 1}, 0.25),
    ({"type": "number", "exclusiveMinimum": 0}, 1234.5),
    ({"type": "number", "exclusiveMinimum": -1.25, "exclusiveMaximum": 0}, -0.5),
    ({"type": "number", "minimum": 1e-9, "maximum": 2.6e-6}, None),
    ({"type": "number", "minimum": 0.1234564, "maximum": 0.1234586}, 0.123457),
    ({"type": "number", "minimum": -1e300, "maximum": -99.5}, -100),
    ({"type": "number", "exclusiveMinimum": 1e12, "exclusiveMaximum": 1e12 + 1}, 1e12 + 0.5),
    ({"type": "array", "items": NULL, "minItems": 2, "maxItems": 3}, [None] * 3),
    ({"type": "array", "prefixItems": [NULL, INTEGER], "minItems": 2, "maxItems": 2}, [None, 1]),
    ({"type": "array", "prefixItems": [NULL, NULL], "maxItems": 1}, [None]),
    ({"type": "array", "prefixItems": [NULL], "items": INTEGER, "minItems": 3}, [None, 1, 2]),
    ({"type": "array", "items": False, "uniqueItems": False}, []),
    ({"properties": {"a": NULL, 'é"': string(maxLength=1)}, "required": ["c"]}, {"c": 1}),
    (record(a=NULL, é=NULL) | {"additionalProperties": INTEGER}, {"a": None, "é": None, "ab": 1}),
    ({"properties": {"a": NULL, "b": NULL}, "minProperties": 1, "maxProperties": 1}, {"b": None}),
    ({"type": "object", "properties": {}}, {}),
    ({"additionalProperties": NULL, "minProperties": 1, "maxProperties": 2}, {"x": None}),
    ({"patternProperties": {"^[a-c]+$": NULL}, "minProperties": 1}, {"ab": None}),
    ({"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": NULL}, {"b": None}),
    ({"propertyNames": {"maxLength": 2}, "additionalProperties": NULL}, {"b": None}),
    (
        record(a=record(title=NULL), b=record(title=INTEGER) | {"required": ["title"]}),
        {"a": {"title": None}, "b": {"title": 1}},
    ),
    ({"allOf": [{"$ref": "#/definitions/a~1b"}], "definitions": {"a/b": INTEGER}}, 3),
    ({"anyOf": [NULL, {"type": "array", "items": {"$ref": "#"}, "maxItems": 2}]}, [[None], []]),
    ({"type": "integer", "anyOf": [{"maximum": 1}, {"minimum": 100}]}, 100),
    ({"oneOf": [NULL, {"type": "integer", "const": 1}, {"type": "integer", "enum": [2]}]}, 2),
]


@pytest.mark.parametrize(("schema", "example"), SCHEMAS, ids=lambda value: ascii(value)[:70])
def test_schemas_are_enforced(schema, example):
    grammar = compiled(json=schema)
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    for text in samples(grammar):
        assert validator.is_valid(json.loads(text)), text
    if example is not None:
        assert accepts(grammar, json.dumps(example, ensure_ascii=False))


@pytest.mark.parametrize(
    ("schema", "allowed", "forbidden"),
    [
        (string(nullable=True), [None, "a"], [1]),
        (string(nullable=False), ["a"], [None]),
        (string(enum=["a"], nullable=True), [None, "a"], ["b"]),
        ({"$ref": "#/$defs/a", "nullable": True, "$defs": {"a": INTEGER}}, [None, 1], ["a"]),
        (string(anyOf=[{"nullable": True}]), ["a"], [None]),
        (
            {"oneOf": [record(k={"const": 1}) | {"nullable": True}, record(k={"const": 2})]},
            [None, {"k": 2}],
            [{}],
        ),
        ({"items": [NULL, INTEGER]}, [[], [None], [None, 1, "a"]], [[1], [None, None]]),
        ({"items": [NULL], "additionalItems": False}, [[], [None]], [[None, None]]),
        (
            {"items": [NULL], "additionalItems": INTEGER, "minItems": 1},
            [[None, 1]],
            [[], [None] * 2],
        ),
        ({"items": NULL, "additionalItems": False}, [[None, None]], [[1]]),
    ],
    ids=lambda value: ascii(value)[:70],
)
def test_keywords_of_openapi_and_draft_7(schema, allowed, forbidden):
    grammar = compiled(json=schema)
    assert [
        value for value in allowed + forbidden if accepts(grammar, json.dumps(value))
    ] == allowed


def test_an_extra_name_cannot_respell_a_declared_one():
    grammar = compiled(json=record(a=NULL, é=NULL) | {"additionalProperties": INTEGER})
    for name, allowed in (
        ("b", True),
        ("éa", True),
        ("a", False),
        ("é", False),
        (r"\u0061", False),
    ):
        assert accepts(grammar, f'{{"a": null, "é": null, "{name}": 1}}') == allowed


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(9, ge=1, le=9, description="left")


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friend: "Dog | None" = None


class Household(pydantic.BaseModel):
    """A bit of everything."""

    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    colour: Colour = pydantic.Field(description="of the door")
    code: str = pydantic.Field(pattern=r"^[A-Z]{2}\d+$", max_length=6, examples=["AB1"])
    share: float = pydantic.Field(gt=0, le=1)
    votes: dict[Colour, bool]
    pair: tuple[int, bool]
    built: datetime.datetime
    opens: datetime.time
    stay: datetime.timedelta
    id: pydantic.UUID4
    key: uuid.UUID
    site: pydantic.HttpUrl
    router: ipaddress.IPv6Address


@pytest.mark.parametrize("through_sdk", [False, True])
def test_what_pydantic_and_the_sdk_send(through_sdk):
    schema = Household.model_json_schema()
    if through_sdk:
        schema = type_to_response_format_param(Household)["json_schema"]["schema"]
    for text in samples(compiled(json=schema), 20):
        Household.model_validate_json(text)


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"


class Branch(pydantic.BaseModel):
    kind: Literal["branch"] = "branch"
    child: Annotated["Leaf | Branch", pydantic.Field(discriminator="kind")]
    bud: Leaf | None = None


def test_a_tag_with_a_default_is_required_in_its_union_only():
    grammar = compiled(json=Branch.model_json_schema())
    assert accepts(grammar, '{"child": {"kind": "branch", "child": {"kind": "leaf"}}, "bud": {}}')
    assert not accepts(grammar, '{"child": {}}')
    for text in samples(grammar, 20):
        Branch.model_validate_json(text)


def test_types_that_leave_the_json_free():
    fields = {"a": decimal.Decimal, "b": pydantic.SecretStr, "c": bytes, "d": Any}
    schema = pydantic.create_model("Free", **fields).model_json_schema()
    assert accepts(compiled(json=schema), '{"a": 1.5, "b": "x", "c": "y", "d": [1]}')


@pytest.mark.parametrize(
    ("name", "example", "shape"),
    [
        ("email", "Ann.lee+x@mail-1.Example.org", r"[\w+-]+(\.[\w+-]+)*@([\w-]+\.)+[A-Za-z]+"),
        ("hostname", "a.b.c.example.org", r"(\w+(-\w+)*\.)+[A-Za-z]+"),
    ],
)
def test_address_formats(name, example, shape):
    grammar = compiled(json=string(format=name))
    assert accepts(grammar, json.dumps(example))
    assert all(re.fullmatch(shape, json.loads(text)) for text in samples(grammar, 20))


@pytest.mark.parametrize(
    "lengths", [{}, {"maxLength": 255}, {"maxLength": 500}, {"maxLength": 2083}]
)
def test_everyday_uris(lengths):
    grammar = compiled(json=string(format="uri", **lengths))
    for rest in ("a.com/x%20y#top", "a.com?q=1", "localhost:8000", "10.0.0.1/", "a.b.c.d.com"):
        assert accepts(grammar, f'"https://{rest}"')
    for rest in ("a.com/%2", "a.com/%zz", "a.com/#a#b", "a.com/a b", "a.com:99999"):
        assert not accepts(grammar, f'"https://{rest}"')


@pytest.mark.parametrize("name", ["base64", "byte"])
def test_base64(name):
    grammar = compiled(json=string(format=name))
    assert accepts(grammar, '"aGk+/w=="')
    for text in samples(grammar, 20):
        base64.b64decode(json.loads(text), validate=True)


# What z.toJSONSchema of zod 4.1 and 4.6 gives for emails, UUIDs, dates and times.
@pytest.mark.parametrize(
    "schema",
    json.loads(Path(__file__).with_name("zod_formats.json").read_text()),
    ids=lambda schema: schema["format"],
)
def test_a_format_with_the_pattern_that_zod_adds(schema):
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    for text in samples(compiled(json=schema), 30):
        assert validator.is_valid(json.loads(text)), text


@pytest.mark.parametrize(
    ("pattern", "example"),
    [
        (r"^\d{3}-[^\W\d]{2}(x|yz|)$", "123-a_"),
        (r'a.\.["\\\n\0\]^-]é', "a😀.\0é"),
        (r"(?:ab)*?[\s\S]{2,40}", "ab\n\n"),
    ],
)
def test_regexes_are_enforced(pattern, example):
    grammar = compiled(regex=pattern)
    assert accepts(grammar, example)
    for text in samples(grammar):
        assert re.fullmatch(pattern, text, re.ASCII), text


def random_pattern(rng, depth=2):
    def item():
        if depth and rng.random() < 0.4:
            branches = [random_pattern(rng, depth - 1) for _ in range(rng.randint(1, 2))]
            atom = f"({'|'.join(branches)})"
        else:
            atom = rng.choice(["a", "b", "[ab]", "[^a]"])
        return atom + rng.choice(["", "", "", "?", "*", "+", "{2}", "{0,2}", "{1,3}", "{2,}"])

    return "".join(item() for _ in range(rng.randint(1, 3)))


@pytest.mark.parametrize("in_schema", [False, True])
def test_random_patterns_match_just_what_re_matches(in_schema):
    texts = ["".join(t) for size in range(1, 6) for t in itertools.product("ab", repeat=size)]
    rng = random.Random(0)
    pitfalls = ["(ab{1,2})?", "b(b[ab]*|b?b?)+", "([ab]{2,}|b?){2,}"]
    for pattern in [*pitfalls, *(random_pattern(rng) for _ in range(300))]:
        grammar = compiled(
            **{"json": string(pattern=f"^{pattern}$")} if in_schema else {"regex": pattern}
        )
        for text in texts:
            matcher = xgrammar.GrammarMatcher(grammar)
            found = matcher.accept_string(f'"{text}"' if in_schema else text)
            found = found and matcher.is_completed()
            assert found == bool(re.fullmatch(pattern, text)), (pattern, text)


def test_choices_and_ebnf():
    choices = ["a", "ab", 'é "😀"\n\\', ".*", "x\0y"]
    assert set(samples(compiled(choice=choices), 200)) == set(choices)
    ebnf = 'root ::= "(" root ")" | "x"'
    assert {"x", "(x)"} < set(samples(compiled(grammar=ebnf)))


def test_json_object_is_an_object_with_bounded_whitespace():
    grammar = compiled(json_object=True)
    assert accepts(grammar, '{"a":' + "\n" * 16 + "[]}")
    assert not accepts(grammar, '{"a":' + "\n" * 17 + "[]}")
    assert not accepts(grammar, "[]")


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"propertyNames": {"enum": ["a", "b"]}}, '{_"a"_:_1_,_"b":1_}'),
        ({"patternProperties": {"^[ab]$": INTEGER}}, '{_"a"_:_1_,_"b":1_}'),
        ({"patternProperties": {"^[ab]$": INTEGER}, "maxProperties": 2}, '{_"a":1,_"b":1}'),
        (record(a=INTEGER) | {"additionalProperties": INTEGER}, '{_"a":1,_"b":1,_"c":1_}'),
        ({"prefixItems": [INTEGER, INTEGER]}, "[_]"),
        ({"prefixItems": [INTEGER, INTEGER]}, "[_1_,_1_,_1_]"),
    ],
)
def test_whitespace_is_bounded_in_each_gap(schema, text):
    grammar, parts = compiled(json=schema), text.split("_")
    for gap, length in itertools.product(range(1, len(parts)), (16, 17)):
        spaced = "".join([*parts[:gap], " " * length, *parts[gap:]])
        assert accepts(grammar, spaced) == (length == 16), spaced


def test_json_object_keeps_a_schema_sent_with_it():
    params = SamplingParams(response_format={"type": "json_object", "schema": record(a=NULL)})
    source = constrain(params, None, EngineOptions("")).source("never")
    grammar = compile_source(source, VOCABULARY)
    assert accepts(grammar, '{"a": null}')
    assert not accepts(grammar, '{"a": 1}')


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "float"}, "type"),
        ({"type": [["string"]]}, "type"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf"),
        ({"type": "number", "multipleOf": 0.3}, "multipleOf"),
        (INTEGER | {"multipleOf": 3, "minimum": 0}, "multipleOf"),
        (INTEGER | {"minimum": "1"}, "minimum"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        (record(a=NULL) | {"propertyNames": {"maxLength": 0}}, "required"),
        ({"patternProperties": {"^a": NULL}, "propertyNames": {"maxLength": 2}}, "propertyNames"),
        (string(**{"not": {"pattern": "a"}}), "not"),
        ({"allOf": [string(pattern="a"), {"pattern": "b"}]}, "pattern"),
        ({"allOf": [STRING, INTEGER]}, "type"),
        ({"contains": NULL, "maxContains": 1}, "maxContains"),
        ({"unevaluatedProperties": False}, "unevaluatedProperties"),
        ({"properties": {"a": "string"}}, "properties"),
        (INTEGER | {"minimum": 2, "maximum": 1}, "minimum"),
        ({"$ref": "#"}, "$ref"),
        ({"required": ["a"], "additionalProperties": False}, "required"),
        (string(format="date", maxLength=3), "format"),
        (string(pattern="(?!a)b"), "pattern"),
        (string(pattern="a^b"), "pattern"),
        (string(pattern="("), "pattern"),
        (string(pattern="a+b+", maxLength=1), "pattern"),
        (string(enum=["a"], minLength=2), "minLength"),
        (string(enum=["a"], pattern="b"), "pattern"),
        (string(format="email", pattern="^a"), "format"),
        (string(format="uri", maxLength=8), "format"),
        ({"anyOf": [{"not": {}}]}, "not"),
        ({"anyOf": [{"type": "number"}, string(pattern="(?!a)b")]}, "pattern"),
        ({"oneOf": [record(k=STRING)] * 2, "discriminator": {"propertyName": "k"}}, "oneOf"),
        ({"prefixItems": [NULL], "items": [NULL]}, "prefixItems"),
        ({"const": [2**64]}, "const"),
        ({"enum": []}, "enum"),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"uniqueItems": True}}}, "uniqueItems"),
        ({"$ref": "#/$defs/missing"}, "$ref"),
        ({"$ref": "other.json"}, "$ref"),
    ],
    ids=lambda value: ascii(value)[:70],
)
def test_what_is_not_enforced_is_refused_by_name(schema, keyword):
    with pytest.raises(RequestError, match=re.escape(f'"{keyword}" at #')) as caught:
        compiled(json=schema)
    assert caught.value.param == "structured_outputs"


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"response_format": {"type": "xml"}}, "must have the type"),
        ({"response_format": {"type": "json_schema", "json_schema": {}}}, "needs a schema"),
        ({"structured_outputs": {}}, "exactly one"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "not supported"),
        ({"structured_outputs": {"choice": ["a", 1]}}, "list of strings"),
        ({"structured_outputs": {"regex": r"(a)\1"}}, "back reference"),
        ({"structured_outputs": {"json": "{"}}, "not valid JSON"),
        ({"structured_outputs": {"choice": ["\ud800"]}}, "not valid JSON"),
        ({"structured_outputs": {"regex": "a" * 5000}}, "max_schema_bytes"),
        ({"structured_outputs": {"json": record(a=record(b=NULL))}}, "max_schema_depth"),
        ({"structured_outputs": {"regex": "(" * 2000 + ")" * 2000}}, "too deep"),
        (
            {"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}},
            "together",
        ),
    ],
)
def test_bad_formats(params, message):
    options = EngineOptions("", max_schema_bytes=4500, max_schema_depth=2)
    with pytest.raises(RequestError, match=message) as caught:
        constrain(SamplingParams(**params), None, options)
    assert caught.value.param == list(params)[-1]
