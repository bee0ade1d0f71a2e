"""What is written to an ingress that reads more slowly than the scheduler writes."""

import asyncio

from podserve.cluster.scheduler_service.ingress_stream import IngressStream
from podserve.protos.flow_control import ACKNOWLEDGE_EVERY, MAX_UNREAD_MESSAGES
from podserve.protos.scheduler_pb2 import ToIngress


async def test_a_slow_ingress_gets_every_step_in_order_and_is_never_many_messages_behind():
    stream, unread, tokens = IngressStream(), [], []

    async def write():
        while True:
            unread.append(ToIngress.FromString(await stream.get()))

    async def step(token):
        stream.put(ToIngress(tokens=[token]))
        await asyncio.sleep(0)
        await asyncio.sleep(0)

    writer, sent = asyncio.create_task(write()), 0
    for num_read in range(1, 101):
        # It keeps up at first, and then reads one message while ten steps run.
        for _ in range(1 if num_read <= ACKNOWLEDGE_EVERY else 10):
            await step(sent := sent + 1)
        assert len(unread) <= MAX_UNREAD_MESSAGES
        message = unread.pop(0)
        for each in map(ToIngress.FromString, message.batch) if message.batch else [message]:
            tokens += each.tokens
        if num_read % ACKNOWLEDGE_EVERY == 0:
            stream.on_read(num_read)
    writer.cancel()
    assert tokens == list(range(1, len(tokens) + 1))
    assert sent - len(tokens) <= 10 * (MAX_UNREAD_MESSAGES + ACKNOWLEDGE_EVERY)
