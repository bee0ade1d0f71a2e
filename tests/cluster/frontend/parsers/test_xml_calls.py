"""Calls in Qwen3-Coder's format, whole and cut at every position."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils.chat_parsing import parse_response

from podserve.cluster.frontend.events import ToolCallDelta
from podserve.cluster.frontend.parsers.message import MessageParser
from podserve.cluster.frontend.parsers.reasoning import ReasoningParser, ReasoningState
from podserve.cluster.frontend.parsers.tool_calls import QWEN3_CODER, ToolParser
from podserve.cluster.frontend.request import Tool, ToolChoice
from tests.support.requests import joined
from tests.support.xml_calls import xml_call

TYPES = {"s": "string", "i": "integer", "x": "number", "b": "boolean", "a": "array", "o": "object"}
SCHEMA = {
    "properties": {key: {"type": name} for key, name in TYPES.items()}
    | {
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "either": {"type": ["string", "integer"]},
        "place": {"$ref": "#/$defs/place"},
        "level": {"enum": ["1", 2, "None", None]},
        "loop": {"$ref": "#/properties/loop"},
    },
    "$defs": {"place": {"properties": {"city": {"type": "string"}}}},
}
TOOLS = (Tool("f", SCHEMA, False, {}), Tool("g", None, False, {}))
CALL_G = xml_call("g", {})


def new_parser(mode="auto"):
    tools = ToolParser(QWEN3_CODER, ToolChoice(TOOLS, mode, True), True)
    return MessageParser(ReasoningParser(ReasoningState.POSSIBLE, QWEN3_CODER.opener), tools)


def parse(pieces, ending="stop", mode="auto"):
    endings = [None] * (len(pieces) - 1) + [ending]
    return joined([d for batch in map(new_parser(mode).feed, pieces, endings) for d in batch])


def parse_every_way(text, **options):
    whole = parse([text], **options)
    assert parse([*text, ""], **options) == whole
    for cut in range(len(text) + 1):
        assert parse([text[:cut], text[cut:]], **options) == whole, cut
    return whole


def calls_in(text):
    return [(name, json.loads(arguments)) for name, arguments in parse_every_way(text)[2]]


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("s", "007", "007"),
        ("s", "null", "null"),
        ("s", '"quoted"', '"quoted"'),
        ("s", "", ""),
        ("s", '\n  if a < b:\n\tsay("é\\n")\n\n', '\n  if a < b:\n\tsay("é\\n")\n\n'),
        ("s", "a\n</parameter> b <parameter=s> </function> <tool_call>", ...),
        ("i", " -12 ", -12),
        ("i", "123456789012345678901234567890", 123456789012345678901234567890),
        ("i", "twelve", "twelve"),
        ("i", "None", None),
        ("x", "1e-3", 0.001),
        ("x", "NaN", "NaN"),
        ("b", "True", True),
        ("b", "false", False),
        ("a", '[\n  1, "</x>"\n]', [1, "</x>"]),
        ("a", "['a', True]", ["a", True]),
        ("a", "[1, 2", "[1, 2"),
        ("o", "[1]", "[1]"),
        ("maybe", "None", None),
        ("maybe", "None of it", "None of it"),
        ("maybe", "nul", "nul"),
        ("maybe", "12", "12"),
        ("either", "12", 12),
        ("either", "12 eggs", "12 eggs"),
        ("place", '{"city": "Oslo"}', {"city": "Oslo"}),
        ("level", "1", "1"),
        ("level", "2", 2),
        ("level", "None", "None"),
        ("loop", "1", "1"),
        ("unlisted", "1", "1"),
    ],
)
def test_a_value_takes_its_type_from_the_schema(key, text, value):
    [(_, arguments)] = calls_in(xml_call("f", {key: text}))
    assert json.dumps(arguments) == json.dumps({key: text if value is ... else value})


@pytest.mark.parametrize(
    "text",
    [
        "<tool_call><function=f><parameter=s>a</parameter><parameter=i>1</parameter></function>",
        "<function=f>\n<parameter=s>\na\n</parameter>\n<parameter=i>\n1\n</parameter>\n</function>",
        "<tool_call>\n<function=f>\n<parameter=s>\na\n<parameter=i>\n1\n</function>\n</tool_call>",
        "<tool_call>\n<function=f>\n<parameter=s>\na\n<parameter=i>\n1\n</parameter>\n</tool_call>",
        "<tool_call>\n<function=f>\n<parameter=s>\na\n<parameter=i>\n1\n</parameter>\n",
        "<tool_call>\n<function=f>\n<parameter=s>\na\n<parameter=i>\n1\n</function>",
    ],
)
def test_a_call_with_tags_or_line_feeds_missing_is_still_read(text):
    assert parse_every_way(text) == ("", "", [("f", '{"s": "a", "i": 1}')])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Look.\n\n{CALL_G}\n{CALL_G}\nDone.", ("", "Look.\nDone.", [("g", "{}")] * 2)),
        ("Look.\n<function=g>\n</function>\n</tool_call>", ("", "Look.", [("g", "{}")])),
        (xml_call("unlisted", {"a": 1}), ("", "", [("unlisted", '{"a": "1"}')])),
        (f"<think>\n{CALL_G}\n</think>\n\nNo.", (CALL_G, "No.", [])),
        (f"<think>\nHm.\n{CALL_G}", ("Hm.", "", [("g", "{}")])),
    ],
)
def test_calls_among_content_and_reasoning(text, expected):
    assert parse_every_way(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "Write <function=name> or <function=",
        '<tool_call>\n{"name": "f"}\n</tool_call>',
        "<tool_call>\n<function=>\n</function>",
        "Cut: <tool_call>\n<function=f",
    ],
)
def test_text_that_is_no_call_stays_as_it_is(text):
    assert parse_every_way(text) == ("", text, [])


@pytest.mark.parametrize(("tail", "ending"), [("", "stop"), ("\n</parameter>\n", "length")])
def test_a_call_that_is_cut_off_does_not_look_whole(tail, ending):
    text = f"<tool_call>\n<function=f>\n<parameter=s>\nrm -r /tmp{tail}"
    assert parse_every_way(text, ending=ending)[2] == [("f", '{"s": "rm -r /tmp')]


@pytest.mark.parametrize("key", ["s", "maybe"])
def test_a_string_is_streamed_before_it_ends(key):
    parser = new_parser()
    parser.feed(f"<tool_call>\n<function=f>\n<parameter={key}>\nimport")
    assert parser.feed(' "os"') == [ToolCallDelta(0, ' \\"os\\"')]


REFERENCE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {
            "open_pattern": r"<tool_call>\n<function=(?P<name>\w+)>",
            "close": "</function>\n</tool_call>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": r"<parameter=(?P<key>\w+)>\n(?P<value>.*?)\n</parameter>"
            },
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        }
    },
}
WORDS = st.text('ab <>/"\\\né1', min_size=1).filter(lambda text: text == text.strip())
ARGUMENTS = st.fixed_dictionaries(
    {"s": WORDS},
    optional={
        "i": st.integers(),
        "x": st.floats(-1e9, 1e9),
        "b": st.booleans(),
        "a": st.lists(WORDS | st.none(), max_size=3),
        "o": st.dictionaries(WORDS, st.integers(-9, 9), max_size=2),
        "maybe": WORDS | st.none(),
    },
)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(ARGUMENTS, min_size=1, max_size=2))
def test_calls_are_read_as_transformers_reads_them(calls):
    text = "\n".join(xml_call("f", arguments) for arguments in calls)
    tools = [{"name": "f", "parameters": SCHEMA}]
    theirs = parse_response(text, REFERENCE, prefix="", tools=tools)["tool_calls"]
    ours = [json.loads(arguments) for _, arguments in parse([*text, ""])[2]]
    assert ours == [call["function"]["arguments"] for call in theirs] == calls


FRAGMENTS = [
    *("<tool_call>", "</tool_call>", "<function=f>", "<function=", "</function>", "</parameter>"),
    *("<parameter=s>", "<parameter=i>", "<parameter=maybe>", "<parameter=", "None", *'<>\n\n 1"x'),
]


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["", "<tool_call>\n<function=f>", "<function=f>\n<parameter=maybe>"]),
    st.lists(st.sampled_from(FRAGMENTS), max_size=12),
    st.sampled_from(["auto", "required"]),
)
def test_any_text_parses_alike_however_it_is_cut(start, fragments, mode):
    whole = parse([text := start + "".join(fragments)], mode=mode)
    assert parse([*text, ""], mode=mode) == parse([start, *fragments], mode=mode) == whole
