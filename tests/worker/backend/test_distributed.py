"""Tensor parallelism between two processes of two CPU devices each, with gloo's collectives."""

import ipaddress
import os
import re
import time
from dataclasses import replace
from unittest import mock

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file

from podserve.protos.errors import MultiHostStartError
from podserve.worker.backend.device import Device
from podserve.worker.files.model_files import ModelFiles
from podserve.worker.runner import programs
from podserve.worker.weights.checkpoint import Checkpoint
from tests.support.adapters import tiny_adapter
from tests.support.checkpoints import retrained
from tests.support.engine import Engine, generate
from tests.support.lora_engine import assert_as_peft, generate_after_updates
from tests.support.models import (
    assert_generated_as_transformers,
    reference,
    rounded_logprobs,
    tiny_model,
)
from tests.support.mxfp4 import mxfp4_model
from tests.support.sharded import cpu_hosts, results_of
from tests.support.store import serve_store

pytestmark = pytest.mark.slow


def uneven_model():
    """Four divides none of its sizes but the vocabulary. It has every bias."""
    sizes = {"num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 101}
    return tiny_model(hidden_size=54, attention_bias=True, mlp_bias=True, **sizes)


@pytest.fixture(scope="module")
def hosts():
    with cpu_hosts(2, shards=4) as hosts:
        yield hosts


def test_both_hosts_give_the_answers_of_transformers_where_no_size_divides(hosts):
    first, second = hosts.run(generate, uneven_model())
    assert first == second
    assert_generated_as_transformers(uneven_model(), first)


def test_int8_equals_transformers_with_rounded_weights(hosts):
    """The hosts compile from different call stacks, which must not show in their programs."""
    calls = [
        hosts.submit(0, generate, uneven_model(), quantization="int8"),
        hosts.submit(1, generate_late, uneven_model(), [], 0, quantization="int8"),
    ]
    first, second = results_of(calls)
    assert first == second
    assert_generated_as_transformers(uneven_model(), first, rounded_logprobs)


def test_bfloat16_stays_close_to_transformers(hosts):
    first, second = hosts.run(generate, uneven_model(), dtype="bfloat16")
    assert first == second
    assert_generated_as_transformers(uneven_model(), first, tolerance=0.1)


def test_a_host_that_cannot_read_new_weights_leaves_no_other_waiting(hosts, tmp_path):
    model = uneven_model()
    folders = [retrained(model, tmp_path / str(seed), seed) for seed in (1, 2)]
    arguments = (generate_after_updates, model, tiny_adapter(model), folders)
    first, second = results_of([hosts.submit(rank, *arguments, rank == 1) for rank in (0, 1)])
    assert (first[0], second[0]) == (["", ""], ["The store is down.", ""])
    assert_as_peft(folders[1], [*first[1], *second[1]])


def load_from_a_store(model, **settings):
    """The bytes of tensors that it fetched, those of the weights that it holds, and its shards."""
    with serve_store(model) as store:
        files = ModelFiles.locate(store.url)
        store.sent.clear()
        Checkpoint(files).shape("model.norm.weight")
        header = sum(store.sent)
        store.sent.clear()
        loaded = Engine(model, lambda config: replace(config, files=files), **settings).programs
    shards = {
        name: [np.asarray(shard.data) for shard in array.addressable_shards]
        for name, array in loaded.resident.items()
    }
    return sum(store.sent) - header, loaded.weight_bytes(), shards


def test_a_host_fetches_and_holds_only_its_own_shards(hosts):
    model = tiny_model("qwen2")
    saved = load_file(model / "model.safetensors")

    def part(name, axis, count):
        return np.split(saved[f"model.layers.1.{name}"], count, axis)

    expected = {
        "q.weight": part("self_attn.q_proj.weight", 0, 4),
        "down.weight": part("mlp.down_proj.weight", 1, 4),
        "mlp_norm": part("post_attention_layernorm.weight", 0, 1) * 4,
        # Two KV heads on four devices: each goes with the queries that read it.
        "k.bias": [part("self_attn.k_proj.bias", 0, 2)[device // 2] for device in range(4)],
    }
    norms = sum(tensor.nbytes for name, tensor in saved.items() if "norm" in name)
    kv = sum(t.nbytes for name, t in saved.items() if "k_proj" in name or "v_proj" in name)
    half = (sum(tensor.nbytes for tensor in saved.values()) - norms) // 2
    for rank, (fetched, held, shards) in enumerate(hosts.run(load_from_a_store, model)):
        # Each of its two devices has a copy of its KV head, and of the norms.
        assert fetched == half + kv // 2 + norms
        assert held == half + kv // 2 + 2 * norms
        for name, parts in expected.items():
            np.testing.assert_array_equal(shards[f"layers.1.{name}"], parts[2 * rank :][:2])
        # One head's page of 16 tokens.
        assert [cache.shape[2:] for cache in shards["layers.1.cache"]] == [(16, 16)] * 2


@pytest.mark.parametrize(
    "family",
    ["qwen3_moe", *(pytest.param(f, marks=pytest.mark.long) for f in ("mixtral", "granitemoe"))],
)
def test_a_host_fetches_holds_and_runs_only_its_own_experts(hosts, family):
    """Qwen's and Mixtral's are stored one by one, and Granite's stacked."""
    model = tiny_model(family, **({} if family == "qwen3_moe" else {"num_local_experts": 8}))
    first, second = hosts.run(generate, model, enable_expert_parallel=True)
    assert first == second
    assert_generated_as_transformers(model, first)

    saved = load_file(model / "model.safetensors")
    whole = sum(t.nbytes for name, t in saved.items() if re.search(r"norm|router|gate\.w", name))
    half = (sum(tensor.nbytes for tensor in saved.values()) - whole) // 2
    (down,) = (
        x for name, x in reference(model).named_parameters() if re.search(r"1\..*down", name)
    )
    loaded = hosts.run(load_from_a_store, model, enable_expert_parallel=True)
    kv = sum(t.nbytes for name, t in saved.items() if "k_proj" in name or "v_proj" in name)
    for rank, (fetched, _, shards) in enumerate(loaded):
        assert fetched == half + kv // 2 + whole
        own = np.concatenate(shards["layers.1.experts.down"])
        np.testing.assert_array_equal(own, down.detach()[4 * rank :][:4])


@pytest.mark.long
def test_a_host_fetches_its_own_interleaved_experts_once(hosts):
    model, _ = mxfp4_model(tiny_model("gpt_oss", num_local_experts=8, num_key_value_heads=4))
    saved = load_file(model / "model.safetensors")
    whole = sum(t.nbytes for name, t in saved.items() if re.search(r"norm|router|o_proj.b", name))
    half = (sum(tensor.nbytes for tensor in saved.values()) - whole) // 2
    up = saved["model.layers.1.mlp.experts.gate_up_proj_blocks"][:, 1::2].reshape(8, 96, -1)
    loaded = hosts.run(load_from_a_store, model, enable_expert_parallel=True)
    for rank, (fetched, _, shards) in enumerate(loaded):
        assert fetched == half + whole
        own = np.concatenate(shards["layers.1.experts.up"]).view(np.uint8)
        np.testing.assert_array_equal(own, up[4 * rank :][:4])


def test_the_hosts_listen_and_connect_on_loopback_alone(hosts):
    hosts.run(load_from_a_store, tiny_model("qwen2"))
    for pid, ports in zip(hosts.pids, (["coordinator", "gloo"], ["gloo"]), strict=True):
        sockets = psutil.Process(pid).net_connections()
        assert sum(each.status == "LISTEN" for each in sockets) == len(ports)
        ends = {end.ip for each in sockets for end in (each.laddr, each.raddr) if end}
        assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in ends)


def test_gloo_s_thread_alone_may_not_preempt_others(hosts):
    for pid in hosts.pids:
        policies = [os.sched_getscheduler(thread.id) for thread in psutil.Process(pid).threads()]
        assert policies.count(os.SCHED_BATCH) == 1


def generate_late(model, graphs, seconds, **settings):
    """As a host with a cold cache, to which those graphs each take that long to compile."""
    compile_graph = Device.compile

    def compile_slowly(self, build):
        time.sleep(seconds if build().label in graphs else 0)
        return compile_graph(self, build)

    with mock.patch.object(Device, "compile", compile_slowly):
        return generate(model, compile_cache=False, **settings)


@pytest.mark.long
@pytest.mark.parametrize("graph", ["check_collectives[0]", "model[1]"])
def test_a_host_waits_minutes_for_another_that_still_compiles(graph):
    with cpu_hosts(2, shards=2) as hosts:
        calls = [
            hosts.submit(0, generate, uneven_model()),
            hosts.submit(1, generate_late, uneven_model(), [graph], 130),
        ]
        assert_generated_as_transformers(uneven_model(), results_of(calls)[0])


@pytest.mark.timeout(300)
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.long
def test_hosts_with_unlike_numbers_of_cores_work_together():
    """The model is wide enough for XLA to share its operations among threads."""
    model = tiny_model(hidden_size=512, intermediate_size=2048)

    def take_cores_away(hosts):
        os.sched_setaffinity(hosts.pids[1], [min(os.sched_getaffinity(0))])

    with cpu_hosts(2, shards=2, before_joining=take_cores_away) as hosts:
        first, second = hosts.run(generate, model)
    assert first == second
    assert_generated_as_transformers(model, first)


def start(model, fatal=None, **settings):
    """Warms up one graph. The process ends when the function of `programs` named `fatal` is due."""
    with mock.patch.object(programs.Graphs, "table", lambda _: [("model", 1)]):
        if fatal:
            mock.patch(f"{programs.__name__}.{fatal}", lambda *_: os._exit(1)).start()
        Engine(model, enforce_eager=False, **settings)


def assert_not_refused(hosts, fatal, message):
    hosts.submit(1, start, uneven_model(), fatal)
    with pytest.raises(MultiHostStartError, match=message):
        hosts.submit(0, start, uneven_model()).result()


def test_a_peer_s_death_while_the_weights_load_is_no_refusal():
    with cpu_hosts(2, shards=2) as hosts:
        assert_not_refused(hosts, "load_weights", "while the worker loaded: .*Gloo")


@pytest.mark.long
def test_a_peer_s_death_before_the_first_collective_is_no_refusal():
    """gloo waits half a minute for the peer to connect."""
    with cpu_hosts(2, shards=2) as hosts:
        assert_not_refused(hosts, "check_device", "while the worker loaded: .*Gloo")


def test_a_peer_s_death_in_warm_up_is_no_refusal(hosts):
    """It ends the module's hosts, so it comes last."""
    assert_not_refused(hosts, "Programs._run_on_zeros", r"model\[1\] failed .* in warm-up: .*Gloo")
