"""The table of shapes, and the size of the KV pool."""

import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from podserve.cluster.config.parallel import make_parallel_config
from podserve.cluster.config.parsing import parse_settings
from podserve.cluster.config.sizing.memory import machine_memory
from podserve.cluster.config.sizing.shapes import Sizer, token_buckets
from podserve.protos.errors import StartError
from podserve.worker.backend.tpu.kernel_limits import fits_schedule
from podserve.worker.models.spec import ModelSpec
from tests.support.deployments import production_decoder

GIB = 1 << 30
SMOLLM = production_decoder("smollm-135m")
LLAMA_8B = production_decoder("llama-8b")


def sizer(decoder=SMOLLM, **given):
    settings = parse_settings({"device": "auto" if "tpu" in given else "cpu"}, given)
    return Sizer(settings, ModelSpec("llama", decoder), make_parallel_config(settings))


def shapes_of(decoder=SMOLLM, **given):
    return sizer(decoder, **given).choose()[0]


@pytest.mark.parametrize(
    ("budget", "gap", "buckets"),
    [
        (1, 0, [16]),
        (93, 0, [16, 32, 64, 128]),
        (128, 0, [16, 32, 64, 128]),
        (317, 0, [16, 32, 64, 128, 256, 512]),
        (317, 64, [16, 32, 64, 128, 192, 256, 320]),
        (100, 512, [16, 32, 64, 128]),
        (100, 50, [16, 32, 82, 132]),
    ],
)
def test_token_buckets_end_with_the_first_that_reaches_the_budget(budget, gap, buckets):
    assert token_buckets(budget, gap) == buckets


@examples(derandomize=True, deadline=None, max_examples=150, database=None)
@given(
    tpu=st.sampled_from([None, "v5e-4", "v6e-1", "v6e-16", "v5p-8", "tpu7x-8"]),
    budget=st.integers(1, 3000),
    seqs=st.none() | st.integers(1, 3000),
    context=st.none() | st.integers(2, 131072),
    gap=st.sampled_from([0, 50, 64, 512]),
    share=st.sampled_from([0.3, 0.6, 0.9, 1.0]),
)
def test_every_table_holds_what_it_promises(tpu, budget, seqs, context, gap, share):
    flags = {
        "max_num_batched_tokens": budget,
        "max_num_seqs": seqs and min(seqs, budget),
        "max_model_len": context,
        "token_padding_gap": gap,
        "gpu_memory_utilization": share,
    }
    sized = sizer(LLAMA_8B, **flags, **({"tpu": tpu} if tpu else {}))
    try:
        shapes, _ = sized.choose()
    except StartError:
        longest = sized.longest_context()
        assert longest < (context or 1)
        assert not longest or sized.fit_error(longest) is None
        assert sized.fit_error(max(2, longest + 1))
        return
    for buckets, limit in [
        (shapes.token_buckets, budget),
        (shapes.row_buckets, shapes.max_num_seqs),
    ]:
        assert list(buckets) == sorted(set(buckets))
        assert [bucket >= limit for bucket in buckets] == [False] * (len(buckets) - 1) + [True]
    assert all(bucket < 16 for bucket in shapes.decode_buckets)
    assert shapes.max_num_seqs <= budget
    assert shapes.max_model_len == (context or shapes.max_model_len)
    assert 0 <= shapes.pages_per_slot * shapes.page_size - shapes.max_model_len < shapes.page_size
    assert shapes.num_pages > shapes.pages_per_slot
    if tpu:
        (memory,) = sized.memories(shapes)
        assert fits_schedule(shapes)
        assert 0 <= sized.budget() - memory.total(shapes) < memory.pages[0]


def test_a_cpu_pool_is_modest_and_no_more_than_full_slots_need():
    page_bytes = 16 * 30 * 2 * 3 * 64 * 4
    assert 1.49 * GIB < shapes_of().num_pages * page_bytes < 1.51 * GIB
    assert shapes_of(max_num_seqs=3, max_model_len=100).num_pages == 1 + 3 * 7


def test_the_override_counts_pages_that_requests_can_use():
    shapes = shapes_of(num_gpu_blocks_override=32, block_size=8, max_model_len=256)
    assert (shapes.num_pages, shapes.page_size, shapes.pages_per_slot) == (33, 8, 32)


def test_a_cpu_pool_must_fit_the_container_beside_the_weights(monkeypatch, tmp_path):
    (tmp_path / "memory.max").write_text(f"{GIB}\n")
    monkeypatch.setattr(
        "podserve.cluster.config.sizing.memory._MEMORY_LIMITS", [tmp_path / "memory.max"]
    )
    monkeypatch.setattr(
        "podserve.cluster.config.sizing.shapes.machine_memory", machine_memory.__wrapped__
    )
    # The weights take 513 MiB, and a page 720 KiB.
    assert shapes_of(num_gpu_blocks_override=550).num_pages == 551
    with pytest.raises(StartError, match=r"800 takes 0\.55 GiB.*memory of 1\.00 GiB"):
        shapes_of(num_gpu_blocks_override=800)


def test_the_model_s_context_is_lowered_with_a_notice_and_the_user_s_is_not():
    shapes, notices = sizer(num_gpu_blocks_override=16).choose()
    assert shapes.max_model_len == 256
    assert "lowered from 8,192 to 256" in notices[0]
    with pytest.raises(StartError, match=r"holds 256 tokens.*Use --max-model-len 256 or"):
        shapes_of(num_gpu_blocks_override=16, max_model_len=257)
    assert sizer().choose()[1] == []


def test_padded_heads_are_counted_in_a_tpu_s_pool():
    sized = sizer(tpu="v5e-1", max_model_len=100)
    shapes, _ = sized.choose()
    # Three KV heads of 64 are stored as three of 128.
    pool_bytes = shapes.num_pages * shapes.page_size * 30 * 2 * 3 * 128 * 2
    assert 12.5 * GIB < pool_bytes < 0.9 * 15.75 * GIB


@pytest.mark.parametrize(
    ("context", "seqs", "page_size"),
    [(100, 128, 16), (2048, 128, 128), (32768, 128, 256), (131072, 128, 256), (100000, 256, 512)],
)
def test_a_tpu_s_pages_suit_the_kernel(context, seqs, page_size):
    shapes = shapes_of(LLAMA_8B, tpu="v6e-8", max_model_len=context, max_num_seqs=seqs)
    assert shapes.page_size == page_size


def test_more_chips_than_kv_heads_replicate_them():
    assert shapes_of(tensor_parallel_size=3).num_pages == shapes_of().num_pages
    pages = [sizer(LLAMA_8B, tpu=tpu) for tpu in ("v6e-4", "v6e-8", "v6e-16")]
    four, eight, sixteen = (each.memories(each.shapes(4096))[0].pages[0] for each in pages)
    assert four == 2 * eight == 2 * sixteen


@pytest.mark.parametrize(
    ("size", "padded"), [(2, "12 and 4"), (3, None), (4, "12 and 4"), (8, "16 and 8"), (9, None)]
)
def test_heads_that_do_not_divide_are_padded_with_a_notice(size, padded):
    _, notices = sizer(SMOLLM, tensor_parallel_size=size, max_model_len=64).choose()
    notice = (
        f"The model's 9 attention heads and 3 KV heads do not divide among {size} devices, so they "
        f"are padded to {padded}."
    )
    assert notices == ([notice] if padded else [])


@pytest.mark.parametrize(
    ("decoder", "flags", "message"),
    [
        (SMOLLM, {"tensor_parallel_size": 10}, r"9 attention heads.*-size 9 or less\.$"),
        (SMOLLM, {"tpu": "v6e-16"}, r"size of 16.*--tensor-parallel-size 1 or 2 or 4\.$"),
        (SMOLLM, {"pipeline_parallel_size": 31}, "30 layers"),
        (SMOLLM, {"max_model_len": 8193}, "Use 8192 or less"),
        (SMOLLM, {"max_num_batched_tokens": 4096, "token_padding_gap": 1}, "Raise it"),
        (SMOLLM, {"tpu": "v6e-1", "block_size": 24}, "does not suit the TPU kernel"),
        (SMOLLM, {"tpu": "v6e-1", "block_size": 1024}, r"Use 16 or .* or 512\."),
        (SMOLLM, {"tpu": "v5e-1", "num_gpu_blocks_override": 10**6}, "a device's \\d+ pages"),
        (SMOLLM, {"num_gpu_blocks_override": 1 << 24}, r"11520\.00 GiB.*this machine's memory"),
        (SMOLLM, {"num_gpu_blocks_override": 10**5, "block_size": 4096}, "machine's memory"),
        (SMOLLM, {"tpu": "v5e-1", "device": "cpu", "num_gpu_blocks_override": 1 << 24}, "memory"),
        (LLAMA_8B, {"tpu": "v5e-1"}, r"weights of 14\.96 GiB.*--quantization int8"),
        (
            LLAMA_8B,
            {"tpu": "v6e-8", "block_size": 16, "max_model_len": 32768},
            r"kernel's schedule.*--max-model-len 14336 or a lower --max-num-seqs.* no --block-size",
        ),
    ],
)
def test_sizes_that_cannot_work_are_refused_with_those_that_would(decoder, flags, message):
    with pytest.raises(StartError, match=message):
        shapes_of(decoder, **flags)
