"""examples/train_lora.py against the real command."""

import re
import subprocess
import sys
from statistics import mean

import pytest

from tests.support.launcher import launch
from tests.support.models import tiny_model
from tests.support.server import ROOT

pytestmark = pytest.mark.long


def test_the_reward_rises_and_the_samplers_logprobs_are_the_trainers(tmp_path):
    flags = {"enable_lora": True, "enable_admin_api": True, "allowed_weights_path": tmp_path}
    flags |= {"logprobs_mode": "processed_logprobs", "max_num_seqs": 16, "max_model_len": 64}
    with launch(tiny_model(), max_num_batched_tokens=16, **flags) as server:
        command = [sys.executable, ROOT / "examples/train_lora.py", tiny_model(), tmp_path]
        command += ["--url", server.url, "--steps=30", "--learning-rate=0.01"]
        printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        assert server.metric("podserve:compilations_after_warmup_total") == 0
    print(printed)
    rewards = [float(each) for each in re.findall(r"reward ([\d.]+)", printed)]
    assert mean(rewards[-3:]) > mean(rewards[:3]) + 0.2
    assert float(re.search(r"difference: (\S+)", printed)[1]) <= 1e-3
