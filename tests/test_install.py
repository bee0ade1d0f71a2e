"""Installing from a wheel, from a git URL, and with the Makefile."""

import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest

from tests.support import faults
from tests.support.launcher import flags, podserve
from tests.support.models import greedy, tiny_model
from tests.support.server import ROOT

pytestmark = pytest.mark.slow

UV = Path(sys.executable).with_name("uv")


def run(*words, cwd=None) -> str:
    return subprocess.run(words, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_serves_a_request(source, tmp_path):
    if source == "git":
        requirement = f"podserve @ git+{ROOT.as_uri()}"
    else:
        run("git", "clone", "--quiet", ROOT, tmp_path / "clone")
        run(UV, "build", "--quiet", "--python", sys.executable, "-o", tmp_path, tmp_path / "clone")
        shutil.rmtree(tmp_path / "clone")
        (requirement,) = tmp_path.glob("*.whl")
    venv = tmp_path / "venv"
    run(UV, "venv", "--quiet", "--python", sys.executable, venv)
    run(UV, "pip", "install", "--quiet", "--no-deps", "--python", venv / "bin/python", requirement)
    # This lends the dependencies, but not the hook by which the checkout is installed among them.
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    (elsewhere / "worker.py").write_text("raise SystemExit('a file of the user was imported')")
    code = "import podserve.worker as found; print(found.__file__)"
    assert run(venv / "bin/python", "-c", code, cwd=elsewhere).startswith(str(packages))

    settings, prompt = flags(**faults.SMALL, port=0), [11, 12, 13]
    program = [str(venv / "bin/podserve")]
    with podserve("serve", tiny_model(), *settings, program=program, cwd=elsewhere) as command:
        server = command.server()
        reply = server.complete(**faults.PLAIN | {"prompt": prompt, "max_tokens": 3})
        expected = server.post("/detokenize", tokens=greedy(tiny_model(), prompt, 3)).json()
        assert reply["choices"][0]["text"] == expected["prompt"]
        assert command.stop() == 0
        assert not command.family()


def test_make_replaces_a_broken_venv_with_one_that_runs_without_the_excluded_packages(tmp_path):
    run("git", "clone", "--quiet", ROOT, tmp_path)
    (tmp_path / ".venv/bin").mkdir(parents=True)
    for name in ("pyvenv.cfg", "bin/uv", ".serve"):
        (tmp_path / ".venv" / name).touch()
    try:
        # Compiling bytecode would take most of the time.
        install = ".venv/bin/uv pip install --quiet --python .venv -c constraints.txt"
        run("make", ".venv/.serve", f"INSTALL={install}", cwd=tmp_path)
        assert "Installing" not in run("make", ".venv/.serve", cwd=tmp_path)
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())
        installed = run(UV, "pip", "freeze", "--python", tmp_path / ".venv")
        assert not [n for n in project["tool"]["uv"]["exclude-dependencies"] if n in installed]
        offline = ("TPU_SKIP_MDS_QUERY=1", "PJRT_DEVICE=CPU", "JAX_PLATFORMS=cpu")
        code = "import torchvision, torch_xla; from transformers import LlamaForCausalLM"
        run("env", *offline, tmp_path / ".venv/bin/python", "-c", code, cwd=tmp_path)
    finally:
        shutil.rmtree(tmp_path / ".venv")
