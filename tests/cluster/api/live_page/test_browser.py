"""The live page in Chromium, in front of a real Ray cluster."""

import json
import os
import signal

import pytest

from tests.support import faults
from tests.support.browser import chromium
from tests.support.faults import PATIENCE, rigged
from tests.support.launcher import flags, podserve
from tests.support.models import tiny_model
from tests.support.ray_cluster import ray_cluster
from tests.support.server import serve

pytestmark = [pytest.mark.long, pytest.mark.browser]
MARKUP = '<img src=x onerror="alert(1)"><b>&amp;'
KEY = "sesame"
TOKENS = 60


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def cluster(browser):
    with ray_cluster() as cluster:
        cluster.add_cpu_node()
        cluster.add_tpu_host("v6e-1", "slice-a")
        yield cluster


@pytest.fixture(scope="module")
def server(cluster):
    settings = {"tpu": "v6e-1", "device": "cpu", "served_model_name": MARKUP, "api_key": KEY}
    words = flags(**faults.SMALL, **settings, port=0)
    with podserve("serve", tiny_model(), *words, env=cluster.env) as command:
        yield command.server(KEY)


@pytest.fixture
def page(browser):
    """It must raise no error, break no rule of its policy, and call no other origin."""
    problems, origins = [], set()
    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE * 1000)
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda request: origins.add(request.url.split("/")[2]))
        yield page
        assert not page.locator("img[src=x]").count()
    assert [each for each in problems if "responded with a status of" not in str(each)] == []
    assert len(origins) == 1


def log_in(page, server):
    page.goto(server.url)
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    page.locator(".replica .state", has_text="ready").wait_for()


def ask(page, text):
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill(str(TOKENS))
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def reply_of(page):
    page.get_by_role("button", name="Send").wait_for()
    return page.locator(".tokens").last.text_content()


def test_it_shows_nothing_until_it_has_the_right_key_and_keeps_that(page, server):
    page.goto(server.url)
    page.get_by_label("API key").fill("wrong 🙂")
    page.keyboard.press("Enter")
    page.get_by_text("does not accept that key").wait_for()
    assert page.locator("#dashboard").is_hidden() and not page.locator("h1").text_content()
    log_in(page, server)
    page.reload()
    page.locator(".replica").wait_for()
    assert page.locator("h1").text_content() == MARKUP
    assert f"supervisor pid {server.status()['supervisor']['pid']}" in page.inner_text("main")


def test_a_chat_goes_on_through_a_failover_that_the_page_shows(page, server, cluster):
    messages = [{"role": "user", "content": MARKUP}]
    (expected,) = server.complete(
        messages=messages, temperature=0, max_tokens=TOKENS, logprobs=True, top_logprobs=5
    )["choices"]
    entries = expected["logprobs"]["content"]
    (worker,) = server.status()["replicas"][0]["workers"]
    log_in(page, server)

    with rigged(cluster, "stuck"):
        with rigged(cluster, "slow"):
            ask(page, MARKUP)
            page.locator(".token").nth(5).wait_for()
            page.locator(".plot", has_text="Queue").get_by_text("1running").wait_for()
            os.kill(worker["pid"], signal.SIGKILL)
        page.get_by_text("Loading weights 1/7").wait_for()
        page.locator(".plot", has_text="Queue").get_by_text("1waiting").wait_for()
        assert page.locator(".token").count() < len(entries)
        assert page.inner_text("#health").startswith("Not serving")
        assert {"Slice slice-a", worker["node"][:8]} < {*page.inner_text("#slices").splitlines()}
        assert page.locator(".replica > .bar i").get_attribute("style").startswith("width: 14.28")
        assert "1 request moved" in page.inner_text("#failovers")
        assert page.locator(".plot .failover").count() == page.locator(".plot").count() == 6

    assert reply_of(page) == expected["message"]["content"]
    assert page.text_content(".message.user") == MARKUP
    assert page.locator(".token").count() == len(entries)
    page.locator(".tokens").focus()
    for entry in entries:
        page.keyboard.press("ArrowRight")
        shown = [float(each) for each in page.locator(".logprob").all_text_contents()]
        assert shown == pytest.approx([top["logprob"] for top in entry["top_logprobs"]], abs=2e-3)
    page.get_by_text("Serving · 1 of 1 replica ready").wait_for()


def test_it_says_when_the_scheduler_is_away_and_then_goes_on(page, server):
    log_in(page, server)
    pid = server.status()["scheduler"]["pid"]
    os.kill(pid, signal.SIGSTOP)
    try:
        page.locator("#outage").wait_for()
    finally:
        os.kill(pid, signal.SIGKILL)
    page.locator("#outage").wait_for(state="hidden")
    assert f"scheduler pid {server.status()['scheduler']['pid']}" in page.inner_text("#processes")


def test_a_models_text_is_text_even_when_a_character_spans_tokens(page, server):
    def chunk(data):
        entry = {"token": MARKUP, "logprob": -1, "bytes": list(data), "top_logprobs": []}
        return {"choices": [{"delta": {}, "logprobs": {"content": [entry]}}]}

    events = [*map(chunk, [MARKUP.encode(), b"\xf0\x9f", b"\x99\x82"])]
    events.append({"error": {"message": MARKUP}})
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=body))
    log_in(page, server)
    ask(page, "Hi")
    assert page.text_content(".summary.error") == MARKUP
    assert reply_of(page) == f"{MARKUP}🙂"
    page.locator(".token").last.hover()
    assert json.loads(page.text_content("#logprobs .sampled code")) == MARKUP


def test_rates_and_quantiles_are_those_of_prometheus(page, server):
    def scrape(tokens, *counts):
        model = 'model_name="a \\",le=\\"9\\"} b"'
        bounds = zip(("1.0", "2.0", "+Inf"), counts, strict=True)
        lines = [f'vllm:a_bucket{{le="{bound}",{model}}} {count}' for bound, count in bounds]
        return "\n".join([*lines, f"vllm:b_total{{{model}}} {tokens}"])

    page.goto(server.url)
    script = """async ([first, second]) => {
        const scrapes = new (await import("./ui/metrics.js")).Scrapes();
        scrapes.add(first, 10, "one");
        scrapes.add(second, 14, "one");
        const found = [0.1, 0.5, 0.99].map((share) => scrapes.quantile("vllm:a", share, 5));
        found.push(scrapes.rate("vllm:b_total", 5));
        scrapes.add(first, 15, "its successor");
        return [...found, String(scrapes.rate("vllm:b_total", 5))];
    }"""
    found = page.evaluate(script, [scrape(100, 5, 5, 5), scrape("1.2e+02", 7, 13, 15)])
    assert found == [0.5, 1.5, 2, 5, "NaN"]


@pytest.mark.parametrize("width", [320, 800, 1440])
def test_nothing_is_wider_than_the_window(page, server, width):
    page.set_viewport_size({"width": width, "height": 800})
    log_in(page, server)
    ask(page, "a" * 200)
    reply_of(page)
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_a_pooling_model_has_no_chat_and_a_server_without_a_key_asks_for_none(page):
    with serve(tiny_model(), runner="pooling", **faults.SMALL) as server:
        page.goto(server.url)
        page.locator(".replica").wait_for()
        assert page.locator("#chat").is_hidden() and page.locator("#login").is_hidden()
        titles = page.locator(".plot h2").all_text_contents()
        assert titles == ["Prompt throughput", "Request latency", "Queue", "KV cache"]
        page.goto("about:blank")
