"""Sending spans to an OTLP collector from a background thread, whether it is up or not."""

import asyncio
import logging
import math
import os
import threading
import time
from importlib.metadata import version
from urllib.parse import urlsplit

from opentelemetry.sdk.resources import (
    SERVICE_NAME,
    SERVICE_VERSION,
    OTELResourceDetector,
    Resource,
)
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from ....protos.errors import StartError

logger = logging.getLogger(__name__)

_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
_FLUSH_SECONDS = 1.0
_WARNING_SECONDS = 600.0


class TraceExport:
    """Its provider is not the global one, so no library's spans are sent with podserve's."""

    def __init__(self, endpoint: str) -> None:
        """Raises StartError."""
        _limit_warnings()
        service = {SERVICE_NAME: "podserve", SERVICE_VERSION: version("podserve")}
        resource = Resource.create(service).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self.tracer = self._provider.get_tracer("podserve")

    async def close(self) -> None:
        """The SDK's own shutdown would wait 30 s for a collector that does not answer."""
        flush = threading.Thread(target=self._provider.shutdown, name="trace-flush", daemon=True)
        flush.start()
        await asyncio.to_thread(flush.join, _FLUSH_SECONDS)


def _exporter(endpoint: str) -> SpanExporter:
    variable = next((name for name in _PROTOCOL_VARIABLES if os.environ.get(name)), None)
    protocol = os.environ[variable].strip() if variable else "grpc"
    url = urlsplit(endpoint)
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter

        if url.path.strip("/"):
            raise StartError(
                f"--otlp-traces-endpoint has the path {url.path}, but the protocol is gRPC. Leave "
                f"the path out, or set {_PROTOCOL_VARIABLES[0]}=http/protobuf."
            )
        # As in vLLM, grpc:// has no TLS.
        return OTLPSpanExporter(endpoint, insecure=url.scheme == "grpc" or None)
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

        if url.scheme == "grpc":
            raise StartError(f"{variable} is {protocol}, but --otlp-traces-endpoint is grpc://.")
        return OTLPSpanExporter(url._replace(path=url.path.rstrip("/") or "/v1/traces").geturl())
    raise StartError(f"{variable} is {protocol!r}. It must be grpc or http/protobuf.")


class _RareWarnings(logging.Handler):
    """The SDK warns at every retry and for every dropped span. This passes on one in a while."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._quiet_until = -math.inf

    def emit(self, record: logging.LogRecord) -> None:
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + _WARNING_SECONDS
            logger.warning(
                "Traces may be lost, and this is said at most every %g minutes: %s",
                *(_WARNING_SECONDS / 60, record.getMessage()),
            )


def _limit_warnings() -> None:
    handler = _RareWarnings()
    for name in ("opentelemetry.exporter", "opentelemetry.sdk"):
        source = logging.getLogger(name)
        source.handlers, source.propagate = [handler], False
    # It warns of each malformed tracestate header, which any client could send.
    logging.getLogger("opentelemetry.trace").setLevel(logging.ERROR)
