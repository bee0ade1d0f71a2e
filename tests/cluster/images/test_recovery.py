"""Images outlive a preemption, a lost replica and a lost scheduler. The parts are the real ones."""

import asyncio

import pytest

from podserve.cluster.images import limits
from podserve.worker.runner.pixels import PixelStore
from tests.support.local_cluster import interrupt, running
from tests.support.pictures import chat, draw
from tests.support.vision_models import reference_answer, tiny_gemma3, tiny_idefics3

TOKENS = 40
CHATS = [chat(f"{n}.", draw(n, (64, 64)), "What is this?") for n in range(3)]


async def check(cluster, model=tiny_idefics3):
    replies = await cluster.generate(
        "/v1/chat/completions", [{"messages": c} for c in CHATS], TOKENS
    )
    for messages, reply in zip(CHATS, replies, strict=True):
        expected = reference_answer(model(), messages, TOKENS)
        assert reply["choices"][0]["token_ids"] == expected.tokens


@pytest.fixture(autouse=True)
def no_spare_tiles(monkeypatch):
    """Every delivery then starts from the file, as it does in a long queue."""
    monkeypatch.setattr(limits, "SPARE_TILE_BYTES", 0)


MOMENTS = {
    "inside an image": lambda step: any(encode.first_tile == 5 for encode in step.encodes),
    "while decoding": lambda step: len(step.decode_slots) > 1,
}


async def test_images_survive_preemption():
    async with running(tiny_idefics3(), max_model_len=160, num_gpu_blocks_override=16) as cluster:
        await check(cluster)
        assert await cluster.metric("vllm:num_preemptions_total") > 0


@pytest.mark.parametrize("moment", MOMENTS)
async def test_images_survive_a_move_to_another_replica(monkeypatch, moment):
    async def replace():
        cluster.start_replica()

    happened = interrupt(monkeypatch, MOMENTS[moment], replace)
    async with running(tiny_idefics3()) as cluster:
        await check(cluster)
        assert happened
        assert await cluster.metric("podserve:encoded_tiles_total") > 30


async def test_images_survive_a_new_scheduler(monkeypatch):
    """The worker is still in a step of the old scheduler when the new one asks for images."""
    delivered, put = asyncio.Event(), PixelStore.put
    loop = asyncio.get_running_loop()

    def watched_put(*arguments):
        put(*arguments)
        loop.call_soon_threadsafe(delivered.set)

    async def restart():
        await cluster.scheduler.stop()
        await cluster.start_scheduler()
        monkeypatch.setattr(PixelStore, "put", watched_put)
        # Pixels that came now would be lost to the reset behind this step.
        await asyncio.wait([asyncio.ensure_future(delivered.wait())], timeout=2)

    happened = interrupt(monkeypatch, MOMENTS["while decoding"], restart)
    async with running(tiny_idefics3(), recovery_timeout=60) as cluster:
        await check(cluster)
        assert happened and delivered.is_set()


async def test_images_reach_a_pipeline_s_first_stage():
    async with running(tiny_idefics3(), pipeline_parallel_size=2) as cluster:
        await check(cluster)


@pytest.mark.long
@pytest.mark.parametrize("stages", [1, 2])
async def test_tiles_that_attend_both_ways_survive_preemption_and_a_move(monkeypatch, stages):
    async def replace():
        cluster.start_replica()

    moved = interrupt(monkeypatch, lambda step: len(step.decode_slots) > 0, replace)
    settings = {"max_model_len": 96, "num_gpu_blocks_override": 14}
    async with running(tiny_gemma3(), pipeline_parallel_size=stages, **settings) as cluster:
        await check(cluster, tiny_gemma3)
        assert moved and await cluster.metric("vllm:num_preemptions_total") > 0
