import bz2
import codecs
import gzip
import io
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from podserve.cluster.batch.inputs import entries
from podserve.cluster.batch.inputs.requests import BadEntry, BatchRequest
from podserve.cluster.batch.stores import BatchError, Location
from tests.support.batches import as_lines, index_input, request, requests_of

CHAT = "/v1/chat/completions"
REQUESTS = [
    request("a", prompt='Un café, 日本 😀 "quoted" ]} \u2028 \\', max_tokens=3),
    request("b", CHAT, messages=[{"role": "user", "content": "two\nlines"}]),
    request(7, prompt=[1, 2, 3]),
]
LINES = as_lines(REQUESTS)
CRLF = LINES.replace("\n", "\r\n")


@pytest.fixture
def index(tmp_path):
    def index(data):
        path = tmp_path / "in.jsonl"
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return index_input(path)

    return index


SAME_TEXT = {
    "BOM": codecs.BOM_UTF8 + LINES.encode(),
    "CRLF": CRLF,
    "CR": LINES.replace("\n", "\r"),
    "UTF-16 from PowerShell": CRLF.encode("utf-16"),
    "UTF-16 big-endian": codecs.BOM_UTF16_BE + LINES.encode("utf-16-be"),
    "UTF-16 with no BOM": LINES.encode("utf-16-le"),
    "no last newline": LINES.rstrip(),
    "Ctrl-Z": CRLF + "\x1a",
    "joined files with BOMs": "".join(f"\ufeff{as_lines([each])}" for each in REQUESTS),
    "trailing commas": LINES.replace("\n", ",\n"),
    "gzip": gzip.compress(LINES.encode()),
    "gzip of UTF-16": gzip.compress(CRLF.encode("utf-16")),
    "bzip2": bz2.compress(LINES.encode()),
}
OTHER_LAYOUTS = {
    "blank lines": "\n \n" + LINES.replace("\n", "\n\t\n"),
    "array": json.dumps(REQUESTS),
    "indented array": json.dumps(REQUESTS, indent=2),
    "array with an item a line": "[\n" + ",\n".join(map(json.dumps, REQUESTS)) + "\n]\n",
    "array in UTF-16": json.dumps(REQUESTS, indent=4).replace("\n", "\r\n").encode("utf-16"),
    "objects from jq": "\n".join(json.dumps(each, indent=2) for each in REQUESTS),
}


@pytest.mark.parametrize("form", [*SAME_TEXT, *OTHER_LAYOUTS])
def test_a_file_as_people_save_it_gives_the_same_requests(index, form):
    source = index((SAME_TEXT | OTHER_LAYOUTS)[form])
    found = [request(each.custom_id, each.url, **each.body) for each in requests_of(source)]
    assert found == REQUESTS
    assert source.size == 3


@pytest.mark.parametrize("form", SAME_TEXT)
def test_the_same_text_saved_another_way_is_the_same_input(index, form):
    assert index(SAME_TEXT[form]).digest == index(LINES).digest


def test_a_bare_body_gets_its_route_and_is_named_for_its_place(index):
    bodies = [{"prompt": "x"}, {"messages": []}, {"custom_id": "own", "prompt": "y"}]
    assert requests_of(index("\n" + as_lines(bodies))) == [
        BatchRequest("line-2", 2, "/v1/completions", {"prompt": "x"}),
        BatchRequest("line-3", 3, CHAT, {"messages": []}),
        BatchRequest("own", 4, "/v1/completions", {"prompt": "y"}),
    ]
    in_array = requests_of(index(json.dumps(bodies)))
    assert [each.custom_id for each in in_array] == ["item-1", "item-2", "own"]


BAD_LINES = [
    (b'{"custom_id": "cut", "body": {"prom', "cut", "invalid_json", "Not valid JSON"),
    (b'{"custom_id": "x", "body": {"prompt": "caf\xe9"}}', "x", "invalid_json", "0xe9"),
    (b'{"prompt": "x", "temperature": NaN}', None, "invalid_json", "character 32"),
    (b'{"prompt": "\\ud800"}', None, "invalid_json", "surrogate"),
    (b"{", None, "invalid_json", "Not valid JSON"),
    (b"[1, 2", None, "invalid_json", "Not valid JSON"),
    (b"[" * 5000 + b"]" * 5000, None, "invalid_json", "Not valid JSON"),
    (b"[1, 2]", None, "invalid_request", "JSON object"),
    (b"id,prompt", None, "invalid_json", "Not valid JSON"),
    (b'{"custom_id": [], "prompt": "x"}', None, "invalid_request", "custom_id"),
    (b'{"custom_id": "x", "text": "hi"}', "x", "invalid_request", '["text"]'),
    (b'{"custom_id": "x", "body": "{}"}', "x", "invalid_request", "body must be"),
    (b'{"custom_id": "x", "method": "GET", "body": {}}', "x", "invalid_method", "GET"),
    (b'{"custom_id": "x", "url": "/v1/moderations", "body": {}}', "x", "invalid_url", "moderat"),
]


@pytest.mark.parametrize("place", [0, 1, 3])
@pytest.mark.parametrize(
    ("line", "custom_id", "code", "cause"), BAD_LINES, ids=lambda v: str(v)[:24]
)
def test_a_bad_line_spoils_only_itself(index, place, line, custom_id, code, cause):
    lines = LINES.encode().split(b"\n")
    lines.insert(place, line)
    found = requests_of(index(b"\n".join(lines)))
    bad = found.pop(place)
    assert (bad.custom_id, bad.line, bad.code) == (custom_id, place + 1, code)
    assert cause in bad.cause
    assert [each.body for each in found] == [each["body"] for each in REQUESTS]


def test_a_line_over_the_limit_is_skipped_whole(index, monkeypatch):
    monkeypatch.setattr(entries, "MAX_ENTRY_CHARS", 50)
    found = requests_of(index(as_lines([{"prompt": "x" * 500}, {"prompt": "short"}])))
    assert found[0].code == "line_too_long"
    assert (found[1].line, found[1].body) == (2, {"prompt": "short"})


def test_a_bad_item_of_an_array_spoils_only_itself(index):
    found = requests_of(
        index('[\n {"prompt": "a"},\n {"prompt" "b"},\n "c, d",\n {"prompt": "e"}]')
    )
    assert [(type(each), each.line) for each in found] == [
        (BatchRequest, 2),
        (BadEntry, 3),
        (BadEntry, 4),
        (BatchRequest, 5),
    ]


def test_a_heading_above_an_array_spoils_only_itself(index):
    found = requests_of(index("// for Monday\n" + json.dumps(REQUESTS, indent=2)))
    assert [each.custom_id for each in found] == [None, "a", "b", 7]


def test_two_bad_first_lines_do_not_hide_that_each_line_is_a_request(index):
    found = requests_of(index('[1, 2]\n"text\n{"cut": \n' + LINES))
    assert [each.custom_id for each in found] == [None, None, None, "a", "b", 7]


def test_a_repeated_id_is_reported_also_when_its_first_use_is_done(index):
    source = index(as_lines([request(name, prompt="x") for name in ("a", 1, "1", "a", "a")]))
    found = [item.request for item in source.read(lambda position: position == 1)]
    assert [type(each) for each in found] == [BatchRequest, BatchRequest, BadEntry, BadEntry]
    assert (found[3].line, found[3].cause) == (5, "custom_id 'a' is already used on line 1.")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (json.dumps(REQUESTS, indent=2)[:-1], "ends before its array"),
        (json.dumps(REQUESTS, indent=2)[:-30], "lacks a closing"),
        ('[\n{"a": [1},\n{"b": 2}\n]', "line 2: the brackets"),
        ('[\n{"a": "1},\n{"b": 2}\n]', "line 2: .* quote"),
        (gzip.compress(LINES.encode())[:-20], "Cannot read .*ended before"),
        (LINES.encode("utf-16")[:-1], "Cannot read .*truncated"),
        ("\ufeff\r\n", "holds no requests"),
        (b"PK\x03\x04....", "zip archive"),
    ],
)
def test_a_file_that_cannot_be_cut_into_requests_is_refused_before_any_work(index, data, cause):
    with pytest.raises(BatchError, match=cause):
        index(data)


def test_an_input_that_is_no_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in (
        ("pipe", "stream"),
        ("", "folder with no requests"),
        ("absent", "does not exist"),
    ):
        with pytest.raises(BatchError, match=cause):
            index_input(tmp_path / name)
    with pytest.raises(BatchError, match="Protocol not known"):
        Location.parse("gz://bucket/in.jsonl")


def test_an_input_that_changes_under_the_batch_is_noticed(index):
    source = index(LINES)
    index(LINES + LINES)
    with pytest.raises(BatchError, match="changed while the batch ran"):
        requests_of(source)


VALUES = st.recursive(
    st.none() | st.integers(-9, 9) | st.text('a"\\[]{},\n é'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('k"}'), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.lists(VALUES, max_size=5), st.sampled_from([None, 0, 2]), st.integers(1, 9))
def test_an_array_is_cut_as_json_would_wherever_a_read_ends(items, indent, chunk):
    text = json.dumps(items, indent=indent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(entries, "_CHUNK_CHARS", chunk)
        found = list(entries._Splitter(io.StringIO(text), "in"))
    assert [json.loads(each.text) for each in found] == items
