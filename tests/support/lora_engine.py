"""Drives ModelRunners with adapters: by steps of a test's own, or under the real scheduler."""

import queue
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from podserve.protos.engine_state_pb2 import EngineState, Weights
from podserve.protos.errors import StartError
from podserve.protos.scheduler_pb2 import FromIngress, Request
from podserve.protos.worker_pb2 import FromWorker, Step, Welcome
from podserve.scheduler.config import SchedulerConfig
from podserve.scheduler.scheduler import Scheduler
from podserve.worker.files.model_files import ModelFiles
from podserve.worker.files.serialization import serialize_files
from podserve.worker.lora.adapter import read_adapter
from podserve.worker.weights.checkpoint import Checkpoint
from podserve.worker.weights.validation import check_weights
from tests.support.adapters import adapted_logprobs
from tests.support.engine import Engine, Job, random_ids

LORA = {"enable_lora": True, "max_loras": 3, "max_lora_rank": 8, "max_num_batched_tokens": 16}


@dataclass
class LoraJob(Job):
    sampling: dict = field(default_factory=lambda: {"logprobs": 0})
    # A folder, or None for the base model.
    adapter: Path | None = None
    finish: object = None


def adapter_of(config, folder):
    return read_adapter(folder.name, str(folder), config.spec, config.shapes.max_lora_rank, None)


def weights_of(config, folder, id):
    files = check_weights(ModelFiles.locate(str(folder)), config.spec)
    return Weights(id=id, version=f"v{id}", files=serialize_files(files))


def assert_as_peft(model, jobs, reference=adapted_logprobs, tolerance=1e-3):
    """Each greedy job has the best tokens of its own adapter, and their logprobs."""
    for job in jobs:
        assert len(job.output) == job.max_tokens, job.finish
        rows = reference(model, job.adapter, job.prompt + job.output[:-1])[-len(job.output) :]
        found = [entry.logprob for entry in job.logprobs]
        expected = rows[range(len(rows)), job.output].tolist()
        assert found == pytest.approx(expected, abs=tolerance)
        assert found == pytest.approx(rows.amax(1).tolist(), abs=tolerance)


class LoraEngine(Engine):
    """`generate` gives its jobs' adapters the last slots, and poisons the others with the rest."""

    def __init__(self, model, *others, **settings):
        super().__init__(model, *others, **LORA | settings)
        self.loaded = queue.SimpleQueue()
        self.runner.adapters.on_loaded = self.loaded.put
        self._slots = {}

    def load(self, *adapters, **fields):
        """Runs a step that asks for them, and gives the answers by digest."""
        self.run(Step(lora_loads=adapters, **fields))
        answers = [self.loaded.get(timeout=300) for _ in adapters]
        return {each.digest: each for each in answers}

    def generate(self, *jobs, **options):
        folders = dict.fromkeys(job.adapter for job in jobs if job.adapter)
        self._slots = dict(zip(folders, count(self.shapes.max_loras, -1)))
        return super().generate(*jobs, **options)

    def run(self, step):
        if step.reset and step.admissions:
            adapters = {slot: adapter_of(self.config, each) for each, slot in self._slots.items()}
            assert not any(x.error for x in self.load(*adapters.values(), reset=True).values())
            step.reset = False
            for slot, adapter in adapters.items():
                step.lora_activations.add(digest=adapter.digest, lora_slot=slot)
        return super().run(step)

    def _admit(self, step, slot, job, free):
        super()._admit(step, slot, job, free)
        step.admissions[-1].lora_slot = self._slots.get(job.adapter, 0)

    def _live_part(self, name, spec, jobs, are_admitted):
        if spec.indexed_by != "lora_slot":
            return super()._live_part(name, spec, jobs, are_admitted)
        return np.isin(np.arange(spec.shape[0]) + 1, list(self._slots.values())) & are_admitted


def generate_after_updates(model, adapter, folders, fails=False, **settings):
    """Each update's error, and then two jobs. With `fails`, the first cannot read its layers."""
    engine, errors, read = LoraEngine(model, **settings), [], Checkpoint.read
    compiled = engine.programs.device.compilations()

    def read_or_fail(checkpoint, name, *others):
        if fails and not errors and ".mlp." in name:
            raise StartError("The store is down.")
        return read(checkpoint, name, *others)

    with mock.patch.object(Checkpoint, "read", read_or_fail):
        for id, folder in enumerate(folders, 1):
            step = Step(weights=weights_of(engine.config, folder, id))
            errors.append(engine.run(step).weights_error)
    assert engine.programs.device.compilations() == compiled
    jobs = [LoraJob(random_ids(7, i), 2, adapter=each) for i, each in enumerate([adapter, None])]
    # With the first job's second token, both steps have the same bucket.
    jobs[1].prompt *= 2
    jobs[1].max_tokens = 1
    return errors, engine.generate(*jobs)


class ScheduledEngines:
    """One replica under the real scheduler, with the test as its ingress and its supervisor."""

    def __init__(self, model, stages=1, **settings):
        self._model, self._settings = model, settings | {"pipeline_parallel_size": stages}
        self.stages = self._start_workers(stages)
        self.config = self.stages[0].config
        self.scheduler = Scheduler(SchedulerConfig(self.config.shapes, num_stages=stages))
        self.state = EngineState(weights=weights_of(self.config, model, 0))
        self.scheduler.set_state(self.state, 0)
        self.steps, self._jobs, self._epochs = [], [], count(1)
        self._ingress = self.scheduler.open_ingress()
        self._connect()

    def _start_workers(self, count):
        return [
            LoraEngine(
                self._model, lambda c, stage=stage: replace(c, stage=stage), **self._settings
            )
            for stage in range(count)
        ]

    def _connect(self):
        epoch, self._unanswered = next(self._epochs), [0] * len(self.stages)
        self.replica = self.scheduler.add_replica(0, epoch, ["unused"] * len(self.stages))
        for rank in range(len(self.stages)):
            self._tell(rank, welcome=Welcome(epoch=epoch))

    def rebuild(self):
        self.scheduler.fail_replica(self.replica, "killed", 0)
        self.stages = self._start_workers(len(self.stages))
        self._connect()

    def change_state(self, **fields):
        """Returns once the scheduler has applied it, or has an update's error."""
        known = {each.name: value for each, value in self.state.ListFields()}
        self.state = EngineState(**known | fields | {"revision": self.state.revision + 1})
        scheduler = self.scheduler
        scheduler.set_state(self.state, 0)
        self.run_until(
            lambda: scheduler.is_applied(self.state.revision) or scheduler.update_error()
        )

    def submit(self, *jobs):
        for job in jobs:
            request = Request(
                id=len(self._jobs),
                prompt=job.prompt,
                max_tokens=job.max_tokens,
                sampling={"top_p": 1, "repetition_penalty": 1} | job.sampling,
                lora=job.adapter and adapter_of(self.config, job.adapter),
            )
            self._jobs.append(job)
            message = FromIngress(submissions=[{"id": request.id, "requests": [request]}])
            self.scheduler.on_ingress_message(self._ingress, message, 0)
        return jobs

    def generate(self, *jobs):
        self.submit(*jobs)
        self.finish()
        return jobs

    def finish(self):
        self.run_until(lambda: all(job.finish is not None for job in self._jobs))

    def run_until(self, condition):
        for _ in range(2000):
            if condition():
                return
            output = self.scheduler.schedule(0)
            assert all(reason == "killed" for _, reason in output.failures)
            for _, _, message in output.steps:
                self._run(message.step)
            for reply in output.replies.values():
                self._read(reply)
            for rank, engine in enumerate(self.stages):
                while self._unanswered[rank]:
                    self._unanswered[rank] -= 1
                    self._tell(rank, lora_loaded=engine.loaded.get(timeout=300))
            self.scheduler.check_invariants()
        raise AssertionError("the scheduler is stuck")

    def _run(self, step):
        self.steps.append(step)
        hidden = None
        for rank, engine in enumerate(self.stages):
            engine.poison_host_buffers()
            self._unanswered[rank] += len(step.lora_loads)
            pending, device = engine.runner.run(step, hidden), engine.programs.device
            hidden = None if pending.hidden is None else device.download(pending.hidden)
            self._tell(rank, result=pending.read(device))

    def _tell(self, rank, **message):
        self.scheduler.on_worker_message(self.replica, rank, FromWorker(**message), 0)

    def _read(self, reply):
        if reply.HasField("state"):
            confirmation = FromIngress(state_revision=reply.state.revision)
            self.scheduler.on_ingress_message(self._ingress, confirmation, 0)
        for id, token in zip(reply.ids, reply.tokens, strict=True):
            self._jobs[id].output.append(token)
        for row, entry in zip(reply.logprob_rows, reply.logprobs, strict=True):
            self._jobs[reply.ids[row]].logprobs.append(entry)
        for finish in reply.finishes:
            self._jobs[finish.id].finish = finish
