"""From a URL to a picture held in memory. The slow work runs off the event loop."""

import asyncio
import hashlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from threading import Lock

from . import data_urls, limits
from .budget import Budget, Claim
from .decoding import decode
from .errors import ImageError
from .fetching import Fetcher
from .pictures import Outline, Picture
from .placeholders import Source
from .tiling import Tiler

_REMEMBERED_FILES = 1024


class Loader:
    def __init__(self, tiler: Tiler, allowed_hosts: Iterable[str]) -> None:
        self._tiler = tiler
        self._fetcher = Fetcher(allowed_hosts)
        self._held = Budget(limits.HELD_BYTES)
        self._spare = Budget(limits.SPARE_TILE_BYTES)
        # Half of the cores stay free for the token streams. A worker that waits for tiles must
        # not wait behind a flood of new requests, so its orders have threads of their own.
        threads = min(max((os.cpu_count() or 1) // 2, 1), 4)
        self._for_requests = ThreadPoolExecutor(threads, "podserve-images")
        self._for_workers = ThreadPoolExecutor(threads, "podserve-tiles")
        # By the file's digest, oldest use first. A chat sends its images again with every turn.
        self._outlines: dict[bytes, Outline] = {}
        self._outlines_lock = Lock()

    def new_picture(self) -> Picture:
        return Picture(Claim(self._held), Claim(self._spare), self._retile)

    async def load(self, source: Source, picture: Picture) -> Outline:
        """Fills `picture`. The caller releases it, also when this fails."""
        run = asyncio.get_running_loop().run_in_executor
        try:
            if data_urls.is_data_url(source.url):
                data_urls.check_length(source.url)
                picture.held.resize(len(source.url))
                origin = source.url
            else:
                origin = await self._fetcher.fetch(source.url, picture.held)
            file, outline, tiles = await run(self._for_requests, self._prepare, origin)
            picture.keep(file, tiles)
        except ImageError as error:
            error.param = source.param
            raise
        return outline

    async def close(self) -> None:
        self._for_requests.shutdown(wait=False, cancel_futures=True)
        self._for_workers.shutdown(wait=False, cancel_futures=True)
        await self._fetcher.close()

    def _prepare(self, origin: str | bytes) -> tuple[bytes, Outline, bytes | None]:
        """The file, its outline, and its tiles unless the file is known and was not decoded."""
        file = data_urls.read_data_url(origin) if isinstance(origin, str) else origin
        key = hashlib.sha256(file).digest()
        outline, tiles = self._outlines.get(key), None
        if outline is None:
            tiled = self._tiler.tile(decode(file))
            outline, tiles = tiled.outline, tiled.tiles
        self._remember(key, outline)
        return file, outline, tiles

    def _remember(self, key: bytes, outline: Outline) -> None:
        with self._outlines_lock:
            self._outlines.pop(key, None)
            self._outlines[key] = outline
            if len(self._outlines) > _REMEMBERED_FILES:
                del self._outlines[next(iter(self._outlines))]

    async def _retile(self, file: bytes) -> bytes:
        run = asyncio.get_running_loop().run_in_executor
        return await run(self._for_workers, lambda: self._tiler.tile(decode(file)).tiles)
