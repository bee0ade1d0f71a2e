"""`podserve compile` as a user runs it."""

import re
import shutil
import sys

import pytest

from podserve.cluster.cli.main import main
from tests.support.deployments import production_model
from tests.support.launcher import flags, launch
from tests.support.models import tiny_model

SMALL = flags(max_model_len=64, max_num_seqs=1, max_num_batched_tokens=16)


@pytest.fixture
def run(capsys):
    def run(*words):
        with pytest.raises(SystemExit) as end:
            main(["compile", *map(str, words)])
        return end.value.code, *capsys.readouterr()

    return run


def counts(result):
    """The programs that were compiled, and those that were there."""
    code, summary, errors = result
    assert code == 0, errors
    return tuple(map(int, re.search(r"(\d+) compiled in .* (\d+) there already", summary).groups()))


@pytest.mark.long
def test_a_server_then_compiles_nothing(run, tmp_path):
    cache, config_alone = tmp_path / "programs", tmp_path / "model"
    config_alone.mkdir()
    shutil.copy(tiny_model() / "config.json", config_alone)
    words = [*SMALL, "-tp", "2", "-pp", "2", "--compile-cache", cache]
    total, there = counts(run(config_alone, *words))
    assert (total, there) == (len(list(cache.iterdir())), 0)

    min(cache.iterdir()).write_bytes(b"cut")
    assert counts(run(config_alone, *words)) == (1, total - 1)

    with launch(tiny_model(), *words) as server:
        assert server.complete(prompt="hello", max_tokens=3, ignore_eos=True)["choices"]
        assert server.metric("podserve:programs_total", source="compiled") == 0
        assert server.metric("podserve:programs_total", source="loaded") == total


@pytest.mark.slow
def test_a_cache_that_takes_no_program_fails_with_the_cause(run, tmp_path):
    tmp_path.chmod(0o777)
    code, summary, errors = run(tiny_model(), *SMALL, "--compile-cache", tmp_path)
    assert (code, summary) == (1, "")
    assert "was not saved" in errors and "every user may write to it" in errors
    assert not any(tmp_path.iterdir())


@pytest.mark.long
def test_a_cache_that_cannot_hold_all_programs_fails(run, tmp_path):
    words = [tiny_model(), *SMALL, "--compile-cache"]
    counts(run(*words, tmp_path / "all"))
    largest = max(each.stat().st_size for each in (tmp_path / "all").iterdir())
    code, _, errors = run(*words, tmp_path / "some", "--compile-cache-size", int(1.2 * largest))
    assert code == 1 and "Raise --compile-cache-size" in errors


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--tpu v6e-8", r"Cannot compile for TPU v6e-8.* libtpu.*pip install"),
        ("--no-compile-cache", "The compile cache is off"),
        ("-tp 2 --nnodes 2", "Cannot compile for the CPUs of 2 hosts"),
    ],
)
def test_what_cannot_work_fails_before_the_model_is_read(run, words, cause, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "libtpu", None)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    code, summary, errors = run(tmp_path / "no-model", *words.split())
    assert (code, summary) == (1, "") and re.search(cause, errors)
    assert not any(tmp_path.iterdir())


@pytest.mark.tpu_compiler
def test_programs_for_a_slice_are_saved_once(run, tmp_path):
    words = [production_model("qwen-1.5b"), *SMALL, "--tpu", "v6e-4", "--compile-cache", tmp_path]
    total, _ = counts(run(*words))
    assert total == len(list(tmp_path.iterdir())) > 0
    assert counts(run(*words)) == (0, total)
