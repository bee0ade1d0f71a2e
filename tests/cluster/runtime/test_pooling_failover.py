"""Mean pooling through `podserve serve`, while its scheduler and then its worker are killed."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import faults
from tests.support.engine import random_ids
from tests.support.launcher import launch
from tests.support.pooling_models import hidden_states, mean_embedding
from tests.support.server import wait_for

pytestmark = pytest.mark.long

# Each takes thirty steps, so a fault finds a sum half done.
PROMPTS = [random_ids(480 + index) for index in range(24)]


def test_embeddings_survive_the_scheduler_and_the_worker():
    model = mean_embedding()
    expected = [hidden_states(model, prompt).mean(0) for prompt in PROMPTS]
    with launch(model, **faults.SMALL) as server, ThreadPoolExecutor(1) as thread:
        for victim in ("scheduler", "worker"):
            [worker] = faults.pids(faults.wait_until_ready(server, 1))
            pid = worker if victim == "worker" else server.status()["scheduler"]["pid"]
            steps = server.metric("podserve:steps_total")
            call = thread.submit(server.client.embeddings.create, model=server.model, input=PROMPTS)
            wait_for(
                lambda steps=steps: server.metric("podserve:steps_total") > steps + 40, "steps"
            )
            os.kill(pid, signal.SIGKILL)
            reply = call.result()
            np.testing.assert_allclose([each.embedding for each in reply.data], expected, atol=1e-4)
            [line] = wait_for(
                lambda id=reply.id: [x for x in server.log_lines() if x.get("id") == id], "the log"
            )
            assert line["failovers"] > 0
