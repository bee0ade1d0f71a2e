"""Writes the gRPC stubs beside their .proto files. --check only says whether they are current."""

import sys
import tempfile
from pathlib import Path

_HERE = Path(__file__).parent


def _generate() -> dict[str, str]:
    from grpc_tools import protoc  # A development dependency.

    sources = sorted(_HERE.glob("*.proto"))
    with tempfile.TemporaryDirectory() as out:
        flags = [f"--{kind}_out={out}" for kind in ("python", "pyi", "grpc_python")]
        names = [f"podserve/protos/{source.name}" for source in sources]
        if protoc.main(["protoc", f"-Ipodserve/protos={_HERE}", *flags, *names]):
            sys.exit("protoc failed")
        # protoc writes absolute imports, and a gRPC module even for a file without a service.
        return {
            path.name: path.read_text().replace("from podserve.protos import", "from . import")
            for path in Path(out, "podserve", "protos").iterdir()
            if not path.name.endswith("_grpc.py") or "Servicer" in path.read_text()
        }


def _main() -> None:
    wanted = _generate()
    if "--check" not in sys.argv:
        for name, text in wanted.items():
            (_HERE / name).write_text(text)
    elif wanted != {path.name: path.read_text() for path in _HERE.glob("*_pb2*")}:
        sys.exit("The gRPC stubs are out of date: run `make stubs`.")


if __name__ == "__main__":
    _main()
