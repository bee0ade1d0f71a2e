"""The routes beside generation, the API key, request ids and the request log."""

import re
from importlib.metadata import version

import jsonschema
import pytest
from transformers import AutoTokenizer

from tests.support.server import wait_for

GUARDED = ["/v1/models", "/status", "/version", "/tokenizer_info", "/openapi.json", "/docs", "/x"]


def line_of(server, request_id):
    def lines():
        return [line for line in server.log_lines() if line["request_id"] == request_id]

    [line] = wait_for(lines, "the log line")
    return line


def test_the_tokenizer_routes_equal_transformers(llama):
    tokenizer = AutoTokenizer.from_pretrained(llama.checkpoint)
    text = "Far longer than the context, é 🙂<|im_end|> " * 200
    reply = llama.post("/tokenize", prompt=text, return_token_strs=True).json()
    assert (reply["tokens"], reply["count"]) == (tokenizer.encode(text), len(reply["tokens"]))
    assert (reply["token_strs"], reply["max_model_len"]) == (tokenizer.tokenize(text), 150)
    assert llama.post("/detokenize", tokens=reply["tokens"]).json() == {"prompt": text}

    messages = [{"role": "user", "content": "Hi"}]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert llama.post("/tokenize", messages=messages).json()["tokens"] == expected
    info = llama.get("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"]) == ("<|im_end|>", tokenizer.chat_template)
    assert llama.post("/detokenize", tokens=[512]).json()["error"]["param"] == "tokens"


def test_the_state_routes_answer(llama):
    assert llama.get("/version").json() == {"version": version("podserve")}
    assert [replica["state"] for replica in llama.status()["replicas"]] == ["ready"]
    assert llama.metric("vllm:cache_config_info", model_name="tiny", block_size="16") == 1


def test_a_wrong_route_or_method_has_the_error_shape(llama):
    missing, wrong = llama.get("/v1/moderations"), llama.get("/v1/completions")
    assert (missing.status_code, wrong.status_code, wrong.headers["allow"]) == (404, 405, "POST")
    assert "/v1/moderations" in missing.json()["error"]["message"]
    assert "GET" in wrong.json()["error"]["message"]


def test_the_openapi_schema_tells_good_bodies_from_bad(llama):
    document = llama.get("/openapi.json").json()
    body = document["paths"]["/v1/completions"]["post"]["requestBody"]
    schema = body["content"]["application/json"]["schema"] | {"components": document["components"]}
    validator = jsonschema.Draft202012Validator(schema)
    assert validator.is_valid({"prompt": [[1]], "stop": "a", "logprobs": 2, "seed": 0})
    for bad in ({}, {"prompt": 5}, {"prompt": "a", "n": 129}, {"prompt": "a", "logprobs": -1}):
        assert not validator.is_valid(bad)


@pytest.mark.parametrize(
    "header", [None, "Bearer", "Bearer first-ke", "Basic first-key", "Bearer é"]
)
def test_a_key_guards_every_route_but_health_and_metrics(llama, header):
    def status(method, path):
        headers = {"authorization": header}
        return llama.http.request(method, llama.url + path, headers=headers).status_code

    posts = ["/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize"]
    posts += ["/v1/responses", "/v1/messages", "/v1/messages/count_tokens"]
    assert {status("GET", path) for path in GUARDED} | {status("POST", p) for p in posts} == {401}
    assert [status("GET", "/health"), status("GET", "/metrics")] == [200, 200]


def test_any_of_the_keys_opens(llama):
    headers = {"authorization": "bearer second-key"}
    assert llama.http.get(llama.url + "/version", headers=headers).status_code == 200


def test_each_key_has_its_own_prefix_cache(llama):
    def cached(key):
        body = {"prompt": [77] * 40, "max_tokens": 1}
        headers = {"authorization": f"Bearer {key}-key"}
        reply = llama.http.post(llama.url + "/v1/completions", json=body, headers=headers).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(key) for key in ("first", "second", "first", "second")] == [0, 0, 32, 32]


def test_the_docs_page_loads_only_pinned_and_verified_files(llama):
    page = llama.get("/docs").text
    tags = re.findall(r"<[^>]*//[^>]*>", page)
    assert len(tags) == page.count("://") == 2
    assert all(re.search(r'@\d+\.\d+\.\d+/.*integrity="sha384-', tag, re.DOTALL) for tag in tags)


def test_a_request_is_one_log_line_under_its_id_without_its_text(llama):
    body = {"prompt": "a private matter " * 3, "max_tokens": 3, "ignore_eos": True, "colour": 1}
    for request_id in ("first", 'a "quoted" id'):
        headers = {"x-request-id": request_id}
        response = llama.http.post(llama.url + "/v1/completions", json=body, headers=headers)
        assert response.headers["x-request-id"] == request_id
    line, usage = line_of(llama, request_id), response.json()["usage"]
    assert line["cached_tokens"] == usage["prompt_tokens_details"]["cached_tokens"] > 0
    assert (line["status"], line["replica"], line["completion_tokens"]) == (200, 0, 3)
    assert (line["preemptions"], line["failovers"]) == (0, 0)
    assert line["unknown_fields"] == ["colour"]
    parts = [line[f"{part}_seconds"] for part in ("tokenize", "queued", "prefill", "decode")]
    assert 0 < sum(parts) <= line["total_seconds"]

    refused = llama.post("/v1/completions", prompt="a", seed="a private matter")
    assert line_of(llama, refused.headers["x-request-id"])["error_param"] == "seed"
    assert not any(secret in llama.log.read_text() for secret in ("private", "first-key"))


def test_an_id_that_is_not_plain_text_is_replaced(llama):
    for given in ("é", "a\tb", "x" * 201):
        response = llama.http.get(llama.url + "/health", headers={"x-request-id": given})
        assert len(response.headers["x-request-id"]) == 32
