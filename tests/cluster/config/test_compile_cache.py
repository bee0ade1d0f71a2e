"""From the compile cache's settings to what a worker is given."""

from pathlib import Path

import pytest

from podserve.cluster.batch.outputs.fingerprint import Fingerprint
from podserve.cluster.config.compile_cache import make_compile_cache_config
from podserve.cluster.config.config_file import read_config_file
from podserve.cluster.config.parsing import parse_settings
from podserve.protos.errors import StartError
from podserve.worker.backend.compilation.cache import CompileCacheConfig
from tests.support.engine import engine_config_for
from tests.support.models import tiny_model


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.chdir(tmp_path)


def config_of(*sources):
    return make_compile_cache_config(parse_settings(*sources))


@pytest.mark.parametrize(
    ("given", "location"),
    [
        (None, None),
        ("a/b", "{cwd}/a/b"),
        (Path("a"), "{cwd}/a"),
        ("~/a", "{home}/a"),
        ("file:///a/b", "/a/b"),
        ("gs://b/programs", "gs://b/programs"),
    ],
)
def test_a_path_is_resolved_at_start_and_the_default_is_not(given, location):
    expected = location and location.format(cwd=Path.cwd(), home=Path.home())
    assert config_of({"compile_cache": given}) == CompileCacheConfig(expected, 20 * 2**30)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("compile-cache: false", None),
        ("no-compile-cache: true", None),
        ("compile-cache: true", CompileCacheConfig()),
        ("compile-cache: /a\nno-compile-cache: false", CompileCacheConfig("/a")),
        ("compile-cache-size: 500MB", CompileCacheConfig(None, 500 * 10**6)),
        ("compile_cache_size: 1.5 gib", CompileCacheConfig(None, 3 * 2**29)),
        ("compile-cache-size: 2000000", CompileCacheConfig(None, 2 * 10**6)),
    ],
)
def test_a_config_file_sets_it(text, expected):
    Path("config.yaml").write_text(text)
    settings = parse_settings(read_config_file("config.yaml"))
    assert make_compile_cache_config(settings) == config_of(settings.given()) == expected


def test_a_later_source_turns_it_on_or_off():
    on, off = {"compile-cache": "/a"}, {"no-compile-cache": True}
    assert (config_of(on, off), config_of(off, on)) == (None, CompileCacheConfig("/a"))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"compile_cache": "file"}, "file is a file"),
        ({"compile_cache": "file/inner"}, "file is a file"),
        ({"compile_cache": "nope://me:hunter2@host/a"}, "nope:// is no known store"),
        ({"compile_cache": "gs:/b"}, "needs // and a bucket"),
        ({"compile_cache": "gs://"}, "needs // and a bucket"),
        ({"compile_cache": ""}, "must not be empty"),
        ({"compile_cache": ["a"]}, "a folder or a URL"),
        ({"compile_cache": "a", "no_compile_cache": True}, "contradict"),
        *(({"compile_cache_size": size}, "such as 500MB") for size in (20, "-1GB", "lots", True)),
    ],
)
def test_what_cannot_work_is_refused(given, cause):
    with pytest.raises(StartError, match=cause) as refusal:
        config_of(given)
    assert "hunter2" not in str(refusal.value)


def test_it_reaches_the_worker_and_changes_no_digest():
    url = "https://me:hunter2@host/programs"
    changes = ({}, {"no_compile_cache": True}, {"compile_cache": url, "compile_cache_size": "1GB"})
    configs = [engine_config_for(tiny_model(), **each) for each in changes]
    given = [config.worker_config(0).compile_cache for config in configs]
    assert given == [CompileCacheConfig(), None, CompileCacheConfig(url, 10**9)]
    assert "hunter2" not in repr(configs[2])
    for config in configs[1:]:
        assert config.hello("") == configs[0].hello("")
        assert Fingerprint.of(config).digests == Fingerprint.of(configs[0]).digests
