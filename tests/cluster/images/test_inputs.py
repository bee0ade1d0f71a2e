"""From messages to tokens and tiles, against the model's own processor."""

import asyncio
import json
import random
import shutil
import threading

import numpy as np
import pytest
from PIL import Image

from podserve.cluster.config.engine import build_engine_config
from podserve.cluster.config.parsing import parse_settings
from podserve.cluster.frontend.errors import ApiError
from podserve.cluster.images import limits, loading
from podserve.cluster.images.chats import ImageChats
from podserve.cluster.images.errors import ImageError
from podserve.cluster.images.inputs import ImageInputs
from podserve.protos.errors import StartError
from podserve.worker.files.tokenizer import load_tokenizer
from tests.support.pictures import chat, data_url, draw, image_part, saved
from tests.support.vision_models import (
    PARTS_TEMPLATE,
    SMOLVLM,
    STRING_TEMPLATE,
    reference_inputs,
    reference_processor,
    tiny_gemma3,
    tiny_idefics3,
    tiny_llava,
)


class Ingress:
    """The images' part of an ingress, with transformers to render and tokenize."""

    def __init__(self, model, template=None, **settings):
        engine_config = build_engine_config(parse_settings({"model": str(model), **settings}))
        self.model, self.vision = model, engine_config.spec.vision
        tokenizer = load_tokenizer(engine_config.tokenizer_files.small_files())
        self.chats = ImageChats(engine_config, tokenizer)
        self.inputs = ImageInputs(engine_config, tokenizer)
        self.template = template or self.chats.chat_template

    async def prompt(self, messages):
        tokenizer = reference_processor(self.model).tokenizer
        arranged, sources = self.chats.arrange(messages, self.template)
        text = tokenizer.apply_chat_template(
            arranged, chat_template=self.template, add_generation_prompt=True, tokenize=False
        )
        text = self.chats.mark(text)
        tokens = tokenizer.encode(text, add_special_tokens=not text.startswith(tokenizer.bos_token))
        return await self.inputs.expand(tokens, sources)

    async def check(self, messages, **options):
        prompt = await self.prompt(messages)
        expected = reference_inputs(self.model, messages, self.template, **options)
        assert prompt.tokens == expected["input_ids"][0].tolist()
        places = np.flatnonzero(np.array(prompt.tokens) == self.vision.image_token_id).tolist()
        starts = [start for image in prompt.images for start in image.tile_starts]
        assert [s + i for s in starts for i in range(self.vision.tokens_per_tile)] == places
        if prompt.images:
            side, scaling = self.vision.tile_size, prompt.normalization
            tiles = b"".join([await prompt.stored[i.digest].tiles() for i in prompt.images])
            pixels = np.frombuffer(tiles, np.uint8).reshape(-1, side, side, 3)
            theirs = expected["pixel_values"].reshape(-1, 3, side, side).permute(0, 2, 3, 1)
            assert np.abs(pixels * scaling.scale + scaling.shift - theirs.numpy()).max() < 1e-5
        prompt.release()


@pytest.fixture(scope="module")
def idefics():
    return Ingress(tiny_idefics3(), max_model_len=512, limit_mm_per_prompt={"image": 8})


WIDE, TALL = draw(1, (640, 200)), draw(2, (200, 900))
CHATS = {
    "text alone": [{"role": "user", "content": "Hello"}],
    "a small image": chat(draw(0, (32, 32)), "What is this?"),
    "one pixel": chat(Image.new("RGB", (1, 1), "red")),
    "three rows, like channels": chat(draw(0, (40, 3))),
    "images among texts": chat("Is", WIDE, "like", TALL, WIDE, "?"),
    "images in several turns": [
        {"role": "system", "content": "Be brief."},
        *chat("Look:", TALL),
        {"role": "assistant", "content": "Boxes."},
        *chat(WIDE),
    ],
}


@pytest.mark.parametrize(
    ("model", "template"),
    [
        (tiny_llava, STRING_TEMPLATE),
        (tiny_llava, PARTS_TEMPLATE),
        (tiny_idefics3, None),
        (tiny_gemma3, None),
    ],
    ids=["llava with strings", "llava with parts", "idefics3", "gemma3"],
)
async def test_tokens_and_tiles_equal_those_of_the_processor(model, template):
    ingress = Ingress(model(), template)
    for messages in CHATS.values():
        await ingress.check(messages)


async def test_the_line_feeds_around_gemma_s_images_merge_with_their_neighbours():
    prompt = await Ingress(tiny_gemma3()).prompt(chat(WIDE, TALL))
    pieces = map(reference_processor(tiny_gemma3()).tokenizer.decode, prompt.tokens)
    assert [len(piece) for piece in pieces if "\n" in piece] == [3, 4, 3, 1]


def test_gemma_s_pan_and_scan_is_refused_by_name():
    with pytest.raises(StartError, match="do_pan_and_scan, which is not implemented"):
        Ingress(tiny_gemma3(), mm_processor_kwargs={"do_pan_and_scan": True})


async def test_smolvlm_gets_its_seventeen_tiles():
    ingress, messages = Ingress(SMOLVLM), chat(draw(0, (64, 64)), "What is this?")
    assert len((await ingress.prompt(messages)).images[0].tile_starts) == 17
    await ingress.check(messages)


@pytest.mark.parametrize(
    "options",
    [
        {"do_image_splitting": False},
        {"size": {"longest_edge": 64}, "image_mean": [0.1, 0.2, 0.3], "image_std": 0.25},
        # The small image is then too small to be split.
        {"size": {"longest_edge": 32}, "do_normalize": False},
    ],
)
async def test_processor_kwargs_reach_the_processor(options):
    ingress = Ingress(tiny_idefics3(), mm_processor_kwargs=options)
    await ingress.check(CHATS["a small image"], **options)
    await ingress.check(CHATS["images among texts"], **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (
            {"max_pixels": 9},
            "has max_pixels, which .* does not take. It takes .*do_image_splitting",
        ),
        ({"max_image_size": {"longest_edge": 48}}, "tiles of 48x48 .* takes 32x32"),
        ({"size": "big"}, "--mm-processor-kwargs cannot work"),
    ],
)
def test_processor_kwargs_that_cannot_work_end_the_start(options, cause):
    with pytest.raises(StartError, match=cause):
        Ingress(tiny_idefics3(), mm_processor_kwargs=options)


async def test_an_older_llava_folder_needs_no_processor_config(tmp_path):
    folder = shutil.copytree(tiny_llava(), tmp_path / "model")
    processor = json.loads((folder / "processor_config.json").read_text())
    (folder / "processor_config.json").unlink()
    with pytest.raises(StartError, match=r"preprocessor_config\.json"):
        Ingress(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor["image_processor"]))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": PARTS_TEMPLATE}))
    ingress = Ingress(folder)
    ingress.model = tiny_llava()
    await ingress.check(chat(WIDE))


async def test_a_template_that_prints_its_content_gets_a_string(idefics):
    template = "{% for m in messages %}{{ m.content }} (<image> marks a picture){% endfor %}"
    arranged, _ = idefics.chats.arrange(chat("a", WIDE, "b"), template)
    assert arranged == [{"role": "user", "content": "a\n<image>\nb"}]


async def test_the_digest_follows_the_picture_and_not_the_file(idefics):
    files = saved(WIDE), saved(WIDE, "WEBP", lossless=True), saved(draw(3, WIDE.size))
    png, webp, other = (await idefics.prompt(chat(*files))).images
    assert png.digest == webp.digest != other.digest


@pytest.mark.parametrize(
    ("messages", "cause", "param"),
    [
        (chat(*[WIDE] * 9), "9 image.*limit is 8.*--limit-mm-per-prompt", "messages"),
        (chat("a", WIDE, b"junk"), "broken", "messages[0].content[2]"),
        (chat(*[draw(0, (64, 64))] * 8), "length is 512.* has 5.. tokens", "messages"),
        (chat("x" * 510, b"never read"), "at least 5.. tokens", "messages"),
        (chat("<image>", WIDE), "text holds <image>", "messages[0].content"),
        (chat("<ima", "ge>", WIDE), "text holds <image>", "messages[0].content"),
        # The template drops this image, and it must not move to the typed placeholder.
        (
            [{"role": "system", "content": [image_part(WIDE)]}, *chat("<image>")],
            "text holds <image>",
            "messages[1].content",
        ),
        ([{"role": "system", "content": [image_part(WIDE)]}], "gave 0 placeholder", "messages"),
    ],
)
async def test_a_bad_request_is_refused_with_its_cause(idefics, messages, cause, param):
    with pytest.raises(ApiError, match=cause) as caught:
        await idefics.prompt(messages)
    assert (caught.value.status, caught.value.param) == (400, param)


@pytest.fixture
def decodes(monkeypatch):
    """The threads on which files were decoded."""
    threads, decode = [], loading.decode

    def watched(file):
        threads.append(threading.current_thread())
        return decode(file)

    monkeypatch.setattr(loading, "decode", watched)
    return threads


async def tiles_of(prompt):
    return await prompt.stored[prompt.images[0].digest].tiles()


async def test_tiles_without_room_are_made_again_off_the_event_loop(monkeypatch, decodes):
    monkeypatch.setattr(limits, "SPARE_TILE_BYTES", 336 * 336 * 3)
    ingress = Ingress(tiny_llava(), STRING_TEMPLATE)
    first = await ingress.prompt(chat(WIDE))
    second = await ingress.prompt(chat(saved(WIDE, "WEBP", lossless=True)))
    kept = await tiles_of(first)
    assert len(decodes) == 2
    assert await tiles_of(second) == kept
    assert len(decodes) == 3
    assert threading.current_thread() not in decodes


async def test_a_file_seen_before_is_decoded_only_if_a_worker_needs_it(decodes):
    ingress = Ingress(tiny_idefics3())
    first, again = await ingress.prompt(chat(WIDE)), await ingress.prompt(chat(WIDE))
    assert (again.tokens, again.images, len(decodes)) == (first.tokens, first.images, 1)
    assert await tiles_of(again) == await tiles_of(first)


def noise(seed):
    """A file of 120 kB, whose tiles in the tiny Idefics3 are 30 kB."""
    return saved(Image.frombytes("RGB", (200, 200), random.Random(seed).randbytes(120_000)))


async def test_a_full_budget_gives_429_until_a_request_ends(monkeypatch):
    monkeypatch.setattr(limits, "HELD_BYTES", len(data_url(noise(0))) + 70_000)
    ingress = Ingress(tiny_idefics3())
    prompts = [await ingress.prompt(chat(noise(seed))) for seed in range(3)]
    with pytest.raises(ImageError) as caught:
        await ingress.prompt(chat(noise(3)))
    assert caught.value.status == 429
    prompts[0].release()
    assert (await ingress.prompt(chat(noise(3)))).images


async def test_no_end_of_a_request_leaks_from_the_budget():
    ingress = Ingress(tiny_idefics3())
    budgets = ingress.inputs._loader._held, ingress.inputs._loader._spare
    with pytest.raises(ImageError):
        await ingress.prompt(chat(WIDE, b"junk", TALL))
    left = asyncio.create_task(ingress.prompt(chat(*map(noise, range(8)))))
    while not budgets[0].used:
        await asyncio.sleep(0)
    left.cancel()
    await asyncio.wait([left])
    served = await ingress.prompt(chat(draw(7), draw(7), noise(9)))
    assert budgets[0].used
    served.release()
    assert [budget.used for budget in budgets] == [0, 0]
