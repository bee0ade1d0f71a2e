"""Runs the draft model of speculative decoding, on the pages of its sequences."""

import numpy as np

from ...protos.buckets import bucket_for
from ...protos.shapes_pb2 import Shapes
from ...protos.worker_pb2 import Step
from ..backend.device import Device
from .buffers import ScheduledSequences
from .decoder_runner import DecoderRunner
from .input_batch import InputBatch
from .sampler import Sampler
from .sampling_rows import SamplingRows


class Drafter:
    def __init__(
        self,
        shapes: Shapes,
        device: Device,
        decoder: DecoderRunner,
        sampler: Sampler,
        batch: InputBatch,
    ) -> None:
        self._device, self._decoder, self._sampler, self._batch = device, decoder, sampler, batch
        self._token_buckets = [*shapes.decode_buckets, *shapes.token_buckets]
        self._row_buckets = list(shapes.row_buckets)

    def propose(self, step: Step) -> list[int]:
        """The step's draft tokens. It waits for them once, after queueing a pass for each."""
        chunks = step.draft_chunks
        wanted = dict(zip(step.decode_slots, step.draft_lengths, strict=True))
        slots, positions, lengths, left = np.array(
            [(c.slot, c.position, len(c.tokens), wanted[c.slot]) for c in chunks], np.int32
        ).T
        tokens = np.array([token for chunk in chunks for token in chunk.tokens], np.int32)
        passes = []
        while len(slots):
            bucket = bucket_for(len(tokens), self._token_buckets)
            seqs, draws = ScheduledSequences(slots, positions, lengths, 0, bucket), left > 0
            rows = self._rows(seqs, draws) if draws.any() else None
            forward = self._decoder.forward(seqs, tokens, rows)
            if rows:
                logits = self._decoder.logits(forward, rows)
                sampled = self._sampler.sample_drafts(logits, rows, forward.inputs)
                passes.append((slots[draws].tolist(), sampled))
            goes_on = left > 1
            slots, positions, left = slots[goes_on], seqs.ends[goes_on], left[goes_on] - 1
            lengths, tokens = np.ones_like(slots), np.full_like(slots, -1)

        drafts: dict[int, list[int]] = {slot: [] for slot in step.decode_slots}
        for drawn_for, sampled in passes:
            with_padding = self._device.download(sampled).tolist()
            for slot, token in zip(drawn_for, with_padding, strict=False):
                drafts[slot].append(token)
        return [token for draft in drafts.values() for token in draft]

    def _rows(self, seqs: ScheduledSequences, draws: np.ndarray) -> SamplingRows:
        indices = (seqs.offsets + seqs.lengths - 1)[draws]
        bucket = bucket_for(len(indices), self._row_buckets)
        return SamplingRows.of(indices, bucket, seqs, self._batch)
