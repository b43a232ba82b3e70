"""JSON schemas for tests and benchmarks: varied ones from a seed, and hostile ones."""

import random

_NAMES = ["id", "name", "tags", "total price", "größe", "名前", 'a"b', "x/y", "$ref", "type", ""]
_VALUES = [None, True, 0, -7, 2.5, "", "red", 'é\n"\\', "😀", [1, "a"], {"k": [None]}]
_PATTERNS = [r"^[a-z]{2,5}$", r"^\d{3}-\d{2}$", r"^(yes|no)!?$", r"^#[0-9A-F]{6}$", r'^["\\é]{2}$']
_FORMATS = ["date", "uuid", "ipv4"]


def random_schema(seed):
    """Each describes short documents, so that even a random model finishes most of them."""
    rng = random.Random(seed)
    tree = _object({"leaf": _scalar(rng), "next": {"anyOf": [_TREE, {"type": "null"}]}}, ["leaf"])
    return _schema(rng, 2) | {"$defs": {"shared": _scalar(rng), "tree": tree}}


_TREE = {"$ref": "#/$defs/tree"}


def _object(properties, required=None, more=False):
    required = list(properties) if required is None else required
    schema = {"type": "object", "properties": properties, "required": required}
    return schema | {"additionalProperties": more}


def _schema(rng, depth):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice([_scalar(rng), _scalar(rng), {"$ref": "#/$defs/shared"}])
    parts = [_schema(rng, depth - 1) for _ in range(rng.randint(1, 3))]
    properties = dict(zip(rng.sample(_NAMES, len(parts)), parts, strict=True))
    least = rng.randint(0, 2)
    tagged = [_object({"kind": {"const": str(n)}, "value": part}) for n, part in enumerate(parts)]
    return rng.choice(
        [
            _object(properties),
            _object(properties, list(properties)[:least]),
            {"type": "array", "items": parts[0], "minItems": least, "maxItems": least + 1},
            {"type": "array", "prefixItems": parts, "items": False, "minItems": len(parts)},
            {"anyOf": parts},
            {"oneOf": tagged},
            {"allOf": [_object(properties), {"required": list(properties)[:1]}]},
            {
                "type": "object",
                "patternProperties": {"^k[0-9]$": parts[0]},
                "additionalProperties": False,
                "maxProperties": 2,
            },
            _object({"tree": _TREE, "rest": parts[0]}),
        ]
    )


def _scalar(rng):
    low = rng.randint(-1000, 1000)
    high = low + rng.randint(7, 500)
    return rng.choice(
        [
            {"type": "boolean"},
            {"type": ["integer", "null"]},
            {"type": "integer", "minimum": low, "maximum": high},
            {"type": "integer", "minimum": low, "exclusiveMaximum": high, "multipleOf": 7},
            {"type": "number", "exclusiveMinimum": low / 8, "maximum": high / 8},
            {"type": "string", "minLength": (least := rng.randint(0, 4)), "maxLength": least + 3},
            {"type": "string", "pattern": rng.choice(_PATTERNS)},
            {"type": "string", "format": rng.choice(_FORMATS)},
            {"enum": rng.sample(_VALUES, 3)},
            {"const": rng.choice(_VALUES)},
        ]
    )


def reference_chain(length=5000):
    """llguidance 1.9.1 overflows its stack on this schema, which kills its process."""
    chain = {f"d{n}": _object({"a": {"$ref": f"#/$defs/d{n + 1}"}}) for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": chain | {f"d{length}": {"type": "null"}}}


def hostile_schemas():
    """Schemas that crash the library, stall it or pass its limits, by name."""
    nested = {"type": "null"}
    for _ in range(200):
        nested = {"type": "array", "items": nested}
    pairs = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(30)]
    return {
        "a chain of references": reference_chain(),
        "nested repeats": {"type": "string", "pattern": "^((a{1000}){1000}){1000}$"},
        "1,000 optional properties": _object({f"p{n}": {"type": "null"} for n in range(1000)}, []),
        "a reference to itself": {"$ref": "#"},
        "deep nesting": nested,
        "a product of unions": {"type": "object", "allOf": pairs},
        "a huge enum": {"enum": [f"{n:x}" for n in range(100_000)]},
    }
