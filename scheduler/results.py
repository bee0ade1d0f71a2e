"""Taking a step's result: tokens and scores go to their ingresses, and sequences end."""

from array import array
from collections.abc import Iterable

from ..protos.sampling_pb2 import Score
from ..protos.scheduler_pb2 import Finish, ToIngress
from ..protos.worker_pb2 import StepResult
from .crew import ReplicaFault
from .flight import Flight
from .ingress import Reason
from .lanes import Rows
from .replica import Replica
from .seat import Seat


def take_result(replica: Replica, rank: int, result: StepResult, now: float) -> None:
    """Notes one worker's answer. A step counts once every worker of the replica has run it."""
    number = result.number
    if result.epoch != replica.epoch or not replica.crew.answer(rank, number, replica.last_step):
        return
    config, flights = replica.config, replica.flights
    flight = flights[number - flights[0].number]
    flight.answers += 1
    if rank == config.num_workers - config.hosts_per_stage:
        if len(result.tokens) != flight.num_rows:
            count = len(result.tokens)
            raise ReplicaFault(f"step {number} gave {count} tokens for {flight.num_rows} rows")
        flight.result = result
    # Each worker answers in order, so only the oldest step can be complete.
    if flight.answers == config.num_workers and flight.result is not None:
        _land(replica, flights.popleft(), flight.result, now)


def _land(replica: Replica, flight: Flight, result: StepResult, now: float) -> None:
    if replica.ready_at is None:
        replica.ready_at = now
    if flight.chunks and result.prompt_scores:
        _pass_prompt_scores(flight, result)
    if result.failures:
        _reject_failed_rows(replica, flight, result, now)
    delivered, stopped = _pass_tokens(replica, flight, result)
    replica.stats.generation_tokens += delivered
    if flight.lane is not None:
        for seat in flight.prefilled:
            delivered -= seat.samples and not seat.gone
        replica.stats.inter_token.observe(now - flight.lane.returned_at, delivered)
        flight.lane.returned_at = now
    for seat in flight.prefilled:
        if not seat.gone:
            _note_prefilled(replica, seat, now)
    for seat in stopped:
        _finish(replica, seat, Finish.STOP, now)
    for seat in flight.ending:
        if not seat.gone:
            _finish(replica, seat, Finish.LENGTH, now)
    for seat in flight.releases:
        replica.release_pages(seat)
    if flight.freed_pixel_tiles:
        replica.tiles.pixels_freed(flight.freed_pixel_tiles)
    if len(replica.lanes) > 1:
        _fill_lanes(replica, flight, now)


def _pass_prompt_scores(flight: Flight, result: StepResult) -> None:
    seats = {seat.slot: seat for seat in flight.chunks if not seat.gone}
    for chunk in result.prompt_scores:
        if seat := seats.get(chunk.slot):
            sequence = seat.sequence
            sequence.ingress.message().prompt_scores.add(
                id=sequence.id, first_position=chunk.first_position, scores=chunk.scores
            )
            sequence.score_from = chunk.first_position + len(chunk.scores)


def _reject_failed_rows(replica: Replica, flight: Flight, result: StepResult, now: float) -> None:
    owners = [(rows.ingress, id) for rows in flight.rows for id in rows.ids]
    void = _void_rows(flight)
    for failure in result.failures:
        ingress, id = owners[failure.row]
        sequence = ingress.sequences.get(id)
        if failure.row not in void and sequence is not None and sequence.seat is not None:
            flight.gone.append(sequence.seat)
            _finish(replica, sequence.seat, Finish.REJECTED, now, failure.message)


def _void_rows(flight: Flight) -> set[int]:
    """The rows of sequences that have left since the step was sent."""
    void = set()
    for seat in flight.gone:
        sequence, start = seat.sequence, 0
        for ingress, ids, _ in flight.rows:
            if ingress is sequence.ingress and sequence.id in ids:
                void.add(start + ids.index(sequence.id))
                break
            start += len(ids)
    return void


def _pass_tokens(replica: Replica, flight: Flight, result: StepResult) -> tuple[int, list[Seat]]:
    """Returns how many tokens were delivered, and the seats that got a stop token."""
    sampled = result.tokens[:]
    void = sorted(_void_rows(flight), reverse=True) if flight.gone else ()
    scores = dict(zip(result.scored_rows, result.scores, strict=True)) if result.scores else None
    stopped: list[Seat] = []
    end = 0
    for rows in flight.rows:
        start, end = end, end + len(rows.ids)
        tokens = sampled[start:end]
        for row in void:
            if start <= row < end:
                del tokens[row - start], rows.ids[row - start], rows.histories[row - start]
        if not tokens:
            continue
        message = rows.ingress.message()
        if scores:
            _add_scores(message, scores, (row for row in range(start, end) if row not in void))
        message.ids.extend(rows.ids)
        message.tokens.extend(tokens)
        any(map(array.append, rows.histories, tokens))
        if not replica.stop_tokens.isdisjoint(tokens):
            stopped += _stopped_seats(replica, rows, tokens)
    return len(sampled) - len(void), stopped


def _add_scores(message: ToIngress, scores: dict[int, Score], rows: Iterable[int]) -> None:
    for index, row in enumerate(rows, len(message.tokens)):
        if row in scores:
            message.scored_rows.append(index)
            message.scores.append(scores[row])


def _stopped_seats(replica: Replica, rows: Rows, tokens: list[int]) -> list[Seat]:
    seats = []
    for token in replica.stop_tokens.intersection(tokens):
        row = -1
        for _ in range(tokens.count(token)):
            row = tokens.index(token, row + 1)
            sequence = rows.ingress.sequences[rows.ids[row]]
            if sequence.seat is not None and sequence.has_stopped():
                seats.append(sequence.seat)
    return seats


def _note_prefilled(replica: Replica, seat: Seat, now: float) -> None:
    sequence, stats = seat.sequence, replica.stats
    if sequence.first_token_at is None:
        sequence.first_token_at = now
        # With output from an earlier scheduler, the client had its first token long ago.
        if len(sequence.tokens) <= sequence.prompt_length + 1:
            stats.prompt_tokens += sequence.prompt_length
            stats.first_token.observe(sequence.request.age_seconds + now - sequence.arrived_at)
    if sequence.last_token_at is not None:
        stats.inter_token.observe(now - sequence.last_token_at)
    sequence.last_token_at = now
    if seat.lane is not None:
        seat.lane.returned_at = now


def _fill_lanes(replica: Replica, flight: Flight, now: float) -> None:
    """In a pipeline a sequence can decode only once the scheduler knows its last token."""
    if flight.lane is not None:
        replica.ready_lanes.append(flight.lane)
    for seat in flight.prefilled:
        if not seat.gone:
            lane = min(replica.lanes, key=lambda lane: lane.size)
            if not lane.size:
                lane.returned_at = now
            lane.add(seat)


def _finish(replica: Replica, seat: Seat, reason: Reason, now: float, why: str = "") -> None:
    replica.unseat(seat)
    seat.sequence.ingress.finish(seat.sequence, reason, now, why)
