"""Text in a --config file stays text, and numbers and switches keep YAML's meaning."""

import datetime

import pytest

from podserve.cluster.config.config_file import read_config_file
from podserve.cluster.config.parsing import parse_settings
from podserve.protos.errors import StartError


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "config.yaml").write_text(text)
        return parse_settings(read_config_file(str(tmp_path / "config.yaml")))

    return read


@pytest.mark.parametrize(
    "text",
    [
        "0123456",
        "1e3",
        "1.10",
        "no",
        "on",
        "2024-05-01",
        "2024-13-45",
        "1:30",
        "0x1F",
        "1_000",
        "=",
    ],
)
def test_text_keeps_its_spelling(read, text):
    single = ["model", "revision", "tokenizer", "download_dir", "host", "ray_address"]
    settings = read(
        "".join(f"{name}: {text}\n" for name in single)
        + f"--served-model-name: [a, {text}]\nallowed-media-domains: {text}\napi-key:\n- {text}\n"
    )
    assert [getattr(settings, name) for name in single] == [text] * len(single)
    assert settings.served_model_name == ["a", text]
    assert settings.allowed_media_domains == settings.api_keys == [text]


def test_other_values_keep_yaml_s_meaning(read):
    settings = read(
        "<<: {tokenizer: 010}\nport: &port 0x1F40\nserved-model-name: *port\nstep-timeout: 1:30\n"
        "enforce-eager: on\nmax-model-len: 4_096\nrevision: null\n"
        "mm-processor-kwargs: {model: 1, do_resize: no}\n"
        "override-generation-config: {temperature: 1e-3}\n"
    )
    assert settings.given() == {
        "tokenizer": "010",
        "port": 8000,
        "served_model_name": ["0x1F40"],
        "step_timeout": 90,
        "enforce_eager": True,
        "max_model_len": 4096,
        "mm_processor_kwargs": {"model": 1, "do_resize": False},
        "override_generation_config": {"temperature": 0.001},
    }


@pytest.mark.parametrize("value", [1.1, False, datetime.date(2024, 5, 1)])
def test_text_that_serve_s_own_reader_has_retyped_is_told_to_take_quotes(value):
    with pytest.raises(StartError, match=r"--revision .*put it in quotes"):
        parse_settings({"revision": value})
