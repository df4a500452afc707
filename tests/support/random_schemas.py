"""Small random schemas that mix every keyword. They use few names and values, so these collide."""

NAMES = ["a", "b", "ab"]
TYPES = ["object", "array", "string", "number", "integer", "boolean", "null"]
VALUES = [0, 1, 1.0, 2.5, -3, "", "a", "b", "ab", True, False, None, [], [1], {}, {"a": 1}]
PATTERNS = ["^a", "^b", "b$", "a", "^[ab]+$", "^(a|b+)a*$", ".*", "^a$|b", "^.{1,2}$", r"^\D\W?$"]


def random_schema(rng, depth=3):
    """`rng` needs only a `choice` method."""
    pick = rng.choice

    def some(items):
        return list(dict.fromkeys(pick(items) for _ in range(pick([1, 1, 2, 3]))))

    def schema(depth, may_refer=True):
        def inner():
            return pick([True, False]) if pick(range(12)) == 0 else schema(depth - 1, may_refer)

        def several():
            return [inner() for _ in range(pick([1, 2, 2, 3]))]

        counts = [
            f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties")
        ]
        bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
        makers = [
            *[lambda: {"type": some(TYPES)}] * 3,
            *[lambda: {"required": some(NAMES)}] * 2,
            *[lambda: {pick(counts): pick([0, 1, 2, 3])}] * 2,
            lambda: {pick(bounds): pick([-1, 0, 1, 2.5])},
            lambda: {"multipleOf": pick([0.25, 0.01, 2, 5])},
            lambda: {"enum": [pick(VALUES) for _ in range(pick([1, 3, 6]))]},
            lambda: {"const": pick(VALUES)},
            lambda: {"pattern": pick(PATTERNS)},
            lambda: {"dependentRequired": {pick(NAMES): some(NAMES)}},
            *[lambda: {"$ref": pick(["#/$defs/x", "#/$defs/y"])}] * may_refer,
        ]
        if depth > 0:
            makers += [
                *[lambda: {"properties": {name: inner() for name in some(NAMES)}}] * 5,
                *[lambda: {pick(["allOf", "anyOf", "oneOf", "oneOf"]): several()}] * 5,
                *[lambda: {pick(["not", "additionalProperties", "items"]): inner()}] * 3,
                lambda: {pick(["contains", "propertyNames"]): inner()},
                lambda: {"prefixItems": several()},
                lambda: {"patternProperties": {p: inner() for p in some(PATTERNS)}},
                lambda: {"if": inner(), "then": inner(), "else": inner()},
                lambda: {"dependentSchemas": {pick(NAMES): inner()}},
            ]
        return {k: v for _ in range(pick([1, 1, 2, 3])) for k, v in pick(makers)().items()}

    recursive = {"properties": {pick(NAMES): schema(1), pick(NAMES): {"$ref": "#"}}}
    return schema(depth) | {"$defs": {"x": schema(1, may_refer=False), "y": recursive}}
