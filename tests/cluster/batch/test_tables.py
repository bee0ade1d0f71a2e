"""Reading tables, and inputs of several files."""

import codecs
import csv
import datetime
import gzip
import io
import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from podserve.cluster.batch.inputs.requests import BadEntry
from podserve.cluster.batch.stores import BatchError, Location
from podserve.cluster.cli.main import main
from tests.support.batches import Bucket, as_lines, index_input, request, requests_of
from tests.support.cloud_storage import cloud_storage

CHAT = "/v1/chat/completions"
ROWS = [
    ["007", 'Un café; "noir", 日本', "1,5"],
    ["1e3", "two\nlines\twith a space at the end ", ""],
    ["NA", "null", "prompt"],
]
HEADER = ["id", "prompt", "note"]
EXPECTED = [(custom_id, {"prompt": prompt}) for custom_id, prompt, _ in ROWS]
HELLO = [{"role": "user", "content": "Hello"}]


def saved(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


CLEAN = saved([HEADER, *ROWS])


@pytest.fixture
def read(tmp_path):
    """Each request's id and body, or its id and the cause of its error."""

    def read(data, name="in.csv", **options):
        if isinstance(data, pa.Table):
            pq.write_table(data, tmp_path / name, row_group_size=2)
        else:
            (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return [
            (each.custom_id, each.cause if isinstance(each, BadEntry) else each.body)
            for each in requests_of(index_input(tmp_path / name, **options))
        ]

    return read


UNTIDY = {
    "clean": CLEAN,
    "semicolons": saved([HEADER, *ROWS], delimiter=";"),
    "tabs": saved([HEADER, *ROWS], delimiter="\t"),
    "bars": saved([HEADER, *ROWS], delimiter="|"),
    "BOM before a quote": codecs.BOM_UTF8 + saved([HEADER, *ROWS], quoting=csv.QUOTE_ALL).encode(),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "UTF-16": saved([HEADER, *ROWS], delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "no last newline": CLEAN.rstrip(),
    "empty rows": saved([[], HEADER, ["", "", ""], ROWS[0], [" "], [], *ROWS[1:], ["", "", ""]]),
    "a title": saved([["Reviews, March", "", ""], HEADER, *ROWS], delimiter=";"),
    "a title that is called Prompt": saved([["Prompt"], [], HEADER, *ROWS]),
    "a title of two lines": saved([["Reviews\nof March"], HEADER, *ROWS]),
    "details of the export": saved([["By", "me", "today"], [], HEADER, *ROWS]),
    "names of groups": saved([["Input", "", "Other"], HEADER, *ROWS]),
    "a sep line": "sep=;\n" + saved([HEADER, *ROWS], delimiter=";"),
    "other letter case and spaces": saved([["ID ", "Prompt ", "Note"], *ROWS]),
    "other order": saved(row[::-1] for row in [HEADER, *ROWS]),
    "a delimiter at each end": saved([*row, ""] for row in [HEADER, *ROWS]),
    "the index of pandas": pd.DataFrame(ROWS, columns=HEADER).to_csv(),
    "spaces after commas": saved([HEADER, *ROWS], quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "joined files": saved([HEADER, ROWS[0]]) + "\ufeff" + saved([HEADER, *ROWS[1:]]),
}


@pytest.mark.parametrize("name", ["in.CSV", "in.txt"])
@pytest.mark.parametrize("form", UNTIDY)
def test_a_table_as_a_spreadsheet_saves_it_gives_the_same_requests(read, form, name):
    assert read(UNTIDY[form], name) == EXPECTED


@pytest.mark.parametrize("title", ["", "My prompts\n\n"])
def test_a_table_of_one_column_is_not_cut_at_a_delimiter(read, title):
    prompts = ["Write a poem, prompt, and short", "a;b", "c\td", '"x, y"', "x" * 200_000]
    found = read(f"{title}Prompt\n" + "\n".join(prompts))
    assert found == [
        (f"row-{number}", {"prompt": text.strip('"')}) for number, text in enumerate(prompts, 1)
    ]


def test_a_table_inside_a_prompt_is_not_taken_for_the_files_own(read):
    text = "Sum up:\n\nname|prompt|score\n" + "a|b|1\n" * 5
    assert read(saved([["id", "prompt"], ["x", text]])) == [("x", {"prompt": text})]


def test_a_folder_may_hold_links_to_its_files(tmp_path):
    (tmp_path / "blob").write_text(CLEAN)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/in.csv").symlink_to("../blob")
    assert index_input(tmp_path / "data").size == len(ROWS)


CELLS = st.text('ab ,;\t|"\né\\', max_size=8)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(CELLS.filter(str.strip), CELLS), min_size=1), st.sampled_from(",;\t"))
def test_what_pandas_writes_is_read_back(rows, delimiter):
    text = pd.DataFrame(rows, columns=["prompt", "note"]).to_csv(sep=delimiter, index=False)
    Bucket().pipe_file("/b/in.csv", text.encode())
    found = requests_of(index_input("bucket://b/in.csv"))
    assert [each.body["prompt"] for each in found] == [prompt for prompt, _ in rows]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (b"x,Hello, world,", "this row has 4. Text with ','"),
        (b"x,Hello", "this row has 2"),
        (b"x, ,note", "prompt is empty"),
        (b"x,caf\xe9,", "Byte 0xe9 at character 4 is not UTF-8"),
    ],
)
def test_a_bad_row_spoils_only_itself(read, row, cause):
    first, (custom_id, found), last = read(b"id,prompt,note\na,A,\n" + row + b"\nb,B,\xe9\n")
    assert (first, custom_id, last) == (("a", {"prompt": "A"}), "x", ("b", {"prompt": "B"}))
    assert cause in found


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        ('id,prompt\n1,"a\nb"\n2,"Hello\n3,Three\n', {}, "line 4: the quotes"),
        ('id\tprompt\n1\t"Hi" he said\n', {}, "line 2: the quotes"),
        ("Title\n\nid;text\n1;a, b\n", {}, "no column called prompt or messages.*: 'id', 'text'"),
        ("text,kind\nHi,prompt\nHo,reply\n", {}, "line 2 has the name of the prompt column"),
        ("Prompt,v2\n\nid,prompt\n1,Hi\n2,Ho\n", {}, "looks like the header too"),
        (CLEAN, {"prompt_column": "text"}, "no column called 'text'.*'id', 'prompt', 'note'"),
        (CLEAN, {"id_column": "key"}, "no column called 'key'.*--id-column"),
        ("prompt,messages\na,b\n", {}, "both the columns 'prompt' and 'messages'. Choose"),
        ("prompt,prompt\na,b\n", {}, "Rename one"),
        ("id,prompt\n", {}, "holds no requests"),
        ("", {}, "holds no requests"),
        (b"PK\x03\x04....", {}, "spreadsheet"),
        (b"PAR1 and no more", {}, "Cannot read .*in.csv"),
        (pa.table({"key": [1], "text": ["a"]}), {}, "Its columns: 'key', 'text'"),
        (CLEAN, {"request_defaults": {"url": "/v1/chat"}}, "--request-defaults: url must be"),
    ],
)
def test_a_table_that_is_ambiguous_or_lacks_a_column_is_refused(read, data, options, cause):
    with pytest.raises(BatchError, match=cause):
        read(data, **options)


def test_flags_choose_the_columns_in_every_format(read):
    frame = pd.DataFrame({"Key": ["007", "8"], "Text": ["a", "b"], "prompt": "no", "id": 1})
    forms = {
        "in.tsv": frame.to_csv(sep="\t"),
        "in.parquet": pa.Table.from_pandas(frame),
        "in.jsonl": frame.to_json(orient="records", lines=True),
        "in.json": frame.to_json(orient="records", indent=2),
    }
    for name, data in forms.items():
        found = read(data, name, prompt_column="text", id_column="KEY")
        assert found == [("007", {"prompt": "a"}), ("8", {"prompt": "b"})]
    assert [each for each, _ in read(CLEAN, id_column="")] == ["row-1", "row-2", "row-3"]


def test_json_lines_as_a_table_may_lack_a_key_in_some_lines_but_not_in_all(read):
    lines = as_lines([{"id": 1}, "", {"id": 2, "text": "a"}, "{broken", {"text": "b"}])
    lacking, whole, broken, unnamed = read(lines, "in.jsonl", prompt_column="text")
    assert (lacking, whole) == ((1, "The object has no key 'text'."), (2, {"prompt": "a"}))
    assert ("Not valid JSON" in broken[1], unnamed) == (True, ("line-5", {"prompt": "b"}))
    with pytest.raises(BatchError, match=r"no column called 'body'.*'id', 'text'"):
        read(lines, "in.jsonl", prompt_column="body")
    kept = read(as_lines([{"n": "007", "prompt": "a", "seed": 1}]), "in.jsonl", id_column="n")
    assert kept == [("007", {"prompt": "a", "seed": 1})]


RECORDS = [dict(zip(["id", "text", "note"], row, strict=True)) for row in ROWS]
LINES = as_lines(RECORDS)
UNTIDY_LINES = {
    "BOM and CRLF": codecs.BOM_UTF8 + LINES.replace("\n", "\r\n").encode(),
    "UTF-16": LINES.encode("utf-16"),
    "blank lines": "\n" + LINES.replace("\n", "\n \n"),
    "an indented array": json.dumps(RECORDS, indent=2),
    "other letter case": LINES.replace('"text"', '"Text"').replace('"id"', '"ID"'),
    "NaN in another key": as_lines(each | {"score": float("nan")} for each in RECORDS),
    "a stray byte in another key": LINES.encode().replace(b"1,5", b"\xe9"),
}


@pytest.mark.parametrize("name", ["in.jsonl", "in.txt"])
@pytest.mark.parametrize("form", UNTIDY_LINES)
def test_json_lines_as_people_save_them_give_the_same_requests(read, form, name):
    assert read(UNTIDY_LINES[form], name, prompt_column="text") == EXPECTED


def test_parquet_cells_of_each_type(read):
    def column(name, values, kind=None):
        table = pa.table({"prompt": ["a"] * len(values), name: pa.array(values, kind)})
        return [each[name != "id"] for each in read(table, "in.parquet")]

    assert column("id", [7, None, 2**60]) == [7, "row-2", 2**60]
    assert column("id", [7.0, float("nan"), 1.5]) == [7, "row-2", "1.5"]
    assert column("id", [datetime.date(2024, 1, 2)]) == ["2024-01-02"]
    for kind in (pa.large_string(), pa.binary(), pa.dictionary(pa.int8(), pa.string())):
        assert column("prompt", ["é", None], kind) == [{"prompt": "é"}, "The prompt is empty."]
    assert column("prompt", [[1, 2]]) == [{"prompt": [1, 2]}]
    assert column("prompt", [HELLO]) == [{"messages": HELLO}]
    assert all("A prompt is text" in column("prompt", [each])[0] for each in (5, ["a", "b"]))


def test_a_chat_in_a_text_cell_is_json(read):
    rows = [[json.dumps(HELLO)], [str(HELLO)]]
    (_, chat), (_, cause) = read(saved([["Messages"], *rows]))
    assert chat == {"messages": HELLO} and "are no JSON" in cause
    found = read(saved([["prompt"], *rows, ['[{"a": 1}]']]))
    assert [body for _, body in found] == [chat, {"prompt": str(HELLO)}, {"prompt": '[{"a": 1}]'}]


def test_request_defaults_give_the_rest_of_a_request(tmp_path):
    system = [{"role": "system", "content": "Be brief."}]
    lines = [
        {"prompt": "Hello"},
        {"messages": HELLO, "seed": 2},
        request("own", prompt="Hello", seed=None),
    ]
    (path := tmp_path / "in.jsonl").write_text(as_lines(lines))

    def sent(**defaults):
        found = requests_of(index_input(path, request_defaults=defaults))
        return [(each.url, each.body) for each in found]

    assert sent(seed=1, messages=system) == [
        (CHAT, {"seed": 1, "messages": system + HELLO}),
        (CHAT, {"seed": 2, "messages": system + HELLO}),
        ("/v1/completions", {"seed": 1, "prompt": "Hello"}),
    ]
    assert sent(url=CHAT)[0] == (CHAT, {"messages": HELLO})
    assert sent(url="/v1/responses")[0] == ("/v1/responses", {"input": "Hello"})


@pytest.mark.parametrize("root", ["{}/my data [1]", "bucket://b/data", "gs://b/data"])
def test_folders_and_patterns_give_their_files_in_order(root, tmp_path, capsys):
    root, parquet = root.format(tmp_path), io.BytesIO()
    pq.write_table(pa.table({"prompt": ["c", None]}), parquet)
    files = {
        "b.csv": b"prompt\nb\n",
        "a.jsonl.gz": gzip.compress(b'{"prompt": "a"}\n'),
        "day=1/c.parquet": parquet.getvalue(),
        "day=1/empty.csv": b"",
        "README.md": b"Notes",
        **dict.fromkeys(["_SUCCESS", ".b.csv", "_temporary/d.csv"], b"prompt\nhidden\n"),
        **dict.fromkeys(["out.jsonl", "out.jsonl.parts/1.jsonl"], b'{"prompt": "output"}\n'),
    }
    Bucket.reset()
    with cloud_storage():
        for name, data in files.items():
            place = Location.parse(f"{root}/{name}")
            if place.is_local:
                place.store.makedirs(place.path.rpartition("/")[0], exist_ok=True)
            place.store.pipe_file(place.path, data)

        def ids(*names):
            source = index_input(*names, output=Location.parse(f"{root}/out.jsonl"))
            found = [each.custom_id for each in requests_of(source)]
            assert found == [source.implied_id(n) for n in range(1, source.size + 1)]
            return found

        a, b, c = ["a.jsonl.gz:line-1"], ["b.csv:row-1"], [f"day=1/c.parquet:row-{n}" for n in "12"]
        assert ids(root) == a + b + c
        assert "left out" in (said := capsys.readouterr().out) and "1, such as 'README.md'" in said
        assert ids(f"{root}/day=1", f"{root}/b.csv", f"{root}/") == c + b + a
        pattern = root.replace("[", "[[]")
        assert ids(f"{pattern}/**/*.parquet", f"{pattern}/*.csv") == c + b
        assert index_input(f"{root}/b.csv", f"{root}/day=1").place(3) == "Row 2 of day=1/c.parquet"
        for name, cause in [(f"{pattern}/*.tsv", "matches no"), (f"{root}/out.jsonl", "is the in")]:
            with pytest.raises(BatchError, match=cause):
                ids(name)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-o out.jsonl --prompt-column text", "Its columns: 'id', 'prompt', 'note'"),
        ("-o out.csv", "End its name in .parquet"),
        ("-o out.jsonl --request-defaults {seed:1}", "must be a JSON object"),
        ("-o out.jsonl --request-defaults [1]", "must be a JSON object"),
        ('-o out.jsonl --request-defaults {"prompt":"x"}', "cannot set prompt"),
        ("-o out.jsonl --max-error-rate 5", "from 0 to 1"),
        ("-o out.jsonl --max-error-rate nan", "from 0 to 1"),
    ],
)
def test_the_command_refuses_before_anything_starts(flags, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("podserve.cluster.batch.run.start_engine", None)
    monkeypatch.setattr("podserve.cluster.cli.batch.interrupt_on_signals", lambda: None)
    (tmp_path / "in.csv").write_text(CLEAN)
    with pytest.raises(SystemExit, match="1"):
        main(["batch", "-i", "in.csv", *flags.split()])
    assert cause in capsys.readouterr().err
    assert [each.name for each in tmp_path.iterdir()] == ["in.csv"]
