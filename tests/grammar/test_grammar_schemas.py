"""Realistic schemas: a grammar generates only valid values, and rewriting takes bounded work."""

import json
import random
import re
import threading
from decimal import Decimal
from pathlib import Path

import pytest

from mmserve.grammar import schema_keywords
from mmserve.grammar.pattern import search
from mmserve.grammar.schema import SchemaSet
from mmserve.grammar.schema_formats import FORMATS
from mmserve.grammar.schema_keywords import Budget
from mmserve.request_errors import Cancelled, RequestError
from support.grammars import LARGE_SCHEMA_WEIGHTS, accepts, compiled, json_validator, walks
from support.random_schemas import PATTERNS, random_schema

SAMPLES = Path(__file__).parents[3] / "shared" / "schema-samples" / "schemas.jsonl"
NULL, INTEGER, STRING = {"type": "null"}, {"type": "integer"}, {"type": "string"}
DRAFT_3, DRAFT_4 = ({"$schema": f"http://json-schema.org/draft-0{n}/schema#"} for n in (3, 4))
A, B = {"required": ["a"]}, {"required": ["b"]}


def fields(**properties):
    return {"type": "object", "properties": properties}


def record(**properties):
    return fields(**properties) | {"required": list(properties)}


def check_walks(schema, count):
    """Returns the grammar, and how many texts were validated."""
    grammar, is_valid = compiled(json=schema), json_validator(schema)
    texts = walks(grammar, count, 400, LARGE_SCHEMA_WEIGHTS)
    for text in texts:
        assert is_valid(text), (schema, text)
    return grammar, len(texts)


def rewritten(schema):
    schemas = SchemaSet(32)
    schemas.add(schema)
    return schemas


AB = fields(a=INTEGER, b=INTEGER)
NESTED_ID = {"$id": "inner", "$defs": {"v": NULL}, "items": {"$ref": "#/$defs/v"}}
# Each schema has values that it must accept, so that a grammar cannot pass by being too narrow.
CASES = [
    (STRING | {"id": "x", "self": {"a": 1}, "readonly": True, "endsWith": "z"}, ["a"]),
    (STRING | {"format": "colour"}, ["any"]),
    ({"format": "utc-millisec", "title": "t"}, [1, "a"]),
    ({"$ref": "#/$defs/a", "$defs": {"a": INTEGER}, "minimum": 1}, [1]),
    ({"$ref": "#/$defs/a", "$defs": {"a": AB}, "required": ["b"]}, [{"b": 1}, {"a": 1, "b": 1}]),
    (DRAFT_4 | {"$ref": "#/definitions/a", "definitions": {"a": INTEGER}, "type": "object"}, [1]),
    (DRAFT_4 | {"items": {"$ref": "#n"}, "definitions": {"a": NULL | {"id": "#n"}}}, [[None]]),
    ({"$id": "urn:x", "items": {"$ref": "urn:x#/$defs/a"}, "$defs": {"a": NULL}}, [[None]]),
    ({"$ref": "inner", "$defs": {"v": INTEGER, "i": NESTED_ID}}, [[None]]),
    (DRAFT_4 | INTEGER | {"minimum": 0, "exclusiveMinimum": True, "maximum": 2}, [1, 2]),
    (DRAFT_4 | INTEGER | {"maximum": 2, "exclusiveMaximum": False}, [2]),
    (DRAFT_3 | fields(a={"type": "any", "required": True}, b={"required": False}), [{"a": []}]),
    (DRAFT_3 | fields(b=NULL) | {"extends": fields(a=INTEGER)}, [{"a": 1, "b": None}]),
    ({"allOf": [record(a=INTEGER), fields(a={"maximum": 3}, b=NULL)]}, [{"a": 3, "b": None}]),
    ({"allOf": [fields(a=NULL) | {"additionalProperties": False}, fields(b=NULL)]}, [{"a": None}]),
    ({"allOf": [{"items": INTEGER}, {"prefixItems": [{"maximum": 0}], "minItems": 1}]}, [[0, 5]]),
    ({"allOf": [{"enum": [1, 2, True]}, {"enum": [1.0, 3]}]}, [1]),
    (AB | {"anyOf": [A, B]}, [{"a": 1}, {"b": 1}, {"a": 1, "b": 1}]),
    (AB | {"oneOf": [A, B]}, [{"a": 1}, {"b": 1}]),
    (AB | {"not": {"required": ["a", "b"]}}, [{}, {"a": 1}, {"b": 1}]),
    (AB | {"dependentRequired": {"a": ["b"]}}, [{}, {"b": 1}, {"a": 1, "b": 1}]),
    (DRAFT_4 | AB | {"dependencies": {"a": fields(b={"maximum": 0})}}, [{"b": 1}, {"a": 1}]),
    (AB | A | {"if": fields(a={"minimum": 5}), "then": B}, [{"a": 4}, {"a": 5, "b": 1}]),
    (AB | {"minProperties": 2}, [{"a": 1, "b": 1}]),
    ({"oneOf": [record(a=NULL), record(b=NULL)]}, [{"a": None}, {"b": None}]),
    ({"oneOf": [fields(k={"const": 1}), fields(k={"const": 2})]}, [{"k": 1}, {"k": 2}]),
    ({"oneOf": [record(k={"const": 1}), record(k={"enum": [2, 1.0]})]}, [{"k": 2}]),
    ({"oneOf": [{"enum": ["auto"]}, STRING | {"pattern": "^[0-9]+$"}]}, ["auto", "12"]),
    ({"type": "array", "oneOf": [{"items": NULL}, {"items": INTEGER}]}, [[None], [1, 2]]),
    (INTEGER | {"oneOf": [{"maximum": 5}, {"minimum": 3}]}, [2, 6]),
    (STRING | {"not": {"enum": ["a", "ab"]}}, ["", "b", "abc"]),
    ({"not": NULL}, [1, "a", {}]),
    (fields(a={"type": "object", "enum": ["x"]}, b=NULL, c=False), [{"b": None}]),
    (
        fields(a={"$ref": "#/$defs/n"})
        | {"$defs": {"n": record(x=fields(y={"$ref": "#/$defs/n"}), z=False)}},
        [{}],
    ),
    (fields(a=NULL) | {"patternProperties": {"^b": INTEGER}}, [{"a": None, "b1": 1}]),
    (fields(a=INTEGER) | {"patternProperties": {"^a": {"minimum": 1}}}, [{"a": 1}]),
    ({"patternProperties": {"^a": NULL, "^b": INTEGER}}, [{"a": None, "b": 1}]),
    ({"patternProperties": {"a": INTEGER, "b": {"minimum": 1}}}, [{"ab": 1}]),
    ({"patternProperties": {".+": NULL}, "additionalProperties": False}, [{"a": None}]),
    ({"contains": NULL, "items": {"type": ["null", "integer"]}}, [[None, 1]]),
    ({"items": NULL, "uniqueItems": True, "maxItems": 1}, [[None]]),
    ({"enum": ["ab", "b", 1], "pattern": "^a"}, ["ab", 1]),
    (STRING | {"pattern": "https?://"}, ["https://example.org/a?b=c"]),
    (STRING | {"pattern": "https?://", "maxLength": 30}, ["https://example.org/a"]),
    (STRING | {"pattern": r"\.a"}, ["b.c.a?x"]),
    (STRING | {"pattern": "^(a)|(b)$"}, ["ax", "xb"]),
    (STRING | {"pattern": r"^\D\W$"}, ["é-"]),
    (STRING | {"pattern": "^[a-z]+( [a-z]+)*$", "minLength": 2, "maxLength": 64}, ["two words"]),
    (STRING | {"pattern": "^a+$|^b+$", "maxLength": 3}, ["aaa", "bbb"]),
    (STRING | {"format": "email", "maxLength": 100}, ["ann@example.org"]),
    (STRING | {"minLength": 3, "maxLength": 5}, ['a\n"\\b', "\n\n\n", "abcde"]),
    (STRING | {"maxLength": 100}, ["x" * 100, "Dear Ann,\n\n" + "x" * 60 + '\n"Bo"']),
    (STRING | {"minLength": 10, "maxLength": 2000}, ["Hi,\n" + "a line of some words\n" * 40]),
    (STRING | {"minLength": 40}, ["a\n" + "b" * 40]),
    ({"type": "number", "multipleOf": 0.01}, [19.99, -0.05, 12, 0.5, 0]),
    ({"type": "number", "multipleOf": 0.01, "exclusiveMinimum": 0, "maximum": 99.5}, [0.01, 99.5]),
    (INTEGER | {"multipleOf": 5, "minimum": 0}, [0, 5, 12345]),
]


@pytest.mark.parametrize(("schema", "examples"), CASES, ids=lambda value: ascii(value)[:70])
def test_kinds_of_real_schemas(schema, examples):
    grammar, num_validated = check_walks(schema, 12)
    assert num_validated
    for example in examples:
        assert accepts(grammar, json.dumps(example, ensure_ascii=False)), example


def test_random_schemas_are_enforced_or_refused_by_name():
    num_validated = 0
    for seed in range(120):
        try:
            num_validated += check_walks(random_schema(random.Random(seed)), 6)[1]
        except RequestError as error:
            assert re.search(r'has "[$\w]+" at #', str(error))
    assert num_validated > 400


@pytest.mark.skipif(not SAMPLES.exists(), reason="the sample of JSONSchemaBench is absent")
def test_real_schemas_are_accepted_and_enforced():
    schemas, accepted = [json.loads(line)["schema"] for line in SAMPLES.open()], []
    for schema in schemas:
        try:
            rewritten(schema)
            accepted.append(schema)
        except RequestError as error:
            assert re.search(r'has "[$\w]+" at #', str(error))
    assert len(accepted) >= 0.95 * len(schemas)
    assert sum(check_walks(schema, 1)[1] for schema in accepted[::5]) > 20


@pytest.mark.parametrize("name", sorted(FORMATS))
def test_every_format_can_be_written(name):
    assert check_walks(STRING | {"format": name}, 4)[1]


@pytest.mark.parametrize(("low", "high"), [(0, 7), (3, 31), (5, 40), (40, 70), (0, 150)])
def test_escapes_count_toward_a_length(low, high):
    grammar, rng = (
        compiled(json=STRING | {"minLength": low, "maxLength": high}),
        random.Random(0),
    )
    for size in {max(low - 1, 0), low, high, high + 1}:
        for _ in range(8):
            text = "".join(rng.choices("a\n", [rng.choice([1, 30]), 1], k=size))
            is_accepted = accepts(grammar, json.dumps(text))
            if high < 32 or "\n" not in text or not low <= size <= high:
                assert is_accepted == (low <= size <= high), text


@pytest.mark.parametrize("step", ["0.01", "0.25", "0.1", "2.5", "0.3", "20"])
@pytest.mark.parametrize(("low", "high"), [("-1.07", "23.4"), ("0.11", "0.95"), ("9.99", "101")])
def test_just_the_multiples_in_the_range(step, low, high):
    schema = {"type": "number", "multipleOf": float(step)}
    schema |= {"minimum": float(low), "exclusiveMaximum": float(high)}
    near = [Decimal(end) + Decimal(n) / 100 for end in (low, high) for n in range(-12, 13)]
    numbers = near + [Decimal(step) * n for n in range(-6, 45)] + [Decimal("0.125")]
    valid = [n for n in numbers if Decimal(low) <= n < Decimal(high) and not n % Decimal(step)]
    if not valid:
        with pytest.raises(RequestError, match="no valid value"):
            compiled(json=schema)
        return
    grammar = compiled(json=schema)
    assert [n for n in numbers if accepts(grammar, f"{n.normalize():f}")] == valid


def test_an_example_in_place_of_a_schema_is_refused():
    for example in ({"subject": "string"}, {"name": "string", "title": "string"}):
        with pytest.raises(RequestError, match=r'no JSON Schema keyword.*"properties"'):
            rewritten(example)
    assert accepts(compiled(json={"description": "anything"}), "1")


def test_patterns_are_searched_as_re_does_but_in_bounded_time():
    texts = ["", "a", "b", "ab", "ba", "bba", "abab", "1-", "x-"]
    for pattern in [*PATTERNS, "^(a?){3}b", "(ab){2,}", "^(a|ab){1,2}$"]:
        assert [search(pattern, t, Budget()) for t in texts] == [
            bool(re.search(pattern, t)) for t in texts
        ]
    assert not search("^(a+)+$", "a" * 100 + "b", Budget())


def chain(link, length, last=NULL):
    definitions = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": last}}


@pytest.mark.parametrize(
    "schema",
    [
        chain(lambda below: {"allOf": [below, dict(below)]}, 40),
        chain(lambda below: record(a=below, b=dict(below)), 400),
        {"oneOf": [record(x=STRING, k={"const": i}) for i in range(400)]},
    ],
    ids=["allOf", "properties", "oneOf"],
)
def test_what_is_used_twice_is_rewritten_once(schema, monkeypatch):
    monkeypatch.setattr(schema_keywords, "_MAX_STEPS", 100_000)
    assert len(json.dumps(rewritten(schema).tag())) < 5 * len(json.dumps(schema))


@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [{"anyOf": [{"required": [f"{c}{i}"]} for c in "ab"]} for i in range(40)]},
        chain(lambda below: {"anyOf": [below, dict(below)]}, 40),
        {
            "not": {"$ref": "#/$defs/d0"},
            "$defs": chain(lambda b: {"allOf": [b, dict(b)]}, 40, {})["$defs"],
        },
        {"enum": ["a" * 5000], "pattern": "(a*)*(a?){4000}b"},
        {"pattern": r"\D" * 100_000},
    ],
    ids=["product", "anyOf", "not", "search", "classes"],
)
def test_rewriting_has_a_budget(schema, monkeypatch):
    monkeypatch.setattr(schema_keywords, "_MAX_STEPS", 20_000)
    with pytest.raises(RequestError, match="too complex"):
        rewritten(schema)


def test_cancellation_ends_the_rewriting():
    cancelled = threading.Event()
    cancelled.set()
    with pytest.raises(Cancelled):
        SchemaSet(32, cancelled).add(AB)


LONG = "x" * 50_000


@pytest.mark.parametrize(
    "schema",
    [
        {"type": LONG},
        {"$ref": f"#/{LONG}"},
        {LONG: 1},
        {"pattern": f"(?P<-{LONG}>)"},
        {"items": LONG},
        {"required": [LONG], "additionalProperties": False},
        record(**{LONG: {"uniqueItems": True}}),
    ],
    ids=lambda schema: next(iter(schema))[:10],
)
def test_an_error_quotes_only_the_start_of_a_value(schema):
    with pytest.raises(RequestError) as caught:
        rewritten(schema)
    assert len(str(caught.value)) < 300
