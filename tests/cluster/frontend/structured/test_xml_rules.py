"""What the grammar of Qwen3-Coder's calls lets through, as the parser reads it."""

import json

import jsonschema
import pytest

from podserve.cluster.frontend.errors import ApiError
from podserve.cluster.frontend.offload import ThreadPools
from podserve.cluster.frontend.parsers.reasoning import ReasoningState
from podserve.cluster.frontend.structured.planner import OutputPlanner
from tests.support.grammar_walks import TAGS, Walker
from tests.support.requests import chat_request, joined
from tests.support.xml_calls import xml_call

STRING = {"type": "string"}
VALUES = {
    "text": STRING,
    "sized": STRING | {"minLength": 2, "maxLength": 4},
    "long": STRING | {"minLength": 1, "maxLength": 100_000},
    "optional": {"anyOf": [STRING | {"maxLength": 9}, {"type": "null"}]},
    "choice": {"enum": ["1", "None", "a\nb", "", "é /.*&~-\t\r\\", True]},
    "referred": {"$ref": "#/$defs/unit"},
    "flag": {"type": "boolean"},
    "essay": STRING | {"minLength": 9},
    "count": {"type": "integer", "minimum": 3, "maximum": 40},
    "mixed": {"anyOf": [STRING, {"type": "integer", "minimum": 1000}]},
    "pattern": STRING | {"pattern": "^[a-c]{2}$"},
    "date": STRING | {"format": "date"},
    "list": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2},
    "texts": {"type": "array", "items": STRING, "maxItems": 1},
    "anything": {},
}
PHRASES = ["\n</parameter>\n", "</parameter>", "<parameter=v>", "</function>", "null", "12", ">\n"]


@pytest.fixture(scope="module")
def walker(tmp_path_factory):
    return Walker(tmp_path_factory.mktemp("vocabulary"), TAGS)


@pytest.fixture(scope="module")
def plan_for(walker):
    planner = OutputPlanner("qwen3_coder", None, walker.added_tokens, 300, ThreadPools())

    async def plan_for(*schemas, strict=False, **fields):
        tools = [
            {"type": "function", "function": {"name": f"f{i}", "parameters": s, "strict": strict}}
            for i, s in enumerate(schemas)
        ]
        fields = {"tool_choice": "required", "parallel_tool_calls": False} | fields
        return await planner.plan(chat_request(tools=tools, **fields), ReasoningState.OVER)

    return plan_for


def of_one(value):
    return {"properties": {"v": value}, "required": ["v"], "$defs": {"unit": {"enum": ["C", "F"]}}}


def arguments_in(plan, text):
    _, content, [(_, arguments)] = joined(plan.new_parser().feed(text, "stop"))
    assert not content
    return json.loads(arguments)


@pytest.mark.parametrize(
    "schema",
    [
        *map(of_one, VALUES.values()),
        {"type": "object"},
        {"properties": {"v": STRING}, "required": ["w"], "additionalProperties": VALUES["count"]},
        {"$ref": "#/$defs/a", "$defs": {"a": {"properties": {"v": {"$ref": "#/$defs/a"}}}}},
    ],
    ids=[*VALUES, "open", "unlisted", "recursive"],
)
async def test_every_forced_call_fits_its_schema(plan_for, walker, schema):
    plan = await plan_for(schema)
    calls = [arguments_in(plan, walker.sample(plan.grammar, seed, PHRASES)) for seed in range(12)]
    for arguments in calls:
        jsonschema.validate(arguments, schema)
    assert len(set(map(json.dumps, calls))) > 1


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("text", '  print("</parameter>")\n\n'),
        ("text", ""),
        ("optional", None),
        ("optional", "nullable"),
        ("choice", "None"),
        ("referred", "C"),
        ("flag", False),
        ("count", 17),
        ("list", ["C", "F"]),
        ("texts", ["</parameter></function>"]),
    ],
)
async def test_the_model_may_write_a_value_as_its_template_does(plan_for, walker, kind, value):
    plan, text = await plan_for(of_one(VALUES[kind])), xml_call("f0", {"v": value})
    assert walker.accepts(plan.grammar, text)
    assert arguments_in(plan, text) == {"v": value}


async def test_only_required_parameters_must_come_and_none_twice(plan_for, walker):
    plan = await plan_for({"properties": dict.fromkeys("abc", STRING), "required": ["b"]})
    for keys, fits in {"b": True, "abc": True, "bc": True, "ac": False, "bd": False}.items():
        assert walker.accepts(plan.grammar, xml_call("f0", dict.fromkeys(keys, "x"))) == fits
    assert not walker.accepts(
        plan.grammar, xml_call("f0", {"b": "x\n</parameter>\n<parameter=b>\n"})
    )


async def test_a_strict_tool_cannot_be_called_around_its_grammar(plan_for, walker):
    plan = await plan_for(of_one(VALUES["count"]), strict=True, tool_choice="auto")
    bare = "<function=f0>\n</function>\n"
    assert walker.accepts(plan.grammar, "Look. " + xml_call("f0", {"v": 3}))
    assert not walker.accepts(plan.grammar, bare)
    assert not walker.accepts(plan.grammar, bare + xml_call("f0", {"v": 3}))


async def test_an_agents_many_tools_compile(plan_for, walker):
    schemas = [
        {"properties": VALUES | {"n": {"maximum": i}}, "$defs": of_one({})["$defs"]}
        for i in range(100)
    ]
    plan = await plan_for(*schemas)
    assert walker.accepts(plan.grammar, xml_call("f99", {"text": "a", "n": 99}))
    assert not walker.accepts(plan.grammar, xml_call("f98", {"text": "a", "n": 99}))


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"anyOf": [of_one(STRING)]}, "anyOf at their root"),
        ({"type": "array"}, "must be an object"),
        ({"properties": []}, "must be an object"),
        ({"$ref": "#/gone"}, "must be an object"),
        ({"properties": {"a>b": STRING}}, "parameter's name"),
        ({"required": [[]]}, "parameter's name"),
        (of_one({"$ref": "#/$defs/gone"}), "gone"),
        (of_one(STRING | {"maxLength": "9"}), "maxLength"),
        (of_one(STRING | {"format": "colour"}), "colour"),
        (of_one(7), "cannot be enforced"),
    ],
)
async def test_a_schema_that_cannot_be_enforced_is_refused_with_the_cause(plan_for, schema, cause):
    with pytest.raises(ApiError, match=cause):
        await plan_for(schema)
