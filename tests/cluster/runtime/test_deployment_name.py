"""Which settings replace the workers when a Serve config is deployed again."""

import pytest

from podserve.cluster.runtime.actors.context import deployment_name
from tests.support.deployments import deployment


def config(**settings):
    return deployment("llama-8b", "v6e-4", **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"chat_template": "{{ messages }}", "default_chat_template_kwargs": {"a": 1}},
        {
            "tool_call_parser": "hermes",
            "enable_auto_tool_choice": True,
            "reasoning_parser": "qwen3",
        },
        {"generation_config": "vllm", "override_generation_config": {"top_k": 3}, "seed": 4},
        {"api_key": "sesame", "served_model_name": "other", "allowed_media_domains": "a.example"},
        {"step_timeout": 1, "startup_timeout": 2, "recovery_timeout": 3, "shutdown_timeout": 4},
        {"max_queued_requests": 5, "replicas": 6},
        {"min_replicas": 0, "max_replicas": 7, "scale_down_delay": 8},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_setting_keeps_the_workers_only_if_they_would_be_the_same(settings):
    before, after = config(), config(**settings)
    assert deployment_name("app", after) == deployment_name("app", before)
    assert (after.worker_config(0), after.hello("")) == (before.worker_config(0), before.hello(""))


@pytest.mark.parametrize(
    "settings", [{"max_num_seqs": 8}, {"quantization": "int8"}, {"compile_cache": False}], ids=str
)
def test_a_setting_of_the_workers_replaces_them(settings):
    assert deployment_name("app", config(**settings)) != deployment_name("app", config())
