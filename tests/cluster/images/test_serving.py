"""Chats with images through HTTP, against transformers."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from podserve.cluster.images import limits
from tests.support.pictures import chat, data_url, draw, image_part, saved
from tests.support.scripted_scheduler import scripted_ingress, until
from tests.support.server import chunks_of, serve, wait_for
from tests.support.vision_models import (
    SMOLVLM,
    STRING_TEMPLATE,
    reference_answer,
    reference_processor,
    tiny_idefics3,
    tiny_llava,
)

CHAT = "/v1/chat/completions"
TOKENS = 6
WIDE, TALL = draw(1, (640, 200)), draw(2, (200, 900))


def ask(server, messages, count=TOKENS):
    return server.client.chat.completions.create(
        model=server.model,
        messages=messages,
        max_tokens=count,
        temperature=0,
        logprobs=True,
        extra_body={"ignore_eos": True, "return_token_ids": True},
    )


def assert_equal(reply, expected):
    choice = reply.choices[0]
    assert reply.usage.prompt_tokens == expected.prompt_length
    assert choice.token_ids == expected.tokens
    logprobs = [entry.logprob for entry in choice.logprobs.content]
    assert logprobs == pytest.approx(expected.logprobs, abs=1e-3)


def check(server, model, chats, template=None, **processor_options):
    """Sends the chats at once, and returns the replies."""
    with ThreadPoolExecutor(len(chats)) as pool:
        replies = list(pool.map(functools.partial(ask, server), chats))
    for messages, reply in zip(chats, replies, strict=True):
        assert_equal(
            reply, reference_answer(model, messages, TOKENS, template, **processor_options)
        )
    return replies


@contextmanager
def decoding_beside(server):
    """A long request that decodes when the block begins, and starts again if it ends too soon."""
    body = {"prompt": "Once", "max_tokens": 2000, "ignore_eos": True, "return_token_ids": True}
    decoding, enough = threading.Event(), threading.Event()

    def decode():
        while not enough.is_set():
            with server.post("/v1/completions", stream=True, **body) as response:
                for chunk in chunks_of(response):
                    assert "error" not in chunk
                    decoding.set()
                    if enough.is_set():
                        return

    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(decode)
        try:
            wait_for(lambda: decoding.is_set() or beside.done(), "the first token")
            yield
        finally:
            enough.set()
        beside.result()


def compilations(server):
    return server.metric("podserve:compilations_after_warmup_total")


def encoded_tiles(server):
    return server.metric("podserve:encoded_tiles_total")


@pytest.mark.parametrize("eager", [False, True], ids=["warmed up", "eager"])
def test_llava_with_576_tokens_an_image_equals_transformers(tmp_path, eager):
    template = tmp_path / "llava.jinja"
    template.write_text(STRING_TEMPLATE)
    sizes = {"max_model_len": 2512, "max_num_seqs": 16, "max_num_batched_tokens": 128}
    chats = [
        [{"role": "user", "content": "Hello"}],
        chat("What is in this image?", WIDE),
        chat(draw(3, (64, 64)), "and", TALL, "Compare them."),
    ]
    with serve(tiny_llava(), chat_template=template, enforce_eager=eager, **sizes) as server:
        replies = check(server, tiny_llava(), chats, STRING_TEMPLATE)
        assert [reply.usage.prompt_tokens // 576 for reply in replies] == [0, 1, 2]
        assert encoded_tiles(server) == 3
        assert eager or compilations(server) == 0


@pytest.fixture(scope="module")
def server():
    """A tiny Idefics3, whose pictures take 7 to 73 tokens."""
    with serve(
        tiny_idefics3(),
        max_model_len=4096,
        max_num_seqs=4,
        max_num_batched_tokens=48,
        limit_mm_per_prompt={"image": 60},
        allowed_media_domains=["127.0.0.1"],
    ) as server:
        yield server
        assert compilations(server) == 0


def test_a_chunk_may_end_anywhere_inside_an_image(server):
    for words in range(1, 6):
        messages = chat("to " * words, draw(words, (80, 80)), "?")
        with decoding_beside(server):
            reply = ask(server, messages)
        assert_equal(reply, reference_answer(tiny_idefics3(), messages, TOKENS))


def test_no_size_or_count_of_images_compiles(server):
    chats = [chat(draw(4, size)) for size in ((32, 32), (64, 64), (640, 200), (200, 900))]
    check(server, tiny_idefics3(), [*chats, chat(WIDE, TALL), chat("none")])
    assert compilations(server) == 0


def test_the_prefix_cache_tells_images_apart(server):
    red, blue = (chat("Name the colour.", Image.new("RGB", (64, 64), c)) for c in ("red", "blue"))
    replies = [check(server, tiny_idefics3(), [messages])[0] for messages in (red, blue, red)]
    cached = [reply.usage.prompt_tokens_details.cached_tokens for reply in replies]
    # The first page is text alone.
    assert cached[1] == 16
    assert cached[2] > replies[2].usage.prompt_tokens - 17


def test_a_repeated_image_skips_the_encoder(server):
    picture, before = draw(5, (64, 64)), encoded_tiles(server)
    check(server, tiny_idefics3(), [chat(text, picture, picture) for text in "abc"])
    check(server, tiny_idefics3(), [chat("d", saved(picture, "WEBP", lossless=True))])
    assert encoded_tiles(server) == before + 10


def test_each_of_several_choices_sees_the_image(server):
    messages = chat(draw(6), "?")
    body = {
        "messages": messages,
        "max_tokens": TOKENS,
        "ignore_eos": True,
        "return_token_ids": True,
    }
    choices = server.complete(n=3, temperature=1, top_k=1, **body)["choices"]
    expected = reference_answer(tiny_idefics3(), messages, TOKENS).tokens
    assert [choice["token_ids"] for choice in choices] == [expected] * 3


def test_an_image_is_fetched_from_a_listed_host(server, tmp_path):
    picture = draw(7)
    picture.save(tmp_path / "picture.txt", "PNG")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{site.server_port}/picture.txt"
        try:
            reply = ask(server, chat(image_part(url)))
            unlisted = server.post(
                CHAT, messages=chat(image_part(url.replace("127.0.0.1", "localhost")))
            )
        finally:
            site.shutdown()
    assert_equal(reply, reference_answer(tiny_idefics3(), chat(picture), TOKENS))
    assert unlisted.status_code == 400
    assert "--allowed-media-domains" in unlisted.json()["error"]["message"]


def test_bad_images_get_a_400_and_disturb_nobody(server, tmp_path):
    WIDE.save(tmp_path / "picture.png")
    bad = {
        "is broken": chat(saved(WIDE)[:-300]),
        "61 image(s), and the limit is 60": chat(*[WIDE] * 61),
        "maximum context length is 4096": chat("x" * 500, *[draw(8, (64, 64))] * 60),
        "larger than the limit of 20 MiB": chat(bytes(limits.MAX_FILE_BYTES + 1)),
        "9000x9000 pixels": chat(saved(Image.new("1", (9000, 9000)))),
        "text holds <image>": [{"role": "assistant", "content": "<image>"}, *chat(WIDE)],
        "not a valid http": chat(image_part((tmp_path / "picture.png").as_uri())),
    }
    good = [chat("x" * 1000, draw(9))]
    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(check, server, tiny_idefics3(), good)
        for cause, messages in bad.items():
            response = server.post(CHAT, messages=messages)
            assert response.status_code == 400, cause
            assert cause in response.json()["error"]["message"]
        beside.result()


def test_a_typed_placeholder_without_images_is_plain_text(server):
    messages = chat("What does <image> mean?")
    alone = ask(server, messages)
    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(check, server, tiny_idefics3(), [chat(draw(10))])
        assert ask(server, messages).choices[0].token_ids == alone.choices[0].token_ids
        beside.result()


def test_a_typed_placeholder_beside_an_image_is_plain_text(server):
    def placeholders(text):
        tokens = ask(server, chat(text, WIDE), 1).prompt_token_ids
        return tokens.count(tokenizer.convert_tokens_to_ids("<image>"))

    tokenizer = reference_processor(tiny_idefics3()).tokenizer
    assert placeholders("<image>") == placeholders("a") > 0


def test_a_low_detail_is_a_hint(server):
    part = image_part(data_url(saved(WIDE)))
    part["image_url"]["detail"] = "low"
    assert_equal(ask(server, chat(part)), reference_answer(tiny_idefics3(), chat(WIDE), TOKENS))


@pytest.mark.parametrize("stream", [False, True])
async def test_clients_that_leave_or_are_refused_free_the_budget_of_images(stream):
    async with scripted_ingress(tiny_idefics3()) as ingress:
        loader = ingress.frontend.prompts._images._loader
        budgets = loader._held, loader._spare
        asking = ingress.post(messages=chat(WIDE, TALL), stream=stream)
        await ingress.scheduler.accept()
        assert all(budget.used for budget in budgets)
        (await asking).close() if stream else asking.cancel()
        await until(lambda: not any(budget.used for budget in budgets))
        refused = await ingress.post(messages=chat(draw(11)), stream=stream, max_tokens=10**6)
        assert (refused.status, [budget.used for budget in budgets]) == (400, [0, 0])


def test_clients_that_leave_spoil_no_cached_image(server):
    for seed in range(20, 26):
        messages = chat(*(draw(100 * seed + i, (64, 64)) for i in range(20)))
        server.post(CHAT, messages=messages, stream=True).close()
    wait_for(lambda: server.status()["running"] + server.status()["waiting"] == 0, "an idle server")
    check(server, tiny_idefics3(), [chat(draw(2000, (64, 64)), draw(2519, (64, 64)))])


@functools.cache
def smolvlm_case(split):
    """A chat, and transformers' answer to it."""
    picture = Image.new("RGB", (640, 400), "white")
    picture.paste("red", (60, 100, 260, 300))
    picture.paste("blue", (380, 100, 580, 300))
    messages = chat("Look at this picture, then answer the question.", picture, "What is in it?")
    return messages, reference_answer(SMOLVLM, messages, 16, do_image_splitting=split)


@pytest.mark.parametrize(
    ("budget", "split"),
    [
        (93, False),
        pytest.param(48, False, marks=pytest.mark.long),
        *(pytest.param(budget, True, marks=pytest.mark.long) for budget in (48, 93)),
    ],
)
def test_smolvlm_equals_transformers_beside_a_decoding_request(budget, split):
    messages, expected = smolvlm_case(split)
    options = {} if split else {"do_image_splitting": False}
    sizes = {"max_model_len": 2048, "max_num_seqs": 2, "max_num_batched_tokens": budget}
    with serve(SMOLVLM, mm_processor_kwargs=options, **sizes) as server:
        with decoding_beside(server):
            assert_equal(ask(server, messages, 16), expected)
        assert (encoded_tiles(server), compilations(server)) == (13 if split else 1, 0)
