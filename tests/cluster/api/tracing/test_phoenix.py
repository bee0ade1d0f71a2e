"""Arize Phoenix, an OTLP receiver that shares no code with these tests, stores and shows a span.

It listens on all interfaces, so the check runs as a script in a network namespace with no way out.
"""

import asyncio
import os
import shutil
import subprocess
import sys

import pytest
import requests

from podserve.protos.scheduler_pb2 import Finish
from tests.support.faults import wait_for
from tests.support.launcher import end_with_parent
from tests.support.models import tiny_model
from tests.support.scripted_scheduler import scripted_ingress
from tests.support.server import ROOT

URL = "http://127.0.0.1:6006"
ENDPOINTS = {"grpc": "grpc://127.0.0.1:4317", "http/protobuf": f"{URL}/v1/traces"}
PHOENIX = {
    "PHOENIX_HOST": "127.0.0.1",
    "PHOENIX_TELEMETRY_ENABLED": "false",
    "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
    "PHOENIX_DISABLE_AGENT_ASSISTANT": "true",
    "PHOENIX_ALLOWED_SANDBOX_PROVIDERS": "NONE",
}


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("phoenix"), reason="needs Arize Phoenix on PATH")
def test_phoenix_reads_spans_by_both_protocols(tmp_path):
    sealed = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    script = [sys.executable, "-m", "tests.cluster.api.tracing.test_phoenix", tiny_model()]
    env = os.environ | PHOENIX | {"PHOENIX_WORKING_DIR": str(tmp_path), "no_proxy": "*"}
    subprocess.run([*sealed, *script], cwd=ROOT, env=env, check=True)


def stored_spans():
    try:
        response = requests.get(f"{URL}/v1/projects/default/spans", timeout=60)
    except requests.ConnectionError:
        return None
    return response.json()["data"] if response.ok else None


async def check(model, protocol, trace):
    os.environ["OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"] = protocol
    async with scripted_ingress(model, otlp_traces_endpoint=ENDPOINTS[protocol]) as ingress:
        ingress.http.headers["traceparent"] = f"00-{trace}-{'0f' * 8}-01"
        reply = ingress.post(prompt=[5, 6, 7], max_tokens=2)
        (request,) = await ingress.scheduler.accept()
        ingress.scheduler.emit(request, [50, 51])
        ingress.scheduler.finish(request, Finish.LENGTH, queued_seconds=1.5)
        body = await (await reply).json()
        (span,) = await asyncio.to_thread(
            wait_for,
            lambda: [each for each in stored_spans() if each["context"]["trace_id"] == trace],
            f"the span by {protocol}",
        )
    expected = {
        "gen_ai.request.id": body["id"],
        "gen_ai.usage.prompt_tokens": 3,
        "gen_ai.usage.completion_tokens": 2,
        "gen_ai.latency.time_in_queue": 1.5,
    }
    assert (span["name"], span["parent_id"]) == ("llm_request", "0f" * 8), span
    assert expected.items() <= span["attributes"].items(), span


if __name__ == "__main__":
    phoenix = subprocess.Popen(["phoenix", "serve"], preexec_fn=end_with_parent)
    wait_for(lambda: phoenix.poll() is not None or stored_spans() is not None, "Phoenix")
    assert phoenix.poll() is None
    for index, protocol in enumerate(ENDPOINTS):
        asyncio.run(check(sys.argv[1], protocol, f"a{index}" * 16))
