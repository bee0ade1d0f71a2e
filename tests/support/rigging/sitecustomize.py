"""Rigs the real workers of a test cluster. Python imports this at start, from the nodes' path.

Files in the folder TEST_RIG steer them:
  slow     while it exists, each step takes 0.5 s longer, or as many seconds as it says
  stuck    while it exists, loading never ends
  outage   while it exists, loading fails with its text, as a store that is away makes it
  refusal  the same, as a model that cannot be served makes it
  bad      holds a model's folder, which no worker can load
  doomed   holds a graph's name; the first worker to run that graph removes the file and dies
  poison   holds token ids as JSON; a worker that admits that prompt dies
Each worker writes PID.json there with its environment and the threads that it loads with, and
PID.graphs with the graphs that it ran.
"""

import contextlib
import importlib.abc
import importlib.machinery
import json
import os
import sys
import time
from pathlib import Path

RIG = Path(os.environ["TEST_RIG"])


def rig_runner(module):
    from podserve.protos.errors import StartError, TransientStartError

    run, load = module.ModelRunner.run, module.ModelRunner.load

    def rigged_load(self, progress):
        seen = {name: value for name, value in os.environ.items() if name.startswith("TPU_")}
        seen["threads"] = sys.modules["torch"].get_num_threads()
        (RIG / f"{os.getpid()}.json").write_text(json.dumps(seen))
        while (RIG / "stuck").exists():
            progress("loading weights", 1, 7)
            time.sleep(0.1)
        for name, error in (("outage", TransientStartError), ("refusal", StartError)):
            if (RIG / name).exists():
                raise error((RIG / name).read_text())
        if (RIG / "bad").exists() and (RIG / "bad").read_text() == str(self._config.files):
            raise StartError("These weights are bad.")
        load(self, progress)

    def rigged_run(self, step, *arguments):
        if (RIG / "poison").exists():
            poison = json.loads((RIG / "poison").read_text())
            if any(admission.tokens[: len(poison)] == poison for admission in step.admissions):
                os._exit(1)
        with contextlib.suppress(FileNotFoundError):
            time.sleep(float((RIG / "slow").read_text() or 0.5))
        return run(self, step, *arguments)

    module.ModelRunner.run, module.ModelRunner.load = rigged_run, rigged_load


def claim(name, text):
    """True for one worker alone, if the file holds that text."""
    with contextlib.suppress(FileNotFoundError):
        if (RIG / name).read_text() == text:
            (RIG / name).unlink()
            return True
    return False


def rig_programs(module):
    run_pass = module.Programs._run_pass

    def rigged_run_pass(self, program, *arguments):
        if claim("doomed", program.graph.name):
            os._exit(1)
        with (RIG / f"{os.getpid()}.graphs").open("a") as record:
            print(program.graph.name, program.graph.size, file=record)
        return run_pass(self, program, *arguments)

    module.Programs._run_pass = rigged_run_pass


RIGS = {
    "podserve.worker.runner.model_runner": rig_runner,
    "podserve.worker.runner.programs": rig_programs,
}


class Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name not in RIGS:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), RIGS[name](module))
        return spec


sys.meta_path.insert(0, Finder())
