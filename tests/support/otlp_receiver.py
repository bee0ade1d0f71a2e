"""An OTLP receiver on OpenTelemetry's own stubs, by gRPC and by HTTP."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as stubs
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)


def attributes_of(holder) -> dict:
    def plain(value):
        found = getattr(value, value.WhichOneof("value"))
        return [plain(each) for each in found.values] if value.HasField("array_value") else found

    return {each.key: plain(each.value) for each in holder.attributes}


class Receiver(stubs.TraceServiceServicer):
    def __init__(self):
        self.exports: list[ExportTraceServiceRequest] = []
        # Of the last export. HTTP's path is among them.
        self.headers: dict[str, str] = {}
        # While it is clear, exports get no answer.
        self.answers = threading.Event()
        self.answers.set()
        self.urls: dict[str, str] = {}

    @property
    def spans(self) -> list:
        resources = [each for export in self.exports for each in export.resource_spans]
        return [span for each in resources for scope in each.scope_spans for span in scope.spans]

    def take(self, export, headers) -> ExportTraceServiceResponse:
        self.headers = {name.lower(): value for name, value in headers}
        self.exports.append(export)
        self.answers.wait()
        return ExportTraceServiceResponse()

    def Export(self, request, context):
        return self.take(request, context.invocation_metadata())


@contextlib.contextmanager
def otlp_receiver():
    receiver = Receiver()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            headers = [*self.headers.items(), ("path", self.path)]
            receiver.take(ExportTraceServiceRequest.FromString(body), headers)
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    by_grpc = grpc.server(ThreadPoolExecutor(2))
    stubs.add_TraceServiceServicer_to_server(receiver, by_grpc)
    receiver.urls["grpc"] = f"grpc://127.0.0.1:{by_grpc.add_insecure_port('127.0.0.1:0')}"
    by_grpc.start()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as by_http:
        receiver.urls["http/protobuf"] = f"http://127.0.0.1:{by_http.server_port}"
        threading.Thread(target=by_http.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield receiver
        finally:
            receiver.answers.set()
            by_http.shutdown()
            by_grpc.stop(None).wait()
