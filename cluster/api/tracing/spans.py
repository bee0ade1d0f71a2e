"""One span for each request that runs the model, with vLLM's names and the request log's facts."""

import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from opentelemetry.context import Context
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ...frontend.client.request_state import RequestState
from ...frontend.outputs.stream import OpenRequest
from ...frontend.request_log import RequestRecord
from .export import TraceExport

# The fields of the request log that a span holds. Those that quote a body's keys are left out.
_ATTRIBUTES = {
    "prompt_tokens": "gen_ai.usage.prompt_tokens",
    "completion_tokens": "gen_ai.usage.completion_tokens",
    "sequences": "gen_ai.usage.num_sequences",
    "finish_reasons": "gen_ai.response.finish_reasons",
    "queued_seconds": "gen_ai.latency.time_in_queue",
    "prefill_seconds": "gen_ai.latency.time_in_model_prefill",
    "decode_seconds": "gen_ai.latency.time_in_model_decode",
    "error_code": "error.type",
    **{
        field: f"podserve.{field}"
        for field in ("status", "stream", "replica", "cached_tokens", "preemptions", "failovers")
    },
}
# Sampling parameters travel as float32, in which 0.7 is 0.699999988.
_FLOAT32_DIGITS = 6


class RequestTracer:
    def __init__(self, endpoint: str, model: str) -> None:
        """Raises StartError."""
        self._export = TraceExport(endpoint)
        self._model = model
        self._propagator = TraceContextTextMapPropagator()

    def trace(self, record: RequestRecord, headers: Mapping[str, str]) -> None:
        """The span is made when the request ends, so nothing is done for each token."""
        parent = self._propagator.extract(headers, Context())
        record.on_end = partial(self._add_span, parent)

    async def close(self) -> None:
        await self._export.close()

    def _add_span(
        self,
        parent: Context,
        record: RequestRecord,
        fields: dict[str, Any],
        stream: OpenRequest | None,
    ) -> None:
        end, seconds = time.time_ns(), time.monotonic() - record.arrived
        span = self._export.tracer.start_span(
            "llm_request", parent, SpanKind.SERVER, start_time=end - int(seconds * 1e9)
        )
        if span.is_recording():
            attributes = {
                "gen_ai.request.id": record.response_id or record.request_id,
                "gen_ai.latency.e2e": seconds,
                "http.route": record.route,
                "podserve.request_id": record.request_id,
                **{name: fields.get(field) for field, name in _ATTRIBUTES.items()},
                **(self._of_sequences(stream.state) if stream else {}),
            }
            span.set_attributes({k: value for k, value in attributes.items() if value is not None})
            if fields["status"] >= 500:
                span.set_status(StatusCode.ERROR)
        span.end(end)

    def _of_sequences(self, state: RequestState) -> dict[str, Any]:
        request = state.sequences[0].request
        finishes = [sequence.finish for sequence in state.sequences if sequence.finish]
        attributes = {
            "gen_ai.request.model": state.lora_name or self._model,
            "gen_ai.latency.time_in_model_inference": max(
                finish.prefill_seconds + finish.decode_seconds for finish in finishes
            ),
        }
        if request.pooling:
            return attributes
        return attributes | {
            "gen_ai.request.max_tokens": request.max_tokens,
            "gen_ai.request.n": max(each.request.sampling.choice for each in state.sequences) + 1,
            "gen_ai.request.temperature": round(request.sampling.temperature, _FLOAT32_DIGITS),
            "gen_ai.request.top_p": round(request.sampling.top_p, _FLOAT32_DIGITS),
            "gen_ai.latency.time_to_first_token": _time_to_first_token(state),
        }


def _time_to_first_token(state: RequestState) -> float | None:
    """Unknown after a scheduler's restart, since a Finish has the times of the last one alone."""
    finishes = [each.finish for each in state.sequences if each.finish and each.output]
    if state.resubmissions or not finishes:
        return None
    return state.age_when_sent + min(f.queued_seconds + f.prefill_seconds for f in finishes)
