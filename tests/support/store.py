"""An object store on loopback that serves a folder, and records what is asked of it."""

import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit


@dataclass
class Store:
    folder: Path
    url: str = ""
    serves_ranges: bool = True
    # So many of the next reads answer 503.
    failures: int = 0
    # If set, each read waits here for others, which only parallel reads can satisfy.
    barrier: threading.Barrier | None = None
    sent: list[int] = field(default_factory=list)


class _Handler(BaseHTTPRequestHandler):
    """Plain HTTP at /NAME, and Cloud Storage's JSON API for any bucket."""

    protocol_version = "HTTP/1.1"

    def do_HEAD(self):
        file = self._file()
        self._begin(200 if file.is_file() else 404, file.stat().st_size if file.is_file() else 0)

    def do_GET(self):
        store, file = self.server.store, self._file()
        if not file.is_file():
            return self._reply(404, b"{}")
        data = file.read_bytes()
        if "/storage/" in self.path and "alt=media" not in self.path:
            return self._reply(200, json.dumps({"name": file.name, "size": len(data)}).encode())
        if store.failures:
            store.failures -= 1
            return self._reply(503, b"")
        if store.barrier:
            store.barrier.wait(timeout=120)
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        partial = wanted and store.serves_ranges
        if partial:
            data = data[int(wanted[1]) : int(wanted[2]) + 1]
        store.sent.append(len(data))
        self._reply(206 if partial else 200, data)

    def _file(self):
        return self.server.store.folder / unquote(urlsplit(self.path).path).rpartition("/")[2]

    def _begin(self, status, length):
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.end_headers()

    def _reply(self, status, body):
        self._begin(status, len(body))
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def serve_store(folder):
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.store = Store(folder, f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.store
        finally:
            server.shutdown()
