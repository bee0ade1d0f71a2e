"""`podserve serve` on a private Ray, as a user runs it."""

import json
import os
import re
import shutil
import signal
import socket
import stat
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support import faults
from tests.support.faults import PATIENCE
from tests.support.launcher import PODSERVE, flags, podserve
from tests.support.models import SMOLLM, greedy, tiny_model
from tests.support.server import wait_for
from tests.support.streams import Stream

MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def running():
    settings = flags(
        check_recompilation=True,
        max_num_seqs=1,
        max_num_batched_tokens=16,
        max_model_len=512,
        port=0,
    )
    with podserve("serve", *settings) as command:
        yield command, command.server()


def refusal(*arguments, **options):
    """The last line of a command that must fail with a message alone, and leave nothing behind."""
    with podserve(*arguments, **options) as command:
        assert command.process.wait(PATIENCE) == 1
        assert not command.family()
        assert "Traceback" not in command.output()
        return command.output().splitlines()[-1]


def gcs_of(command):
    (pid,) = (p for p in command.family() if Path(f"/proc/{p}/comm").read_text() == "gcs_server\n")
    return pid


def test_the_default_model_answers_as_transformers_does(running):
    _, server = running
    reply = server.client.chat.completions.create(
        model=SMOLLM, messages=MESSAGES, temperature=0, max_tokens=7
    )
    chunks = server.client.chat.completions.create(
        model=SMOLLM, messages=MESSAGES, temperature=0, max_tokens=7, stream=True
    )
    prompt = server.post("/tokenize", messages=MESSAGES).json()["tokens"]
    expected = server.post("/detokenize", tokens=greedy(SMOLLM, prompt, 7)).json()["prompt"]
    assert reply.choices[0].message.content == expected
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert "Paris" in expected
    assert server.metric("podserve:compilations_after_warmup_total") == 0


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_request_that_it_prints_works(running):
    command, _ = running
    (line,) = re.findall(r"  (curl .*\n.*)", command.output())
    env = os.environ | {"no_proxy": "127.0.0.1"}
    answer = subprocess.run(line, shell=True, capture_output=True, check=True, env=env).stdout
    assert json.loads(answer)["choices"][0]["message"]["content"]


def test_the_terminal_gets_progress_and_request_lines_and_no_noise(running):
    command, server = running
    response = server.post("/v1/completions", prompt="Hello", max_tokens=1)
    request_id = response.headers["x-request-id"]
    wait_for(lambda: request_id in json.dumps(server.log_lines()), "the request's line")
    output = command.output()
    assert "on CPU, float32" in output
    assert re.search(r"s\] Warming up \S+ \d+/\d+", output)
    assert not re.search(r"pid=|INFO|WARNING|Warning|\x1b", output)


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize(
    "options",
    [
        ["--http2"],
        ["--http2", "-H", "Transfer-Encoding: chunked"],
        ["-H", b"x-request-id: Z\xfcrich"],
        ["-H", b"x-request-timeout-seconds: \xfc", "-H", b"serve_multiplexed_model_id: \xfc"],
    ],
    ids=["http2", "http2 in chunks", "a Latin-1 id", "Latin-1 in Serve's own headers"],
)
def test_the_proxy_passes_on_what_curl_sends(running, options):
    url, body = f"{running[1].url}/v1/completions", '{"prompt": [5, 6, 7], "max_tokens": 1}'
    curl = ["curl", "--noproxy", "*", "--fail-with-body", *options, url, "-d", body]
    answer = subprocess.run(curl, capture_output=True, check=True).stdout
    assert json.loads(answer)["usage"]["prompt_tokens"] == 3


@pytest.mark.parametrize(
    ("start", "piece"),
    [
        (b"GET /health HTTP/1.1\r\nhost: localhost\r\na: ", b"x"),
        (b"GET /health HTTP/1.1\r\nhost: localhost\r\n", b"a: b\r\n"),
        (b"GET /", b"x"),
    ],
    ids=["one header", "many headers", "the path"],
)
def test_the_proxy_closes_a_connection_whose_headers_never_end(running, start, piece):
    url = urlsplit(running[1].url)
    with socket.create_connection((url.hostname, url.port), PATIENCE) as client:
        client.sendall(start)
        with pytest.raises(ConnectionError):
            client.sendall(piece * (40_000_000 // len(piece)))
    assert running[1].get("/health").ok


def test_other_users_cannot_enter_rays_folder(running):
    log = Path(f"/proc/{gcs_of(running[0])}/fd/2").readlink()
    assert log.parent.name == "logs"
    assert 0o700 in [stat.S_IMODE(folder.stat().st_mode) for folder in log.parents[:4]]


def test_a_port_that_another_podserve_has_is_refused(running):
    port = running[1].url.rpartition(":")[2]
    assert f"Port {port} of 127.0.0.1 is in use" in refusal("serve", "--port", port)


def test_ctrl_c_finishes_open_requests_and_leaves_no_process(running):
    """It ends the module's server, so it comes after the tests that use it."""
    command, server = running
    stream = Stream(server, faults.PLAIN | {"max_tokens": 100}).wait_until_flowing()
    (worker,) = faults.pids(faults.replicas(server))
    os.kill(worker, signal.SIGSTOP)
    # A terminal signals the whole process group.
    os.killpg(command.process.pid, signal.SIGINT)
    wait_for(lambda: server.get("/health").status_code != 200, "the drain")
    assert server.get("/health").status_code == 503
    assert server.post("/v1/completions", prompt="a").status_code == 503
    os.kill(worker, signal.SIGCONT)
    assert command.process.wait(PATIENCE) == 0
    assert stream.join().is_complete
    assert not command.family()
    assert "Traceback" not in command.output()
    assert "ERROR" not in command.output()


@pytest.mark.slow
def test_a_stream_that_outlasts_the_shutdown_timeout_ends_with_an_error_event():
    settings = flags(**faults.SMALL, port=0, shutdown_timeout=0)
    with podserve("serve", tiny_model(), *settings) as command:
        server = command.server()
        stream = Stream(server, faults.PLAIN | {"n": 128, "max_tokens": 500}).wait_until_flowing()
        assert command.stop() == 0
        assert "shutting down" in stream.join().error["message"]
        assert not command.family()
        assert "Traceback" not in command.output()


@pytest.mark.long
def test_without_rays_gcs_health_fails_streams_end_and_the_last_line_says_why():
    # Ray's deadline, 60 s by default, from which podserve counts back.
    env = {"RAY_gcs_rpc_server_reconnect_timeout_s": "42"}
    with podserve("serve", tiny_model(), *flags(**faults.SMALL, port=0), env=env) as command:
        server = command.server()
        stream = Stream(server, faults.PLAIN | {"n": 128, "max_tokens": 500}).wait_until_flowing()
        os.kill(gcs_of(command), signal.SIGKILL)
        faults.wait_for_health(server, 503)
        assert stream.join().is_complete or "shutting down" in stream.error["message"]
        assert command.process.wait(PATIENCE) == 1
        assert "its GCS" in command.output().splitlines()[-1]
        wait_for(lambda: not command.family(), "Ray to end")


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_during_start_up_leaves_no_process(how):
    with podserve("serve", tiny_model(), "--port", 0) as command:
        command.wait_for_output("Starting Ray Serve")
        assert len(command.family()) > 4
        assert command.stop(how) == (0 if how == signal.SIGTERM else -how)
        wait_for(lambda: not command.family(), "Ray to end", 0 if how == signal.SIGTERM else 60)
        assert "Traceback" not in command.output()


def test_a_workers_refusal_ends_a_start_that_was_allowed_to_listen_with_no_key(tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    (model / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    # A network namespace has no other interface to listen on.
    sealed = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if subprocess.run([*sealed, "true"], capture_output=True).returncode:
        pytest.skip("needs network namespaces")
    program = [*sealed, *PODSERVE]
    settings = flags(host="0.0.0.0", port=0, allow_unauthenticated=True)
    with podserve("serve", model, *settings, program=program) as command:
        assert command.process.wait(PATIENCE) == 1
        assert not command.family()
        output = command.output()
    assert "--allow-unauthenticated" not in output
    assert "model.safetensors" in output.splitlines()[-1]
    assert "Traceback" not in output


@pytest.mark.parametrize(
    "env", [{"PODSERVE_API_KEY": " "}, {"RAY_ADDRESS": "127.0.0.1:1"}], ids=str
)
def test_a_public_address_with_no_key_is_refused_before_ray_and_the_model(env):
    line = refusal("serve", "/no/such/model", "--host", "0.0.0.0", env=env)
    assert "PODSERVE_API_KEY" in line and "--allow-unauthenticated" in line


def test_starts_that_cannot_work_say_why():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = f"127.0.0.1:{closed.getsockname()[1]}"
        assert "No Ray cluster answers" in refusal("serve", env={"RAY_ADDRESS": nowhere})
        assert "No server answers" in refusal("status", "--url", nowhere)
    assert "ray job submit" in refusal("serve", "--ray-address", f"http://{nowhere}")
    assert "no folder" in refusal("serve", "/no/such/model", "--port", 0)
    assert "--detach" in refusal("serve", "--detach")
    assert "No Ray cluster is named" in refusal("stop")
    assert "no room" in refusal("serve", tiny_model(), "--tpu", "v6e-1", "--port", 0)
