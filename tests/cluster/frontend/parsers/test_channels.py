"""Harmony and Gemma 4, read whole and in pieces, and beside transformers' own parser."""

import json
import random

import pytest
from transformers.utils.chat_parsing import parse_response

from podserve.cluster.config.parsing import parse_settings
from podserve.cluster.frontend.events import ReasoningDelta
from podserve.cluster.frontend.parsers.channels.formats import GEMMA4, HARMONY, find_channel_format
from podserve.cluster.frontend.parsers.channels.parser import markers_of
from podserve.cluster.frontend.parsers.reasoning import ReasoningState
from podserve.protos.errors import StartError
from tests.support.channels import NEXT, gemma4_call, harmony_call, harmony_message
from tests.support.requests import chat_request, joined

POSSIBLE, OPEN, OVER = ReasoningState
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("f", "g")]
THINK = harmony_message("analysis", "Hm.") + NEXT
THOUGHT = "<|channel>thought\nHm.\n<channel|>"
_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_CALLS = {"repeats": True, "content": "json", "transform": _CALL}
# The formats, declared for transformers.
DECLARED = {
    HARMONY: {
        "reasoning": {"open": "<|channel|>analysis<|message|>", "close": NEXT},
        "content": {"open_pattern": r"<\|channel\|>(final|commentary)<\|message\|>", "close": NEXT},
        "calls": _CALLS
        | {"open_pattern": r"<\|channel\|>\w+ to=functions\.(?P<name>\w+) \S+?<\|message\|>"}
        | {"close": "<|call|>"},
    },
    GEMMA4: {
        "reasoning": {"open": "<|channel>thought\n", "close": "<channel|>"},
        "content": {"close": "<turn|>"},
        "calls": _CALLS
        | {"open_pattern": r"<\|tool_call>call:(?P<name>\w+)", "close": "<tool_call|>"}
        | {"content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]}},
    },
}


def read(format, text, state=POSSIBLE, ending="stop", tools=TOOLS, **fields):
    """What the text holds, which must not depend on how it is cut."""
    choice = chat_request(tools=tools, **fields).input.tool_choice
    for tag, marker in zip(format.tags, markers_of(format.tags), strict=True):
        text = text.replace(tag, marker)
    rng, results = random.Random(0), []
    for longest in (len(text), 1, 3, 8):
        parser, deltas, rest = format.new_parser(state, choice), [], text
        while rest:
            size = longest if longest == len(text) else rng.randint(1, longest)
            deltas += parser.feed(rest[:size])
            rest = rest[size:]
        deltas += parser.feed("", ending)
        results.append(joined(sorted(deltas, key=lambda each: type(each) is not ReasoningDelta)))
    assert results == results[:1] * 4
    json.dumps(results[0], ensure_ascii=False).encode()
    return results[0]


def random_value(rng, depth=0):
    kinds = ["text", "number", "word"] + ["array", "object"] * (depth < 3)
    match rng.choice(kinds) if depth else "object":
        case "text":
            return "".join(rng.choices([*'ab é🙂"\\\n\t{}[],:', "null", "12"], k=rng.randrange(9)))
        case "number":
            return rng.choice([0, -7, 2.5, 1e-9, 10**20])
        case "word":
            return rng.choice([True, False, None])
        case "array":
            return [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    return {key: random_value(rng, depth + 1) for key in rng.sample("abcde", rng.randrange(4))}


@pytest.mark.parametrize("format", DECLARED, ids=["harmony", "gemma4"])
def test_replies_are_read_as_transformers_reads_them(format):
    for seed in range(100):
        rng = random.Random(seed)
        reasoning, content = rng.choice(["", "One.\n\nTwo é"]), rng.choice(["", "A {b}: <c>"])
        most = 1 if format is HARMONY else 3
        calls = [(rng.choice("fg"), random_value(rng)) for _ in range(rng.randint(0, most))]
        if format is HARMONY:
            texts = {"analysis": reasoning, "commentary" if calls else "final": content}
            text = "".join(harmony_message(*each) + NEXT for each in texts.items() if each[1])
            text += "".join(harmony_call(*call) + "<|call|>" for call in calls)
        else:
            text = f"<|channel>thought\n{reasoning}\n<channel|>" * bool(reasoning) + content
            text += "".join(gemma4_call(*call) for call in calls)
        declared = {"start_anchor": "model:", "fields": DECLARED[format]}
        theirs = parse_response(text, declared, prefix="model:")
        their_calls = [tuple(each["function"].values()) for each in theirs.get("calls", [])]
        *texts, found = read(format, text)
        assert texts == [theirs.get("reasoning", ""), theirs.get("content", "")]
        assert [(name, json.loads(each)) for name, each in found] == their_calls == calls


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.f <|constrain|>json",
        "<|channel|>commentary to=functions.f<|constrain|>json",
        "<|channel|>commentary to=functions.f json",
        "<|channel|>analysis to=functions.f code",
        "<|channel|>commentary to=f",
        " to=functions.f<|channel|>commentary json",
        " to=functions.f<|channel|>commentary <|constrain|>json",
        "<|channel|>commentary to=functions.f<|channel|>commentary",
    ],
)
def test_a_harmony_call_has_its_recipient_before_or_after_the_channel(header):
    call = header + '<|message|>{"a": 1}<|call|>'
    assert read(HARMONY, call) == ("", "", [("f", '{"a": 1}')])
    assert read(HARMONY, THINK + call) == ("Hm.", "", [("f", '{"a": 1}')])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (THINK + THINK + "<|channel|>final<|message|> A\n<|return|>", ("Hm.\nHm.", " A\n", [])),
        (f"<|channel|>commentary<|message|>A{NEXT}<|channel|>final<|message|>B", ("", "A\nB", [])),
        ("<|channel|>final <|constrain|>JSON<|message|>{}", ("", "{}", [])),
        ("<|channel|>comment?<|message|>A", ("", "A", [])),
        ("<|channel|>analysis<|message|>Hm.<|channel|>final<|message|>A", ("Hm.", "A", [])),
        ("<|channel|>commentary to=browser.search<|message|>x<|call|>", ("x", "", [])),
        ("<|channel|>final to=user<|message|>A", ("", "A", [])),
        (" to=functions.a.b-c:d/e<|message|> <|call|>", ("", "", [("a.b-c:d/e", "{}")])),
        ('<|channel|>commentary to=functions.f{"a": 1}<|call|>', ("", "", [("f", '{"a": 1}')])),
        (THINK + "<|channel|>final It is so.<|return|>", ("Hm.", "It is so.", [])),
        ("No header at all.", ("", "No header at all.", [])),
        (THINK, ("Hm.", "", [])),
    ],
)
def test_unusual_harmony_loses_nothing(text, expected):
    assert read(HARMONY, text) == expected


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("{}", {}),
        ("", {}),
        ('{ a : <|"|> x <|"|> ,\n b : [ 1 , 2 , ] , }', {"a": " x ", "b": [1, 2]}),
        (
            "{a:None,b:True,c:New York,d:007,e:}",
            {"a": None, "b": True, "c": "New York", "d": "007", "e": None},
        ),
        ('{<|"|>a:b<|"|>:1,two words:http://x,3:4}', {"a:b": 1, "two words": "http://x", "3": 4}),
        ('{"a": "x\\"}\n", "b": [{"c": null}]}', {"a": 'x"}\n', "b": [{"c": None}]}),
        ("{a:{b:[1", {"a": {"b": [1]}}),
        ("{a:1}}", {"a": 1}),
    ],
)
def test_unusual_arguments_of_gemma4_become_json(written, arguments):
    for closer in ("<tool_call|>", "<|tool_response>", ""):
        _, content, [(name, text)] = read(GEMMA4, f"<|tool_call>call:f{written}{closer}")
        assert (content, name, json.loads(text)) == ("", "f", arguments)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<|channel>thought\n<channel|> A\n", ("", " A\n", [])),
        ("<|channel>Hm.<channel|>A", ("Hm.", "A", [])),
        ("<|channel>thought\nHm.\n" + gemma4_call("f", {}), ("Hm.", "", [("f", "{}")])),
        (f"A\n{gemma4_call('a.b-c:d', {})}\n{THOUGHT}\nB", ("Hm.", "A\nB", [("a.b-c:d", "{}")])),
        (gemma4_call("f", {}) + "\n", ("", "", [("f", "{}")])),
        ("<|tool_call>not a call {x}<tool_call|>", ("", "not a call {x}", [])),
        ("<|tool_call>call:<tool_call|>", ("", "", [])),
        ('<|tool_call>call:f{a:<|"|>x}<tool_call|>', ("", "", [("f", '{"a": "x}')])),
    ],
)
def test_unusual_replies_of_gemma4_lose_nothing(text, expected):
    assert read(GEMMA4, text) == expected


def test_a_reply_that_is_cut_off_is_a_beginning_of_the_whole():
    arguments = {"a": "xy", "b": [12, True]}
    replies = {
        HARMONY: THINK + f"<|channel|>commentary<|message|>A{NEXT}" + harmony_call("f", arguments),
        GEMMA4: THOUGHT + "A" + gemma4_call("f", arguments),
    }
    for format, text in replies.items():
        for tag, marker in zip(format.tags, markers_of(format.tags), strict=True):
            text = text.replace(tag, marker)
        for end in range(len(text)):
            reasoning, content, calls = read(format, text[:end], ending="length")
            assert "Hm.\n".startswith(reasoning) and content in ("", "A")
            assert all(name == "f" and json.dumps(arguments).startswith(a) for name, a in calls)


def test_only_the_first_call_is_made_if_calls_may_not_be_parallel():
    text = gemma4_call("f", {}) + gemma4_call("g", {"a": 1})
    assert read(GEMMA4, text, parallel_tool_calls=False)[2] == [("f", "{}")]


def test_a_request_without_tools_gets_no_call():
    assert read(HARMONY, harmony_call("f", {}), tools=[]) == ("{}", "", [])
    assert read(GEMMA4, gemma4_call("f", {}), tools=[]) == ("", "call:f{}", [])


@pytest.mark.parametrize("format", DECLARED, ids=["harmony", "gemma4"])
def test_any_order_of_tokens_is_read_alike_however_it_is_cut(format):
    words = ["final", "analysis", " to=functions.f", "thought", "call:f", *'{}[]:,"\\ \nx1']
    for seed in range(400):
        rng = random.Random(seed)
        text = "".join(rng.choices([*format.tags, *words], k=20))
        start = rng.choice(["", "<|tool_call>call:f{"]) if format is GEMMA4 else ""
        read(format, start + text, rng.choice(list(ReasoningState)), rng.choice(["stop", "length"]))


@pytest.mark.parametrize(
    ("format", "prompt", "state"),
    [
        (HARMONY, "<|start|>user<|message|>Hi" + NEXT, POSSIBLE),
        (HARMONY, "<|start|>user<|message|>Hi<|end|>", POSSIBLE),
        (HARMONY, NEXT + "<|channel|>analysis<|message|>", OPEN),
        (HARMONY, NEXT + THINK + "<|channel|>final<|message|>It is", OVER),
        (GEMMA4, THOUGHT + "<turn|>\n<|turn>model\n", POSSIBLE),
        (GEMMA4, "<tool_response|>", POSSIBLE),
        (GEMMA4, THOUGHT + "<tool_response|><|channel>thought\n", OPEN),
        (GEMMA4, "<|turn>model\n<|channel>thought\n<channel|>", OVER),
        (GEMMA4, "<|turn>model\nIt is", OVER),
    ],
)
def test_a_reply_goes_on_where_its_prompt_ends(format, prompt, state):
    assert format.state_after(prompt) is state
    assert read(format, "x", state)[:2] == (("x", "") if state is OPEN else ("", "x"))


@pytest.mark.parametrize(("calls", "reasoning"), [("hermes", "gemma4"), ("openai", "qwen3")])
def test_the_parsers_of_two_formats_are_refused(calls, reasoning):
    with pytest.raises(StartError, match="are of different formats"):
        parse_settings({"model": "m", "tool_call_parser": calls, "reasoning_parser": reasoning})


def test_either_flag_chooses_a_format_and_its_own_models_need_none():
    tokens = [*HARMONY.tags, *GEMMA4.tags]
    assert find_channel_format(None, None, "gpt_oss", tokens) is HARMONY
    assert find_channel_format(None, None, "gemma4", tokens) is GEMMA4
    assert find_channel_format(None, "openai_gptoss", "llama", tokens) is HARMONY
    assert find_channel_format("gemma4", None, "llama", tokens) is GEMMA4
    assert find_channel_format(None, None, "llama", tokens) is None
    assert find_channel_format("hermes", None, "gpt_oss", tokens) is None
    assert find_channel_format(None, None, "gpt_oss", []) is None
    with pytest.raises(StartError, match=r"openai needs the token <\|start\|>"):
        find_channel_format("openai", None, "llama", [])
