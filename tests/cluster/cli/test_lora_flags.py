"""The flags of adapters and of the admin API."""

import pytest

from podserve.cluster.config.parsing import parse_settings
from podserve.cluster.runtime.authentication import parse_serve_arguments, require_key
from podserve.protos.errors import StartError


@pytest.mark.parametrize(
    "modules",
    [
        "a=/x/a b=gs://bucket/b=1",
        """'{"name": "a", "path": "/x/a", "base_model_name": "m"}' b=gs://bucket/b=1""",
        """'[{"name": "a", "path": "/x/a"}, {"name": "b", "path": "gs://bucket/b=1"}]'""",
    ],
)
def test_adapters_are_named_in_any_of_vllms_forms(run, modules):
    settings = run(f"--enable-lora --lora-modules {modules}")
    expected = [{"name": "a", "path": "/x/a"}, {"name": "b", "path": "gs://bucket/b=1"}]
    assert settings.given()["lora_modules"] == expected
    assert parse_settings(settings.given()) == settings


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--lora-modules a=/x", "needs --enable-lora"),
        ("--enable-lora --lora-modules /x", "must be NAME=PATH"),
        ("--enable-lora --lora-modules a=/x a=/y", "two adapters have the name a"),
        ("--enable-lora --lora-modules a,b=/x", "no comma"),
        ("--enable-lora --lora-modules a=", "must not be empty"),
        ("--enable-lora --max-loras 4 --max-cpu-loras 2", "less than --max-loras 4"),
        ("--logprobs-mode raw_logits", "processed_logprobs"),
    ],
)
def test_flags_that_cannot_work_are_refused(run, flags, cause):
    assert cause in run(f"a/b {flags}")


def test_the_limits_pass_without_enable_lora(run):
    assert not run("--max-loras 8 --max-lora-rank 64 --no-enable-lora").enable_lora


def test_an_admin_key_is_never_shown(run, tmp_path):
    assert "sesame" not in run("--admin-key 'open sesame'")
    settings = run("--enable-admin-api --admin-key sesame")
    assert "sesame" not in f"{settings!r} {settings.given()} {settings.model_dump_json()}"
    with pytest.raises(StartError, match="admin_key cannot be an argument"):
        parse_serve_arguments({"admin-key": "sesame"})
    (tmp_path / "keys").write_text("one\r\ntwo\r\n")
    arguments = {"enable_admin_api": True, "admin_key_file": tmp_path / "keys"}
    assert parse_serve_arguments(arguments).admin_keys == ["one", "two"]


@pytest.mark.parametrize(
    "flags",
    [
        {"api_key": "k"},
        {"host": "0.0.0.0", "allow_unauthenticated": True},
        {"allow_unauthenticated": True},
        {"allowed_origins": "*"},
    ],
)
def test_the_admin_api_needs_a_key_of_its_own_wherever_others_may_call(flags, monkeypatch):
    for name in ("PODSERVE_API_KEY", "VLLM_API_KEY", "PODSERVE_ADMIN_KEY"):
        monkeypatch.delenv(name, raising=False)
    require_key(parse_settings({"enable_admin_api": True}))
    settings = parse_settings({"enable_admin_api": True}, flags)
    with pytest.raises(StartError, match="With no admin key"):
        require_key(settings)
    monkeypatch.setenv("PODSERVE_ADMIN_KEY", "admin")
    require_key(settings)
    with pytest.raises(StartError, match="also an API key"):
        require_key(parse_settings({"enable_admin_api": True, "api_key": "admin"}))
