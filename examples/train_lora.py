"""Trains a LoRA adapter by GRPO, with podserve as the sampler. It needs peft and torch.

    podserve serve MODEL --enable-lora --logprobs-mode processed_logprobs \\
        --enable-admin-api --allowed-weights-path /tmp/adapters
    python examples/train_lora.py MODEL /tmp/adapters

The calls are those of TRL's asynchronous GRPO. The reward is the share of a completion's tokens
that hold the letter e. PODSERVE_ADMIN_KEY is sent if it is set.
"""

import argparse
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import requests
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPTS = ["Once upon a time", "The weather today", "My favourite food", "In the old town"]
TEMPERATURE = 0.9
TOKENS = 8
# The most that a logprob of the sampler's may differ from the trainer's, in float32.
TOLERANCE = 1e-3


@dataclass(frozen=True)
class Completion:
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]


class Sampler:
    """The server, and the version of the adapter that it samples with."""

    def __init__(self, url: str, folder: Path) -> None:
        self._url, self._folder = url.rstrip("/"), folder.resolve()
        self._run = f"policy-{os.urandom(4).hex()}"
        self._name: str | None = None

    def publish(self, policy: Any, version: int) -> None:
        """Each version has a name of its own, so that an open request keeps the one it had."""
        name = f"{self._run}-v{version}"
        path = self._folder / name
        policy.save_pretrained(path)
        self._post("/pause?mode=keep&clear_cache=false")
        try:
            self._post("/v1/load_lora_adapter", lora_name=name, lora_path=str(path))
        finally:
            self._post("/resume")
        if self._name is not None:
            self._post("/v1/unload_lora_adapter", lora_name=self._name)
            shutil.rmtree(self._folder / self._name)
        self._name = name

    def sample(self, prompt: list[int], seed: int) -> Completion:
        # A model's own defaults may filter or penalize, which the trainer does not.
        neutral = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
        body = {"model": self._name, "prompt": prompt, "seed": seed, "temperature": TEMPERATURE}
        body |= {"max_tokens": TOKENS, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
        [choice] = self._post("/v1/completions", **body, **neutral).json()["choices"]
        return Completion(prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])

    def _post(self, route: str, **body: Any) -> requests.Response:
        key = os.environ.get("PODSERVE_ADMIN_KEY")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        reply = requests.post(self._url + route, json=body, headers=headers, timeout=600)
        if not reply.ok:
            raise SystemExit(f"{route}: {reply.text}")
        return reply


def policy_logprobs(policy: Any, group: list[Completion]) -> torch.Tensor:
    """[completions, TOKENS], for completions of one prompt."""
    ids = torch.tensor([each.prompt + each.tokens for each in group])
    logits = policy(input_ids=ids[:, :-1], logits_to_keep=TOKENS).logits / TEMPERATURE
    return logits.log_softmax(-1).gather(-1, ids[:, -TOKENS:, None]).squeeze(-1)


def backward(policy: Any, group: list[Completion], rewards: torch.Tensor) -> float:
    """Adds the group's gradient. Returns the largest difference from the sampler's logprobs."""
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    log_ratios = policy_logprobs(policy, group) - torch.tensor([each.logprobs for each in group])
    (-(log_ratios.exp() * advantages[:, None]).mean() / len(PROMPTS)).backward()
    return log_ratios.abs().max().item()


def train(options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    seeds, sampler = random.Random(0), Sampler(options.url, options.folder)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    base = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    policy = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    trained = [each for each in policy.parameters() if each.requires_grad]
    optimizer = torch.optim.Adam(trained, options.learning_rate)

    def reward(completion: Completion) -> float:
        return sum("e" in tokenizer.decode(token) for token in completion.tokens) / TOKENS

    size, largest = options.group_size, 0.0
    prompts = [tokenizer.encode(text) for text in PROMPTS for _ in range(size)]
    for step in range(options.steps):
        sampler.publish(policy, step)
        with ThreadPoolExecutor(len(prompts)) as pool:
            batch = list(
                pool.map(sampler.sample, prompts, [seeds.getrandbits(63) for _ in prompts])
            )
        rewards = torch.tensor([reward(each) for each in batch])
        for start in range(0, len(batch), size):
            group = slice(start, start + size)
            largest = max(largest, backward(policy, batch[group], rewards[group]))
        optimizer.step()
        optimizer.zero_grad()
        print(
            f"step {step}: reward {rewards.mean():.3f}, logprobs within {largest:.1e}", flush=True
        )
    sampler.publish(policy, options.steps)
    print(f"largest logprob difference: {largest:.1e}")
    if largest > TOLERANCE:
        raise SystemExit("Serve MODEL with --dtype float32 and --logprobs-mode processed_logprobs.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Trains an adapter, with podserve as the sampler.")
    parser.add_argument("model", help="the model that the server has")
    parser.add_argument("folder", type=Path, help="a folder under its --allowed-weights-path")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=2e-3)
    train(parser.parse_args())
