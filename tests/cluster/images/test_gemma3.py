"""Gemma 3 through HTTP against transformers, and the sizes that its tiles call for."""

import pytest

from podserve.protos.errors import StartError
from tests.cluster.images.test_serving import check, compilations, decoding_beside
from tests.support.deployments import deployment, production_model
from tests.support.engine import engine_config_for
from tests.support.pictures import chat, draw
from tests.support.server import serve
from tests.support.vision_models import tiny_gemma3


@pytest.mark.long
@pytest.mark.parametrize("devices", [1, 2])
def test_chats_equal_transformers_in_the_least_budget_and_after_a_hit_inside_a_tile(devices):
    model, wide, tall = tiny_gemma3(), draw(1, (640, 200)), draw(2, (200, 900))
    sizes = {"max_model_len": 2048, "max_num_seqs": 4, "max_num_batched_tokens": 19}
    with serve(model, tensor_parallel_size=devices, device="cpu", **sizes) as server:
        chats = [chat("Text alone"), chat("What is this?", wide), chat(wide, "and", tall, "?")]
        with decoding_beside(server):
            check(server, model, chats)
        _, again = (check(server, model, [chat(draw(3), text)])[0] for text in ("Who", "Why"))
        cached = again.usage.prompt_tokens_details.cached_tokens
        image_token = engine_config_for(model).spec.vision.image_token_id
        assert again.prompt_token_ids[cached - 1 : cached + 2] == [image_token] * 3
        assert compilations(server) == 0


def test_the_default_budget_grows_to_hold_a_tile_beside_the_decoding_tokens():
    unset = {"max_num_seqs": None, "max_num_batched_tokens": None}
    on_cpu = engine_config_for(production_model("gemma-3-27b"), **unset).shapes
    assert (on_cpu.max_num_seqs, on_cpu.max_num_batched_tokens) == (32, 512)
    assert deployment("gemma-3-27b", "v6e-8").shapes.max_num_batched_tokens == 2048


def test_a_budget_that_is_too_low_for_a_tile_is_refused_unless_there_are_no_images():
    ways = "Use 383 or more, --max-num-seqs 45 or --language-model-only"
    with pytest.raises(StartError, match=f"256 tokens of an image attend to each other.*{ways}"):
        deployment("gemma-3-27b", "v6e-8", max_num_batched_tokens=300)
    for way in ({"max_num_seqs": 45}, {"language_model_only": True}):
        deployment("gemma-3-27b", "v6e-8", max_num_batched_tokens=300, **way)
