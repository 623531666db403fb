"""JSON schemas that between them use the keywords that people do."""


def record(required=None, **properties):
    required = list(properties) if required is None else required
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


def array(items, **bounds):
    return {"type": "array", "items": items, **bounds}


WORD = {"type": "string", "maxLength": 12}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
FLAG, NULL = {"type": "boolean"}, {"type": "null"}
NODE = record(value=DIGIT, next={"anyOf": [{"$ref": "#/$defs/node"}, NULL]})
CAT, DOG = record(kind={"const": "cat"}, lives=DIGIT), record(kind={"const": "dog"}, good=FLAG)

SCHEMAS = [
    WORD,
    DIGIT,
    FLAG,
    NULL,
    {},
    {"type": "object"},
    {"type": "string"},
    {"type": "integer"},
    {"type": "number", "minimum": -1.5, "maximum": 2.25},
    {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
    {"type": "integer", "multipleOf": 7, "minimum": 10, "maximum": 1000},
    {"type": "integer", "minimum": -300, "maximum": -200},
    {"type": ["integer", "null"], "minimum": 1, "maximum": 5},
    {"type": "string", "minLength": 3, "maxLength": 3},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{4}$"},
    {"type": "string", "pattern": "^(é|ß|日){2}$"},
    *({"type": "string", "format": name} for name in ("date", "date-time", "time", "uuid", "ipv4")),
    {"enum": ["red", "green", "blue"]},
    {"enum": [1, 2.5, None, True, "x", [1], {"a": 1}]},
    {"enum": ['quote"', "back\\slash", "new\nline", "🌍"]},
    {"const": "<|im_end|>"},
    {"const": {"nested": [1, {"deep": None}]}},
    {"anyOf": [DIGIT, WORD]},
    {"oneOf": [CAT, DOG]},
    {"allOf": [{"type": "integer", "minimum": 3}, {"maximum": 5}]},
    array(DIGIT, minItems=3, maxItems=3),
    array(FLAG, maxItems=4),
    array(array(DIGIT, minItems=2, maxItems=2), minItems=2, maxItems=2),
    array(CAT, minItems=1, maxItems=2),
    array({"anyOf": [NULL, FLAG]}, minItems=1, maxItems=5),
    {"type": "array", "prefixItems": [WORD, DIGIT, FLAG], "items": False, "minItems": 3},
    {"type": "array", "maxItems": 0},
    record(),
    record(name=WORD, age=DIGIT),
    record([], a=DIGIT, b=FLAG, c=NULL),
    record(["b"], a=DIGIT, b=FLAG),
    record(outer=record(middle=record(inner=FLAG))),
    record(**{"with space": DIGIT, 'a"b': FLAG, "ключ": NULL}),
    record(tags=array({"enum": ["a", "b"]}, maxItems=3), pet={"anyOf": [CAT, DOG]}),
    record(**{f"field{number}": FLAG for number in range(8)}),
    record(x={"type": "integer", "minimum": 1, "maximum": 3, "default": 2, "description": "x"}),
    {"type": "object", "additionalProperties": DIGIT, "maxProperties": 2},
    {"type": "object", "patternProperties": {"^k[0-9]$": FLAG}, "additionalProperties": False},
    {"$defs": {"node": NODE}, "$ref": "#/$defs/node"},
    {"definitions": {"digit": DIGIT}, **record(a={"$ref": "#/definitions/digit"})},
    {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "T", **CAT},
]
