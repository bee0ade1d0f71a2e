"""Applying a step's result: its outputs go to their ingresses, and sequences finish."""

from collections.abc import Iterable
from itertools import islice, pairwise

from ...protos.sampling_pb2 import TokenLogprobs
from ...protos.scheduler_pb2 import Finish, ToIngress
from ...protos.worker_pb2 import StepResult
from ..replica.inflight import InflightStep
from ..replica.running import RunningSequence
from ..replica.state import ReplicaState
from ..requests.ingresses import IngressRegistry
from ..speculation.proposer import Proposer
from ..stats import SchedulerStats


class ResultProcessor:
    def __init__(
        self, ingresses: IngressRegistry, proposer: Proposer | None, stats: SchedulerStats
    ) -> None:
        self._proposer = proposer
        self._ingresses = ingresses
        self._stats = stats

    def apply(self, replica: ReplicaState, step: InflightStep, now: float) -> None:
        """Takes a step that every worker of the replica has answered."""
        result = step.result
        assert result is not None
        tokens = result.tokens[: len(step.slots)]
        if step.chunks and result.prompt_logprobs:
            self._send_prompt_logprobs(step, result)
        if result.failures:
            self._reject_failed_rows(replica, step, result, now)
        if tokens:
            replica.token_log.append(step.slots, tokens, step.discarded_rows)
            self._send_tokens(step, result, tokens)
        self._send_cached_tokens(step)
        self._record_metrics(step, now)

        if not replica.slots.stop_tokens.isdisjoint(tokens):
            for running in _find_stopped(replica, step, tokens):
                self._finish(replica, running, Finish.STOP, now)
        if step.drafts:
            self._verify_drafts(replica, step, result, now)
        for running in step.finishing:
            if not running.removed:
                self._finish(replica, running, Finish.LENGTH, now)
        if step.pooled:
            self._send_pooled(replica, step, result, now)

        for free in step.deferred_frees:
            replica.kv_cache.free(*free)
        if step.freed_pixel_tiles:
            replica.encoder_cache.on_pixels_freed(step.freed_pixel_tiles)
        if replica.micro_batches.is_pipelined:
            replica.micro_batches.on_pipeline_output(step, tokens, now)

    def _send_prompt_logprobs(self, step: InflightStep, result: StepResult) -> None:
        sequences = {each.slot: each.sequence for each in step.chunks if not each.removed}
        for chunk in result.prompt_logprobs:
            if sequence := sequences.get(chunk.slot):
                self._ingresses.outbox[sequence.ingress_id].prompt_logprobs.add(
                    id=sequence.id, first_position=chunk.first_position, logprobs=chunk.logprobs
                )
                sequence.mark_prompt_logprobs_sent(chunk.first_position + len(chunk.logprobs))

    def _reject_failed_rows(
        self, replica: ReplicaState, step: InflightStep, result: StepResult, now: float
    ) -> None:
        for failure in result.failures:
            if failure.row < len(step.slots) and failure.row not in step.discarded_rows:
                running = replica.slots.running[step.slots[failure.row]]
                step.discard(running.slot)
                self._finish(replica, running, Finish.REJECTED, now, failure.message)

    def _send_tokens(self, step: InflightStep, result: StepResult, tokens: list[int]) -> None:
        outbox, discarded = self._ingresses.outbox, step.discarded_rows
        logprobs = None
        if result.logprobs:
            logprobs = dict(zip(result.logprob_rows, result.logprobs, strict=True))
        end = 0
        for ingress_id, count, ids in step.spans:
            start, end = end, end + count
            # The ingress may have disconnected, and must then get no message.
            if discarded and all(map(discarded.__contains__, range(start, end))):
                continue
            message, own = outbox[ingress_id], tokens[start:end]
            message.MergeFromString(ids)
            for row in discarded:
                if start <= row < end:
                    # From the end, since the message may hold ids of earlier spans.
                    index = row - start - len(own)
                    del own[index], message.ids[index]
            if logprobs:
                _add_logprobs(message, logprobs, range(start, end), discarded)
            message.tokens.extend(own)

    def _verify_drafts(
        self, replica: ReplicaState, step: InflightStep, result: StepResult, now: float
    ) -> None:
        """The row of an accepted draft token gives the token after it."""
        failed, end = {failure.row for failure in result.failures}, len(step.slots)
        logprobs = dict(zip(result.logprob_rows, result.logprobs, strict=True))
        draft_tokens = iter(step.draft_tokens or result.draft_tokens)
        for own_row, length in step.drafts.items():
            rows, end = [own_row, *range(end, end + length)], end + length
            draft = list(islice(draft_tokens, length))
            running = replica.slots.running.get(step.slots[own_row])
            if running is None or own_row in step.discarded_rows:
                continue
            accepted, stops = [], running.sequence.stop_tokens
            for token, (row, next_row) in zip(draft, pairwise(rows), strict=True):
                # The next step meets a failure again, in the sequence's own row.
                if result.tokens[row] != token or token in stops or next_row in failed:
                    break
                accepted.append((result.tokens[next_row], logprobs.get(next_row)))
            self._stats.record_draft(length, len(accepted))
            if self._proposer and running.draft_state:
                self._proposer.on_verified(running.draft_state, length, len(accepted))
            if accepted:
                self._append_accepted(replica, running, accepted, now)

    def _append_accepted(
        self,
        replica: ReplicaState,
        running: RunningSequence,
        accepted: list[tuple[int, TokenLogprobs | None]],
        now: float,
    ) -> None:
        sequence = running.sequence
        message = self._ingresses.outbox[sequence.ingress_id]
        for token, logprobs in accepted:
            if logprobs is not None:
                message.logprob_rows.append(len(message.tokens))
                message.logprobs.append(logprobs)
            message.ids.append(sequence.id)
            message.tokens.append(token)
            sequence.tokens.append(token)
        running.accept_drafts(len(accepted))
        if sequence.has_stopped():
            self._finish(replica, running, Finish.STOP, now)
        elif running.batch is None:
            self._finish(replica, running, Finish.LENGTH, now)

    def _send_cached_tokens(self, step: InflightStep) -> None:
        for running in step.prefilled:
            sequence = running.sequence
            if not running.removed and (count := sequence.metrics.cached_tokens):
                self._ingresses.outbox[sequence.ingress_id].cached_tokens[sequence.id] = count

    def _send_pooled(
        self, replica: ReplicaState, step: InflightStep, result: StepResult, now: float
    ) -> None:
        """The output is a part of the Finish, so a sequence that lacks it is simply run again."""
        for running, output in zip(step.pooled, result.pooled, strict=True):
            if not running.removed:
                self._finish(replica, running, Finish.STOP, now)
                self._ingresses.outbox[running.sequence.ingress_id].finishes[-1].pooled = output

    def _record_metrics(self, step: InflightStep, now: float) -> None:
        stats = self._stats
        num_tokens = len(step.slots) - len(step.discarded_rows)
        stats.generation_tokens += num_tokens
        if step.batch is not None:
            for running in step.prefilled:
                num_tokens -= running.samples and not running.removed
            stats.inter_token.observe(now - step.batch.last_output_at, num_tokens)
            step.batch.record_output(now)
        for running in step.prefilled:
            if not running.removed:
                running.sequence.metrics.record_prefill(stats, now)
                if running.batch is not None:
                    running.batch.record_output(now)

    def _finish(
        self,
        replica: ReplicaState,
        running: RunningSequence,
        reason: Finish.Reason,
        now: float,
        why: str = "",
    ) -> None:
        replica.remove(running)
        self._ingresses.finish(running.sequence, reason, now, why)


def _add_logprobs(
    message: ToIngress, by_row: dict[int, TokenLogprobs], rows: Iterable[int], discarded: list[int]
) -> None:
    """Call it before the rows' tokens are added."""
    kept = enumerate((row for row in rows if row not in discarded), len(message.tokens))
    by_index = {index: by_row[row] for index, row in kept if row in by_row}
    message.logprob_rows.extend(by_index)
    message.logprobs.extend(by_index.values())


def _find_stopped(
    replica: ReplicaState, step: InflightStep, tokens: list[int]
) -> list[RunningSequence]:
    """Looks only at the rows whose token is a stop token of some sequence."""
    stopped = []
    for token in replica.slots.stop_tokens.intersection(tokens):
        row = -1
        for _ in range(tokens.count(token)):
            row = tokens.index(token, row + 1)
            if row not in step.discarded_rows:
                running = replica.slots.running[step.slots[row]]
                if running.sequence.has_stopped():
                    stopped.append(running)
    return stopped
