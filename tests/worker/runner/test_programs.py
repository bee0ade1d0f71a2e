"""Nothing compiles after warm-up, and a graph runs only in a step that needs it."""

from dataclasses import replace
from functools import partial

import pytest

from podserve.protos.errors import MultiHostStartError, StartError
from podserve.worker.backend.device import Device
from podserve.worker.runner.programs import RecompilationError
from tests.support.adapters import tiny_adapter
from tests.support.engine import Engine, Job, random_ids
from tests.support.lora_engine import LoraEngine, LoraJob, assert_as_peft
from tests.support.models import tiny_model

EVERY_FEATURE = [
    {},
    {"temperature": 0.7, "top_p": 0.5, "logprobs": 0},
    {"temperature": 1.5, "top_k": 7, "frequency_penalty": 1, "prompt_logprobs": 5},
    {"temperature": 1, "min_p": 0.2, "logit_bias": {9: 2}, "min_tokens": 2, "stop_tokens": [2]},
]


@pytest.fixture(scope="module")
def warm():
    return Engine(tiny_model(), enforce_eager=False, max_num_batched_tokens=19)


def in_bucket(size):
    def before_step(step, _):
        step.token_bucket = size

    return before_step


def test_no_mix_of_requests_compiles_after_warm_up(warm):
    before = warm.programs.device.compilations()
    for count in (1, 2, 3, 4):
        for turn in range(4):
            features = (EVERY_FEATURE * 2)[turn : turn + count]
            warm.generate(*(Job(random_ids(5 + 14 * i), 3, s) for i, s in enumerate(features)))
    assert warm.programs.device.compilations() == before
    assert warm.programs.compilations_after_warmup() == 0
    assert {"logprobs", "penalties", "bias"} <= set(warm.programs.runs)


def test_a_plain_request_runs_none_of_the_optional_graphs(warm):
    warm.generate(*(Job(random_ids(9), 2, features) for features in EVERY_FEATURE))
    before = warm.programs.runs.copy()
    (job,) = warm.generate(Job(random_ids(9), 3))
    # The steps that only decode have no rows to gather.
    each_step = dict.fromkeys(["embed", "model", "logits", "sample"], 3)
    assert warm.programs.runs - before == each_step | {"rows": 1}
    assert job.logprobs == []


@pytest.mark.parametrize(
    "sampling", [{}, {"temperature": 1, "top_k": 5, "top_p": 0.9, "min_p": 0.1}]
)
def test_a_step_uploads_once(warm, monkeypatch, sampling):
    upload, uploads = Device.upload, []
    monkeypatch.setattr(Device, "upload", lambda self, x: uploads.append(x) or upload(self, x))
    warm.generate(Job(random_ids(9), 5, sampling), Job(random_ids(4), 5))
    assert len(uploads) == 5


def test_each_request_gets_its_own_number_of_top_logprobs(warm):
    asked = [{"logprobs": 0}, {}, {"logprobs": 20}, {"logprobs": 2}]
    jobs = warm.generate(*(Job(random_ids(4), 2, sampling) for sampling in asked))
    found = [[len(entry.top_tokens) for entry in job.logprobs] for job in jobs]
    assert found == [[0, 0], [], [20, 20], [2, 2]]


@pytest.mark.parametrize("enforce_eager", [False, True])
def test_a_shape_outside_the_table_is_an_error_that_names_it(warm, enforce_eager):
    engine = Engine(tiny_model()) if enforce_eager else warm
    size = engine.programs.graphs.target.layout(24).size
    with pytest.raises(RecompilationError, match=rf"embed\[24\].*\[{size}\]"):
        engine.generate(Job(random_ids(5)), before_step=in_bucket(24))


def test_the_counter_moves_when_a_shape_is_missing_and_only_the_first_time():
    settings = {"max_num_batched_tokens": 19, "check_recompilation": False}
    engine = Engine(tiny_model(), enforce_eager=False, **settings)
    (expected,) = engine.generate(Job(random_ids(5)))
    assert engine.programs.compilations_after_warmup() == 0
    for _ in range(2):
        (job,) = engine.generate(Job(random_ids(5)), before_step=in_bucket(23))
        assert job.output == expected.output
        assert engine.programs.compilations_after_warmup() == len(["embed", "model", "rows"])


@pytest.mark.long
def test_adapters_and_processed_logprobs_compile_nothing_after_warm_up():
    model = tiny_model()
    processed = partial(replace, logprobs_mode="processed_logprobs")
    engine = LoraEngine(model, processed, enforce_eager=False)
    for count in (1, 2, 3):
        folders = [tiny_adapter(model, seed, r=seed) for seed in range(1, 1 + count)]
        jobs = engine.generate(*(LoraJob(random_ids(9), 3, adapter=each) for each in folders))
        assert_as_peft(model, jobs)
    assert engine.programs.compilations_after_warmup() == 0


def test_a_compile_outside_any_graph_is_caught(warm):
    programs = warm.programs
    with pytest.raises(RecompilationError, match="a slice"), programs.detect_compiles("a slice"):
        programs.device.download(programs.resident["final_norm"][:37])


@pytest.mark.parametrize("name", ["embed", "bias_start"], ids=["outputs", "only updates"])
@pytest.mark.parametrize(
    ("hosts", "error", "kind"),
    [
        (1, RuntimeError("INTERNAL: Core halted"), StartError),
        (1, ValueError("RESOURCE_EXHAUSTED: Out of memory"), StartError),
        (2, RuntimeError("RESOURCE_EXHAUSTED: Out of memory"), StartError),
        (2, RuntimeError("INTERNAL: Core halted"), MultiHostStartError),
    ],
)
def test_a_fault_on_the_device_fails_the_warm_up(name, hosts, error, kind, monkeypatch):
    """As on a TPU, the run is queued without an error, and waiting for its results raises one."""
    compile_graph, wait, spoiled = Device.compile, Device.wait, []

    def compile_faulty(self, build):
        program = compile_graph(self, build)
        return lambda *arguments: spoiled.extend(program(*arguments)) or spoiled[:]

    def wait_faulty(self, arrays):
        if any(array is each for array in arrays for each in spoiled):
            raise type(error)(f"{error}\nframe #0")
        wait(self, arrays)

    monkeypatch.setattr("podserve.worker.runner.graphs.Graphs.table", lambda _: [(name, 1)])
    monkeypatch.setattr(Device, "compile", compile_faulty)
    monkeypatch.setattr(Device, "wait", wait_faulty)
    message = rf"{name}\[1\] failed on the device in warm-up: {error}\."
    with pytest.raises(StartError, match=message) as raised:
        Engine(tiny_model(), partial(replace, hosts_per_stage=hosts), enforce_eager=False)
    assert raised.type is kind
