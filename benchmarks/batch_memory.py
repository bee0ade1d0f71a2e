"""The peak memory of `podserve batch` for 500,000 rows, against that for 50,000.

--input and --output choose the formats, and --rows the larger size. A Parquet input is one row
group, as pandas writes it.

The reader, the request code, the scheduler and the output are the real ones. The worker is a
stand-in that computes nothing, or the run would take days.
"""

import argparse
import contextlib
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks.reporting import report
from benchmarks.stand_in_engine import SECRET, engine_config_for, stand_in_engine
from podserve.cluster.batch import run
from podserve.cluster.batch.options import BatchOptions
from podserve.cluster.config.engine import EngineConfig
from podserve.cluster.config.settings import Settings
from podserve.cluster.frontend.client.scheduler_client import SchedulerClient
from tests.support.batches import request

_SLOTS = 256
# Stands for what real files carry beside the prompt: it is read, but costs no time to tokenize.
_NOTE = "x" * 400


@contextlib.contextmanager
def start_stand_in(_: Settings, check: Callable[[EngineConfig], None]) -> Iterator[SimpleNamespace]:
    engine_config = engine_config_for(_SLOTS)
    check(engine_config)
    with stand_in_engine(_SLOTS, step_seconds=0) as address:

        async def locate() -> str:
            return address

        client = SchedulerClient(engine_config.hello(SECRET), locate)
        yield SimpleNamespace(
            engine_config=engine_config, new_client=lambda: client, is_gone=lambda: False
        )


def run_batch(source: str, target: str) -> None:
    with patch.object(run, "start_engine", start_stand_in):
        options = BatchOptions(request_defaults={"max_tokens": 1})
        run.BatchRun([source], target, options, overwrite=False).complete(Settings(), attach=False)
    print(Path("/proc/self/status").read_text())


def write_input(path: Path, rows: int) -> None:
    ids, prompts = [f"request-{n}" for n in range(rows)], [f"{n} is" for n in range(rows)]
    if path.suffix == ".jsonl":
        with path.open("w") as file:
            for custom_id, prompt in zip(ids, prompts, strict=True):
                print(json.dumps(request(custom_id, prompt=prompt) | {"note": _NOTE}), file=file)
        return
    table = pa.table({"id": ids, "prompt": prompts, "note": [_NOTE] * rows})
    if path.suffix == ".csv":
        pyarrow.csv.write_csv(table, path)
    else:
        pyarrow.parquet.write_table(table, path, row_group_size=rows)


def peak_mib(rows: int, input_format: str, output_format: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, f"in.{input_format}"), Path(folder, f"out.{output_format}")
        write_input(source, rows)
        command = [sys.executable, "-m", __spec__.name, "--child", source, target]
        printed = subprocess.check_output(command, text=True)
    assert re.search(rf"succeeded +{rows:,}\n", printed), printed
    return int(re.search(r"VmHWM:\s+(\d+) kB", printed)[1]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="see that the benchmark runs")
    parser.add_argument("--rows", type=int, default=500_000)
    parser.add_argument("--input", choices=["jsonl", "csv", "parquet"], default="jsonl")
    parser.add_argument("--output", choices=["jsonl", "parquet"], default="jsonl")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return run_batch(*options.child)
    rows, formats = 5_000 if options.quick else options.rows, (options.input, options.output)
    few, many = peak_mib(rows // 10, *formats), peak_mib(rows, *formats)
    name = f"Peak memory of {rows:,} rows against {rows // 10:,}, {' to '.join(formats)}"
    limit = 1.05 if formats == ("jsonl", "jsonl") else 1.2
    report(name, many / few, f"{many:.1f} MiB against {few:.1f} MiB", at_most=limit)


if __name__ == "__main__":
    main()
