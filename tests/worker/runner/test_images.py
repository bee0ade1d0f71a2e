"""The encoder and the placing of its embeddings, with every chunk chosen by the test."""

import json
import random
import shutil
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from podserve.protos.buckets import bucket_for
from podserve.protos.errors import StartError
from podserve.protos.worker_pb2 import Step
from podserve.worker.models.registry import read_spec
from podserve.worker.models.vision.weights import encoder_weights
from podserve.worker.runner.pixels import Pixels
from tests.support.checkpoints import retrained
from tests.support.engine import Engine, Job, engine_config_for
from tests.support.lora_engine import weights_of
from tests.support.pictures import chat, draw
from tests.support.vision_models import (
    GEMMA3_TEMPLATE,
    PARTS_TEMPLATE,
    reference_answer,
    reference_inputs,
    reference_model,
    reference_processor,
    tiny_gemma3,
    tiny_idefics3,
    tiny_llava,
)

# Tiles of 6 x 6 patches, with two rows and columns of pixels left over.
SIDE = 86


@dataclass
class ImageJob(Job):
    # uint8 as [tiles, height, width, 3].
    tiles: np.ndarray | None = None
    # The positions of the image tokens. Each takes one of `image_rows`.
    places: list[int] = field(default_factory=list)


class ImageEngine(Engine):
    """Has a TPU's tile buckets, so that runs of the encoder are padded."""

    def __init__(self, model, template=PARTS_TEMPLATE):
        def with_tile_buckets(config):
            config.shapes.tile_buckets[:] = [1, 4]
            if config.shapes.bidirectional_tiles:
                # Fewer programs to compile.
                config.shapes.token_buckets[:], config.shapes.decode_buckets[:] = [32, 256], []
            return config

        super().__init__(model, with_tile_buckets, max_num_batched_tokens=256)
        self.model, self.vision, self.template = model, self.config.spec.vision, template

    def job(self, messages, max_tokens):
        inputs = reference_inputs(
            self.model, messages, self.template, do_rescale=False, do_normalize=False
        )
        job = ImageJob(inputs["input_ids"][0].tolist(), max_tokens, {"logprobs": 0})
        if "pixel_values" in inputs:
            planes = inputs["pixel_values"].flatten(0, -4)
            job.tiles = planes.permute(0, 2, 3, 1).byte().numpy()
            job.places = [i for i, t in enumerate(job.prompt) if t == self.vision.image_token_id]
        return job

    def answer(self, jobs, rng, chunk=None):
        """Encodes into scattered tiles of a cache of NaN, and generates on poisoned buffers."""
        resident = self.programs.resident
        poison = np.full(resident["image_cache"].shape, np.nan, np.float32)
        resident["image_cache"] = self.programs.device.upload(poison)
        free = rng.sample(range(1, self.shapes.num_cached_tiles), 64)
        for job in jobs:
            if job.tiles is not None:
                self._encode(job, [free.pop() for _ in job.tiles], rng)
        return self.generate(*jobs, chunk=chunk, poison=True, before_step=_add_spans)

    def embeddings(self, job):
        cache = self.programs.device.download(self.programs.resident["image_cache"])
        return torch.tensor(cache[job.image_rows])

    def _encode(self, job, cache_tiles, rng):
        processor = reference_processor(self.model).image_processor
        mean, deviation = np.array(processor.image_mean), np.array(processor.image_std)
        scaling = tuple(1 / 255 / deviation), tuple(-mean / deviation)
        self.pixels.put(1, Pixels(bytearray(job.tiles.tobytes()), *scaling))
        done = 0
        while done < len(cache_tiles):
            run = cache_tiles[done : done + rng.randint(1, 4)]
            self.poison_host_buffers()
            buffers = self.runner.encoder
            buffers.patches[:] = 77
            # A padded tile that kept these rows would overwrite the image's first.
            buffers.rows[:] = cache_tiles[0] * self.vision.tokens_per_tile
            bucket = bucket_for(len(run), self.shapes.tile_buckets)
            encode = {"ticket": 1, "first_tile": done, "cache_tiles": run, "tile_bucket": bucket}
            total = self.vision.num_sublayers
            # A run that is given up, and then one in up to three steps.
            cuts = sorted({0, total, *rng.choices(range(total), k=2)})
            for first, end in [(0, 1), *pairwise(cuts)]:
                part = {"sublayers_before": first, "sublayers_after": total - end}
                self.run(Step(encodes=[encode | part]))
            done += len(run)
        size = self.vision.tokens_per_tile
        job.image_rows = [tile * size + offset for tile in cache_tiles for offset in range(size)]


def _add_spans(step, jobs):
    offset = len(step.decode_slots)
    for job, length in zip(jobs[offset:], step.chunk_lengths, strict=True):
        spans = []
        for place, row in zip(job.places, job.image_rows, strict=True):
            if 0 <= place - job.computed < length:
                at = offset + place - job.computed
                if (
                    spans
                    and (at - spans[-1].batch_offset, row - spans[-1].cache_row)
                    == (spans[-1].length,) * 2
                ):
                    spans[-1].length += 1
                else:
                    spans.append(step.image_spans.add(batch_offset=at, length=1, cache_row=row))
        offset += length


@pytest.fixture(scope="module", params=["llava", "idefics3"])
def engine(request):
    return ImageEngine(tiny_llava(SIDE) if request.param == "llava" else tiny_idefics3())


def assert_equal_answers(job, tokens, logprobs):
    assert job.output == tokens
    assert [entry.logprob for entry in job.logprobs] == pytest.approx(logprobs, abs=1e-4)


@pytest.mark.long
def test_new_weights_reach_the_encoder_too(tmp_path):
    engine, new = ImageEngine(tiny_llava(SIDE)), retrained(tiny_llava(SIDE), tmp_path)
    assert not engine.run(Step(weights=weights_of(engine.config, new, 1))).weights_error
    messages = chat("x", draw(0, (64, 64)), "?")
    (job,) = engine.answer([engine.job(messages, 2)], random.Random(0))
    expected = reference_answer(new, messages, 2, PARTS_TEMPLATE)
    assert_equal_answers(job, expected.tokens, expected.logprobs)


def test_chunk_boundaries_anywhere_in_images_change_nothing(engine):
    rng = random.Random(0)
    for trial in range(6):
        wide, tall = draw(trial, (640, 200)), draw(trial + 10, (200, 900))
        chats = [
            chat("x" * rng.randint(0, 9), draw(trial + 20, (64, 64)), "?"),
            chat(wide, "y" * rng.randint(0, 3), tall),
            chat("Text alone"),
        ]
        expected = [reference_answer(engine.model, c, 4, PARTS_TEMPLATE) for c in chats]
        # Whole prompts, then every possible boundary, then random ones.
        most = {0: 256, 1: 1}.get(trial, rng.choice([3, 17, 48, 93]))
        chunk = None if trial == 0 else lambda most=most: rng.randint(1, most)
        jobs = engine.answer([engine.job(c, 4) for c in chats], rng, chunk)
        for job, answer in zip(jobs, expected, strict=True):
            assert_equal_answers(job, answer.tokens, answer.logprobs)


def test_one_misplaced_embedding_would_be_noticed(engine):
    messages = chat(draw(), "?")
    expected, job = (
        reference_answer(engine.model, messages, 4, PARTS_TEMPLATE),
        engine.job(messages, 4),
    )
    job.places[-1] += 1
    engine.answer([job], random.Random(0))
    with pytest.raises(AssertionError):
        assert_equal_answers(job, expected.tokens, expected.logprobs)


def test_a_placeholder_that_no_span_covers_is_an_ordinary_token(engine):
    typed = engine.job(chat("abc"), 4)
    typed.prompt[3] = engine.vision.image_token_id
    beside, _ = engine.answer([typed, engine.job(chat(draw()), 4)], random.Random(0))
    (alone,) = engine.answer([ImageJob(typed.prompt, 4, typed.sampling)], random.Random(0))
    assert_equal_answers(beside, alone.output, [entry.logprob for entry in alone.logprobs])


@pytest.fixture(scope="module")
def gemma():
    return ImageEngine(tiny_gemma3(), GEMMA3_TEMPLATE)


def test_gemma_s_tiles_attend_in_both_directions_in_any_chunks_that_keep_them_whole(gemma):
    rng = random.Random(0)
    # The last one's second tile lies across two of the kernel's blocks of queries.
    chats = [chat("Text alone"), chat("x", draw(1), "?"), chat(draw(2), "y" * 88, draw(3))]
    expected = [reference_answer(gemma.model, each, 4) for each in chats]
    jobs = gemma.answer([gemma.job(each, 4) for each in chats], rng)
    for most in (1, 13):
        job, ends = gemma.job(chats[2], 4), [0]

        def chunk(job=job, ends=ends, most=most):
            ends.append(ends[-1] + rng.randint(1, most))
            while {ends[-1] - 1, ends[-1]} <= set(job.places):
                ends[-1] += 1
            return ends[-1] - ends[-2]

        jobs += gemma.answer([job], rng, chunk)
    for job, answer in zip(jobs, expected + expected[2:] * 2, strict=True):
        assert_equal_answers(job, answer.tokens, answer.logprobs)


def test_a_chunk_that_ended_inside_gemma_s_tile_would_be_noticed(gemma):
    messages = chat(draw(1), "?")
    expected = reference_answer(gemma.model, messages, 4)
    (job,) = gemma.answer([gemma.job(messages, 4)], random.Random(0), lambda: 13)
    with pytest.raises(AssertionError):
        assert_equal_answers(job, expected.tokens, expected.logprobs)


def assert_embeddings_equal_transformers(engine, reference):
    messages = chat(draw())
    job = engine.job(messages, 1)
    engine._encode(job, list(range(1, len(job.tiles) + 1)), random.Random(0))
    pixels = reference_inputs(reference, messages, engine.template)["pixel_values"]
    with torch.no_grad():
        expected = reference_model(reference).get_image_features(pixels).pooler_output[0]
    torch.testing.assert_close(engine.embeddings(job), expected, atol=1e-4, rtol=1e-4)


def test_embeddings_equal_transformers(engine):
    assert_embeddings_equal_transformers(engine, engine.model)


def test_llava_follows_its_config():
    model = tiny_llava(
        SIDE,
        vision_feature_layer=1,
        vision_feature_select_strategy="full",
        projector_hidden_act="quick_gelu",
        multimodal_projector_bias=False,
    )
    assert_embeddings_equal_transformers(ImageEngine(model), model)


@pytest.mark.parametrize("age", ["the hub's", "in memory"])
@pytest.mark.parametrize("family", ["llava", "gemma3"])
def test_tensor_names_of_either_age_are_read(tmp_path, family, age):
    def on_the_hub(name):
        name = name.removeprefix("model.").replace("vision_tower.", "vision_tower.vision_model.")
        return name.replace("language_model.", "language_model.model.").replace(
            "lm_head", "language_model.lm_head"
        )

    is_llava = family == "llava"
    model = tiny_llava(SIDE) if is_llava else tiny_gemma3()
    folder = shutil.copytree(model, tmp_path / "model")
    rename = on_the_hub if age == "the hub's" else str
    tensors = {
        rename(name): value.clone() for name, value in reference_model(model).state_dict().items()
    }
    save_file(tensors, folder / "model.safetensors")
    engine = ImageEngine(folder, PARTS_TEMPLATE if is_llava else GEMMA3_TEMPLATE)
    assert_embeddings_equal_transformers(engine, model)


@pytest.mark.parametrize("model", [tiny_llava, tiny_idefics3, tiny_gemma3])
def test_the_declared_weights_are_the_parameters_that_transformers_uses(model):
    vision = engine_config_for(model()).spec.vision
    # LLaVA reads its tower before the last of three layers, and before the final norm.
    unused = ("encoder.layers.2.", "post_layernorm") if model is tiny_llava else ()
    decoder = ("language_model", "text_model", "lm_head")
    expected = sum(
        parameter.numel()
        for name, parameter in reference_model(model()).named_parameters()
        if not any(part in name for part in (*unused, *decoder))
    )
    assert sum(np.prod(weight.shape) for weight in encoder_weights(vision).values()) == expected


@pytest.mark.parametrize(
    ("model", "change", "cause"),
    [
        (tiny_llava, {"vision_config": {"model_type": "pixtral"}}, "the tower 'pixtral'"),
        (tiny_llava, {"vision_feature_layer": [-2, -1]}, r"vision_feature_layer=\[-2, -1\]"),
        (tiny_llava, {"vision_feature_layer": 9}, "vision_feature_layer=9"),
        (tiny_llava, {"projector_hidden_act": "mish"}, "projector_hidden_act='mish'"),
        (tiny_llava, {"text_config": {"model_type": "gemma"}}, "language model .* 'gemma'"),
        (tiny_llava, {"image_token_index": 9999}, "9999 is outside the vocabulary"),
        (tiny_llava, {"model_type": "llava_next"}, "the model type 'llava_next'"),
        (tiny_idefics3, {"scale_factor": 3}, "scale_factor=3 does not divide"),
        (tiny_gemma3, {"mm_tokens_per_image": 9}, "mm_tokens_per_image=9 is not a square whose"),
        (tiny_gemma3, {"vision_config": {"model_type": "pixtral"}}, "the tower 'pixtral'"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(model, change, cause):
    config = json.loads((model() / "config.json").read_text())
    with pytest.raises(StartError, match=cause):
        read_spec(config | change)
