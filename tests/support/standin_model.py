"""A stand-in for a worker's model, made of hashes, and what it must answer to a request.

It keeps real block tables, pages and tiles. An entry of a page is a hash of all tokens up to its
own, and each token checks every entry that a layer of each cache group would read. So a wrong page,
state, tile, position, adapter or version of the weights is an error or a wrong token. It also
asserts the rules of the steps.
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import chain, islice, repeat
from random import Random

from podserve.protos.buckets import bucket_for
from podserve.protos.cache_groups import pool_of, pool_sizes
from podserve.protos.sampling_pb2 import Sampling, TokenLogprobs
from podserve.protos.scheduler_pb2 import Request
from podserve.protos.shapes_pb2 import CacheGroup, Shapes
from podserve.protos.worker_pb2 import DraftChunk, Encode, Step, StepResult

VOCABULARY = 200
IMAGE_TOKEN = VOCABULARY
# A grammar whose rows fail.
BROKEN_GRAMMAR = "broken"
# As the `files` of weights or an adapter: no worker can read them.
BROKEN_FILES = b"broken"
# Of a stand-in whose runs of the encoder are divided among steps.
ENCODER_SUBLAYERS = 4


def make_shapes(
    budget=64,
    seqs=8,
    context=256,
    page_size=4,
    pages=None,
    gap=0,
    cached_tiles=0,
    tile_tokens=6,
    bidirectional=False,
    loras=0,
    cpu_loras=0,
) -> Shapes:
    buckets = [16]
    while buckets[-1] < budget:
        buckets.append(buckets[-1] + gap if 0 < gap < 2 * buckets[-1] else 2 * buckets[-1])
    pages_per_slot = -(-context // page_size)
    return Shapes(
        token_buckets=buckets,
        decode_buckets=[1, 4, 8],
        row_buckets=[1 << power for power in range((seqs - 1).bit_length() + 1)],
        tile_buckets=[1, 2] if cached_tiles else [],
        max_num_batched_tokens=budget,
        max_num_seqs=seqs,
        max_model_len=context,
        page_size=page_size,
        num_pages=1 + (pages or seqs * pages_per_slot),
        pages_per_slot=pages_per_slot,
        tokens_per_tile=tile_tokens if cached_tiles else 0,
        num_cached_tiles=cached_tiles and cached_tiles + 1,
        bidirectional_tiles=bidirectional,
        max_loras=loras,
        max_cpu_loras=max(loras, cpu_loras),
        cache_groups=[CacheGroup(page_size=page_size, num_tables=1)],
    )


def with_groups(shapes: Shapes, *groups: dict, full=True) -> Shapes:
    """Each group has the fields of a CacheGroup, and its page size as a count of pages."""
    if not full:
        del shapes.cache_groups[:]
    for group in groups:
        kind = CacheGroup.WINDOW if "window" in group else CacheGroup.RECURRENT
        size = group.get("page_size", 1) * shapes.page_size
        shapes.cache_groups.add(**{"kind": kind, "num_tables": 1, **group, "page_size": size})
    return shapes


def _embedding(digest: bytes, tile: int, offset: int) -> int:
    return hash((int.from_bytes(digest), tile, offset))


def _first_state(weights: int, lora: bytes) -> int:
    return weights + (int.from_bytes(lora) << 20)


def _sample_token(state: int, sampling: Sampling, outputs: int) -> int:
    token = hash((state, sampling.seed, sampling.choice, *sorted(sampling.logit_bias))) % VOCABULARY
    while outputs < sampling.min_tokens and token in sampling.stop_tokens:
        token = (token + 1) % VOCABULARY
    return token


def _rank(state: int, token: int) -> int:
    return hash((state, token)) % 1_000_003


@dataclass
class Answer:
    tokens: list[int]
    # Logprobs are told apart by their ranks.
    ranks: list[int]
    prompt_ranks: list[int]
    stopped: bool


def expected_answer(request: Request, tile_tokens: int = 0, weights=(), prompt_weights=0) -> Answer:
    """What the request gets when it runs alone, with no pages or steps at all.

    `weights` has the id of the weights for each output token, or for the first ones.
    """
    sampling, inputs = request.sampling, list(request.prompt)
    for image in request.images:
        for tile, start in enumerate(image.tile_starts):
            for offset in range(tile_tokens):
                inputs[start + offset] = _embedding(image.digest, tile, offset)
    kv_by_weights: dict[int, list[int]] = {}

    def kv_of(id: int) -> list[int]:
        kv = kv_by_weights.setdefault(id, [])
        for value in inputs[len(kv) :]:
            kv.append(hash((kv[-1] if kv else _first_state(id, request.lora.digest), value)))
        return kv

    answer = Answer([], [], [], False)
    if sampling.HasField("prompt_logprobs"):
        answer.prompt_ranks = list(map(_rank, kv_of(prompt_weights), request.prompt[1:]))
    ids = chain(weights, repeat(0))
    while len(answer.tokens) < request.max_tokens and not answer.stopped:
        state = kv_of(next(ids))[-1]
        token = _sample_token(state, sampling, len(answer.tokens))
        answer.tokens.append(token)
        if sampling.HasField("logprobs"):
            answer.ranks.append(_rank(state, token))
        answer.stopped = token in sampling.stop_tokens
        inputs.append(token)
    return answer


def _first_read(group: CacheGroup, position: int) -> int:
    """The oldest position that the token at `position` reads."""
    look_back = {CacheGroup.FULL: position, CacheGroup.WINDOW: group.window - 1}.get(group.kind, 1)
    return max(position - look_back, 0)


@dataclass
class Slot:
    tokens: list[int]
    prompt_length: int
    computed: int
    # For each cache group: the pages at each index.
    tables: list[dict[int, list[int]]]
    sampling: Sampling
    prompt_logprobs_start: int
    admitted_in: int
    cached: int
    may_sample: bool
    lora_slot: int
    last_sample: int | None = None
    # The draft tokens of its last step, until it is told how far it has come.
    num_drafted: int = 0
    rejected: set[int] = field(default_factory=set)
    # The entries so far, which the pages must agree with. None for those of a cached prefix.
    history: list[int | None] = field(default_factory=list)
    # The tokens that it has decoded, after those of its admission.
    decoded: list[int] = field(default_factory=list)


class StandInModel:
    # The share of the draft model's tokens that are wrong.
    draft_errors = 0.15

    def __init__(self, shapes: Shapes, pipelined: bool = False) -> None:
        self.shapes = shapes
        self.slots: dict[int, Slot] = {}
        # Digests by ticket.
        self.pixels: dict[int, bytes] = {}
        # The id of the weights that it was last asked for, and why it does not hold them.
        self.weights, self.weights_error = 0, ""
        # The `files` that it cannot read.
        self.unreadable = {BROKEN_FILES}
        # By digest: whether an adapter has been read yet. By LoRA slot: the digest.
        self.loras: dict[bytes, bool] = {}
        self._lora_slots = {0: b""}
        self._pipelined = pipelined
        self._page_size = shapes.page_size
        self._groups = [(g, pool_of(shapes, i)) for i, g in enumerate(shapes.cache_groups)]
        # By (pool, page): its group and table, and its entry for each position.
        self._pages: dict[tuple[int, int], tuple[tuple[int, int], dict[int, int]]] = {}
        self._tiles: dict[int, tuple[bytes, int, int]] = {}
        self._last_use: dict[tuple[int, int], int] = {}
        # The part of the encoder's run that was done last.
        self._last_encode = Encode()
        # The token that the draft model has computed at each (page, offset).
        self._draft_kv: dict[tuple[int, int], int] = {}

    def run(self, step: Step, returned: int | None = None) -> StepResult:
        """`returned` is the last step that the scheduler had back when it sent this one."""
        self._apply_changes(step, step.number if returned is None else returned)
        self._encode(step)
        result = StepResult(epoch=step.epoch, number=step.number)
        if step.HasField("weights"):
            result.weights_error = self.weights_error
        batch = [*step.decode_slots, *step.chunk_slots]
        assert not (batch and self.weights_error), "tokens run on a mix of weights"
        assert len(set(batch)) == len(batch)
        draft_rows = self._decode(step, result)
        offset, images = len(step.decode_slots) + len(draft_rows), self._image_inputs(step)
        for number, length in zip(step.chunk_slots, step.chunk_lengths, strict=True):
            inputs = [images.pop(offset + index, None) for index in range(length)]
            self._run_chunk(number, inputs, step, result)
            offset += length
        for slot, position in draft_rows:
            self._sample(slot, result, position)
        assert not images, "an image span lies outside the chunks"
        self._check_shape(step, offset, len(result.tokens))
        return result

    def _decode(self, step: Step, result: StepResult) -> list[tuple[Slot, int]]:
        """Returns the slot and the position of each draft token."""
        is_told = self._pipelined or bool(step.decode_positions)
        assert len(step.decode_tokens) == len(step.decode_slots) * is_told
        drafts, draft_rows = iter(step.draft_tokens), []
        chunks = {chunk.slot: chunk for chunk in step.draft_chunks}
        assert chunks.keys() <= set(step.decode_slots)
        assert sum(len(x.tokens) for x in chunks.values()) <= self.shapes.max_num_batched_tokens
        for row, number in enumerate(step.decode_slots):
            slot = self.slots[number]
            assert slot.computed >= len(slot.tokens), "a slot decodes before its prompt has run"
            if step.decode_positions:
                self._take_back(slot, step.decode_positions[row])
            assert not slot.num_drafted, "a slot goes on from a draft that was not verified"
            token = step.decode_tokens[row] if is_told else slot.last_sample
            slot.num_drafted = step.draft_lengths[row] if step.draft_lengths else 0
            first = slot.computed
            draft = list(islice(drafts, slot.num_drafted))
            if number in chunks:
                draft = self._run_draft_model(slot, token, chunks[number])
                result.draft_tokens.extend(draft)
            assert len(draft) == slot.num_drafted
            slot.decoded += [token, *draft]
            self._feed(slot, [token, *draft], step)
            self._sample(slot, result, first)
            draft_rows += [(slot, position) for position in range(first + 1, slot.computed)]
            may_stop_from = slot.prompt_length + slot.sampling.min_tokens
            assert not first + 1 < may_stop_from <= slot.computed, "one slot needs two biases"
            assert not (slot.num_drafted and slot.sampling.grammar)
        assert next(drafts, None) is None
        return draft_rows

    def _take_back(self, slot: Slot, position: int) -> None:
        """Rejected KV stays in its page, and may be written again."""
        assert slot.computed - slot.num_drafted <= position <= slot.computed
        slot.rejected.update(range(position, slot.computed))
        slot.computed, slot.num_drafted = position, 0
        del slot.history[position:], slot.decoded[position - len(slot.tokens) :]

    def _run_draft_model(self, slot: Slot, token: int, chunk: DraftChunk) -> list[int]:
        """It needs the KV of all earlier tokens, and then mostly draws what the model will."""
        tokens, state = [*slot.tokens, *slot.decoded, token], slot.history[-1]
        end, known = chunk.position + len(chunk.tokens), len(tokens)
        assert tokens[chunk.position : end] == chunk.tokens[:]
        assert end == known or not slot.num_drafted
        for _ in range(slot.num_drafted):
            state = hash((state, tokens[-1]))
            true = _sample_token(state, slot.sampling, len(tokens) - slot.prompt_length)
            tokens.append(true + (Random(state).random() < self.draft_errors))
        for position in range(end + max(slot.num_drafted - 1, 0)):
            index, offset = divmod(position, self._page_size)
            place = slot.tables[0][index][0], offset
            if position >= chunk.position:
                self._draft_kv[place] = tokens[position]
            assert self._draft_kv[place] == tokens[position], "the draft model has the wrong KV"
        return tokens[known:]

    def _apply_changes(self, step: Step, returned: int) -> None:
        if step.reset:
            self.slots.clear()
            self.pixels.clear()
            self._last_use.clear()
            self.loras.clear()
            self._lora_slots = {0: b""}
        for number in step.released_slots:
            del self.slots[number]
        self._change_weights(step)
        granted = []
        for new in step.admissions:
            assert new.slot < self.shapes.max_num_seqs and new.slot not in self.slots
            assert new.computed < len(new.tokens) and new.computed % self._page_size == 0
            assert (
                new.computed < new.prompt_logprobs_start
                or new.prompt_logprobs_start == new.prompt_length
            )
            tables = [{} for _ in self._groups]
            tables[0] |= enumerate([page] for page in new.pages)
            granted += [(new.slot, 0, index) for index in tables[0]]
            sampling = Sampling()
            sampling.CopyFrom(new.sampling)
            if new.HasField("shared_from"):
                assert not sampling.grammar and not sampling.logit_bias
                source = self.slots[new.shared_from].sampling
                assert source.stop_tokens == sampling.stop_tokens
                sampling.MergeFrom(Sampling(grammar=source.grammar, logit_bias=source.logit_bias))
            self.slots[new.slot] = Slot(
                *(list(new.tokens), new.prompt_length, new.computed, tables),
                *(sampling, new.prompt_logprobs_start, step.number, new.computed),
                *(not sampling.grammar, new.lora_slot),
            )
        for edits in step.edits:
            width, pages = self._groups[edits.group][0].num_tables, edits.pages[:]
            assert len(pages) == width * len(edits.slots) > 0
            for row, (number, index) in enumerate(zip(edits.slots, edits.indices, strict=True)):
                self.slots[number].tables[edits.group][index] = pages[row * width :][:width]
                granted.append((number, edits.group, index))
        if granted:
            self._grant(granted, returned)

    def _change_weights(self, step: Step) -> None:
        if step.HasField("weights") and step.weights.id != self.weights:
            assert not self.slots, "weights change under a sequence"
            self.weights = step.weights.id
            self.weights_error = "they are broken" if step.weights.files in self.unreadable else ""
        for digest in step.dropped_loras:
            del self.loras[digest]
        for adapter in step.lora_loads:
            assert adapter.digest not in self.loras
            self.loras[adapter.digest] = False
        assert len(self.loras) <= self.shapes.max_cpu_loras
        for new in step.lora_activations:
            assert self.loras[new.digest], "an adapter is activated before it is read"
            assert 0 < new.lora_slot <= self.shapes.max_loras
            assert all(slot.lora_slot != new.lora_slot for slot in self.slots.values())
            self._lora_slots[new.lora_slot] = new.digest

    def _grant(self, entries: list[tuple[int, int, int]], returned: int) -> None:
        """Empties the pages of those entries, but for the ones of a cached prefix."""
        held = Counter(page for slot in self.slots.values() for page in self._needed_by(slot))
        for number, group_index, index in entries:
            slot, (group, pool) = self.slots[number], self._groups[group_index]
            assert index * group.page_size < self.shapes.max_model_len
            if (index + 1) * group.page_size <= slot.cached:
                continue
            for table, page in enumerate(slot.tables[group_index][index]):
                assert 0 < page < pool_sizes(self.shapes)[pool]
                assert held[pool, page] == 1, "a page is given to two sequences"
                assert self._last_use.get((pool, page), 0) <= returned, "a step in flight uses it"
                self._pages[pool, page] = ((group_index, table), {})

    def _needed_by(self, slot: Slot):
        """The pages that it may yet read or write. It forgets the others."""
        for (group, pool), table in zip(self._groups, slot.tables, strict=True):
            first = _first_read(group, slot.computed - slot.num_drafted) // group.page_size
            for index in [index for index in table if index < first]:
                del table[index]
            yield from ((pool, page) for pages in table.values() for page in pages)

    def _encode(self, step: Step) -> None:
        buckets = self.shapes.tile_buckets
        for encode in step.encodes:
            assert encode.tile_bucket == bucket_for(len(encode.cache_tiles), buckets)
            digest, last = self.pixels[encode.ticket], self._last_encode
            self._last_encode = encode
            if encode.sublayers_before:
                assert (last.ticket, last.cache_tiles) == (encode.ticket, encode.cache_tiles)
                assert last.sublayers_after == ENCODER_SUBLAYERS - encode.sublayers_before
            if encode.sublayers_after:
                assert encode.sublayers_before + encode.sublayers_after < ENCODER_SUBLAYERS
                continue
            for index, tile in enumerate(encode.cache_tiles, encode.first_tile):
                assert 0 < tile < self.shapes.num_cached_tiles
                self._tiles[tile] = (digest, index, self.weights)
        assert sum(encode.tile_bucket for encode in step.encodes) <= max(buckets, default=0)
        for ticket in step.dropped_tickets:
            self.pixels.pop(ticket, None)

    def _image_inputs(self, step: Step) -> dict[int, int]:
        inputs = {}
        for span in step.image_spans:
            if self.shapes.bidirectional_tiles:
                left = self.shapes.tokens_per_tile - span.cache_row % self.shapes.tokens_per_tile
                assert span.length == left, "a chunk ends inside a bidirectional tile"
            for index in range(span.length):
                tile, offset = divmod(span.cache_row + index, self.shapes.tokens_per_tile)
                digest, number, weights = self._tiles[tile]
                assert weights == self.weights, "a tile was encoded by other weights"
                inputs[span.batch_offset + index] = _embedding(digest, number, offset)
        return inputs

    def _run_chunk(self, number: int, images: list, step: Step, result: StepResult) -> None:
        slot, chunk = self.slots[number], None
        assert images
        values = [slot.tokens[i] if x is None else x for i, x in enumerate(images, slot.computed)]
        first = slot.computed + 1
        for position, state in enumerate(self._feed(slot, values, step), first):
            if slot.prompt_logprobs_start <= position < slot.prompt_length:
                chunk = chunk or result.prompt_logprobs.add(slot=number, first_position=position)
                chunk.logprobs.add(rank=_rank(state, slot.tokens[position]))
        if slot.computed == len(slot.tokens):
            self._sample(slot, result, slot.computed - 1)

    def _feed(self, slot: Slot, values: list, step: Step) -> list[int]:
        """Reads and writes each group as its layers would. Returns the new entries."""
        start, end, history = slot.computed, slot.computed + len(values), slot.history
        history += [None] * (start - len(history))
        for number, (group, _) in enumerate(self._groups):
            first = _first_read(group, start)
            for index in range(first // group.page_size, -(-start // group.page_size)):
                low, high = index * group.page_size, (index + 1) * group.page_size
                for page in self._pages_at(slot, number, index, step):
                    self._check_entries(page, history, max(first, low), min(start, high))
        first_state = _first_state(self.weights, self._lora_slots[slot.lora_slot])
        for value in values:
            history.append(hash((history[-1] if history else first_state, value)))
        for number, (group, _) in enumerate(self._groups):
            is_state = group.kind == CacheGroup.RECURRENT
            for position in range(end - 1 if is_state else start, end):
                index = position // group.page_size
                assert (index + 1) * group.page_size > slot.cached, "a shared page is written"
                for page in self._pages_at(slot, number, index, step):
                    assert position not in page or position in slot.rejected, "KV is written twice"
                    if is_state:
                        page.clear()
                    page[position] = history[position]
        slot.computed = end
        return history[start:]

    def _pages_at(self, slot: Slot, group_index: int, index: int, step: Step):
        group, pool = self._groups[group_index]
        for table, page in enumerate(slot.tables[group_index][index]):
            owner, entries = self._pages[pool, page]
            assert owner == (group_index, table), "a page is of another table"
            # Only these are freed late. A window's may be reused by the very next step.
            if group.kind == CacheGroup.FULL:
                self._last_use[pool, page] = step.number
            yield entries

    @staticmethod
    def _check_entries(page: dict[int, int], history: list, start: int, stop: int) -> None:
        """The last entry of a cached prefix decides the tokens, and so checks itself."""
        found = list(map(page.get, range(start, stop)))
        if found != history[start:stop]:
            for position, entry in enumerate(found, start):
                assert history[position] in (None, entry), "a page has another sequence's entry"
            history[start:stop] = found
        assert None not in found, "an entry is read that was never written"

    def _sample(self, slot: Slot, result: StepResult, position: int) -> None:
        assert slot.may_sample, "a slot samples before its grammar is ready"
        state, row = slot.history[position], len(result.tokens)
        slot.last_sample = _sample_token(state, slot.sampling, position + 1 - slot.prompt_length)
        result.tokens.append(slot.last_sample)
        if slot.sampling.HasField("logprobs"):
            result.logprob_rows.append(row)
            result.logprobs.append(TokenLogprobs(rank=_rank(state, slot.last_sample)))
        if slot.sampling.grammar == BROKEN_GRAMMAR:
            result.failures.add(row=row, message="the grammar is broken")

    def _check_shape(self, step: Step, tokens: int, rows: int) -> None:
        shapes = self.shapes
        assert tokens <= shapes.max_num_batched_tokens
        buckets = [*(() if step.chunk_slots else shapes.decode_buckets), *shapes.token_buckets]
        assert step.token_bucket == (tokens and bucket_for(tokens, buckets))
        assert step.row_bucket == (rows and bucket_for(rows, shapes.row_buckets))
