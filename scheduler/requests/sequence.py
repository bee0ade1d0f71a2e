"""One sequence, from its submission to its end, on whichever replicas it runs."""

from array import array
from hashlib import sha256, shake_128

from ...protos.priorities import is_background
from ...protos.sampling_pb2 import Sampling
from ...protos.scheduler_pb2 import MEAN, Request
from ...protos.shapes_pb2 import Shapes
from .group import SequenceGroup
from .metrics import SequenceMetrics
from .token_log import TokenLog

TOKEN_BYTES = array("I").itemsize
# A page with a shorter key cannot hold a safe hash, so there the images go into the salt.
_SAFE_HASH_BYTES = 16

# The queue serves every urgent sequence, one that lost its replica or scheduler, before any other.
URGENT, ORDINARY = 0, 1


class Sequence:
    def __init__(
        self,
        request: Request,
        group: SequenceGroup,
        previous: "Sequence | None",
        ingress_id: int,
        shapes: Shapes,
        arrival: int,
        now: float,
    ) -> None:
        """`previous` is the group's sequence that was submitted before this one."""
        self.request = request
        self.sampling = sampling = request.sampling
        self.group = group
        self.id = request.id
        self.ingress_id = ingress_id
        self.arrival = arrival
        self.priority = group.priority
        # It is of an attached batch, and not of live traffic.
        self.is_background = is_background(group.priority)
        self.stop_tokens = frozenset(sampling.stop_tokens[:])
        # Whether it ends with an embedding or a score, and samples nothing.
        self.pools = bool(request.pooling)
        self._shapes = shapes

        # Each image's digest, and where its tiles start.
        self.images: list[tuple[bytes, list[int]]] = []
        if previous and request.repeats_prompt:
            self.prompt, self.images = previous.prompt, previous.images
            tokens = previous._tokens[: previous.prompt_length]
        else:
            self.prompt = request.prompt
            tokens = array("I")
            tokens.fromlist(self.prompt[:])
            if request.images:
                self.images = [(image.digest, image.tile_starts[:]) for image in request.images]
        self.prompt_length = len(tokens)
        self.max_length = self.prompt_length + request.max_tokens
        if output := request.output:
            tokens.fromlist(output[:])
        self._tokens: array[int] = tokens
        # While it samples: the log that holds its latest tokens, and its slot there.
        self._log: tuple[TokenLog, int] | None = None

        self.lora = request.lora if request.HasField("lora") else None
        self.salt = request.cache_salt
        if self.lora:
            self.salt += b"lora" + self.lora.digest
        if self.images and shapes.page_size * TOKEN_BYTES < _SAFE_HASH_BYTES:
            self.salt += b"".join(digest for digest, _ in self.images)
        self._key = b""
        # Of the salt, then of the key up to the end of each page so far.
        self._digests: list[bytes] = []
        # The first position that still needs a logprob, or the prompt's length if none does.
        self.prompt_logprobs_start = self.prompt_length
        if sampling.HasField("prompt_logprobs"):
            start = max(request.prompt_logprobs_start, 1)
            self.prompt_logprobs_start = min(start, self.prompt_length)

        # A request's sequences that had not begun must not all go before other requests.
        self.tier = URGENT if request.resumed and (output or not previous) else ORDINARY
        # The last replica that ran it, and its slot for as long as it runs there.
        self.replica_id: int | None = None
        self.slot: int | None = None
        self.finish_reason: int | None = None
        self.metrics = SequenceMetrics(
            request.age_seconds, self.prompt_length, bool(output), not self.is_background, now
        )

    @property
    def tokens(self) -> "array[int]":
        """The prompt, then the output so far."""
        if self._log is not None:
            log, slot = self._log
            log.flush(slot)
        return self._tokens

    def take_slot(self, replica_id: int, slot: int) -> None:
        self.replica_id, self.slot = replica_id, slot

    def start_sampling(self, log: TokenLog, slot: int) -> None:
        log.attach(slot, self._tokens)
        self._log = (log, slot)

    def leave_slot(self) -> None:
        if self._log is not None:
            log, slot = self._log
            log.detach(slot)
        self.slot = self._log = None

    def set_tier(self, tier: int) -> None:
        """Not while it is in the waiting queue, which sorts by it."""
        self.tier = tier

    def mark_prompt_logprobs_sent(self, end: int) -> None:
        self.prompt_logprobs_start = end

    def restart_prompt_logprobs(self) -> None:
        """Has them all sent again if some are missing, so that they come from the same weights."""
        if self.prompt_logprobs_start < self.prompt_length:
            self.prompt_logprobs_start = 1

    def mark_finished(self, reason: int) -> None:
        self.finish_reason = reason

    def has_output(self) -> bool:
        return len(self.tokens) > self.prompt_length

    def has_stopped(self) -> bool:
        tokens = self.tokens
        num_outputs = len(tokens) - self.prompt_length
        return tokens[-1] in self.stop_tokens and num_outputs > self.sampling.min_tokens

    def is_complete(self) -> bool:
        """Whether it was submitted with all the tokens and prompt logprobs that it asks for."""
        if self.pools:
            return False
        length = len(self._tokens)
        return length >= self.max_length and (
            self.prompt_logprobs_start == self.prompt_length or length > self.prompt_length
        )

    def prefill_length(self) -> int:
        """Of a waiting sequence. Prompt logprobs alone have no use for the last token's logits."""
        length = len(self._tokens)
        return length if length < self.max_length or self.pools else self.max_length - 1

    def reusable_tokens(self) -> int:
        """How many tokens of a waiting sequence may come from the prefix cache.

        The row before a position gives that position's logits, and so must be computed.
        """
        if self.request.pooling == MEAN:
            return 0
        if self.prompt_logprobs_start < self.prompt_length:
            return self.prompt_logprobs_start - 1
        return len(self._tokens) - 1

    def tile_around(self, position: int) -> range:
        """The bidirectional tile that a chunk would cut by ending at `position`.

        If there is none, it is the empty range at `position`.
        """
        if self._shapes.bidirectional_tiles:
            size = self._shapes.tokens_per_tile
            for _, starts in self.images:
                for start in starts:
                    if start < position < start + size:
                        return range(start, start + size)
        return range(position, position)

    def chunk_length(self, start: int, end: int) -> int:
        """Of the longest chunk from `start` that neither passes `end` nor cuts a tile."""
        return max(self.tile_around(end).start - start, 0)

    def cache_key(self) -> bytes:
        """Bytes that decide the KV of its tokens, TOKEN_BYTES for each.

        Text is its own key, so it cannot collide. All images have the same tokens, so the key of a
        full page that holds some is a hash of the page and of the images' digests.
        """
        tokens = self._tokens if self._log is None else self.tokens
        if len(self._key) != len(tokens) * TOKEN_BYTES:
            self._key = tokens.tobytes()
            if self.images:
                self._key = self._mark_images(self._key)
        return self._key

    def prefix_digest(self, length: int) -> bytes:
        """A hash of the salt and of the key of the first `length` tokens, which are whole pages."""
        digests, size = self._digests, self._shapes.page_size
        if len(digests) <= length // size:
            key, width = self.cache_key(), size * TOKEN_BYTES
            if not digests:
                digests.append(sha256(b"salt" + self.salt).digest())
            for start in range((len(digests) - 1) * width, length * TOKEN_BYTES, width):
                digests.append(sha256(b"page" + digests[-1] + key[start : start + width]).digest())
        return digests[length // size]

    def fingerprint(self) -> bytes:
        """The same when a client sends the request again, though the ingress draws a new seed."""
        sampling = Sampling()
        sampling.CopyFrom(self.sampling)
        sampling.seed = sampling.choice = 0
        lora = self.lora and self.lora.digest
        settings = (self.group.digest, sampling.SerializeToString(), self.images, lora)
        digest = sha256(repr(settings).encode())
        digest.update(self._tokens[: self.prompt_length])
        return digest.digest()

    def _mark_images(self, text: bytes) -> bytes:
        page_size, tokens_per_tile = self._shapes.page_size, self._shapes.tokens_per_tile
        key = bytearray(text)
        width = page_size * TOKEN_BYTES
        full_pages = len(key) // width
        for digest, starts in self.images:
            for tile, start in enumerate(starts):
                mark = b"%d,%d,%b" % (tile, start, digest)
                end = (start + tokens_per_tile - 1) // page_size + 1
                for page in range(start // page_size, min(end, full_pages)):
                    span = slice(page * width, (page + 1) * width)
                    key[span] = shake_128(key[span] + mark).digest(width)
        return bytes(key)
