"""Rewriting JSON schemas, as pydantic and zod write them, into what llguidance enforces."""

import re
from collections.abc import Iterator
from typing import Any

import orjson

from ..errors import ApiError

Schema = dict[str, Any]

LENIENT_ADVICE = (
    'To go ahead without it, add "x-guidance": {"lenient": true} at the schema\'s root.'
)
# Keywords that constrain no value.
ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
    | {"$comment", "$schema", "$id", "$defs", "definitions", "x-guidance"}
)

# llguidance holds numbers as doubles, which count no further than this without gaps.
_MAX_EXACT = 2**53 - 1
_ONE_SCHEMA = ("items", "additionalItems", "additionalProperties", "propertyNames", "not")
_SCHEMA_LISTS = ("items", "prefixItems", "allOf", "anyOf", "oneOf")
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_DOCUMENT_KEYWORDS = ("$schema", "$id", "x-guidance")

_BUILT_IN_FORMATS = frozenset(
    {"date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid"}
)
# These say what a string is for, and any string fits them.
_LABEL_FORMATS = frozenset({"binary", "directory-path", "file-path", "password", "path"})
_HEX, _BASE64, _BASE64_URL = "[0-9a-f]", "[A-Za-z0-9+/]", "[A-Za-z0-9_-]"
_FORMAT_PATTERNS = {
    **{
        f"uuid{v}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{v}{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}$"
        for v in range(1, 9)
    },
    **{
        name: f"^({digit}{{4}})*({digit}{{2}}==|{digit}{{3}}=)?$"
        for name, digit in (("base64", _BASE64), ("byte", _BASE64), ("base64url", _BASE64_URL))
    },
}
# Escapes and classes are matched whole, so that what is inside them is not taken for syntax.
_REGEX_SYNTAX = re.compile(r"(\(\?<?[=!]|\\[1-9bBk])|\\.|\[(?:\\.|[^\]\\])*\]", re.DOTALL)


def leniency(schema: Schema) -> Schema:
    """The llguidance options by which a schema asks for less than full enforcement."""
    options = schema.get("x-guidance")
    if not isinstance(options, dict):
        return {}
    return {key: True for key in ("lenient", "coerce_one_of") if options.get(key) is True}


def enforceable(schema: Schema, param: str) -> Schema:
    """A copy that admits no more than `schema` does, unless that asks for leniency."""
    root = orjson.loads(orjson.dumps(schema))
    lenient = "lenient" in leniency(root)
    for each in list(_subschemas(root)):
        _check_constants(each, param)
        _narrow_bounds(each, param)
        _rewrite_format(each)
        _rewrite_pattern(each, lenient, param)
        _require_discriminator(each, root)
        if each.get("uniqueItems") is False or each.get("maxItems") in (0, 1):
            each.pop("uniqueItems", None)
        if each.get("propertyNames") == {"type": "string"}:
            del each["propertyNames"]
    return root


def _subschemas(root: Schema) -> Iterator[Schema]:
    pending: list[Any] = [root]
    while pending:
        if isinstance(schema := pending.pop(), dict):
            yield schema
            for key, value in schema.items():
                if isinstance(value, list) and key in _SCHEMA_LISTS:
                    pending += value
                elif isinstance(value, dict) and key in _SCHEMA_MAPS:
                    pending += value.values()
                elif key in _ONE_SCHEMA:
                    pending.append(value)


def _check_constants(schema: Schema, param: str) -> None:
    pending = [schema[key] for key in ("const", "enum") if key in schema]
    while pending:
        value = pending.pop()
        if isinstance(value, list | dict):
            pending += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int | float) and abs(value) > _MAX_EXACT:
            raise _inexact(value, param)


def _narrow_bounds(schema: Schema, param: str) -> None:
    """The bounds of a 64-bit integer or of a double become the widest ones that are exact."""
    signs = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
    for key in signs.keys() & schema.keys():
        if isinstance(bound := schema[key], int | float) and abs(bound) > _MAX_EXACT:
            if bound * signs[key] < 0:
                raise _inexact(bound, param)
            schema[key] = signs[key] * _MAX_EXACT


def _inexact(number: float, param: str) -> ApiError:
    return ApiError(
        f"{param} cannot be enforced: it asks for the number {number}, and only those within "
        f"±{_MAX_EXACT} are exact. Ask for it as a string.",
        param,
    )


def _rewrite_format(schema: Schema) -> None:
    name = schema.get("format")
    if not isinstance(name, str) or name in _BUILT_IN_FORMATS:
        return
    if name in _FORMAT_PATTERNS:
        schema.setdefault("pattern", _FORMAT_PATTERNS[name])
    # zod states what each of its own formats means in a pattern beside it.
    if name in _LABEL_FORMATS or "pattern" in schema:
        del schema["format"]


def _rewrite_pattern(schema: Schema, lenient: bool, param: str) -> None:
    pattern = schema.get("pattern")
    if isinstance(pattern, str) and any(_REGEX_SYNTAX.findall(pattern)):
        if not lenient:
            raise ApiError(
                f"{param} cannot be enforced: the pattern {pattern!r:.120} has look-around, a word "
                f"boundary or a back-reference. {LENIENT_ADVICE}",
                param,
            )
        del schema["pattern"]


def _require_discriminator(schema: Schema, root: Schema) -> None:
    """pydantic does not require a tag that has a default, though it reads the union by its tag.

    With different tags that are all required, the branches of `oneOf` cannot overlap.
    """
    match schema:
        case {"discriminator": {"propertyName": str(tag)}, "oneOf": list(branches)}:
            tagged = [_tag_values(resolved(branch, root), tag) for branch in branches]
            values = [orjson.dumps(value) for each in tagged for value in each]
            if all(tagged) and len(set(values)) == len(values) and "anyOf" not in schema:
                for branch in (resolved(branch, root) for branch in branches):
                    if tag not in (required := branch.get("required", [])):
                        branch["required"] = [tag, *required]
                schema["anyOf"] = schema.pop("oneOf")
                del schema["discriminator"]


def _tag_values(branch: Any, tag: str) -> list[Any]:
    match branch:
        case {"properties": dict(properties)} if isinstance(branch.get("required", []), list):
            match properties.get(tag):
                case {"const": value}:
                    return [value]
                case {"enum": list(values)}:
                    return values
    return []


def resolved(schema: Any, root: Schema) -> Any:
    """What the schema's `$ref` points to within `root`, or None. Without one, the schema."""
    match schema:
        case {"$ref": str(reference)} if _is_pointer(reference):
            target: Any = root
            for step in reference.split("/")[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            return target
        case {"$ref": _}:
            return None
    return schema


def extracted(part: Schema, root: Schema) -> Schema:
    """A part of `root` as a document of its own, in which its `$ref`s still find their targets."""
    inner = {key: value for key, value in root.items() if key not in _DOCUMENT_KEYWORDS}
    document = orjson.loads(orjson.dumps({"allOf": [part], "$defs": {"root": inner}}))
    for each in _subschemas(document):
        if isinstance(reference := each.get("$ref"), str) and _is_pointer(reference):
            each["$ref"] = f"#/$defs/root{reference[1:]}"
    return document


def embedded(schema: Schema, name: str) -> Schema:
    """The schema as a document within another, so that its `$ref`s still start from its root."""
    inner = {key: value for key, value in schema.items() if key not in ("$schema", "x-guidance")}
    return {"$id": f"podserve:///{name}"} | inner


def _is_pointer(reference: str) -> bool:
    return reference.partition("/")[0] == "#"
