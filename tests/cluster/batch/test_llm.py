"""The Python API, on the real frontend and scheduler with a stand-in worker."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from anyio.from_thread import start_blocking_portal
from openai.types.chat import ChatCompletionMessage
from pydantic import BaseModel

from podserve.cluster import llm
from podserve.cluster.config.engine import build_engine_config
from podserve.cluster.llm import LLM, RequestError, StartError
from tests.support.adapters import tiny_adapter
from tests.support.batches import stand_in_engine
from tests.support.models import tiny_model


@pytest.fixture
def model(monkeypatch):
    with start_blocking_portal() as portal:

        def start(settings):
            return portal.wrap_async_context_manager(stand_in_engine(build_engine_config(settings)))

        monkeypatch.setattr(llm, "start_engine", start)
        lora = {"enable_lora": True, "lora_modules": f"tuned={tiny_adapter(tiny_model(), 1)}"}
        with LLM.start(tiny_model(), max_num_seqs=2, max_model_len=64, **lora) as started:
            yield started


def test_replies_are_in_order_and_a_refused_one_spoils_no_other(model):
    lengths = [9, 1, 200, 5, 30, 2, 7]
    replies = model.generate([[10] * length for length in lengths], max_tokens=3)
    refused = replies.pop(2)
    assert [reply.prompt_tokens for reply in replies] == [9, 1, 5, 30, 2, 7]
    assert {(len(r.text), r.finish_reason, r.error) for r in replies} == {(3, "length", None)}
    assert refused.status == 400
    with pytest.raises(RequestError, match=r"prompts\[2\]: .*64"):
        _ = refused.text


def test_the_option_model_names_an_adapter(model):
    tuned, unknown = (model.generate(["x"], max_tokens=1, model=name)[0] for name in ("tuned", "y"))
    assert (tuned.body["model"], unknown.status) == ("tuned", 404)


async def test_chat_takes_extra_fields_and_works_under_a_running_loop(model):
    (reply,) = model.chat([[{"role": "user", "content": "Hi"}]], extra_body={"max_tokens": 4})
    assert (len(reply.text), reply.completion_tokens) == (4, 4)


def test_prompts_are_read_as_vllm_reads_them(model):
    ids = [504, 70, 71]
    forms = [{"prompt_token_ids": ids}, np.array(ids), torch.tensor(ids), map(np.int64, ids)]
    replies = model.generate([*forms, {"prompt": "é"}, "é"], max_tokens=1, return_token_ids=True)
    *as_ids, in_dict, as_text = (reply.body["choices"][0]["prompt_token_ids"] for reply in replies)
    assert (as_ids, in_dict) == ([ids] * 4, as_text)


def test_a_message_of_openais_client_goes_back_into_a_chat(model):
    said, asked = {"role": "assistant", "content": "Yes"}, {"role": "user", "content": "Sure?"}
    chats = [[said, asked], [ChatCompletionMessage(**said), asked]]
    plain, typed = model.chat(chats, max_tokens=1, extra_body=None)
    assert plain.prompt_tokens == typed.prompt_tokens


def test_what_would_be_iterated_into_other_prompts_is_refused(model):
    for prompts, cause in [
        ({"prompt": "Hi"}, "not a value of type dict"),
        (b"Hi", "type bytes"),
        (pd.DataFrame({"prompt": ["Hi"]}), "one column"),
        (pa.table({"prompt": ["Hi"]}), "one column"),
        ([504, 70], r"pass \[ids\]"),
        (np.array([504, 70]), r"pass \[ids\]"),
    ]:
        with pytest.raises(TypeError, match=cause):
            model.generate(prompts)
    for chats in ({"messages": []}, "Hi", ["Hi"], [{"messages": []}]):
        with pytest.raises(TypeError, match="message"):
            model.chat(chats)


def test_a_bad_item_spoils_no_other_and_its_error_gives_its_index(model):
    bad_prompts = [
        (b"Hi", "type bytes"),
        (["a", "b"], "type str"),
        ([[1], [2]], "type list"),
        ([True], "type bool"),
        ({70, 71}, "no order"),
        (7, "type int"),
        *((missing, "missing value") for missing in (None, np.nan, pd.NA)),
        ({"role": "user", "content": "Hi"}, "go to chat"),
        ({"prompt": "Hi", "multi_modal_data": {}}, "multi_modal_data"),
        ({"prompt_token_ids": "504"}, "type str"),
    ]
    bad_chats = [(["Hi"], "type str"), (None, "missing"), ([{"role": "me"}], "messages[0].role")]
    for ask, name, good, bad in [
        (model.generate, "prompts", "Hi", bad_prompts),
        (model.chat, "chats", [{"role": "user", "content": "Hi"}], bad_chats),
    ]:
        first, *replies, last = ask([good, *(item for item, _ in bad), good], max_tokens=2)
        assert (len(first.text), len(last.text)) == (2, 2)
        for index, (reply, (_, cause)) in enumerate(zip(replies, bad, strict=True), 1):
            assert reply.error.startswith(f"{name}[{index}]: ") and cause in reply.error


def test_each_prompt_may_have_options_of_its_own(model):
    own = [{"max_tokens": 1}, None, {"max_token": 1}, {"max_tokens": np.int64(4)}, "4"]
    replies = model.generate(["Hi"] * 5, own, max_tokens=2)
    assert [replies[index].completion_tokens for index in (0, 1, 3)] == [1, 2, 4]
    assert replies[2].error.startswith("prompts[2]: There is no option 'max_token'")
    assert replies[4].error.startswith("prompts[4]: Its options must be a dict")
    assert model.generate(["Hi"], {"max_tokens": 3}, max_tokens=2)[0].completion_tokens == 3
    with pytest.raises(TypeError, match="2 prompts, and options for 1"):
        model.generate(["a", "b"], [{}])


def test_columns_and_values_of_pandas_numpy_and_pyarrow_are_taken(model, tmp_path):
    chat = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    table = {"text": ["a", "b b", "c c c"], "chat": [chat] * 3, "max_tokens": [1, None, 3]}
    pd.DataFrame(table, index=[9, 5, 7]).to_parquet(tmp_path / "table.parquet")
    frame = pd.read_parquet(tmp_path / "table.parquet")
    shared = {"max_tokens": np.int32(2), "temperature": np.float32(0), "stop": np.array(["zz"])}
    shared |= {"ignore_eos": np.True_, "logit_bias": {np.int64(70): np.float16(1)}}
    expected = [reply.prompt_tokens for reply in model.generate(table["text"], max_tokens=1)]
    for column in (frame["text"], frame["text"].to_numpy(str), pa.chunked_array([table["text"]])):
        replies = model.generate(column, frame[["max_tokens"]], **shared)
        assert [reply.completion_tokens for reply in replies] == [1, 2, 3]
        assert [reply.prompt_tokens for reply in replies] == expected
    plain, *from_frame = model.chat([chat, *frame["chat"]], **shared)
    assert [reply.prompt_tokens for reply in from_frame] == [plain.prompt_tokens] * 3


class Verdict(BaseModel):
    is_good: bool


def test_a_pydantic_class_is_sent_as_its_schema_and_parses_the_answer(model, monkeypatch):
    sent, answers = [], [('{"is_good": true}', "stop"), ('{"is_', "length"), ("{}", "stop")]

    async def answer(url, body, request_id):
        text, reason = answers[len(sent)]
        sent.append(body["response_format"]["json_schema"]["schema"])
        return 200, {"choices": [{"text": text, "finish_reason": reason}]}

    monkeypatch.setattr(model._dispatcher, "answer", answer)
    whole, cut, invalid = model.generate(["a", "b", "c"], response_format=Verdict)
    schema = Verdict.model_json_schema() | {"additionalProperties": False}
    assert (sent, whole.parsed) == ([schema] * 3, Verdict(is_good=True))
    for reply, cause in ((cut, r"prompts\[1\]: .*cut off"), (invalid, r"prompts\[2\]: 1 valid")):
        with pytest.raises(RequestError, match=cause):
            _ = reply.parsed
    assert (whole.error, cut.text) == (None, '{"is_') and "cut off" in cut.error


def test_a_progress_bar_is_shown_on_a_terminal_or_when_asked_for(model, capsys, monkeypatch):
    model.generate(["a", None], max_tokens=1)
    assert "2/2" not in capsys.readouterr().err
    model.generate(["a", None], max_tokens=1, use_tqdm=True)
    assert "2/2" in capsys.readouterr().err
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    model.generate(["a", None], max_tokens=1)
    assert "2/2" in capsys.readouterr().err


def test_an_option_that_would_be_ignored_is_refused(model):
    for ask, inputs in ((model.generate, ["Hi"]), (model.chat, [[{"role": "user"}]])):
        for options, cause in [
            ({"temprature": 0}, "Did you mean temperature"),
            ({"sampling_params": {}}, "no option 'sampling_params'"),
            ({"extra_body": {"prompt": "Other"}}, "first argument"),
            ({"extra_body": [("seed", 1)]}, "must be a dict"),
        ]:
            with pytest.raises(TypeError, match=cause):
                ask(inputs, **options)


def test_misuse_is_named(model):
    with pytest.raises(TypeError, match="list of prompts"):
        model.generate("one prompt")
    with pytest.raises(TypeError, match="list of chats"):
        model.chat([{"role": "user", "content": "Hi"}])
    with pytest.raises(StartError, match="Did you mean --max-num-seqs"):
        LLM.start(max_num_seq=2)
    model.close()
    with pytest.raises(RuntimeError, match="closed"):
        model.generate(["x"])
