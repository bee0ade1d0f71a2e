"""Batch files for tests, and a store that behaves like a bucket."""

import json
from pathlib import Path

import fsspec
from fsspec.implementations.memory import MemoryFileSystem


def request(custom_id, url="/v1/completions", **body) -> dict:
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def as_lines(entries) -> str:
    """A string among the entries is a line as it stands."""
    lines = (e if isinstance(e, str) else json.dumps(e, ensure_ascii=False) for e in entries)
    return "".join(f"{line}\n" for line in lines)


def write_lines(path: Path, entries) -> Path:
    path.write_text(as_lines(entries), encoding="utf-8")
    return path


def read_rows(location) -> list[dict]:
    with fsspec.open(str(location), "rb", compression="infer", expand=False) as file:
        return [json.loads(line) for line in file.read().splitlines()]


class Bucket(MemoryFileSystem):
    """Whole objects only. After `writes_left` changes, all fail, as if the writer had died."""

    protocol = ("bucket",)
    store: dict = {}  # noqa: RUF012 - fsspec shares it between instances
    pseudo_dirs: list = [""]  # noqa: RUF012
    writes_left = float("inf")

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("bucket://"))

    def _open(self, path, mode="rb", **options):
        if mode not in ("rb", "wb"):
            raise NotImplementedError(f"a bucket has no mode {mode}")
        if mode == "wb":
            self._spend()
        return super()._open(path, mode, **options)

    def cp_file(self, *paths, **options):
        self._spend()
        super().cp_file(*paths, **options)

    def rm_file(self, path):
        self._spend()
        super().rm_file(path)

    def _spend(self):
        if Bucket.writes_left <= 0:
            raise PermissionError("403 Forbidden")
        Bucket.writes_left -= 1

    @classmethod
    def reset(cls):
        cls.store.clear()
        cls.pseudo_dirs[:] = [""]
        cls.writes_left = float("inf")


fsspec.register_implementation("bucket", Bucket, clobber=True)
