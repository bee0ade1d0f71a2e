"""A model that writes its calls as Qwen3-Coder does, through each protocol's own client."""

import pytest

from tests.support.dialogues import PROTOCOLS
from tests.support.server import serve
from tests.support.tool_model import CITIES, FORECASTS, PREFACE, REASONING, tool_model
from tests.support.xml_calls import xml_call

TRIP = {
    "type": "object",
    "properties": {
        "city": {"enum": CITIES},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city", "days"],
}


@pytest.fixture(scope="module")
def server():
    sizes = {"max_model_len": 1024, "max_num_seqs": 1, "max_num_batched_tokens": 16}
    parsers = {"tool_call_parser": "qwen3_xml", "reasoning_parser": "qwen3"}
    # Compiling only the few programs that these requests use is quicker than a warm-up.
    lazily = {"enforce_eager": True, "check_recompilation": False}
    with serve(tool_model(is_xml=True), **sizes, **parsers, **lazily) as server:
        yield server


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("is_forced", [False, True], ids=["free", "forced"])
def test_a_call_has_its_types_and_goes_back_into_the_prompt(server, protocol, is_forced):
    dialogues = [protocol(server, TRIP, is_forced).say("Go.") for _ in range(2)]
    whole, streamed = (
        dialogue.ask(stream, max_tokens=200, seed=1)
        for dialogue, stream in zip(dialogues, (False, True), strict=True)
    )
    assert whole == streamed
    [(name, arguments)] = whole.calls
    assert (name, whole.finish) == ("get_weather", "calls")
    assert arguments["city"] in CITIES and arguments["days"] in range(1, 10)
    if not is_forced:
        assert (whole.reasoning, whole.text, arguments["days"]) == (REASONING, PREFACE, 3)
        assert dialogues[1].give_result("Warm.").ask(stream=True).text in FORECASTS


def test_an_earlier_call_is_written_as_the_model_wrote_it(server):
    dialogue = PROTOCOLS[0](server, TRIP).say("Go.")
    [call] = dialogue.ask(stream=False).calls
    tokens = server.post("/tokenize", messages=dialogue.give_result("Warm.").history).json()[
        "tokens"
    ]
    assert xml_call(*call) in server.post("/detokenize", tokens=tokens).json()["prompt"]
