"""Making an `OutputFormat` of each way in which a client may state one."""

from typing import Any

import orjson
from llguidance import regex_to_lark

from ..errors import ApiError
from ..request import OutputFormat, Tool, ToolChoice
from .json_schemas import enforceable, leniency

MAX_GRAMMAR_BYTES = 512 * 1024
# Between two JSON tokens: nothing, a space, or one line break and an indent. With more freedom
# than that, a model may write whitespace until it runs out of tokens.
JSON_WHITESPACE = r"\x20|\n[\x20\t]{0,32}"
ANY_OBJECT: dict[str, Any] = {"type": "object"}
# Keywords through which a schema may admit keys that its `properties` do not list.
_OPENING = {"additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf"}


def json_format(
    param: str, schema: dict[str, Any], whitespace: str | None = JSON_WHITESPACE
) -> OutputFormat:
    """Without `whitespace`, a space follows each comma and colon, and there is no other."""
    return OutputFormat(param, schema=with_options(read_schema(schema, param), whitespace))


def regex_format(param: str, regex: str) -> OutputFormat:
    encode(regex, param)
    # Whoever writes \d wants 0 to 9, and not the digits of every script.
    return OutputFormat(param, grammar=f"start: /{regex_to_lark(regex, use_ascii='d')}/")


def choice_format(param: str, choices: list[str]) -> OutputFormat:
    encode(choices, param)
    # As one terminal, the choices cost the parser one item however many they are.
    terminal = b" | ".join(map(orjson.dumps, choices)).decode()
    return OutputFormat(param, grammar=f"start: CHOICE\nCHOICE: {terminal}")


def grammar_format(param: str, grammar: str) -> OutputFormat:
    return OutputFormat(param, grammar=grammar.removeprefix("\ufeff").replace("\r\n", "\n"))


def read_schema(schema: dict[str, Any], param: str) -> dict[str, Any]:
    encode(schema, param)
    return enforceable(schema, param)


def arguments_schema(tool: Tool, choice: ToolChoice) -> dict[str, Any]:
    """If it is enforced, it has no unlisted keys: a function has no use for invented arguments."""
    if not (choice.is_forced or tool.strict):
        return ANY_OBJECT
    schema = ANY_OBJECT | (tool.parameters or {"properties": {}})
    listed, required = schema.get("properties"), schema.get("required", [])
    if (
        isinstance(listed, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in listed for name in required)
        and _OPENING.isdisjoint(schema)
    ):
        schema["additionalProperties"] = False
    return read_schema(schema, "tools")


def with_options(
    schema: dict[str, Any], whitespace: str | None = JSON_WHITESPACE
) -> dict[str, Any]:
    """Of a client's own options for llguidance, only those for leniency stay."""
    options = leniency(schema)
    if whitespace:
        options["whitespace_pattern"] = whitespace
    else:
        options |= {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    return schema | {"x-guidance": options}


def encode(value: object, param: str) -> bytes:
    """`value` as JSON, if that is within the limit on a grammar's size."""
    try:
        encoded = orjson.dumps(value)
    except orjson.JSONEncodeError as error:
        raise ApiError(f"{param} cannot be enforced: {error}.", param) from None
    if len(encoded) > MAX_GRAMMAR_BYTES:
        raise ApiError(
            f"{param} takes {len(encoded):,} bytes; the limit is {MAX_GRAMMAR_BYTES:,}.", param
        )
    return encoded
