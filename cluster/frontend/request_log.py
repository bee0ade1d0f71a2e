"""One line of JSON for each request. It holds no prompt, reply or key, nor any message that may."""

import json
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from .errors import ApiError
from .outputs.stream import OpenRequest

logger = logging.getLogger("podserve.requests")

# nginx's status for a client that left before the end.
CLIENT_LEFT = 499
_MAX_NAMES, _MAX_NAME_LENGTH = 8, 64


@dataclass
class RequestRecord:
    request_id: str
    route: str
    arrived: float = field(default_factory=time.monotonic)
    # Of the API key that came with it, if the server has keys. It is never logged.
    key_digest: bytes = b""
    # That key's place among the server's keys, from 1.
    key_number: int | None = None
    response_id: str = ""
    # As the client was told it, in a protocol that has its own words for it.
    finish_reason: str | None = None
    tokenize_seconds: float = 0.0
    unknown_fields: list[str] = field(default_factory=list)
    # Gets the fields of its line, whether the log is on or not.
    on_end: "Callable[[RequestRecord, dict[str, Any], OpenRequest | None], None] | None" = None

    def log_rejected(self, error: BaseException) -> None:
        """Logs a request that never reached the scheduler."""
        if isinstance(error, ApiError):
            self._write(_error_fields(error))
        else:
            self._write({"status": 500 if isinstance(error, Exception) else CLIENT_LEFT})

    def log_finished(self, stream: OpenRequest) -> None:
        """Of several sequences, times are the longest and counts are the sum."""
        if not (self.on_end or logger.isEnabledFor(logging.INFO)):
            return
        state, usage = stream.state, stream.usage()
        finishes = [sequence.finish for sequence in state.sequences if sequence.finish]
        reasons = [self.finish_reason] if self.finish_reason else stream.finish_reasons()
        outcome = {"status": 200 if stream.was_delivered else CLIENT_LEFT}
        self._write(
            {
                **(_error_fields(state.error) if state.error else outcome),
                "id": self.response_id,
                "stream": stream.is_streamed,
                "sequences": len(finishes),
                "finish_reasons": reasons,
                "replica": next((f.replica for f in finishes if f.HasField("replica")), None),
                "prompt_tokens": usage.prompt_tokens,
                "cached_tokens": usage.cached_tokens,
                "completion_tokens": usage.completion_tokens,
                "preemptions": sum(f.preemptions for f in finishes),
                "failovers": sum(f.failovers for f in finishes) + state.resubmissions,
                "tokenize_seconds": round(self.tokenize_seconds, 6),
                "queued_seconds": round(max(f.queued_seconds for f in finishes), 6),
                "prefill_seconds": round(max(f.prefill_seconds for f in finishes), 6),
                "decode_seconds": round(max(f.decode_seconds for f in finishes), 6),
            },
            stream,
        )

    def _write(self, fields: dict[str, Any], stream: OpenRequest | None = None) -> None:
        if self.on_end:
            self.on_end(self, fields, stream)
        line = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "request_id": self.request_id,
            "route": self.route[:200],
            "key": self.key_number,
            **fields,
            "total_seconds": round(time.monotonic() - self.arrived, 6),
        }
        if self.unknown_fields:
            names = sorted(str(name)[:_MAX_NAME_LENGTH] for name in self.unknown_fields)
            line["unknown_fields"] = names[:_MAX_NAMES]
        # In ASCII, so that no character of a client's can break the line or steer a terminal.
        logger.info("%s", json.dumps(line))


def _error_fields(error: ApiError) -> dict[str, Any]:
    return {"status": error.status, "error_code": error.code, "error_param": error.param}
