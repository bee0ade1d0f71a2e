"""Which cache groups a model gets, and how many requests its memory then holds."""

import pytest

from podserve.cluster.plan.report import assess
from podserve.protos.errors import StartError
from tests.support.deployments import deployment


def groups_of(model, **settings):
    report = assess(deployment(model, "v6e-8", **settings), [])
    return [(group.kind, group.layers, group.pool) for group in report.cache_groups]


@pytest.mark.parametrize(
    ("model", "context", "groups"),
    [
        ("gemma-3-27b", 4096, [("full", 10, 0), ("window", 52, 0)]),
        ("gemma-3-27b", 1024, [("full", 62, 0)]),
        # Its two types of layer have heads of different sizes, so they cannot share pages.
        ("gemma-4-26b", 4096, [("full", 5, 0), ("window", 25, 1)]),
        ("mistral-7b", 8192, [("window", 32, 0)]),
        ("qwen3.5-35b", 4096, [("full", 10, 0), ("recurrent", 30, 1)]),
    ],
)
def test_each_layer_is_in_the_group_of_what_it_remembers(model, context, groups):
    assert groups_of(model, max_model_len=context) == groups


@pytest.mark.parametrize("tpu", ["v6e-4", "v6e-8"])
def test_gemma_3_holds_four_times_the_requests_that_full_attention_would(tpu):
    full = {"text_config": {"layer_types": ["full_attention"] * 62}}
    windowed, plain = (
        assess(deployment("gemma-3-27b", tpu, max_model_len=32768, hf_overrides=overrides), [])
        for overrides in ({}, full)
    )
    assert windowed.kv_bytes == pytest.approx(plain.kv_bytes, rel=0.01)
    assert windowed.full_length_requests >= 4 * plain.kv_tokens / 32768 > 4


def test_a_state_has_its_published_size_and_snapshots_only_with_prefix_caching():
    """Qwen3.5-35B has 30 states of 32 heads of 128 by 128, in float32: 60 MiB."""
    for caching, pages in ((False, 64), (True, 256)):
        config = deployment("qwen3.5-35b", "v6e-8", max_num_seqs=64, enable_prefix_caching=caching)
        states = assess(config, []).cache_groups[1]
        assert states.pages == pages
        assert 8 * states.bytes / (pages + 1) == pytest.approx(60 << 20, rel=0.05)


def test_states_take_at_most_half_of_the_memory():
    report = assess(deployment("qwen3.8-27b", "v6e-4", max_num_seqs=1024), [])
    assert report.cache_groups[1].bytes == pytest.approx(report.kv_bytes / 2, rel=0.01)


def test_snapshots_must_be_whole_pages_apart():
    with pytest.raises(StartError, match="--mamba-block-size 100 is not a multiple of the block"):
        deployment("qwen3.5-35b", "v6e-8", mamba_block_size=100)
