"""One replica's cache of image embeddings: requesting pixels, encoding tiles, placing spans.

Tiles are assigned strictly first come, first served, and a sequence's images come in the order of
its prompt. So whoever holds tiles has all that it needs to use them up, and nothing deadlocks.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...protos.buckets import bucket_for
from ...protos.worker_pb2 import Encode, Step
from ..config import SchedulerConfig
from ..requests.ingresses import IngressRegistry
from ..requests.sequence import Sequence
from ..stats import SchedulerStats

# An ingress retries a delivery by itself, so more attempts than this would not help.
_MAX_ATTEMPTS = 3
# Enough queued work for the encoder that pixels travel while it runs, in steps.
_STEPS_AHEAD = 4
# While sequences decode, the encoder may take so many times what their step would cost alone.
_ENCODER_SHARE = 4


@dataclass(eq=False)
class CachedImage:
    digest: bytes
    tiles: list[int]
    # How many of its tiles have their encoding scheduled.
    encoded: int = 0
    uses: list["ImageUse"] = field(default_factory=list)

    # Of the transfer of its pixels from an ingress, or 0 if there is none.
    ticket: int = 0
    source: "ImageUse | None" = None
    awaited_ranks: set[int] = field(default_factory=set)
    attempts: int = 0
    waited: float = 0.0


@dataclass(eq=False)
class ImageUse:
    """One image in one prompt."""

    sequence: Sequence
    digest: bytes
    starts: list[int]
    image: CachedImage | None = None

    def first_missing(self) -> int | None:
        """The position of its first token that has no embedding yet, if there is one."""
        encoded = self.image.encoded if self.image else 0
        return self.starts[encoded] if encoded < len(self.starts) else None


class EncoderCache:
    def __init__(
        self,
        config: SchedulerConfig,
        addresses: list[str],
        tickets: Iterator[int],
        ingresses: IngressRegistry,
        stats: SchedulerStats,
    ) -> None:
        """`addresses` are those of the workers that run the encoder."""
        self._config = config
        self._addresses = addresses
        self._tickets = tickets
        self._ingresses = ingresses
        self._stats = stats
        self._buckets = config.shapes.tile_buckets[:]
        self._tile_tokens = config.shapes.tokens_per_tile
        self._free = list(range(config.shapes.num_cached_tiles - 1, 0, -1))
        self._images: dict[tuple[bytes, int], CachedImage] = {}
        # Encoded images that nobody uses, oldest first.
        self._evictable: OrderedDict[CachedImage, None] = OrderedDict()
        # Uses that have no tiles yet.
        self._waiting: deque[ImageUse] = deque()
        self._unencoded: list[CachedImage] = []
        # Tiles whose pixels the workers hold or await.
        self._pixel_tiles = 0
        self._dropped_tickets: list[int] = []
        # The run of the encoder that a step has left unfinished, and what it does next.
        self._unfinished: tuple[CachedImage, Encode] | None = None

    def has_work(self) -> bool:
        return bool(self._waiting or self._unencoded or self._dropped_tickets)

    def is_backlogged(self) -> bool:
        tiles = sum(len(use.starts) for use in self._waiting)
        tiles += sum(len(image.tiles) - image.encoded for image in self._unencoded)
        return tiles >= _STEPS_AHEAD * self._buckets[-1]

    def add(self, sequence: Sequence, num_cached: int) -> list[ImageUse]:
        """Queues the images that the sequence's cached tokens do not cover.

        The cache takes each off the returned list when the sequence no longer needs it.
        """
        uses = [
            ImageUse(sequence, digest, starts)
            for digest, starts in sequence.images
            if starts[-1] + self._tile_tokens > num_cached
        ]
        self._waiting += uses
        return uses

    def free(self, uses: list[ImageUse]) -> None:
        while uses:
            self._release(uses.pop())

    def clear(self) -> None:
        """Forgets the images that no sequence uses."""
        while self._evictable:
            self._evict(self._evictable.popitem()[0])

    def schedule(self, step: Step, num_decodes: int) -> int:
        """Adds the encoder's work to a step. Returns how many tiles of pixels that frees."""
        self._assign_tiles()
        self._fetch_pixels()
        freed = self._encode(step, num_decodes)
        if self._dropped_tickets:
            step.dropped_tickets.extend(self._dropped_tickets)
            self._dropped_tickets.clear()
        return freed

    def add_spans(
        self, step: Step, uses: list[ImageUse], first: int, end: int, batch_offset: int
    ) -> None:
        """Says where embeddings go in the chunk from `first` up to `end`. Frees images used up."""
        for use in uses:
            if use.image is None or use.starts[0] >= end:
                break
            for start, tile in zip(use.starts, use.image.tiles, strict=True):
                low, high = max(start, first), min(start + self._tile_tokens, end)
                if low < high:
                    step.image_spans.add(
                        batch_offset=batch_offset + low - first,
                        length=high - low,
                        cache_row=tile * self._tile_tokens + low - start,
                    )
        # Steps run in order, and only a later one can be given these tiles.
        while uses and uses[0].starts[-1] + self._tile_tokens <= end:
            self._release(uses.pop(0))

    def on_pixels_ready(self, ticket: int, rank: int) -> None:
        for image in self._unencoded:
            if image.ticket == ticket:
                image.awaited_ranks.discard(rank)
                return
        self._dropped_tickets.append(ticket)

    def on_pixels_freed(self, tiles: int) -> None:
        self._pixel_tiles -= tiles

    def check_deadlines(self, elapsed: float) -> list[Sequence]:
        """Restarts overdue transfers. Returns the sequences whose pixels keep failing to come."""
        undelivered = []
        for image in self._unencoded:
            if image.source is None or not image.awaited_ranks:
                continue
            image.waited += elapsed
            if image.waited > self._config.step_timeout:
                if image.attempts >= _MAX_ATTEMPTS:
                    undelivered.append(image.source.sequence)
                self._cancel_fetch(image)
        return undelivered

    def check_invariants(self, uses: list[ImageUse], freed_in_flight: int) -> None:
        """Takes the uses of all running sequences, and the pixel tiles that steps will free."""
        images = list(self._images.values())
        tiles = self._free + [tile for image in images for tile in image.tiles]
        all_tiles = list(range(1, self._config.shapes.num_cached_tiles))
        assert sorted(tiles) == all_tiles, "a tile is lost or held twice"
        known = Counter([*self._waiting, *(use for image in images for use in image.uses)])
        assert known == Counter(uses), "the encoder cache has the wrong uses"
        unused = {image for image in images if not image.uses}
        assert self._evictable.keys() == unused, "the wrong images are evictable"
        unencoded = {image for image in images if image.encoded < len(image.tiles)}
        assert set(self._unencoded) == unencoded, "the wrong images await the encoder"
        assert unencoded.isdisjoint(unused), "an image that nobody uses is not encoded"
        assert not self._unfinished or self._unfinished[0] in unencoded, "a run has no image"
        requested = sum(len(image.tiles) for image in images if image.ticket)
        assert self._pixel_tiles == requested + freed_in_flight, "the count of pixels is wrong"

    def _assign_tiles(self) -> None:
        while self._waiting:
            use = self._waiting[0]
            image = self._images.get((use.digest, len(use.starts)))
            if image is None:
                image = self._allocate(use.digest, len(use.starts))
                if image is None:
                    return
            else:
                self._evictable.pop(image, None)
                self._stats.reused_images += 1
            image.uses.append(use)
            use.image = image
            self._waiting.popleft()

    def _allocate(self, digest: bytes, count: int) -> CachedImage | None:
        free = self._free
        if len(free) + sum(len(image.tiles) for image in self._evictable) < count:
            return None
        while len(free) < count:
            self._evict(self._evictable.popitem(last=False)[0])
        image = self._images[digest, count] = CachedImage(digest, free[-count:])
        del free[-count:]
        self._unencoded.append(image)
        return image

    def _fetch_pixels(self) -> None:
        for image in self._unencoded:
            if image.ticket:
                continue
            held = self._pixel_tiles + len(image.tiles)
            if self._pixel_tiles and held > self._config.pixel_budget_tiles:
                return
            self._pixel_tiles = held
            image.ticket, image.source = next(self._tickets), image.uses[0]
            image.awaited_ranks = set(range(len(self._addresses)))
            image.attempts += 1
            image.waited = 0.0
            sequence = image.source.sequence
            self._ingresses.outbox[sequence.ingress_id].pixel_transfers.add(
                id=sequence.id, digest=image.digest, ticket=image.ticket, addresses=self._addresses
            )

    def _encode(self, step: Step, num_decodes: int) -> int:
        """A step takes one largest bucket of tiles. Beside decodes it may take only a part of a
        run, but always one sublayer."""
        encoder, room, freed = self._config.encoder, self._buckets[-1], 0
        budget = _ENCODER_SHARE * (self._config.step_overhead + num_decodes)
        while run := self._unfinished or self._next_run(room):
            image, encode = run
            count = left = encoder.num_sublayers - encode.sublayers_before
            if num_decodes:
                cost = encoder.sublayer_cost * encode.tile_bucket
                count = min(left, max(int(budget // cost), 0 if step.encodes else 1))
                budget -= count * cost
            if not count:
                break
            step.encodes.append(encode)
            if count < left:
                step.encodes[-1].sublayers_after = left - count
                encode.sublayers_before += count
                self._unfinished = run
                break
            self._unfinished = None
            room -= encode.tile_bucket
            freed += self._on_encoded(image, len(encode.cache_tiles))
        return freed

    def _next_run(self, room: int) -> tuple[CachedImage, Encode] | None:
        ready = (each for each in self._unencoded if each.ticket and not each.awaited_ranks)
        if not room or (image := next(ready, None)) is None:
            return None
        tiles = image.tiles[image.encoded : image.encoded + room]
        if (bucket := bucket_for(len(tiles), self._buckets)) > room:
            return None
        return image, Encode(
            ticket=image.ticket, first_tile=image.encoded, cache_tiles=tiles, tile_bucket=bucket
        )

    def _on_encoded(self, image: CachedImage, count: int) -> int:
        """Returns how many tiles of pixels that frees."""
        image.encoded += count
        self._stats.encoded_tiles += count
        if image.encoded < len(image.tiles):
            return 0
        self._unencoded.remove(image)
        self._dropped_tickets.append(image.ticket)
        image.ticket, image.source = 0, None
        return len(image.tiles)

    def _release(self, use: ImageUse) -> None:
        image = use.image
        if image is None:
            self._waiting.remove(use)
            return
        image.uses.remove(use)
        if image.source is use:
            # An ingress forgets the pixels with the sequence, so another user must send them.
            if image.awaited_ranks:
                self._cancel_fetch(image)
            image.source, image.attempts = None, 0
        if image.uses:
            return
        if image.encoded == len(image.tiles):
            self._evictable[image] = None
        else:
            self._cancel_fetch(image)
            self._unencoded.remove(image)
            self._evict(image)

    def _cancel_fetch(self, image: CachedImage) -> None:
        if image.ticket:
            self._dropped_tickets.append(image.ticket)
            self._pixel_tiles -= len(image.tiles)
            image.ticket, image.source = 0, None

    def _evict(self, image: CachedImage) -> None:
        if self._unfinished and self._unfinished[0] is image:
            self._unfinished = None
        del self._images[image.digest, len(image.tiles)]
        self._free += image.tiles
