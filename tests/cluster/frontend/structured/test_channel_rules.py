"""What the grammars of Harmony and Gemma 4 let through, as their parsers read it."""

import json

import jsonschema
import pytest

from podserve.cluster.frontend.errors import ApiError
from podserve.cluster.frontend.events import ReasoningDelta
from podserve.cluster.frontend.offload import ThreadPools
from podserve.cluster.frontend.parsers.channels.formats import GEMMA4, HARMONY
from podserve.cluster.frontend.parsers.reasoning import ReasoningState
from podserve.cluster.frontend.structured.planner import OutputPlanner
from tests.support.channels import NEXT, gemma4_call, harmony_call, harmony_message
from tests.support.grammar_walks import Walker
from tests.support.requests import chat_request, joined

POSSIBLE, OPEN, OVER = ReasoningState
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
NODE = {"properties": {"next": {"$ref": "#/$defs/node"}}, "additionalProperties": False}
DEFINITIONS = {"unit": {"enum": ["C", "F"]}, "node": NODE | {"type": "object"}}
# Schemas, each with a value that fits and one that does not.
NATIVE = {
    "text": (STRING, 'a "b" \\n\n}', 1),
    "empty": (STRING | {"maxLength": 0}, "", "a"),
    "sized": (STRING | {"minLength": 2, "maxLength": 3}, "é\n🙂", "abcd"),
    "long": (STRING | {"minLength": 1, "maxLength": 100_000}, "a", ""),
    "optional": ({"anyOf": [STRING, {"type": "null"}], "default": None}, None, 1),
    "types": ({"type": ["string", "integer"], "minimum": 5}, "a", 4),
    "choice": ({"enum": ["a", "ab", "", 'é\n"\\', 1, 12, True, None]}, "ab", "b"),
    "typed choice": ({"type": "string", "enum": ["a", 1]}, "a", 1),
    "constant": ({"const": "🙂\x7f"}, "🙂\x7f", None),
    "ranges": ({"anyOf": [INTEGER | {"maximum": 3}, INTEGER | {"minimum": 10}]}, 12, 5),
    "referred": ({"$ref": "#/$defs/unit", "description": "A unit."}, "F", "K"),
    "recursive": ({"$ref": "#/$defs/node"}, {"next": {"next": {}}}, {"next": 1}),
    "flag": ({"type": "boolean"}, False, 0),
    "integer": (INTEGER, -12, 1.5),
    "number": ({"type": "number"}, 1e-9, "1"),
    "bounded": (INTEGER | {"minimum": 3, "maximum": 40}, 40, 41),
    "list": ({"type": "array", "items": STRING, "minItems": 2, "maxItems": 3}, ["", "b"], ["a"]),
    "single": ({"type": "array", "items": INTEGER | {"minimum": 1}, "maxItems": 1}, [], [1, 2]),
    "map": ({"type": "object", "additionalProperties": INTEGER}, {"a b": 1, "c": 2}, {"a": "1"}),
    "record": (
        {"type": "object", "properties": {"c": INTEGER, "B": INTEGER, "a": INTEGER, "no": False}}
        | {"required": ["B"]},
        {"a": 1, "B": 2, "other": ["x", {"y": None}]},
        {"B": 2, "no": 1},
    ),
    "union": (
        {"anyOf": [{"properties": {"a": {"const": c}}, "type": "object"} for c in ("x", "y")]},
        {"a": "y"},
        {"a": "z"},
    ),
}
AS_JSON = {
    "pattern": STRING | {"pattern": "^[a-c]{2}$"},
    "date": STRING | {"format": "date"},
    "tuple": {"type": "array", "prefixItems": [STRING, {"$ref": "#/$defs/unit"}], "items": False},
    "both": {"allOf": [STRING, {"maxLength": 2}]},
    "real": {"enum": [1.5, "a", [1]]},
}
ODD_KEYS = dict.fromkeys(["a:b", "", " a", "{", 'a"'], INTEGER)
ARGUMENTS = {"properties": {"v": INTEGER}, "required": ["v"]}
ANSWER = {"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}}
ANSWER["response_format"]["json_schema"]["schema"] = ARGUMENTS | {"type": "object"}


@pytest.fixture(scope="module")
def walker(tmp_path_factory):
    tags = [*HARMONY.tags, *GEMMA4.tags]
    return Walker(tmp_path_factory.mktemp("vocabulary"), tags)


@pytest.fixture(scope="module")
def plan_for(walker):
    planners = {
        format: OutputPlanner(None, None, walker.added_tokens, 300, ThreadPools(), format)
        for format in (HARMONY, GEMMA4)
    }

    async def plan_for(format, *schemas, state=POSSIBLE, strict=False, **fields):
        tools = [
            {"type": "function", "function": {"name": f"f{i}", "parameters": s, "strict": strict}}
            for i, s in enumerate(schemas)
        ]
        return await planners[format].plan(chat_request(tools=tools, **fields), state)

    return plan_for


def forced(plan_for, schema):
    return plan_for(GEMMA4, schema, state=OVER, tool_choice="required", parallel_tool_calls=False)


def of_one(value):
    return {"properties": {"v": value}, "required": ["v"], "$defs": DEFINITIONS}


def sampled(walker, plan, seed):
    text = walker.sample(plan.grammar, seed, [":", "null", "[]"])
    for token, marker in plan.markers.items():
        text = text.replace(walker.tokenizer.id_to_token(token), marker)
    deltas = plan.new_parser().feed(text, "stop")
    return joined(sorted(deltas, key=lambda each: type(each) is not ReasoningDelta))


@pytest.mark.parametrize(
    "schema",
    [
        *(of_one(schema) for schema, _, _ in NATIVE.values()),
        *map(of_one, AS_JSON.values()),
        of_one({}),
        {"properties": ODD_KEYS, "required": list(ODD_KEYS)},
        {"properties": {"v": STRING}, "required": ["w"], "additionalProperties": INTEGER},
        {"$ref": "#/$defs/node", "$defs": DEFINITIONS},
        {"additionalProperties": INTEGER, "minProperties": 1},
    ],
    ids=[*NATIVE, *AS_JSON, "anything", "odd keys", "unlisted", "root reference", "root as JSON"],
)
async def test_every_forced_call_of_gemma4_fits_its_schema(walker, plan_for, schema):
    plan = await forced(plan_for, schema)
    for seed in range(8):
        reasoning, content, [(name, arguments)] = sampled(walker, plan, seed)
        assert (reasoning, content, name) == ("", "", "f0")
        jsonschema.validate(json.loads(arguments), schema | {"type": "object"})


@pytest.mark.parametrize(("schema", "good", "bad"), NATIVE.values(), ids=NATIVE)
async def test_gemma4_may_write_values_as_it_was_trained_to(walker, plan_for, schema, good, bad):
    plan = await forced(plan_for, of_one(schema))
    assert walker.accepts(plan.grammar, gemma4_call("f0", {"v": good}))
    assert not walker.accepts(plan.grammar, gemma4_call("f0", {"v": bad}))
    assert not walker.accepts(plan.grammar, gemma4_call("f0", {"v": good, "w": 1}))


@pytest.mark.parametrize("format", [HARMONY, GEMMA4], ids=["harmony", "gemma4"])
@pytest.mark.parametrize(
    "value",
    [
        {"type": "array", "uniqueItems": True},
        STRING | {"minLength": 3, "maxLength": 2},
        {"type": "object", "required": 1},
        {"type": "text"},
        {"enum": []},
        {"$ref": "#/$defs/missing"},
        False,
    ],
)
async def test_a_schema_that_cannot_be_enforced_is_refused(plan_for, format, value):
    with pytest.raises(ApiError) as caught:
        await plan_for(format, of_one(value), tool_choice="required")
    assert caught.value.param == "tools"


async def test_the_arguments_of_gemma4_must_be_an_object(plan_for):
    with pytest.raises(ApiError, match=r'f0 cannot be enforced with gemma4: .* type "object"'):
        await forced(plan_for, STRING)


GOOD, BAD = {"v": 1}, {"v": "a"}
REPLIES = {
    HARMONY: {
        "text": harmony_message("final", "A"),
        "answer": harmony_message("final <|constrain|>json", '{"v": 1}'),
        "call": harmony_call("f0", GOOD),
        "other": ' to=functions.f1<|channel|>commentary json<|message|>{"v":1}',
        "bad": harmony_call("f0", BAD),
        "unknown": harmony_call("f", GOOD),
        "preamble": harmony_message("commentary", "A") + NEXT + harmony_call("f0", GOOD),
    },
    GEMMA4: {
        "text": "A",
        "answer": '{"v": 1}',
        "call": gemma4_call("f0", GOOD),
        "other": gemma4_call("f1", GOOD),
        "bad": gemma4_call("f0", BAD),
        "unknown": gemma4_call("f", GOOD),
        "preamble": "A" + gemma4_call("f0", GOOD),
        "two": gemma4_call("f0", GOOD) * 2,
    },
}
REASONING = {
    HARMONY: ("<|channel|>analysis<|message|>", "Hm." + NEXT),
    GEMMA4: ("<|channel>thought\n", "Hm.\n<channel|>"),
}
NAMED = {"type": "function", "function": {"name": "f0"}}
MODES = {
    "required": ({"tool_choice": "required"}, "call other two"),
    "single": ({"tool_choice": "required", "parallel_tool_calls": False}, "call other"),
    "named": ({"tool_choice": NAMED}, "call"),
    "strict": ({"strict": True}, "text answer call other preamble two"),
    "none": ({"tool_choice": "none"}, "text answer"),
    "format": (ANSWER | {"tool_choice": "none"}, "answer"),
    "format or call": (ANSWER, "answer call other bad two"),
}


@pytest.mark.parametrize("format", REPLIES, ids=["harmony", "gemma4"])
@pytest.mark.parametrize(("fields", "allowed"), MODES.values(), ids=MODES)
async def test_what_may_follow_the_reasoning(walker, plan_for, format, fields, allowed):
    opener, rest = REASONING[format]
    for state, start in ((POSSIBLE, ""), (POSSIBLE, opener + rest), (OPEN, rest)):
        plan = await plan_for(format, ARGUMENTS, ARGUMENTS, state=state, **fields)
        replies = REPLIES[format]
        found = {key for key, text in replies.items() if walker.accepts(plan.grammar, start + text)}
        assert found == replies.keys() & allowed.split()
        assert not walker.accepts(plan.grammar, opener + "Hm.")


@pytest.mark.parametrize("format", REPLIES, ids=["harmony", "gemma4"])
@pytest.mark.parametrize("state", ReasoningState)
async def test_the_parser_finds_what_the_grammar_held_the_model_to(walker, plan_for, format, state):
    call = await plan_for(format, ARGUMENTS, state=state, tool_choice=NAMED)
    answer = await plan_for(format, state=state, structured_outputs={"choice": [" a\n"]})
    for seed in range(8):
        _, content, [(name, arguments)] = sampled(walker, call, seed)
        assert (content, name) == ("", "f0")
        jsonschema.validate(json.loads(arguments), ARGUMENTS)
        assert sampled(walker, answer, seed)[1:] == (" a\n", [])


@pytest.mark.parametrize("format", REPLIES, ids=["harmony", "gemma4"])
async def test_the_most_tools_are_within_the_limits(walker, plan_for, format):
    schemas = [{"properties": {"v": INTEGER, f"w{i}": STRING}} for i in range(512)]
    plan = await plan_for(format, *schemas, tool_choice="required")
    assert walker.accepts(plan.grammar, REPLIES[format]["call"].replace("f0", "f511"))
    assert walker.accepts(plan.grammar, REPLIES[format]["other"])
