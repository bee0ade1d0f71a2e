"""Tells one model from another, so that a batch never resumes with the wrong one.

Outputs store this digest, so what it covers can never change.
"""

import hashlib
import json

from ...worker.files import ModelFiles
from .stores import Location

_SAMPLES_PER_FILE = 16
_SAMPLE_BYTES = 4096


def model_digest(files: ModelFiles, quantization: str | None) -> str:
    """A hub model is its name and commit. Any other is its folder's name, config and weights.

    The rest of a folder's path is left out, since Ray unpacks a job's folder in a new place.
    """
    digest = hashlib.sha256(f"{quantization or ''}\n".encode())
    if files.kind == "hub":
        digest.update(f"{files.location}@{files.revision}".encode())
        return digest.hexdigest()
    digest.update(files.location.rpartition("/")[2].encode(errors="surrogateescape"))
    digest.update(json.dumps(files.read_json("config.json"), sort_keys=True).encode())
    index = files.read_json("model.safetensors.index.json") or {}
    for name in sorted(set(index.get("weight_map", {}).values())) or ["model.safetensors"]:
        if files.exists(name):
            digest.update(_sample(Location.parse(files.url(name))))
    return digest.hexdigest()


def _sample(file: Location) -> bytes:
    """Evenly spread pieces: enough to notice other weights, and quick to fetch from a bucket."""
    with file.explaining("read"):
        size = file.store.info(file.path)["size"]
        starts = [size * index // _SAMPLES_PER_FILE for index in range(_SAMPLES_PER_FILE)]
        ends = [min(start + _SAMPLE_BYTES, size) for start in starts]
        pieces = file.store.cat_ranges([file.path] * len(starts), starts, ends)
        for piece in pieces:
            if isinstance(piece, Exception):
                raise piece
        return b"".join(pieces)
