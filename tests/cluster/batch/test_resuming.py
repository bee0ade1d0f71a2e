"""Whole runs, on the real frontend and scheduler with a stand-in worker."""

import gzip
import json
import shutil

import pytest
from anthropic.types import Message
from openai.types.responses import Response
from safetensors.numpy import load_file, save_file

from podserve.cluster.batch.outputs.row_counts import RowCounts
from podserve.cluster.batch.stores import BatchError
from tests.support.batches import request, write_lines
from tests.support.cloud_storage import cloud_storage
from tests.support.models import tiny_model

CHAT = "/v1/chat/completions"
EVERY_KIND = ["{}/out.jsonl", "{}/out.jsonl.gz", "bucket://b/out.jsonl", "{}/out.parquet"]


def chat(custom_id, text="Hi", **body):
    messages = [{"role": "user", "content": text}]
    return request(custom_id, CHAT, messages=messages, **{"max_tokens": 2} | body)


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_a_resume_with_other_settings_is_refused_and_names_them(batch):
    tool = {"type": "function", "function": {"name": "f"}}
    template = "{{ tools[0].function.name if tools }}{{ messages[0].content }}"
    usual = {"chat_template": template, "tool_call_parser": "hermes"}
    entries = [chat(1), chat(2, max_tokens=None), chat(3, tools=[tool])]
    assert [row["error"] for row in batch.run(entries, **usual).values()] == [None] * 3
    write_lines(batch.input, [*entries, chat(4)])
    stored = batch.stored()
    for flag, value, name in [
        ("chat_template", template + "!", "the chat template"),
        ("override_generation_config", {"temperature": 0.5}, "the sampling defaults"),
        ("dtype", "bfloat16", "the dtype"),
        ("quantization", "int8", "the quantization"),
        ("seed", 1, "the seed"),
        ("runner", "pooling", "(the sampling defaults[^;]*; )?the pooling"),
        ("reasoning_parser", "qwen3", "the reasoning parser"),
        ("tool_call_parser", "llama3_json", "the tool call parser"),
        ("max_model_len", 128, "the maximum length"),
    ]:
        with pytest.raises(BatchError, match=f"What differs: {name}[^;]*$"):
            batch.run(**usual | {flag: value})
        assert batch.stored() == stored
    free = {"replicas": 2, "tpu": "v6e-1", "device": "cpu", "max_num_seqs": 2, "block_size": 32}
    assert len(batch.run(**usual, **free, served_model_name="other")) == 4
    assert len(batch.sent) == 1


def test_a_resume_with_other_files_is_refused_and_one_with_moved_files_is_not(batch, tmp_path):
    batch.run([chat(1), chat(2)])
    batch.delete_a_row()

    def zero_a_tensor(folder):
        tensors = load_file(folder / "model.safetensors")
        tensors["model.layers.1.input_layernorm.weight"] *= 0
        save_file(tensors, folder / "model.safetensors")

    for index, (name, edit) in enumerate(
        [
            ("the model", zero_a_tensor),
            ("the model", lambda to: edit_json(to / "config.json", rms_norm_eps=0.1)),
            (
                "the tokenizer",
                lambda to: edit_json(to / "tokenizer.json", normalizer={"type": "NFC"}),
            ),
            ("the chat template", lambda to: (to / "chat_template.jinja").write_text("{{ 1 }}")),
            ("the sampling", lambda to: edit_json(to / "generation_config.json", top_k=3)),
        ]
    ):
        edit(folder := shutil.copytree(tiny_model(), tmp_path / str(index) / tiny_model().name))
        with pytest.raises(BatchError, match=f"What differs: {name}[^;]*$"):
            batch.run(model=str(folder))
    resharded = shutil.copytree(tiny_model(max_shard_size="100KB"), tmp_path / "renamed")
    assert len(batch.run(model=str(resharded))) == 2


@pytest.mark.parametrize("batch", EVERY_KIND, indirect=True)
def test_after_an_edit_only_the_edited_requests_run(batch):
    before = batch.run([chat("a"), '{"custom_id": "b", "bo', chat("c"), chat("d"), chat("e")])
    edited = [chat("new"), chat("b"), chat("c", "Another question")]
    respelled = json.dumps(chat("e"), sort_keys=True, separators=(" , ", ":"))
    after = batch.run([edited[0], respelled, "", chat("a"), *edited[1:]])
    assert batch.sent == [each["body"] for each in edited]
    assert sorted(after) == ["a", "b", "c", "e", "new"]
    assert (after["a"], after["e"], after["b"]["error"]) == (before["a"], before["e"], None)
    tokens = [rows["c"]["response"]["body"]["usage"]["prompt_tokens"] for rows in (before, after)]
    assert tokens[0] < tokens[1]
    assert batch.run() == after and batch.sent is None


def test_rows_without_ids_follow_their_requests_to_other_lines(batch):
    def prompts(*lengths):
        return [{"prompt": [9] * length, "max_tokens": 1} for length in lengths]

    batch.run(prompts(1, 2, 2, 3))
    rows = batch.run(prompts(4, 2, 1, 2, 2, 3))
    assert batch.sent == prompts(4, 2)
    found = [rows[f"line-{line}"]["response"]["body"] for line in range(1, 7)]
    assert [body["usage"]["prompt_tokens"] for body in found] == [4, 2, 1, 2, 2, 3]
    assert len({body["id"] for body in found}) == len(rows) == 6


def test_a_line_that_no_longer_repeats_an_id_runs(batch):
    batch.complete([chat("x"), chat("a"), chat("a", "Second")])
    rows = batch.run([chat("x"), chat("b"), chat("a", "Second")])
    assert len(batch.sent) == 2 and not any(row["error"] for row in rows.values())


@pytest.mark.parametrize("batch", EVERY_KIND, indirect=True)
def test_a_mistaken_input_costs_no_answers(batch):
    batch.run(["a heading", *map(chat, "abcde")])
    stored = batch.stored()
    same_ids = ["a heading", *(chat(name, "Other") for name in "abcde")]
    for other in (map(chat, "vwxyz"), same_ids, [chat("a")]):
        with pytest.raises(BatchError, match="another input"):
            batch.run(other)
        assert batch.stored() == stored


def test_an_input_rewritten_in_mid_run_gives_no_row_of_its_prompts(batch):
    def lines(length):
        return [request(n, prompt=[9] * length, max_tokens=1) | {"n": "x" * 99} for n in range(600)]

    batch.on_request = lambda _: len(batch.sent) == 1 and write_lines(batch.input, lines(3))
    with pytest.raises(BatchError, match="changed while the batch ran"):
        batch.run(lines(2))
    batch.on_request = lambda _: None
    rows = batch.run(lines(2)).values()
    assert [row["response"]["body"]["usage"]["prompt_tokens"] for row in rows] == [2] * 600


@pytest.mark.parametrize("batch", EVERY_KIND, indirect=True)
def test_total_failure_fails_and_other_settings_try_again(batch, capsys):
    for sent in (2, 0):
        with pytest.raises(BatchError, match="No request succeeded"):
            batch.run([chat(1, model="gpt-4o"), chat(2, "long " * 20, model="gpt-4o")])
        assert len(batch.sent or ()) == sent
        assert "Batch failed" in capsys.readouterr().out
    rows = batch.run(served_model_name="gpt-4o")
    assert (rows[1]["error"], rows[2]["error"]["code"]) == (None, "context_length_exceeded")
    longer = batch.run(served_model_name="gpt-4o", max_model_len=256)
    assert (longer[1], longer[2]["error"], len(batch.sent)) == (rows[1], None, 1)


@pytest.mark.parametrize("batch", EVERY_KIND, indirect=True)
def test_a_server_error_fails_the_batch_and_is_tried_again(batch):
    batch.on_request = lambda body: body.get("seed") and 1 / 0
    for sent in (3, 1):
        with pytest.raises(BatchError, match="server failed on 1 of the requests"):
            batch.run([chat(1), chat(2, seed=1), chat(3, temperature=-1)])
        assert (len(batch.sent), batch.rows()[2]["response"]["status_code"]) == (sent, 500)
    batch.on_request = lambda _: None
    rows = batch.run()
    assert [rows[name]["response"]["status_code"] for name in (1, 2, 3)] == [200, 200, 400]
    assert len(batch.sent) == 1


def test_the_summary_counts_answers_that_were_cut_off_also_in_earlier_runs(batch, capsys):
    text = batch.run([chat(1)])[1]["response"]["body"]["choices"][0]["message"]["content"]
    rows = batch.run([chat(1), chat(2, n=2), chat(3, stop=text[0])])
    assert rows[3]["response"]["body"]["choices"][0]["finish_reason"] == "stop"
    assert "cut off    2 of the answers ended with length" in capsys.readouterr().out


def test_an_output_in_rays_working_folder_is_refused(batch, tmp_path, monkeypatch):
    folder = tmp_path / "session/runtime_resources/working_dir_files/_ray_pkg_0"
    folder.mkdir(parents=True)
    (tmp_path / "link").symlink_to(folder)
    monkeypatch.chdir(folder)
    for batch.output in ("out.jsonl", f"{tmp_path}/link/out.jsonl"):
        with pytest.raises(BatchError, match="working folder"):
            batch.run([chat(1)])
    assert not any(folder.iterdir())


def test_an_empty_bucket_is_written_with_a_role_that_covers_objects_alone(batch):
    batch.output = "gs://b/out.jsonl"
    with cloud_storage() as storage:
        assert len(batch.run([chat(1), chat(2)])) == 2
        assert len(batch.run([chat(1), chat(2), chat(3)])) == 3
    assert (list(storage.objects), len(batch.sent)) == (["out.jsonl"], 1)


def test_an_object_that_the_store_would_cut_short_is_refused(batch):
    lines = write_lines(batch.input, map(chat, range(300))).read_bytes()
    batch.input = "gs://b/in.jsonl"
    with cloud_storage() as storage:
        storage.objects["in.jsonl"] = gzip.compress(lines)
        storage.gzip_encoded.add("in.jsonl")
        with pytest.raises(BatchError, match=r"Content-Encoding: gzip.*--clear-content-encoding"):
            batch.run()
        storage.gzip_encoded.clear()
        assert len(batch.run()) == 300


def test_responses_and_messages_are_answered_counted_and_resumed(batch):
    ask = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    entries = [
        chat("chat"),
        request("response", "/v1/responses", input="Hi", max_output_tokens=2),
        request("message", "/v1/messages", **ask),
        request("bad", "/v1/messages", **ask | {"max_tokens": None}),
    ]
    rows = batch.run(entries)
    bodies = {name: row["response"]["body"] for name, row in rows.items()}
    assert (
        Response.model_validate(bodies["response"]).output_text
        == Message.model_validate(bodies["message"]).content[0].text
        == bodies["chat"]["choices"][0]["message"]["content"]
    )
    assert bodies["bad"]["type"] == "error"
    assert rows["bad"]["error"]["code"] == "invalid_request_error"
    counts = RowCounts(len(rows))
    for position, row in enumerate(rows.values(), 1):
        counts.record(position, row)
    prompt_tokens = bodies["chat"]["usage"]["prompt_tokens"]
    assert (counts.prompt_tokens, counts.completion_tokens, counts.cut_off) == (
        3 * prompt_tokens,
        6,
        3,
    )
    assert batch.run() == rows and not batch.sent
