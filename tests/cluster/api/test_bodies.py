"""The budget of bytes that uploads share."""

import asyncio

from starlette.requests import Request

from podserve.cluster.api import bodies
from podserve.cluster.frontend.errors import ApiError

LIMIT = 1 << 20


async def upload(reader, size, *, stalls=False, parts=1):
    """The status that a body sent in `parts` of `size` bytes gets, with no content-length."""
    left = [b"{}".ljust(size)] * parts

    async def receive():
        if not left:
            await asyncio.Event().wait()
        return {"type": "http.request", "body": left.pop(), "more_body": stalls or bool(left)}

    try:
        async with reader.read(Request({"type": "http", "headers": []}, receive)):
            return 200
    except ApiError as error:
        return error.status


async def test_a_body_of_unstated_length_is_cut_off_at_the_limit():
    reader = bodies.BodyReader(LIMIT)
    assert await upload(reader, LIMIT) == 200
    assert await upload(reader, LIMIT // 2, parts=3, stalls=True) == 413


async def test_stalled_uploads_hold_back_only_large_bodies_and_only_for_a_time(monkeypatch):
    monkeypatch.setattr(bodies, "UPLOAD_SECONDS", 0.05)
    reader = bodies.BodyReader(LIMIT)
    stalled = [upload(reader, LIMIT, stalls=True) for _ in range(8)]
    statuses = await asyncio.gather(*stalled, upload(reader, LIMIT), upload(reader, 1000))
    assert statuses == [408] * 8 + [429, 200]
    assert [await upload(reader, LIMIT) for _ in range(20)] == [200] * 20
