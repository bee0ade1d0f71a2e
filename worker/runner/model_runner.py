"""Turns each step into graph runs on the device."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ...protos.worker_pb2 import Step, StepResult
from ..backend.device import Device
from ..config import WorkerConfig
from ..lora.host_cache import HostAdapters
from .buffers import HostBuffers, ScheduledSequences, step_tokens
from .decoder_runner import DecoderRunner
from .drafter import Drafter
from .image_encoder import ImageEncoder
from .input_batch import InputBatch
from .pixels import PixelStore
from .pooler import PoolerBuffers
from .programs import Programs, ReportProgress
from .results import PendingStep
from .sampler import Sampler
from .weight_updates import WeightUpdater


class ModelRunner:
    """One thread calls this. Only the PendingSteps that it returns go to others."""

    def __init__(self, config: WorkerConfig, device: Device, pixels: PixelStore) -> None:
        self.programs = programs = Programs(config, device)
        self.weight_updater = WeightUpdater(config, programs)
        self.adapters = HostAdapters(config)
        self.input_batch = batch = InputBatch(config.shapes)
        self.host_buffers = buffers = HostBuffers()
        self.decoder = DecoderRunner(programs.graphs.target, programs, batch, buffers)
        vision = config.spec.vision if config.is_first_stage else None
        self.encoder = vision and ImageEncoder(vision, config.shapes, programs, pixels, buffers)
        # The last stage has one of these two, and the other stages neither.
        self.sampler: Sampler | None = None
        self.pooler_buffers: PoolerBuffers | None = None
        if config.is_last_stage and config.spec.pooling:
            self.pooler_buffers = PoolerBuffers(config, batch, buffers)
        elif config.is_last_stage:
            self.sampler = Sampler(config, programs, self.decoder, batch, buffers)
        self.drafter: Drafter | None = None
        if programs.graphs.draft and self.sampler:
            draft = DecoderRunner(programs.graphs.draft, programs, batch, buffers)
            self.drafter = Drafter(config.shapes, device, draft, self.sampler, batch)
        # Called from any thread, with a step's number and the slot that it admitted.
        self.on_grammar_ready: Callable[[int, int], None] = lambda step, slot: None
        self._config = config
        self._pixels = pixels
        # Those that this scheduler has filled, and the base model's.
        self._lora_slots = {0}

    def load(self, progress: ReportProgress) -> None:
        if self.sampler:
            self.sampler.grammars.prepare()
        self.programs.load(progress)

    def run(self, step: Step, incoming: np.ndarray | None = None) -> PendingStep:
        """Queues a step without waiting for it. A later stage takes hidden states, on the host."""
        result = StepResult(epoch=step.epoch, number=step.number)
        pending = PendingStep(result, self._config.spec.decoder.vocab_size)
        with self.programs.detect_compiles(f"step {step.number}"):
            self._update_weights(step, result)
            self._update_adapters(step)
            self._update_batch(step)
            self._encode_images(step)
            self._pixels.drop(step.dropped_tickets)
            if step.token_bucket:
                self._forward(step, incoming, pending)
        return pending

    def _update_weights(self, step: Step, result: StepResult) -> None:
        if step.HasField("weights"):
            self.weight_updater.update(step.weights)
            result.weights_error = self.weight_updater.error
        if self.weight_updater.error and (step.token_bucket or step.encodes):
            raise RuntimeError(
                f"step {step.number} needs weights that did not load: {self.weight_updater.error}"
            )

    def _update_adapters(self, step: Step) -> None:
        if step.reset:
            self._lora_slots = {0}
        self.adapters.apply(step)
        for activation in step.lora_activations:
            self.programs.activate_lora(activation.lora_slot, self.adapters[activation.digest])
            self._lora_slots.add(activation.lora_slot)
        if empty := {each.lora_slot for each in step.admissions} - self._lora_slots:
            raise RuntimeError(f"step {step.number} uses the empty LoRA slot {min(empty)}")

    def _update_batch(self, step: Step) -> None:
        if step.reset:
            self._pixels.drop_stale()
        if self.sampler:
            for slot in self.input_batch.released_by(step):
                self.sampler.release(slot)
        self.input_batch.apply(step)
        grammar_ready = partial(self.on_grammar_ready, step.number)
        for admission in step.admissions:
            slot = admission.slot
            if self.sampler:
                self.sampler.admit(slot, grammar_ready)
            elif self.input_batch.columns["has_grammar"][slot]:
                grammar_ready(slot)

    def _encode_images(self, step: Step) -> None:
        if self.encoder:
            for encode in step.encodes:
                self.encoder.run(encode)

    def _forward(self, step: Step, incoming: np.ndarray | None, pending: PendingStep) -> None:
        batch, draft_tokens = self.input_batch, step.draft_tokens
        if self.drafter and step.draft_chunks:
            draft_tokens = self.drafter.propose(step)
            pending.result.draft_tokens.extend(draft_tokens)
        seqs = ScheduledSequences.of(step, batch)
        source = step_tokens(step, seqs, batch, draft_tokens) if incoming is None else incoming
        rows = self.sampler and self.sampler.choose_rows(seqs, step.row_bucket)
        forward = self.decoder.forward(seqs, source, rows)
        pending.hidden = hidden = forward.hidden
        batch.advance(seqs.slots, seqs.ends)
        if self.sampler:
            if rows:
                self.sampler.sample(rows, seqs.num_decoding, forward, pending)
            self.sampler.compute_prompt_logprobs(seqs, forward, pending)
        elif self.pooler_buffers:
            finished = np.flatnonzero(seqs.ends >= batch.columns["admitted"][seqs.slots])
            inputs = self.pooler_buffers.prepare(step.token_bucket, seqs, finished)
            (pending.pooled,) = self.programs.run("pool", step.token_bucket, hidden, *inputs)
            pending.num_rows = len(finished)
