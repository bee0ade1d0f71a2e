"""Cloud Storage's JSON API on loopback, for real gcsfs, as the role Storage Object User sees it."""

import gzip
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import gcsfs.core
import pytest
from fsspec.registry import _registry


class _Handler(BaseHTTPRequestHandler):
    """One bucket, b. The role allows nothing on the bucket itself."""

    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def answer(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        names = [unquote(name) for name in re.findall(r"/o/([^/]+)", url.path)]
        objects = self.server.objects
        if url.path.startswith("/upload/"):
            return self._upload(query, body)
        if url.path.rstrip("/").endswith("/b/b/o"):
            return self._list(query.get("prefix", ""), "delimiter" in query)
        if not names:
            return self._refuse(403)
        if names[0] not in objects:
            return self._refuse(404)
        if self.command == "DELETE":
            del objects[names[0]]
            return self._reply(204, b"")
        if self.command == "POST":
            take = objects.pop if "/moveTo/" in url.path else objects.get
            objects[names[1]] = take(names[0])
            copy = self._describe(names[1])
            return self._reply(200, copy | {"done": True, "resource": copy})
        if query.get("alt") != "media":
            return self._reply(200, self._describe(names[0]))
        data = objects[names[0]]
        if names[0] in self.server.gzip_encoded:
            return self._reply(200, gzip.decompress(data))
        first, last = re.search(r"(\d+)-(\d*)", self.headers.get("Range", "0-")).groups()
        self._reply(200, data[int(first) : int(last or len(data)) + 1])

    do_GET = do_POST = do_PUT = do_DELETE = answer

    def _upload(self, query, body):
        if query.get("uploadType") == "multipart":
            _, head, content = re.split(rb"\r?\n\r?\n", body, maxsplit=2)
            name = json.loads(head.splitlines()[0])["name"]
            body = content.rpartition(b"\n--")[0]
        elif "upload_id" in query:
            name = query["upload_id"]
        else:
            name = query.get("name") or json.loads(body)["name"]
            location = f"http://{self.headers['Host']}/upload/?upload_id={name}"
            return self._reply(200, b"", Location=location)
        if query.get("ifGenerationMatch") == "0" and name in self.server.objects:
            return self._refuse(412)
        self.server.objects[name] = body
        self._reply(200, self._describe(name))

    def _list(self, prefix, by_folder):
        rests = [name[len(prefix) :] for name in [*self.server.objects] if name.startswith(prefix)]
        nested = [rest for rest in rests if by_folder and "/" in rest]
        items = [self._describe(prefix + rest) for rest in rests if rest not in nested]
        folders = {f"{prefix}{rest.partition('/')[0]}/" for rest in nested}
        self._reply(200, {"kind": "storage#objects", "items": items, "prefixes": [*folders]})

    def _describe(self, name):
        size = len(self.server.objects.get(name, b""))
        encoding = {"contentEncoding": "gzip"} if name in self.server.gzip_encoded else {}
        return {"name": name, "bucket": "b", "size": str(size), "generation": "1", **encoding}

    def _refuse(self, status):
        self._reply(status, {"error": {"code": status, "message": "refused"}})

    def _reply(self, status, body, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextmanager
def cloud_storage():
    """Serves gs://b. Gives the server, with its `objects` and the names in `gzip_encoded`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.objects, server.gzip_encoded = {}, set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        class LoopbackStorage(gcsfs.core.GCSFileSystem):
            """Anonymous, as a search for credentials would ask a metadata server."""

            def __init__(self):
                endpoint = f"http://127.0.0.1:{server.server_port}"
                super().__init__(project="test", token="anon", endpoint_url=endpoint)

        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(_registry, "gs", LoopbackStorage)
            try:
                yield server
            finally:
                server.shutdown()
