"""New weights in a running worker, against transformers."""

import shutil
import weakref
from dataclasses import replace

import pytest
import torch

from podserve.protos.engine_state_pb2 import Weights
from podserve.protos.errors import StartError, TransientStartError
from podserve.protos.worker_pb2 import Step
from podserve.worker.files.hub import Snapshot
from podserve.worker.files.model_files import ModelFiles
from podserve.worker.files.serialization import deserialize_files, serialize_files
from podserve.worker.weights.checkpoint import Checkpoint
from podserve.worker.weights.validation import check_weights
from tests.support.adapters import tiny_adapter
from tests.support.checkpoints import retrained
from tests.support.engine import engine_config_for, random_ids
from tests.support.lora_engine import (
    LoraEngine,
    LoraJob,
    ScheduledEngines,
    assert_as_peft,
    weights_of,
)
from tests.support.models import tiny_model

LAST = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def shared_engine():
    return LoraEngine(tiny_model())


@pytest.fixture
def engine(shared_engine):
    yield shared_engine
    assert not update(shared_engine, weights_of(shared_engine.config, tiny_model(), 0))


def update(engine, weights):
    return engine.run(Step(weights=weights)).weights_error


def assert_runs(engine, model):
    assert_as_peft(model, engine.generate(LoraJob(random_ids(12), 2)))


def fail_at(monkeypatch, tensor):
    read = Checkpoint.read

    def failing(self, name, *arguments):
        if name == tensor:
            raise StartError("The store is down.")
        return read(self, name, *arguments)

    monkeypatch.setattr(Checkpoint, "read", failing)


def test_an_update_compiles_nothing_and_frees_each_weight_before_its_successor(
    engine, tmp_path, monkeypatch
):
    assert_runs(engine, tiny_model())
    programs, new, loading, alive = engine.programs, retrained(tiny_model(), tmp_path), [], []
    old = [weakref.ref(programs.resident[name]) for name in programs.graphs.weights()]
    place, before = programs.device.place, programs.compilations_after_warmup()

    def counting(*arguments):
        alive.append(sum(each() is not None for each in old))
        return place(*arguments)

    monkeypatch.setattr(programs.device, "place", counting)
    monkeypatch.setattr(engine.runner.weight_updater, "on_loading", loading.append)
    assert not update(engine, weights_of(engine.config, new, 1))
    assert alive == list(reversed(range(len(old)))) and loading == [True, False]
    assert_runs(engine, new)
    assert programs.compilations_after_warmup() == before


def test_a_failure_halfway_runs_no_tokens_until_the_former_weights_are_back(
    engine, tmp_path, monkeypatch
):
    weights = weights_of(engine.config, retrained(tiny_model(), tmp_path), 1)
    with monkeypatch.context() as patch:
        fail_at(patch, LAST)
        assert update(engine, weights) == "The store is down."
    assert update(engine, weights) == "The store is down."
    with pytest.raises(RuntimeError, match="weights that did not load: The store is down"):
        engine.generate(LoraJob(random_ids(5)))
    assert not update(engine, weights_of(engine.config, tiny_model(), 0))
    assert_runs(engine, tiny_model())


def test_a_trainer_may_save_to_the_same_folder_again(engine, tmp_path):
    folder, config = tmp_path / "latest", engine.config
    first = weights_of(config, retrained(tiny_model(), folder, 1), 1)
    assert not update(engine, first)
    overwritten = weights_of(config, retrained(tiny_model(), folder, 2), 2)
    retrained(tiny_model(), folder, 3)
    assert "model.safetensors has changed" in update(engine, overwritten)

    # Nothing was replaced, so the way back needs no files.
    assert not update(engine, first)
    assert_runs(engine, retrained(tiny_model(), tmp_path / "first", 1))

    pinned = check_weights(deserialize_files(first.files), config.spec)
    assert not update(engine, Weights(id=3, files=serialize_files(pinned)))
    assert_runs(engine, folder)


def test_a_rebuilt_worker_has_its_version_and_its_saved_programs(engine, tmp_path):
    assert_runs(engine, tiny_model())
    new = retrained(tiny_model(), tmp_path / "new")
    weights = weights_of(engine.config, new, 7)
    files = deserialize_files(weights.files)
    rebuilt = LoraEngine(tiny_model(), lambda config: replace(config, files=files, weights_id=7))
    kept = shutil.move(new, tmp_path / "moved")
    assert not update(rebuilt, weights)
    assert_runs(rebuilt, kept)
    assert rebuilt.programs.device.program_counts()["compiled"] == 0


@pytest.mark.parametrize("stages", [1, pytest.param(2, marks=pytest.mark.long)])
def test_the_scheduler_moves_open_sequences_and_their_adapters_to_new_weights(tmp_path, stages):
    model, new = tiny_model(), retrained(tiny_model(), tmp_path)
    replica = ScheduledEngines(model, stages)
    jobs = [LoraJob(random_ids(20), 8, adapter=each) for each in (None, tiny_adapter(model))]
    replica.submit(*jobs)
    replica.run_until(lambda: all(job.output for job in jobs))
    weights = weights_of(replica.config, new, 1)
    replica.change_state(next_weights=weights)
    counts = [len(job.output) for job in jobs]
    replica.change_state(weights=weights, next_weights=None)
    replica.finish()
    for job, count in zip(jobs, counts, strict=True):
        assert 0 < count < 8
        early = {"output": job.output[:count], "logprobs": job.logprobs[:count]}
        late = {"output": job.output[count:], "logprobs": job.logprobs[count:]}
        assert_as_peft(model, [replace(job, max_tokens=count, **early)])
        prompt = job.prompt + early["output"]
        assert_as_peft(new, [replace(job, prompt=prompt, max_tokens=8 - count, **late)])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop(LAST), f"has no tensor {LAST}"),
        (lambda t: t.update({LAST: t[LAST][:-1]}), r"has the shape \[63, 96\] .* \[64, 96\]"),
        (lambda t: t.update({LAST: t[LAST].to(torch.int8)}), "is stored as I8"),
        (lambda t: t.update({"lm_head.weight": torch.ones(512, 64)}), "lm_head differs"),
    ],
    ids=["missing", "shape", "dtype", "untied"],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, edit, message):
    model = tiny_model(tie_word_embeddings=True)
    files = ModelFiles.locate(str(retrained(model, tmp_path, edit=edit)))
    with pytest.raises(StartError, match=message):
        check_weights(files, engine_config_for(model).spec)


def test_a_cut_file_and_a_shard_outside_the_folder_are_refused(tmp_path):
    spec, path = engine_config_for(tiny_model()).spec, tmp_path / "model.safetensors"
    files = ModelFiles.locate(str(retrained(tiny_model(), tmp_path)))
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(StartError, match="is truncated"):
        check_weights(files, spec)
    path.unlink()
    path.with_suffix(".safetensors.index.json").write_text('{"weight_map": {"a": "../b"}}')
    with pytest.raises(StartError, match="outside its folder"):
        check_weights(files, spec)


def test_a_tied_head_may_be_saved_as_a_copy(tmp_path):
    model = tiny_model(tie_word_embeddings=True)

    def add_head(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()

    files = ModelFiles.locate(str(retrained(model, tmp_path, edit=add_head)))
    assert check_weights(files, engine_config_for(model).spec).find_pin("model.safetensors")


def test_the_hub_s_latest_commit_is_taken_and_never_a_cached_one(empty_hub, tmp_path):
    spec = engine_config_for(tiny_model()).spec
    for seed in (1, 2):
        folder = retrained(tiny_model(), tmp_path / "model", seed)
        commit = empty_hub.push("team/ours", {x.name: x.read_bytes() for x in folder.iterdir()})
        files = ModelFiles.locate("team/ours")
        assert files.read_json("config.json") and check_weights(files, spec).revision == commit
    empty_hub.is_down = True
    with pytest.raises(TransientStartError, match="may not be its latest"):
        check_weights(ModelFiles.locate("team/ours"), spec)


def test_pinned_files_survive_their_bytes():
    hub = ModelFiles("hub", "a/b", "c", Snapshot("a/b", "c", endpoint="http://127.0.0.1:1"))
    for files in (hub, engine_config_for(tiny_model()).files):
        assert deserialize_files(serialize_files(files)) == files
