"""Adapters in a host's memory: read in the background, bounded, and never the wrong ones."""

import queue
import shutil
import threading

import pytest

from podserve.protos.worker_pb2 import Step
from podserve.worker.lora import host_cache
from tests.support.adapters import tiny_adapter
from tests.support.engine import engine_config_for
from tests.support.lora_engine import adapter_of
from tests.support.models import tiny_model


class Host:
    def __init__(self, folder):
        config = engine_config_for(tiny_model(), enable_lora=True, max_cpu_loras=2).worker_config(0)
        self.cache, self.answers = host_cache.HostAdapters(config), queue.SimpleQueue()
        self.cache.on_loaded = self.answers.put
        self.folders = [folder / name for name in "abc"]
        for seed, each in enumerate(self.folders):
            shutil.copytree(tiny_adapter(tiny_model(), seed), each)
        self.adapters = [adapter_of(config, each) for each in self.folders]

    def load(self, *numbers, **fields):
        """The error of each."""
        adapters = [self.adapters[number] for number in numbers]
        self.cache.apply(Step(lora_loads=adapters, **fields))
        errors = {x.digest: x.error for x in (self.answers.get(timeout=300) for _ in adapters)}
        assert len(self.cache) <= 2
        return [errors[each.digest] for each in adapters]


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


def test_no_step_waits_for_a_read_and_a_dropped_one_is_still_answered(host, monkeypatch):
    may_end, adapter = threading.Event(), host.adapters[0]
    monkeypatch.setattr(host_cache, "load_adapter", lambda *_: may_end.wait(300) and {})
    host.cache.apply(Step(number=4, lora_loads=[adapter]))
    with pytest.raises(LookupError):
        host.cache[adapter.digest]
    host.cache.apply(Step(number=5, dropped_loras=[adapter.digest]))
    may_end.set()
    assert host.answers.get(timeout=300).step == 4
    assert len(host.cache) == 0


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "adapter_config.json"])
def test_files_that_were_saved_again_are_an_error_and_not_other_weights(host, name):
    shutil.copy(tiny_adapter(tiny_model(), 1, lora_alpha=1) / name, host.folders[0])
    assert f"{name} has changed" in host.load(0)[0]
    with pytest.raises(LookupError):
        host.cache[host.adapters[0].digest]


def test_a_new_scheduler_finds_adapters_whose_folders_are_gone_until_room_is_needed(host):
    assert host.load(0, 1) == ["", ""]
    shutil.rmtree(host.folders[0])
    shutil.rmtree(host.folders[1])
    host.load(reset=True)
    assert host.load(2, 0, reset=True) == ["", ""]
    assert host.cache[host.adapters[0].digest]
    assert "There is no folder" in host.load(1, dropped_loras=[host.adapters[2].digest])[0]
