"""Drives a ModelRunner with steps of its own, so that a test chooses every chunk and page."""

import random
from dataclasses import dataclass, field

import numpy as np

from podserve.cluster.config.engine import build_engine_config
from podserve.cluster.config.parsing import parse_settings
from podserve.cluster.config.tpus import local_slice
from podserve.protos.buckets import bucket_for
from podserve.protos.cache_groups import pool_of, pool_sizes
from podserve.protos.sampling_pb2 import Sampling
from podserve.protos.shapes_pb2 import CacheGroup
from podserve.protos.worker_pb2 import Step
from podserve.worker.backend.device import Device
from podserve.worker.runner.model_runner import ModelRunner
from podserve.worker.runner.pixels import PixelStore
from podserve.worker.weights.formats import BFLOAT16_BITS, FP8_BITS

SMALL = {
    "max_model_len": 256,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 32,
    "check_recompilation": True,
    "enforce_eager": True,
}
if local_slice():
    # A TPU would compute in bfloat16, and give all of its memory to the first engine's pool.
    SMALL |= {"dtype": "float32", "num_gpu_blocks_override": 128}


def engine_config_for(model, **settings):
    return build_engine_config(parse_settings({"model": str(model)} | SMALL | settings))


def random_ids(count, seed=0, vocab_size=512):
    return random.Random(f"{count} {seed}").choices(range(3, vocab_size), k=count)


@dataclass
class Job:
    """One sequence, and what the worker has said of it."""

    prompt: list[int]
    max_tokens: int = 1
    sampling: dict = field(default_factory=dict)
    output: list[int] = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: dict = field(default_factory=dict)
    failure: str | None = None
    slot: int = -1
    # Those of the FULL group, and those that it holds of the others, by (group, index).
    pages: list[int] = field(default_factory=list)
    blocks: dict = field(default_factory=dict)
    computed: int = 0
    admitted: int = 0
    # The rows of the image cache that hold its embeddings.
    image_rows: list[int] = field(default_factory=list)


class Engine:
    def __init__(self, model, edit_config=lambda config: config, **settings):
        self.config = edit_config(engine_config_for(model, **settings).worker_config(0))
        self.shapes = self.config.shapes
        self.pixels = PixelStore()
        self.runner = ModelRunner(self.config, Device(self.config), self.pixels)
        self.runner.load(lambda *progress: None)
        self.programs = self.runner.programs
        self._number = 0

    def run(self, step):
        self._number += 1
        step.number = self._number
        return self.runner.run(step).read(self.programs.device)

    def generate(self, *jobs, chunk=None, poison=False, before_step=None, seed=0):
        """Runs the jobs together, on shuffled pages, and returns them.

        `chunk()` caps each chunk's length. `before_step(step, jobs in batch order)` may add to it.
        """
        free = {pool: list(range(1, size)) for pool, size in pool_sizes(self.shapes).items()}
        for pages in free.values():
            random.Random(seed).shuffle(pages)
        step = Step(reset=True)
        for slot, job in enumerate(jobs):
            self._admit(step, slot, job, free[0])
        while live := [job for job in jobs if len(job.output) < job.max_tokens]:
            if poison:
                self.poison(jobs, are_admitted=not step.reset)
            batch = self._fill(step, live, chunk)
            for job, length in batch:
                self._take_blocks(step, job, length, free)
            sampling = [job for job, length in batch if job.computed + length >= job.admitted]
            step.row_bucket = bucket_for(len(sampling), self.shapes.row_buckets) if sampling else 0
            if before_step:
                before_step(step, [job for job, _ in batch])
            self._take(self.run(step), jobs, sampling)
            for job, length in batch:
                job.computed += length
                self._free_behind(job, free)
            step = Step()
        return jobs

    def poison(self, jobs, are_admitted):
        """Fills with junk every host buffer, and all device state that no live sequence owns."""
        self.poison_host_buffers()
        device, resident = self.programs.device, self.programs.resident
        for name, spec in self.programs.graphs.state().items():
            tensor = device.download(resident[name]).copy()
            is_live = self._live_part(name, spec, jobs, are_admitted)
            # All ones are NaN in FP8 and in bfloat16.
            junk = {"int32": 3, FP8_BITS: 0xFF, BFLOAT16_BITS: -1}
            tensor[~is_live] = junk.get(spec.dtype, np.nan)
            resident[name] = device.place(spec, tensor.__getitem__)

    def poison_host_buffers(self):
        for array in self.runner.host_buffers.arrays:
            array.fill(np.nan if array.dtype.kind == "f" else 3)

    def _live_part(self, name, spec, jobs, are_admitted):
        """A mask over the first axes of a state tensor. A new kind of state is a KeyError."""
        if spec.indexed_by == "page":
            return self._live_pages(int(name.split(".")[1]), spec, jobs)
        slots = [job.slot for job in jobs if are_admitted and len(job.output) < job.max_tokens]
        rows = {
            "slot": [*slots, self.runner.input_batch.padding],
            "image_token": [row for job in jobs for row in job.image_rows],
        }[spec.indexed_by]
        live = np.zeros(spec.shape[0], bool)
        live[rows] = True
        return live

    def _live_pages(self, owner, spec, jobs):
        """Of the tensor that this layer is the first to use."""
        size, live = self.shapes.page_size, np.zeros((spec.shape[0], self.shapes.page_size), bool)
        caches = self.programs.graphs.target.layers.caches
        for cache in (each for each in caches.values() if each.owner == owner):
            group = self.shapes.cache_groups[cache.group]
            for job in jobs:
                held = {i: p[cache.table] for (g, i), p in job.blocks.items() if g == cache.group}
                for index, page in (held if group.kind else dict(enumerate(job.pages))).items():
                    live[page, : max(job.computed - index * group.page_size, 0)] = True
        if group.kind == CacheGroup.RECURRENT:
            return live.any(1)
        if self.config.device == "tpu":
            return live
        return np.broadcast_to(np.tile(live, spec.shape[2] // size)[:, None], spec.shape[:-1])

    def _admit(self, step, slot, job, free):
        tokens = job.prompt + job.output
        needed = -(-(len(job.prompt) + job.max_tokens) // self.shapes.page_size)
        job.slot, job.computed, job.admitted = slot, 0, len(tokens)
        has_full = self.shapes.cache_groups[0].kind == CacheGroup.FULL
        job.pages, job.blocks = [free.pop() for _ in range(needed * has_full)], {}
        step.admissions.add(
            slot=slot,
            tokens=tokens,
            prompt_length=len(job.prompt),
            pages=job.pages,
            sampling=Sampling(**{"top_p": 1, "repetition_penalty": 1} | job.sampling),
            prompt_logprobs_start=1,
        )

    def _take_blocks(self, step, job, length, free):
        for number, group in enumerate(self.shapes.cache_groups):
            last = (job.computed + length - 1) // group.page_size
            first = {
                CacheGroup.FULL: last + 1,
                CacheGroup.WINDOW: job.computed // group.page_size,
                CacheGroup.RECURRENT: last,
            }[group.kind]
            for index in range(first, last + 1):
                if (number, index) not in job.blocks:
                    pool = free[pool_of(self.shapes, number)]
                    pages = job.blocks[number, index] = [
                        pool.pop() for _ in range(group.num_tables)
                    ]
                    step.edits.add(group=number, slots=[job.slot], indices=[index], pages=pages)

    def _free_behind(self, job, free):
        """The pages are the next to be used."""
        for number, index in list(job.blocks):
            group = self.shapes.cache_groups[number]
            oldest = job.computed - (group.window - 1 if group.window else 1)
            if (index + 1) * group.page_size <= oldest:
                free[pool_of(self.shapes, number)] += job.blocks.pop((number, index))

    def _fill(self, step, live, chunk):
        batch = [(job, 1) for job in live if job.computed >= job.admitted]
        step.decode_slots.extend(job.slot for job, _ in batch)
        tokens = len(batch)
        for job in live:
            length = min(job.admitted - job.computed, self.shapes.max_num_batched_tokens - tokens)
            if length > 0:
                length = min(length, chunk()) if chunk else length
                step.chunk_slots.append(job.slot)
                step.chunk_lengths.append(length)
                batch.append((job, length))
                tokens += length
        small = () if step.chunk_slots else self.shapes.decode_buckets
        step.token_bucket = bucket_for(tokens, [*small, *self.shapes.token_buckets])
        return batch

    @staticmethod
    def _take(result, jobs, sampling):
        for job, token in zip(sampling, result.tokens, strict=True):
            job.output.append(token)
        for row, entry in zip(result.logprob_rows, result.logprobs, strict=True):
            sampling[row].logprobs.append(entry)
        for failure in result.failures:
            sampling[failure.row].failure = failure.message
        for chunk in result.prompt_logprobs:
            jobs[chunk.slot].prompt_logprobs |= dict(
                enumerate(chunk.logprobs, chunk.first_position)
            )


def generate(model, **settings):
    """A greedy and a sampled sequence, each as its prompt, its tokens and their logprobs."""
    seeded = {"temperature": 1, "seed": 5, "logprobs": 0}
    jobs = Job(random_ids(45), 8, {"logprobs": 0}), Job(random_ids(7), 8, seeded)
    Engine(model, max_num_batched_tokens=16, **settings).generate(*jobs)
    return [(job.prompt, job.output, [entry.logprob for entry in job.logprobs]) for job in jobs]
