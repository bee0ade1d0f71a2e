"""Replicas that span hosts, or share one, on a Ray cluster with fake TPU hosts."""

import json
import os
import signal
import sys

import pytest

from tests.support import faults
from tests.support.faults import PATIENCE, PLAIN, pids, replicas, rigged, wait_for, wait_until_ready
from tests.support.hub import TOKEN, serve_hub
from tests.support.launcher import flags, podserve
from tests.support.models import greedy, reference, tiny_model
from tests.support.streams import Stream

pytestmark = pytest.mark.slow

ENGINE = """
import json, sys, time
from podserve.cluster.runtime.launcher.engine import start_engine
from podserve.cluster.config.parsing import parse_settings
from podserve.protos.errors import StartError
try:
    with start_engine(parse_settings(json.loads(sys.argv[1]))):
        print("warm", flush=True)
        time.sleep(3600)
except StartError as error:
    sys.exit(f"refused: {error}")
"""


def engine(cluster, **settings):
    """A job's own workers, without Serve."""
    settings = json.dumps(faults.SMALL | {"model": str(tiny_model()), "device": "cpu"} | settings)
    return podserve(settings, program=[sys.executable, "-c", ENGINE], env=cluster.env)


class TestOneReplicaOnTwoHosts:
    """A detached server of a gated model. Only the launcher has the hub token and the API key."""

    @pytest.fixture(scope="class")
    def slices(self, cluster, tmp_path_factory):
        hosts = {
            name: cluster.add_tpu_host("v5p-16", name[0], int(name[1])) for name in ["a1", "b0"]
        }
        settings = flags(**faults.SMALL, device="cpu", tpu="v5p-16", port=0)
        with serve_hub() as hub:
            hub.push("org/gated", {file.name: file.read_bytes() for file in tiny_model().iterdir()})
            hub.gated.add("org/gated")
            env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, "PODSERVE_API_KEY": "sesame"}
            settings += ["--download-dir", tmp_path_factory.mktemp("cache"), "--detach"]
            with podserve("serve", "org/gated", *settings, env=cluster.env | env) as command:
                waiting = command.wait_for_output("Replica 0 waits for (.*)")[1]
                hosts["a0"] = cluster.add_tpu_host("v5p-16", "a", 0)
                server = command.server(api_key="sesame")
                assert command.process.wait(PATIENCE) == 0
            yield server, hosts, waiting
        for host in hosts.values():
            cluster.remove_node(host)
        cluster.wait_until_empty()

    def test_it_says_what_it_waits_for(self, slices):
        assert slices[2] == "a free v5p-16 slice (a has 1 of 2 hosts, b has 1 of 2 hosts)"

    def test_it_holds_the_whole_slice_in_host_order(self, slices, cluster):
        server, hosts, _ = slices
        (replica,) = wait_until_ready(server, 1)
        assert [worker["node"] for worker in replica["workers"]] == [hosts["a0"], hosts["a1"]]
        assert cluster.reserved() == [[{"TPU": 4, "TPU-v5p-16-head": 1}, {"TPU": 4}]]

    def test_the_launchers_key_guards_an_ingress_on_another_node(self, slices):
        server = slices[0]
        assert (
            server.http.get(f"{server.url}/v1/models", headers={"authorization": None}).status_code
            == 401
        )

    def test_serves_list_of_routes_needs_the_key_and_its_probe_does_not(self, slices):
        server, keyless = slices[0], {"authorization": None}
        assert server.http.get(f"{server.url}/-/routes", headers=keyless).status_code == 401
        assert server.http.get(f"{server.url}/-/healthz", headers=keyless).status_code == 200

    def test_both_hosts_run_the_same_graphs(self, slices, cluster):
        server, prompt = slices[0], list(range(10, 30))
        for logprobs in (None, 2, None, 0):
            body = PLAIN | {"prompt": prompt, "max_tokens": 6, "logprobs": logprobs}
            text = server.complete(**body)["choices"][0]["text"]
        expected = server.post("/detokenize", tokens=greedy(tiny_model(), prompt, 6)).json()
        assert text == expected["prompt"]
        first, second = (cluster.rig / f"{pid}.graphs" for pid in pids(replicas(server)))
        wait_for(lambda: first.read_text() == second.read_text(), "the hosts to agree")
        assert 0 < first.read_text().count("logprobs") < first.read_text().count("sample")

    def test_each_host_holds_half_of_the_weights_and_they_answer_as_transformers(self, slices):
        server = slices[0]
        stream = Stream(server, faults.greedy_body(list(range(10, 50)), 8))
        faults.assert_equals_transformers(server, tiny_model(), stream)
        whole = 4 * reference(tiny_model()).num_parameters()
        shares = [worker["weight_bytes"] / whole for worker in replicas(server)[0]["workers"]]
        assert shares == pytest.approx([0.5, 0.5], abs=0.01)

    def test_one_dead_host_has_all_hosts_rebuilt(self, slices, cluster):
        server = slices[0]
        (before,) = wait_until_ready(server, 1)
        with rigged(cluster, "stuck"):
            os.kill(before["workers"][1]["pid"], signal.SIGKILL)
            faults.wait_for_health(server, 503)
        faults.wait_for_health(server, 200)
        (after,) = wait_until_ready(server, 1)
        assert not pids([before]) & pids([after])
        assert [w["node"] for w in after["workers"]] == [w["node"] for w in before["workers"]]
        assert len(cluster.actors("/worker-")) == 2

    def test_a_second_server_is_refused(self, slices, cluster):
        with podserve("serve", tiny_model(), "--device=cpu", env=cluster.env) as command:
            assert command.process.wait(PATIENCE) == 1
            assert "`podserve stop`" in command.output().splitlines()[-1]
        assert slices[0].get("/health").ok

    def test_stop_ends_it_and_frees_the_slice(self, slices, cluster):
        """It ends the class's server, so it comes last."""
        with rigged(cluster, "slow"):
            stream = Stream(slices[0], PLAIN | {"max_tokens": 20}).wait_until_flowing()
            with podserve("stop", env=cluster.env) as command:
                assert command.process.wait(PATIENCE) == 0
        assert stream.join().is_complete
        cluster.wait_until_empty()


def test_replicas_split_a_host_and_end_with_a_killed_job(cluster):
    host = cluster.add_tpu_host("v6e-8", "lone")
    with engine(cluster, tpu="v6e-8", tensor_parallel_size=1, replicas=2) as job:
        job.wait_for_output("warm")
        workers = cluster.actors("/worker-")
        seen = [json.loads((cluster.rig / f"{w['pid']}.json").read_text()) for w in workers]
        assert [worker["node"] for worker in workers] == [host, host]
        assert sorted(each["TPU_VISIBLE_CHIPS"] for each in seen) == ["0", "1"]
        job.stop(signal.SIGKILL)
    cluster.wait_until_empty()
    cluster.remove_node(host)


def test_start_up_has_a_deadline_and_attempts_back_off(cluster):
    with rigged(cluster, "stuck"), engine(cluster, startup_timeout=0.5) as job:
        assert job.process.wait(PATIENCE) == 1
        output = job.output()
    assert output.index("Rebuilding it in 1 s") < output.index("Rebuilding it in 2 s")
    assert output.endswith("3 times: it was not warm after --startup-timeout 0.5 s.\n")
    cluster.wait_until_empty()


def test_a_start_outlasts_an_outage_of_the_store(cluster):
    (cluster.rig / "outage").write_text("The store answered 503.")
    with engine(cluster) as job:
        job.wait_for_output("The store answered 503. Rebuilding it in 1 s")
        (cluster.rig / "outage").unlink()
        job.wait_for_output("warm")
    cluster.wait_until_empty()


def test_rays_dashboard_is_not_given_a_key_from_the_command_line(cluster):
    words = ["serve", "/no/such/model", "--api-key", "sesame", "--port", 0]
    with podserve(*words, env=cluster.env) as command:
        assert command.process.wait(PATIENCE) == 1
    assert "podserve serve" in str(cluster.entrypoints())
    assert "sesame" not in str(cluster.entrypoints())
