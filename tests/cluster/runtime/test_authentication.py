"""Where a server may listen with no key, and how keys reach one that `serve deploy` starts."""

import os
from dataclasses import replace

import pytest

from podserve.cluster.config.parsing import parse_settings
from podserve.cluster.runtime.actors.context import deployment_name
from podserve.cluster.runtime.authentication import parse_serve_arguments, require_key
from podserve.cluster.runtime.launcher.private_head import private_folder
from podserve.protos.errors import StartError
from tests.support.deployments import deployment


@pytest.fixture(autouse=True)
def empty_key(monkeypatch):
    monkeypatch.setenv("PODSERVE_API_KEY", "")
    monkeypatch.delenv("VLLM_API_KEY", raising=False)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "10.0.0.5", "0", "node-1"])
def test_only_loopback_needs_no_key(host, monkeypatch):
    with pytest.raises(StartError, match=f"anyone who can reach {host} "):
        require_key(parse_settings({"host": host}))
    for way_out in ({"api_key": "k"}, {"allow_unauthenticated": True}, {"host": "::1"}):
        require_key(parse_settings({"host": host}, way_out))
    monkeypatch.setenv("PODSERVE_API_KEY", "k")
    require_key(parse_settings({"host": host}))


@pytest.mark.parametrize("name", ["api_key", "api-key", "--api-key"])
def test_a_key_in_serves_arguments_is_refused_without_being_repeated(name):
    with pytest.raises(StartError, match=r"PODSERVE_API_KEY .* api_key_file") as refusal:
        parse_serve_arguments({name: "sesame"})
    assert "sesame" not in str(refusal.value)


def test_serves_arguments_may_name_a_file_of_keys(tmp_path):
    args = {"api_key_file": str(tmp_path / "keys"), "replicas": 2}
    with pytest.raises(StartError, match="Cannot read api_key_file"):
        parse_serve_arguments(args)
    (tmp_path / "keys").write_text("\n")
    with pytest.raises(StartError, match="is empty"):
        parse_serve_arguments(args)
    (tmp_path / "keys").write_bytes(b"one\r\ntwo\n")
    settings = parse_serve_arguments(args)
    assert (settings.api_keys, settings.replicas) == (["one", "two"], 2)


def test_who_may_call_is_no_reason_for_new_workers():
    engine_config = deployment("smollm-135m", "v6e-1")

    def name(**changes):
        settings = parse_settings(engine_config.settings.given(), changes)
        return deployment_name("llm", replace(engine_config, settings=settings))

    lists = dict.fromkeys(["allowed_origins", "allowed_headers", "allowed_methods"], ("a",))
    assert name(allow_unauthenticated=True, allow_credentials=True, **lists) == name()
    assert name(max_num_seqs=3) != name()


def test_rays_folder_is_closed_to_others_and_never_a_link(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    private_folder().chmod(0o777)
    assert private_folder().stat().st_mode & 0o777 == 0o700
    private_folder().rmdir()
    (tmp_path / f"podserve-{os.getuid()}").symlink_to(tmp_path)
    with pytest.raises(StartError, match="is a link"):
        private_folder()
