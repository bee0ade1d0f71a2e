"""The persistent batch: the state of each slot, as columns that a step reads in bulk."""

import math

import numpy as np

from ...protos.sampling_pb2 import Sampling
from ...protos.shapes_pb2 import Shapes
from ...protos.worker_pb2 import Admission, Step

# Below this, 1 / temperature overflows the products in the sampler, and sampling is greedy anyway.
_MIN_TEMPERATURE = 1e-20

_COLUMNS = np.dtype(
    [
        ("taken", bool),
        # Tokens whose KV the steps so far have computed, and tokens that the admission held.
        ("computed", np.int32),
        ("admitted", np.int32),
        ("prompt_length", np.int32),
        # 0 for the base model.
        ("lora_slot", np.int32),
        # 0 for greedy.
        ("inverse_temperature", np.float32),
        ("min_p_threshold", np.float32),
        # 0 for off, both.
        ("top_k", np.float32),
        ("top_p", np.float32),
        ("seed", np.uint64),
        ("choice", np.uint32),
        # Repetition, frequency, presence.
        ("penalties", np.float32, 3),
        ("has_penalties", bool),
        ("has_bias", bool),
        ("has_grammar", bool),
        # The first position that may hold a stop token.
        ("stop_from", np.int64),
        # -1 for none, both.
        ("logprobs", np.int32),
        ("prompt_logprobs", np.int32),
        ("prompt_logprobs_start", np.int32),
    ]
)
_NO_PENALTIES = (1.0, 0.0, 0.0)


class InputBatch:
    def __init__(self, shapes: Shapes) -> None:
        count = shapes.max_num_seqs
        # One more than the real ones: the slot of padded rows, which asks for nothing.
        self.padding = count
        self.columns = np.zeros(count + 1, _COLUMNS)
        # For each cache group: [tables, slots, entries].
        self.block_tables = [
            np.zeros((g.num_tables, count, -(-shapes.max_model_len // g.page_size)), np.int32)
            for g in shapes.cache_groups
        ]
        self.tokens = [np.zeros(0, np.int32)] * count
        # For the grammar, the logit biases and the stop tokens. A request's slots share one.
        self.sampling = [Sampling()] * count
        self.columns["penalties"] = _NO_PENALTIES
        self.columns["logprobs"] = self.columns["prompt_logprobs"] = -1

    def released_by(self, step: Step) -> list[int]:
        if step.reset:
            return np.flatnonzero(self.columns["taken"]).tolist()
        return list(step.released_slots)

    def apply(self, step: Step) -> None:
        for slot in self.released_by(step):
            self.columns["taken"][slot] = False
        for admission in step.admissions:
            self._admit(admission)
        for edits in step.edits:
            tables = self.block_tables[edits.group]
            pages = np.reshape(edits.pages[:], (-1, len(tables)))
            tables[:, edits.slots[:], edits.indices[:]] = pages.T

    def advance(self, slots: np.ndarray, computed: np.ndarray) -> None:
        self.columns["computed"][slots] = computed

    def _admit(self, admission: Admission) -> None:
        slot, sampling = admission.slot, admission.sampling
        self.tokens[slot] = np.array(admission.tokens, np.int32)
        source = admission.shared_from if admission.HasField("shared_from") else slot
        self.sampling[slot] = sampling if source == slot else self.sampling[source]
        for tables in self.block_tables:
            tables[:, slot] = 0
        self.block_tables[0][0, slot, : len(admission.pages)] = admission.pages

        row = self.columns[slot]
        row["taken"] = True
        row["computed"] = admission.computed
        row["admitted"] = len(admission.tokens)
        row["prompt_length"] = admission.prompt_length
        row["lora_slot"] = admission.lora_slot

        is_random = sampling.temperature >= _MIN_TEMPERATURE
        row["inverse_temperature"] = 1 / sampling.temperature if is_random else 0
        has_min_p = is_random and sampling.min_p > 0
        row["min_p_threshold"] = (
            -sampling.temperature * math.log(sampling.min_p) if has_min_p else math.inf
        )
        row["top_k"] = sampling.top_k if is_random else 0
        row["top_p"] = sampling.top_p if is_random and sampling.top_p < 1 else 0
        row["seed"], row["choice"] = sampling.seed, sampling.choice

        repetition = sampling.repetition_penalty or 1.0
        penalties = (repetition, sampling.frequency_penalty, sampling.presence_penalty)
        row["penalties"], row["has_penalties"] = penalties, penalties != _NO_PENALTIES
        shared = self.sampling[slot]
        row["has_bias"], row["has_grammar"] = bool(shared.logit_bias), bool(shared.grammar)
        row["stop_from"] = (
            admission.prompt_length + sampling.min_tokens if sampling.stop_tokens else 0
        )
        for name in ("logprobs", "prompt_logprobs"):
            row[name] = getattr(sampling, name) if sampling.HasField(name) else -1
        row["prompt_logprobs_start"] = max(1, admission.prompt_logprobs_start)
