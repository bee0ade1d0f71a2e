"""The least that anything in the scheduler's place must do: parse messages and build others.

It is written for speed, so as not to flatter the scheduler. It reads only the fields that a
decision needs, passes sampling settings on unread, and sets no field that is empty.
"""

from podserve.protos.scheduler_pb2 import FromIngress, ToIngress
from podserve.protos.worker_pb2 import FromWorker, Step, ToWorker


def parse_request(data: bytes) -> tuple:
    request = FromIngress.FromString(data).submissions[0].requests[0]
    stops = request.sampling.stop_tokens[:]
    return request.id, request.prompt[:], request.max_tokens, request.priority, stops


def parse_result(data: bytes) -> tuple:
    result = FromWorker.FromString(data).result
    return result.epoch, result.number, result.tokens[:]


def step_values(step: Step) -> tuple:
    admissions = [
        (
            a.slot,
            a.tokens[:],
            a.prompt_length,
            a.computed,
            a.pages[:],
            a.sampling,
            a.prompt_logprobs_start,
        )
        for a in step.admissions
    ]
    return (
        (step.epoch, step.number, step.token_bucket, step.row_bucket),
        step.released_slots[:],
        admissions,
        [(edits.slots[:], edits.indices[:], edits.pages[:]) for edits in step.edits],
        step.decode_slots[:],
        (step.chunk_slots[:], step.chunk_lengths[:]),
    )


def build_step(
    numbers: tuple, released: list, admissions: list, growth: list, decoding: list, chunks: tuple
) -> bytes:
    message = ToWorker()
    step = message.step
    step.epoch, step.number, step.token_bucket, step.row_bucket = numbers
    if released:
        step.released_slots.extend(released)
    for slot, tokens, prompt_length, computed, pages, sampling, prompt_logprobs_start in admissions:
        step.admissions.add(
            slot=slot,
            tokens=tokens,
            prompt_length=prompt_length,
            computed=computed,
            pages=pages,
            sampling=sampling,
            prompt_logprobs_start=prompt_logprobs_start,
        )
    for slots, indices, pages in growth:
        step.edits.add(slots=slots, indices=indices, pages=pages)
    step.decode_slots.extend(decoding)
    if chunks[0]:
        step.chunk_slots.extend(chunks[0])
        step.chunk_lengths.extend(chunks[1])
    return message.SerializeToString()


def reply_values(reply: ToIngress) -> tuple:
    finishes = [{f.name: value for f, value in finish.ListFields()} for finish in reply.finishes]
    return reply.accepted[:], reply.ids[:], reply.tokens[:], finishes


def build_reply(accepted: list, ids: list, tokens: list, finishes: list) -> bytes:
    message = ToIngress()
    if accepted:
        message.accepted.extend(accepted)
    if ids:
        message.ids.extend(ids)
        message.tokens.extend(tokens)
    for finish in finishes:
        message.finishes.add(**finish)
    return message.SerializeToString()
