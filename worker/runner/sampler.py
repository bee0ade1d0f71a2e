"""Runs the graphs that turn a step's hidden states into tokens and logprobs.

Which of them run follows from the steps alone, so all hosts of a slice run the same ones.
"""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np

from ...protos.buckets import bucket_for
from ..config import WorkerConfig
from ..sampling.grammars import Grammars
from ..sampling.logits_processors import biases_of, history_of
from .buffers import HostBuffers, ScheduledSequences, pad
from .decoder_runner import DecoderRunner, ForwardPass
from .input_batch import InputBatch
from .programs import Programs
from .results import PendingLogprobs, PendingStep
from .sampling_rows import SamplingRows
from .step_inputs import (
    ROW_SLOTS,
    SAMPLING_KEYS,
    TEMPERATURE,
    THRESHOLD,
    TOP_K,
    TOP_P,
    DeviceInputs,
)


class Sampler:
    def __init__(
        self,
        config: WorkerConfig,
        programs: Programs,
        decoder: DecoderRunner,
        batch: InputBatch,
        buffers: HostBuffers,
    ) -> None:
        shapes = config.shapes
        self._programs, self._decoder, self._batch = programs, decoder, batch
        self._vocab_size = config.spec.decoder.vocab_size
        self._row_buckets = list(shapes.row_buckets)
        self._reports_processed = config.logprobs_mode == "processed_logprobs"
        self.grammars = Grammars(config.tokenizer_files, self._vocab_size, config.eos_tokens)
        # For a slot with a grammar: the step and row of the sample that its matcher lacks.
        self._unconsumed: dict[int, tuple[PendingStep, int]] = {}
        # For a slot whose biases are on the device: whether they let it stop.
        self._bias_may_stop: dict[int, bool] = {}

        rows = self._row_buckets[-1]
        self.targets = buffers.allocate(rows, np.int32)
        self.mask_words = buffers.allocate((rows, -(-self._vocab_size // 32)), np.int32)

    def release(self, slot: int) -> None:
        self.grammars.release(slot)
        self._unconsumed.pop(slot, None)
        self._bias_may_stop.pop(slot, None)

    def admit(self, slot: int, on_grammar_ready: Callable[[int], None]) -> None:
        """Call it once the input batch has the slot."""
        row = self._batch.columns[slot]
        prompt, output = np.split(self._batch.tokens[slot], [row["prompt_length"]])
        if row["has_penalties"]:
            history = history_of(prompt, output, self._vocab_size)
            self._programs.run("penalties_start", 1, np.array([slot], np.int32), history[None])
        if grammar := self._batch.sampling[slot].grammar:
            self.grammars.admit(slot, grammar, output.tolist(), partial(on_grammar_ready, slot))

    def choose_rows(self, seqs: ScheduledSequences, bucket: int) -> SamplingRows | None:
        """One for each sequence whose tokens are now all computed, then one after each draft."""
        indices = seqs.offsets + seqs.lengths - 1
        indices[: seqs.num_decoding] = seqs.offsets[: seqs.num_decoding]
        indices = indices[seqs.ends >= self._batch.columns["admitted"][seqs.slots]]
        if not len(indices):
            return None
        indices = np.concatenate([indices, seqs.draft_indices])
        return SamplingRows.of(indices, bucket, seqs, self._batch)

    def sample(
        self, rows: SamplingRows, num_decoding: int, forward: ForwardPass, out: PendingStep
    ) -> None:
        bucket, columns, inputs = rows.bucket, rows.columns, forward.inputs
        raw = self._decoder.logits(forward, rows)
        logits = self._add_bias(raw, rows)
        logits = self._penalize(logits, columns, rows.slots, num_decoding)
        logits = self._mask(logits, columns, rows.slots, out)
        out.tokens, threshold = self._draw(logits, rows, inputs)
        out.num_rows = len(rows.indices)

        wanted = np.flatnonzero(columns["logprobs"] >= 0)
        if len(wanted):
            reported = raw
            if self._reports_processed:
                filters = threshold, inputs[TEMPERATURE]
                (reported,) = self._programs.run("sample_processed", bucket, logits, *filters)
            values, ids = self._programs.run("logprobs", bucket, reported, out.tokens)
            out.logprobs = PendingLogprobs(values, ids, wanted, columns["logprobs"][wanted])

    def sample_drafts(
        self, logits: jax.Array, rows: SamplingRows, inputs: DeviceInputs
    ) -> jax.Array:
        """With the filters and the noise of the draws that verify them, so most are the same."""
        return self._draw(self._add_bias(logits, rows), rows, inputs)[0]

    def compute_prompt_logprobs(
        self, seqs: ScheduledSequences, forward: ForwardPass, out: PendingStep
    ) -> None:
        """Takes a bucket of rows at a time, which bounds the memory for logits."""
        for i in seqs.chunks:
            slot, start = int(seqs.slots[i]), int(seqs.positions[i])
            row = self._batch.columns[slot]
            if row["prompt_logprobs"] < 0:
                continue
            # The hidden state at one position gives the logprob of the token at the next.
            first = max(start + 1, int(row["prompt_logprobs_start"]))
            end = min(start + int(seqs.lengths[i]) + 1, int(row["prompt_length"]))
            for position in range(first, end, self._row_buckets[-1]):
                tokens = self._batch.tokens[slot][position:end][: self._row_buckets[-1]]
                rows = np.arange(len(tokens))
                bucket = bucket_for(len(tokens), self._row_buckets)
                logits_indices = rows + (seqs.offsets[i] + position - 1 - start)
                logits = self._decoder.logits_at(forward, logits_indices, bucket)
                targets = pad(self.targets[:bucket], tokens)
                values, ids = self._programs.run("logprobs", bucket, logits, targets)
                counts = np.full(len(rows), row["prompt_logprobs"])
                out.prompt_logprobs.append(
                    (slot, position, PendingLogprobs(values, ids, rows, counts))
                )

    def _add_bias(self, logits: jax.Array, rows: SamplingRows) -> jax.Array:
        slots, may_stop = rows.slots, rows.positions >= rows.columns["stop_from"]
        is_biased = rows.columns["has_bias"] | ~may_stop
        if not is_biased.any():
            return logits
        for slot, may in zip(slots[is_biased].tolist(), may_stop[is_biased].tolist(), strict=True):
            if self._bias_may_stop.get(slot) != may:
                self._bias_may_stop[slot] = may
                biases = biases_of(self._batch.sampling[slot], may, self._vocab_size)
                self._programs.run("bias_start", 1, np.array([slot], np.int32), biases[None])
        sources = np.where(is_biased, slots, self._batch.padding).astype(np.int32)
        return self._programs.run("bias", rows.bucket, logits, sources)[0]

    def _penalize(
        self, logits: jax.Array, rows: np.ndarray, slots: np.ndarray, num_decoding: int
    ) -> jax.Array:
        if not rows["has_penalties"].any():
            return logits
        packed = np.stack([slots, np.arange(len(rows)) < num_decoding], axis=1, dtype=np.int32)
        penalties = rows["penalties"].copy()
        return self._programs.run("penalties", len(rows), logits, packed, penalties)[0]

    def _mask(
        self, logits: jax.Array, rows: np.ndarray, slots: np.ndarray, out: PendingStep
    ) -> jax.Array:
        """Waits for the samples of the step before, while the device works on this one's layers."""
        constrained = np.flatnonzero(rows["has_grammar"]).tolist()
        if not constrained:
            return logits
        words = self.mask_words[: len(rows)]
        words[:] = -1
        for row in constrained:
            slot = int(slots[row])
            if slot in self._unconsumed:
                before, its_row = self._unconsumed[slot]
                self.grammars.advance(slot, before.read(self._programs.device).tokens[its_row])
            self._unconsumed[slot] = (out, row)
            if failure := self.grammars.fill_mask(slot, words[row]):
                out.result.failures.add(row=row, message=failure)
        return self._programs.run("mask", len(rows), logits, words)[0]

    def _draw(
        self, logits: jax.Array, rows: SamplingRows, inputs: DeviceInputs
    ) -> tuple[jax.Array, jax.Array]:
        """The tokens, and each row's threshold of top-k and top-p."""
        run, threshold, slots = self._programs.run, inputs[THRESHOLD], inputs[ROW_SLOTS]
        if rows.is_greedy:
            return run("sample_greedy", rows.bucket, logits, slots)[0], threshold
        # Top-p applies to the tokens that top-k leaves, so each is a run of its own.
        for column, values in (("top_k", inputs[TOP_K]), ("top_p", inputs[TOP_P])):
            if rows.columns[column].any():
                (threshold,) = run("sample_top_k_top_p", rows.bucket, logits, threshold, values)
        arguments = threshold, inputs[TEMPERATURE], inputs[SAMPLING_KEYS], slots
        return run("sample", rows.bucket, logits, *arguments)[0], threshold
