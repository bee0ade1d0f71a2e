"""OpenTelemetry's own variables, and a collector that is down."""

import asyncio
import logging
import socket
import subprocess
import sys
import threading

import pytest

from podserve.cluster.api.tracing import export
from podserve.cluster.api.tracing.export import TraceExport
from podserve.cluster.config.parsing import parse_settings
from podserve.protos.errors import StartError
from tests.support.otlp_receiver import attributes_of, otlp_receiver
from tests.support.scripted_scheduler import PATIENCE, until


@pytest.fixture
def receiver():
    with otlp_receiver() as receiver:
        yield receiver


@pytest.fixture(params=["grpc", "http/protobuf"])
def protocol(request, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "overridden")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", request.param)
    return request.param


@pytest.fixture
def warnings(monkeypatch):
    records, handler = [], logging.Handler()
    handler.emit = records.append
    monkeypatch.setattr(export.logger, "handlers", [handler])
    return records


def add_spans(traces, count):
    for _ in range(count):
        traces.tracer.start_span("a").end()


@pytest.mark.parametrize("service", [None, "mine"])
async def test_closing_sends_the_last_spans(receiver, protocol, service, monkeypatch):
    monkeypatch.setattr(export, "_FLUSH_SECONDS", PATIENCE)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "3600000")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-token=sesame")
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "zone=a")
    monkeypatch.setenv("OTEL_SERVICE_NAME", service or "")
    traces = TraceExport(receiver.urls[protocol])
    add_spans(traces, 3)
    await traces.close()
    resource = attributes_of(receiver.exports[0].resource_spans[0].resource)
    assert (resource["service.name"], resource["zone"]) == (service or "podserve", "a")
    assert (len(receiver.spans), receiver.headers["x-token"]) == (3, "sesame")
    assert protocol == "grpc" or receiver.headers["path"] == "/v1/traces"


async def test_a_collector_that_hangs_holds_up_nothing(receiver, protocol, monkeypatch):
    """Its export never ends, so whatever waited for it would not either."""
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "3600")
    receiver.answers.clear()
    traces = TraceExport(receiver.urls[protocol])
    add_spans(traces, 512)
    await until(lambda: receiver.exports)
    add_spans(traces, 2100)
    # Less than the SDK's own wait.
    await asyncio.wait_for(traces.close(), 25)
    assert len(receiver.exports) == 1
    (flush,) = [thread for thread in threading.enumerate() if thread.name == "trace-flush"]
    assert flush.daemon
    receiver.answers.set()
    flush.join()


async def test_a_collector_that_is_down_is_one_line(protocol, warnings, caplog, monkeypatch):
    monkeypatch.setattr(export, "_FLUSH_SECONDS", PATIENCE)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "0.05")
    monkeypatch.setenv("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "1")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        traces = TraceExport(f"http://127.0.0.1:{closed.getsockname()[1]}")
        add_spans(traces, 5)
        await traces.close()
    (warning,) = warnings
    assert "Failed to export" in warning.getMessage()
    assert not [each for each in caplog.records if each.name.startswith("opentelemetry")]


@pytest.mark.parametrize(
    ("value", "endpoint", "cause"),
    [
        ("http/json", "http://127.0.0.1:4318", "must be grpc or http/protobuf"),
        ("http/protobuf", "grpc://127.0.0.1:4317", "is grpc://"),
        ("", "http://127.0.0.1:4318/v1/traces", "PROTOCOL=http/protobuf"),
    ],
)
def test_a_protocol_that_cannot_work_stops_the_start(value, endpoint, cause, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", value)
    with pytest.raises(StartError, match=cause):
        TraceExport(endpoint)


@pytest.mark.parametrize(
    "url", ["host:4317", "ftp://host", "http://", "http://host:port", "https://me:sesame@host"]
)
def test_a_bad_endpoint_is_refused(url):
    with pytest.raises(StartError, match="--otlp-traces-endpoint") as refusal:
        parse_settings({"otlp_traces_endpoint": url})
    assert "sesame" not in str(refusal.value)


def test_the_application_imports_neither_the_sdk_nor_an_exporter():
    code = "import sys, podserve.cluster.api.app; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "podserve.cluster.api.routes" in modules
    assert not [m for m in modules if m.startswith(("opentelemetry.sdk", "opentelemetry.exporter"))]
