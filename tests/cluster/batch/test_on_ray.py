"""One real Ray cluster, laid out as a manifest says, with that manifest's Serve config on it."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
import time

import pandas as pd
import psutil
import pytest
import requests
import yaml

from podserve.worker.backend.compilation.cache_stores import default_folder
from tests.support.batches import read_rows, request, write_lines
from tests.support.kuberay import SECRET, container_of, free_port, groups_of, manifest, run_pods
from tests.support.launcher import podserve
from tests.support.models import tiny_model
from tests.support.pictures import draw, image_part, text_part
from tests.support.server import ROOT, Server, wait_for
from tests.support.vision_models import tiny_idefics3

pytestmark = pytest.mark.slow

CHAT = "/v1/chat/completions"
# The server takes one chip of the host, and a batch's own worker another.
ENGINE = [
    *("--tpu", "v6e-4", "--tensor-parallel-size", "1", "--max-model-len", "256"),
    *("--max-num-seqs", "4", "--max-num-batched-tokens", "16"),
]
# The nodes share this machine's temporary folder, as pods share a claim.
CLAIM = ["--cache-claim", "shared", "--download-dir", tempfile.gettempdir()]
CLAIM += ["--compile-cache", default_folder()]
GREEDY = {"temperature": 0, "max_tokens": 6}


@pytest.fixture(scope="module")
def service():
    return manifest(
        tiny_idefics3(), *ENGINE, *CLAIM, "--port", free_port(), "--check-recompilation"
    )


@pytest.fixture(scope="module")
def pods(service):
    with run_pods(service, "v6e-4") as running:
        yield running


@pytest.fixture(scope="module")
def server(service, pods, tmp_path_factory):
    """Ready when the ingress pods' probe says so."""
    config = service["spec"]["serveConfigV2"].replace("device: tpu", "device: cpu")
    path = tmp_path_factory.mktemp("serve") / "config.yaml"
    path.write_text(config.replace("0.0.0.0", "127.0.0.1"))
    finish(pods, "serve", "deploy", "--address", pods.dashboard, path)

    def is_running():
        (application,) = ask(pods, "/api/serve/applications/")["applications"].values()
        assert application["status"] != "DEPLOY_FAILED", application
        return application["status"] == "RUNNING"

    wait_for(is_running, "the Serve application", 800)
    url = f"http://127.0.0.1:{yaml.safe_load(config)['http_options']['port']}"
    return Server(url, str(tiny_idefics3()), api_key=SECRET["api-key"])


def ask(pods, path):
    """The dashboard's answer. Polling it without a pause would starve the cluster."""
    time.sleep(0.5)
    with requests.Session() as http:
        http.trust_env = False
        http.headers["authorization"] = f"Bearer {pods.env['RAY_AUTH_TOKEN']}"
        return http.get(pods.dashboard + path, timeout=120).json()


def start(pods, program, *words, **options):
    env = pods.env | {"RAY_ADDRESS": pods.address}
    return podserve(*words, program=[shutil.which(program, path=env["PATH"])], env=env, **options)


def finish(pods, *words, code=0, **options):
    with start(pods, *words, **options) as command:
        assert command.process.wait(800) == code, command.output()
        return command.output()


def submission(pods, entrypoint):
    """Through a shell, as KubeRay's submitter pod does it."""
    command = f"ray job submit --address {pods.dashboard} --working-dir . -- {entrypoint}"
    return "bash", "-c", f"unset RAY_ADDRESS; {command}"


def submit(pods, folder, entrypoint):
    return finish(pods, *submission(pods, entrypoint), cwd=folder)


def living_actors(pods, kind):
    actors = ask(pods, "/api/v0/actors?limit=1000")["data"]["result"]["result"]
    return [each for each in actors if each["state"] == "ALIVE" and re.search(kind, each["name"])]


def comparable(value):
    """Ids, times and cache hits differ between runs, and logprobs differ by rounding."""
    if isinstance(value, dict):
        varying = ("id", "created", "prompt_tokens_details")
        return {key: comparable(each) for key, each in value.items() if key not in varying}
    return [*map(comparable, value)] if isinstance(value, list) else Near(value)


class Near:
    def __init__(self, value):
        self.value = value

    def __eq__(self, other):
        is_float = isinstance(self.value, float)
        return other.value == (pytest.approx(self.value, abs=1e-3) if is_float else self.value)

    def __repr__(self):
        return repr(self.value)


def test_the_manifests_serve_config_answers_as_soon_as_serve_calls_it_running(server):
    assert server.get("/health").status_code == 200
    assert (
        server.complete(prompt="Hello", ignore_eos=True, **GREEDY)["usage"]["completion_tokens"]
        == 6
    )
    assert Server(server.url, server.model, api_key="wrong").get("/v1/models").status_code == 401


def test_only_workers_run_on_tpu_pods_and_nothing_of_podserve_on_the_head(server, pods):
    group_of = {node["id"]: node["group"] for node in pods.nodes}

    def groups(kind):
        return [group_of[actor["node_id"]] for actor in living_actors(pods, kind)]

    assert groups("/scheduler$") == groups("/supervisor$") == ["ingress"]
    assert groups("worker") == ["tpu"]
    assert groups("SERVE_REPLICA") == ["ingress", "ingress"]
    assert len({actor["node_id"] for actor in living_actors(pods, "SERVE_REPLICA")}) == 2
    assert "tpu" not in groups("SERVE_PROXY")


def test_the_pods_probes_pass_without_any_key(service, server, pods):
    groups, stranger = groups_of(service), Server(server.url, server.model)
    del stranger.http.headers["authorization"]
    probe = container_of(groups["ingress"])["readinessProbe"]["httpGet"]
    wait_for(lambda: stranger.get(probe["path"]).ok, "the ingress probe")
    probe = container_of(groups["tpu"])["readinessProbe"]["httpGet"]
    assert stranger.http.get(f"http://127.0.0.1:{pods.nodes[-1]['agent_port']}{probe['path']}").ok


@pytest.mark.skipif(not shutil.which("wget"), reason="the probe needs wget")
def test_a_jobs_probe_of_the_head_passes_without_rays_token(pods):
    job = manifest("m", *ENGINE, "--kind", "job", "-i", "gs://b/in", "-o", "gs://b/out")
    (submitter,) = job["spec"]["submitterPodTemplate"]["spec"]["containers"]
    env = {
        "PATH": pods.env["PATH"],
        "RAY_DASHBOARD_ADDRESS": pods.dashboard.removeprefix("http://"),
    }
    assert subprocess.run(submitter["livenessProbe"]["exec"]["command"], env=env).returncode == 0


def test_ray_job_submit_gives_the_rows_that_http_gives(server, pods, tmp_path):
    for name in ("worker", "scheduler", "cluster", "protos"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the user has such a file too')\n")
    question = [{"role": "user", "content": "Yes or no?"}]
    picture = [{"role": "user", "content": [image_part(draw()), text_part("What is it?")]}]
    sent = [
        request("plain", prompt="Un café", model=server.model, **GREEDY),
        request("sampled", prompt=["a", "b"], n=2, seed=3, temperature=1, max_tokens=6),
        request("scored", prompt="Some text", echo=True, logprobs=2, **GREEDY),
        request("chat", CHAT, messages=question, logprobs=True, top_logprobs=2, **GREEDY),
        request("image", CHAT, messages=picture, **GREEDY),
        request(
            "choice",
            CHAT,
            messages=question,
            structured_outputs={"choice": ["yes", "no"]},
            **GREEDY,
        ),
        request("long", prompt="word " * 200),
        request("other-model", prompt="x", model="gpt-4o"),
    ]
    unsent = [
        '{"custom_id": "broken", "body": {',
        request("moderation", "/v1/moderations", input="x"),
        request("streamed", prompt="x", stream=True),
        request("plain", prompt="again"),
    ]
    source = write_lines(tmp_path / "in.jsonl", [*sent[:4], "", *unsent, *sent[4:]])
    output = tmp_path / "the rows.jsonl"
    job = ("--kind", "job", "-i", source, "-o", output, "--device", "cpu", "--enforce-eager")
    log = submit(
        pods, tmp_path, manifest(server.model, *ENGINE, *CLAIM, *job)["spec"]["entrypoint"]
    )

    rows = sorted(read_rows(output), key=lambda row: int(row["id"].rpartition("_")[2]))
    for row, each in zip(rows[:4] + rows[8:], sent, strict=True):
        over_http = server.post(each["url"], **each["body"])
        assert row["custom_id"] == each["custom_id"]
        assert row["response"]["status_code"] == over_http.status_code
        assert comparable(row["response"]["body"]) == comparable(over_http.json())
    errors = [(row["custom_id"], row["error"]["line"]) for row in rows if row["error"]]
    assert errors == [
        *[("broken", 6), ("moderation", 7), ("streamed", 8), ("plain", 9)],
        *[("long", 12), ("other-model", 13)],
    ]
    assert re.search(r"Batch complete: 12 rows.*\n +succeeded +6\n +failed +6\n", log)


@pytest.mark.long
def test_a_batch_outlives_its_worker_and_resumes_after_it_is_killed(server, pods, tmp_path):
    size, output = 160, tmp_path / "out.jsonl"
    body = {"max_tokens": 24, "temperature": 1, "ignore_eos": True}
    sent = [request(index, prompt="Count:", seed=index, **body) for index in range(size)]
    files = ("-i", write_lines(tmp_path / "in.jsonl", sent), "-o", output)

    def stored():
        return output.read_bytes().count(b"\n") if output.exists() else 0

    wait_for(lambda: not living_actors(pods, "^job-"), "earlier jobs to leave")
    own = (server.model, *ENGINE, "--device", "cpu", "--enforce-eager")
    with start(pods, "podserve", "batch", *own, *files) as first:
        first.wait_for_output("160 requests")
        (worker,) = wait_for(lambda: living_actors(pods, "^job-.*worker"), "its worker", 800)
        wait_for(lambda: stored() or first.process.poll() is not None, "a first row", 800)
        os.kill(worker["pid"], signal.SIGKILL)
        wait_for(lambda: worker not in living_actors(pods, "^job-.*worker"), "its loss")
        # More than the requests that can have been answered and not yet stored.
        enough = stored() + 20
        wait_for(lambda: stored() >= enough or first.process.poll() is not None, "more rows", 800)
        first.stop(signal.SIGKILL)
    kept = output.read_bytes()[:-40]
    output.write_bytes(kept)
    done = stored()
    assert 0 < done < size - 1
    wait_for(lambda: not living_actors(pods, "^job-"), "the killed job's workers to be freed")

    before = server.metric("podserve:batch_requests_total")
    assert f"{done} are done already" in finish(pods, "podserve", "batch", "--attach", *files)
    assert server.metric("podserve:batch_requests_total") - before == size - done
    assert output.read_bytes().startswith(kept.rpartition(b"\n")[0])
    rows = read_rows(output)
    assert sorted(row["custom_id"] for row in rows) == list(range(size))
    assert not any(row["error"] for row in rows)
    for row in rows[::8]:
        expected = server.complete(**sent[row["custom_id"]]["body"])
        assert row["response"]["body"]["choices"] == expected["choices"]

    whole = output.read_bytes()
    assert "nothing left to do" in finish(pods, "podserve", "batch", *own, *files)
    refusal = finish(pods, "podserve", "batch", tiny_model(), *ENGINE, *files, code=1)
    assert "another model" in refusal and output.read_bytes() == whole


def test_a_parquet_job_that_is_killed_twice_has_one_row_for_each_input_row(server, pods, tmp_path):
    size, output = 160, tmp_path / "out" / "rows.parquet"
    prompts = [None if index == 7 else f"Count from {index}:" for index in range(size)]
    table = pd.DataFrame({"Key": [f"{size - index:04}" for index in range(size)], "text": prompts})
    (folder := tmp_path / "job").mkdir()
    table.to_parquet(folder / "in.parquet", row_group_size=50)
    defaults = {"max_tokens": 24, "temperature": 1, "seed": 1, "ignore_eos": True}
    flags = ["--prompt-column", "text", "--id-column", "key", "--request-defaults"]
    words = ["podserve", "batch", "--attach", "-i", "in.parquet", "-o", str(output), *flags]
    entrypoint = shlex.join([*words, json.dumps(defaults)])

    def stored():
        return sum(part.read_bytes().count(b"\n") for part in output.parent.glob("*.parts/*.jsonl"))

    def kill_the_batch():
        """Of the cluster's processes, it alone holds this output's lock."""
        (batch,) = (
            process
            for process in psutil.Process(pods.pid).children(recursive=True)
            if process.name() == "podserve"
            and f"{output}.parts/lock" in (file.path for file in process.open_files())
        )
        batch.kill()

    for _ in range(2):
        enough = stored() + 10
        with start(pods, *submission(pods, entrypoint), cwd=folder) as job:
            wait_for(lambda: stored() >= enough or job.process.poll() is not None, "rows", 800)  # noqa: B023
            assert job.process.poll() is None, job.output()
            kill_the_batch()
            assert job.process.wait(800) != 0
        assert not output.exists()
    done = stored()
    assert f"{done} are done already" in submit(pods, folder, entrypoint)

    rows = pd.read_parquet(output)
    assert rows["id"].tolist() == table["Key"].tolist()
    assert rows["error"].dropna().to_dict() == {7: "Row 8: The prompt is empty."}
    assert [path.name for path in output.parent.iterdir()] == [output.name]
    for index in range(0, size, 20):
        expected = server.complete(prompt=prompts[index], **defaults)["choices"][0]
        assert rows["text"][index] == expected["text"]


def test_attach_refuses_a_model_that_the_server_does_not_have(server, pods, tmp_path):
    files = ("-i", ROOT / "examples/requests.jsonl", "-o", tmp_path / "out.jsonl")
    refusal = finish(pods, "podserve", "batch", "another/model", "--attach", *files, code=1)
    assert f"has {server.model}, not another/model" in refusal


@pytest.mark.long
def test_the_example_job_script_attaches_and_gets_what_http_gives(server, pods):
    log = submit(pods, ROOT / "examples", "python job_script.py --attach")
    expected = server.complete(prompt="The capital of France is", max_tokens=8, temperature=0)
    assert f"completion: {expected['choices'][0]['text']!r}\n" in log
    assert len(re.findall(r"^(positive|negative): ", log, re.M)) == 2


@pytest.mark.long
def test_the_ray_data_example_labels_its_rows_and_reports_the_bad_one(server, pods):
    log = submit(pods, ROOT / "examples", "python ray_data.py")
    assert len(re.findall(r"^00[12]: (positive|negative)$", log, re.M)) == 2, log
    assert "003: chats[2]: " in log


def test_a_tpu_pods_stop_hook_ends_once_its_worker_has_left(service, server, pods):
    """This ends the server, so it comes last."""
    *shell, script = container_of(groups_of(service)["tpu"])["lifecycle"]["preStop"]["exec"][
        "command"
    ]
    # All nodes share this machine, so the hook is told which one it is on.
    node = pods.nodes[-1]
    script = script.replace("drain-node", f"drain-node --node-id {node['id']}")
    script = script.replace("localhost:52365", f"127.0.0.1:{node['agent_port']}")
    if not shutil.which("wget"):
        pytest.skip("the hook needs wget")
    with start(pods, *shell, script) as hook:
        # With no successor, the last replica serves on, and the hook holds its pod open.
        wait_for(lambda: server.status()["replicas"][0]["state"] == "draining", "the drain")
        assert server.complete(prompt="Hello", **GREEDY)["usage"]["completion_tokens"]
        assert hook.process.poll() is None
        finish(pods, "podserve", "stop", "--now")
        assert hook.process.wait(120) == 0, hook.output()
