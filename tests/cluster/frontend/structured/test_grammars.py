"""Planned grammars, as a worker's matcher reads them and the parser reads their texts."""

import asyncio
import json
import re
import subprocess
import sys
from subprocess import PIPE

import jsonschema
import pytest

from podserve.cluster.frontend.errors import ApiError
from podserve.cluster.frontend.offload import ThreadPools
from podserve.cluster.frontend.parsers.reasoning import ReasoningState
from podserve.cluster.frontend.structured import compiler
from podserve.cluster.frontend.structured.planner import OutputPlanner
from tests.support.grammar_walks import TAGS, Walker
from tests.support.requests import chat_request, joined
from tests.support.scripted_scheduler import until
from tests.support.xml_calls import xml_call

TREE = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {"size": {"$ref": "#/definitions/size"}, "child": {"$ref": "#"}},
    "required": ["size"],
    "additionalProperties": False,
    "definitions": {"size": {"type": "integer", "minimum": 1, "maximum": 9}},
}
CITY = {"properties": {"city": {"type": "string", "maxLength": 5}}, "required": ["city"]}
SCHEMAS = {"grow": TREE, "weather": CITY, "now": None}
LENIENT = {"properties": {"a": {"uniqueItems": True}}, "x-guidance": {"lenient": True}}
LENIENT_FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "schema": LENIENT}}


def tools(strict=False, schemas=SCHEMAS):
    return [
        {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}
        for name, schema in schemas.items()
    ]


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def read(plan, text):
    """The content, and the names of the calls, whose arguments must fit their schemas."""
    _, content, calls = joined(plan.new_parser().feed(text, "stop"))
    for name, arguments in calls:
        jsonschema.validate(json.loads(arguments), SCHEMAS[name] or {"const": {}})
    return content, [name for name, _ in calls]


class Planner:
    def __init__(self, *arguments):
        self._planner = OutputPlanner(*arguments, ThreadPools())

    async def plan(self, thinking=ReasoningState.OVER, **fields):
        return await self._planner.plan(chat_request(**fields), thinking)


@pytest.fixture(scope="module", params=[TAGS, []], ids=["tags as tokens", "tags as text"])
def walker(request, tmp_path_factory):
    return Walker(tmp_path_factory.mktemp("vocabulary"), request.param)


@pytest.fixture(scope="module", params=["hermes", "llama3_json", "qwen3_coder"])
def form(request):
    return request.param


@pytest.fixture(scope="module")
def planner(walker, form):
    return Planner(form, "qwen3", walker.added_tokens, walker.vocab_size)


@pytest.fixture(scope="module")
def plain():
    return Planner(None, None, {}, 300)


def spell(form, name, arguments):
    if form == "qwen3_coder":
        return xml_call(name, arguments)
    key = "arguments" if form == "hermes" else "parameters"
    call = json.dumps({"name": name, key: arguments})
    return f"<tool_call>\n{call}\n</tool_call>" if form == "hermes" else call


@pytest.mark.parametrize(
    ("outputs", "good", "bad"),
    [
        ({"json": TREE}, json.dumps({"size": 1, "child": {"size": 2}}, indent=4), '{"size": 0}'),
        ({"json": json.dumps(CITY)}, '{"city":"Łódź"}', '{\n\n"city":"a"}'),
        ({"json": TREE, "disable_any_whitespace": True}, '{"size": 1}', '{ "size": 1}'),
        (
            {"json": TREE | {"x-guidance": {"whitespace_pattern": " +"}}},
            '{"size": 1}',
            '{  "size":1}',
        ),
        ({"json_object": True, "regex": None}, '{"a": [1]}', "[1]"),
        ({"regex": r"^\d+/\w$"}, "12/a", "١/a"),
        ({"choice": ["a.b", 'say "😀"\n', ""]}, 'say "😀"\n', "axb"),
        ({"grammar": '\ufeffroot ::= "a" item+\r\nitem ::= [0-9]\r\n'}, "a12", "a"),
        ({"grammar": 'start: "(" start* ")"'}, "(()())", "(()"),
    ],
)
async def test_each_kind_of_constraint(plain, tmp_path, outputs, good, bad):
    walker, plan = Walker(tmp_path), await plain.plan(structured_outputs=outputs)
    assert walker.accepts(plan.grammar, good)
    assert not walker.accepts(plan.grammar, bad)


async def test_forced_calls_fit_their_schemas(planner, walker):
    plan = await planner.plan(tools=tools(), tool_choice="required")
    messages = [read(plan, walker.sample(plan.grammar, seed)) for seed in range(30)]
    assert all(content == "" for content, _ in messages)
    calls = [names for _, names in messages]
    assert {name for names in calls for name in names} == set(SCHEMAS)
    assert min(map(len, calls)) == 1 < max(map(len, calls))


async def test_a_named_tool_is_called_once_after_any_thought(planner, walker, form):
    choice = {"type": "function", "function": {"name": "now"}}
    plan = await planner.plan(tools=tools(), tool_choice=choice, thinking=ReasoningState.POSSIBLE)
    call = spell(form, "now", {})
    assert walker.accepts(plan.grammar, call)
    assert walker.accepts(plan.grammar, f"<think>\nHm.\n</think>\n\n{call}")
    assert not walker.accepts(plan.grammar, "<think>\nHm.\n</think>\n\n")
    assert not walker.accepts(plan.grammar, call + ("; " if form == "llama3_json" else "\n") + call)
    assert not walker.accepts(plan.grammar, spell(form, "weather", {"city": "a"}))


async def test_a_schema_binds_the_answer_and_not_the_thought(planner, walker):
    plan = await planner.plan(response_format=schema_format(TREE), thinking=ReasoningState.OPEN)
    text = 'No {JSON} here.\n</think>\n\n{"size": 3}'
    assert walker.accepts(plan.grammar, text)
    assert read(plan, text) == ('{"size": 3}', [])
    assert not walker.accepts(plan.grammar, '{"size": 3}')
    assert not walker.accepts(plan.grammar, 'a</think>\n\nb</think>\n\n{"size": 3}')


async def test_a_strict_tool_is_optional_but_exact(planner, walker, form):
    assert not (await planner.plan(tools=tools(), thinking=ReasoningState.POSSIBLE)).grammar
    plan = await planner.plan(tools=tools(strict=True), thinking=ReasoningState.POSSIBLE)
    for reasoning in ("", "<think>\nHm.\n</think>\n\n"):
        assert walker.accepts(plan.grammar, reasoning + "No tool is needed.")
        assert walker.accepts(plan.grammar, reasoning + spell(form, "weather", {"city": "Oslo"}))
        assert not walker.accepts(
            plan.grammar, reasoning + spell(form, "weather", {"town": "Oslo"})
        )


@pytest.mark.parametrize(
    ("outputs", "answer"), [({"json": TREE}, '{"size": 3}'), ({"choice": ["yes"]}, "yes")]
)
async def test_with_tools_and_a_format_the_model_may_use_either(
    planner, walker, form, outputs, answer
):
    plan = await planner.plan(tools=tools(), structured_outputs=outputs)
    call = spell(form, "grow", {"size": 2})
    assert walker.accepts(plan.grammar, answer) and read(plan, answer) == (answer, [])
    assert walker.accepts(plan.grammar, call) and read(plan, call) == ("", ["grow"])
    assert not walker.accepts(plan.grammar, "prose")


async def test_a_schema_may_ask_for_leniency(plain):
    assert (await plain.plan(response_format=LENIENT_FORMAT)).grammar
    assert (await plain.plan(tools=tools(schemas={"f": LENIENT}), tool_choice="required")).grammar


@pytest.mark.parametrize(
    "fields", [{"tool_choice": "required"}, {"response_format": LENIENT_FORMAT}]
)
async def test_one_schema_s_leniency_does_not_reach_another(planner, fields):
    async def plan(schema):
        offered = tools(strict=True, schemas={"loose": LENIENT, "exact": schema})
        return await planner.plan(tools=offered, **fields)

    assert (await plan(CITY)).grammar
    with pytest.raises(ApiError, match="uniqueItems"):
        await plan({"properties": {"a": {"uniqueItems": True}}})


SLOW = {"anyOf": [{"properties": {f"{j}p{i}": {} for i in range(1000)}} for j in range(30)]}
LONG_CHAIN = "start: r0\n" + "".join(f'r{i}: "a" r{i + 1}?\n' for i in range(5000)) + 'r5000: "b"'


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"response_format": {"type": "xml"}}, "response_format.type: Input should be 'text'"),
        ({"response_format": {"type": "json_schema"}}, "response_format must be"),
        ({"response_format": schema_format({"uniqueItems": True})}, "uniqueItems"),
        ({"response_format": schema_format({"$ref": "#/$defs/gone"})}, "gone"),
        ({"response_format": schema_format({"const": 10**30})}, "64-bit"),
        ({"response_format": schema_format({"const": "\ud800"})}, "lone surrogate"),
        ({"response_format": schema_format({"const": "a" * 600_000})}, "limit is 524,288"),
        ({"response_format": schema_format({"enum": [1234567890123456789]})}, "as a string"),
        ({"response_format": schema_format({"items": {"const": [-(2**60)]}})}, "as a string"),
        ({"response_format": schema_format({"minimum": 2**60 + 1})}, "as a string"),
        ({"response_format": schema_format(CITY) | {"type": "json_object"}}, "must be"),
        ({"response_format": schema_format(CITY) | {"type": "text"}}, "must be"),
        ({"structured_outputs": {"regex": "((((b{100}){100}){100}){100}){100}"}}, "dictates more"),
        ({"structured_outputs": {"regex": "[ac](b{1000}){1000}"}}, "dictates more than 32,768"),
        ({"structured_outputs": {"grammar": "start: <|unknown|>"}}, "<|unknown|>"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex cannot be"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one of"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag"),
        ({"structured_outputs": {"choice": []}}, "choice: List should have at least 1"),
        ({"structured_outputs": {"json": "{"}}, "not valid JSON"),
        ({"structured_outputs": {"grammar": "root = a"}}, "not valid GBNF"),
        ({"structured_outputs": {"grammar": LONG_CHAIN}}, "nest too deeply"),
        (
            {"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}},
            "not both",
        ),
        ({"tools": tools()}, "--enable-auto-tool-choice"),
        ({"tools": tools() * 2}, "Two tools are named 'grow'"),
        ({"tools": tools() * 200}, "at most 512"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type: Input should be 'function'"),
        ({"tools": tools(schemas={'a"b': None})}, "tools[0].function.name"),
        ({"tools": tools(schemas={"f": "text"})}, "tools[0].function.parameters"),
        ({"tools": [{"function": {"name": "f", "input_schema": CITY}}]}, "mean parameters?"),
        ({"tools": [{"function": {"name": "f"}, "strict": True}]}, "belongs inside"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": tools(), "tool_choice": "any"}, "tool_choice must be"),
        (
            {"tools": tools(), "tool_choice": {"type": "function", "function": {"name": "x"}}},
            "'x', which is not in tools",
        ),
    ],
)
async def test_bad_input_is_refused_with_its_cause_and_harms_no_other(plain, fields, cause):
    bad = asyncio.ensure_future(plain.plan(**fields))
    assert (await plain.plan(structured_outputs={"choice": [cause]})).grammar
    with pytest.raises(ApiError, match=re.escape(cause)) as refusal:
        await bad
    assert refusal.value.status == 400


async def test_a_slow_grammar_is_cut_off_and_the_next_one_passes(monkeypatch):
    monkeypatch.setattr(compiler, "MAX_CPU_SECONDS", 0.1)
    planner = Planner(None, None, {}, 300)
    with pytest.raises(ApiError, match=r"more than 0\.1 s"):
        await planner.plan(response_format=schema_format(SLOW))
    assert (await planner.plan(structured_outputs={"regex": "quick"})).grammar


async def test_a_grammar_too_large_for_a_worker_is_refused_in_plain_words(monkeypatch):
    monkeypatch.setattr(compiler, "MAX_CPU_SECONDS", 300)
    planner = Planner(None, None, {}, 300)
    with pytest.raises(ApiError, match=r"cannot be enforced: it is too large, .* too far\.$"):
        await planner.plan(response_format=schema_format(SLOW))


async def test_checks_end_with_their_requests_and_their_queue_is_bounded(monkeypatch):
    """Children that never answer stand for slow grammars, and only a cancellation can end them."""
    monkeypatch.setattr(compiler, "MAX_PENDING", 10)
    checks, stuck = compiler.GrammarCompiler([], 300), []

    def stuck_child():
        command = [sys.executable, "-c", "import sys; sys.stdin.read()"]
        stuck.append(child := subprocess.Popen(command, stdin=PIPE, stdout=PIPE))
        return child

    with monkeypatch.context() as patch:
        patch.setattr(checks, "_take_child", stuck_child)
        waiting = [asyncio.ensure_future(checks.compile(b"%d" % (i // 2), "p")) for i in range(20)]
        await until(lambda: len(stuck) == 8)
        with pytest.raises(ApiError, match="10 grammars are waiting") as refusal:
            await checks.compile(b"one more", "p")
        assert refusal.value.status == 429
        for task in waiting[1:]:
            task.cancel()
        await until(lambda: sum(child.poll() is None for child in stuck) == 1)
        assert not waiting[0].done()
        waiting[0].cancel()
        await until(lambda: all(child.poll() is not None for child in stuck))
    assert await checks.compile(b'{"grammars": [{"json_schema": {}}]}', "p")
