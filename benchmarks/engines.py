"""podserve and transformers behind one call: run these requests, so many at once."""

import asyncio
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from logging import getLogger
from typing import Any

from benchmarks.workloads import tokenizer
from podserve.cluster.bench.client import Target
from podserve.cluster.bench.load import Load, run_load
from podserve.cluster.bench.stream import RequestResult
from podserve.cluster.bench.summary import summarize
from podserve.cluster.bench.workload import SampleRequest
from tests.support.models import SMOLLM, reference

CORES = len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Run:
    seconds: float
    texts: list[str]


# Gives None if it is not done by the time limit in its last argument.
Engine = Callable[[Sequence[SampleRequest], int, float], Run | None]


def replies(
    target: Target,
    requests: Sequence[SampleRequest],
    at_once: int,
    on_reply: Callable[[], object] = lambda: None,
) -> list[RequestResult]:
    """Each is whole, and has exactly the lengths of its request."""
    got = asyncio.run(run_load(target, requests, Load(at_once), on_reply=on_reply))
    for request, reply in zip(requests, got, strict=True):
        assert reply.error is None, f"{target.url}: {reply.error}"
        lengths = (reply.prompt_tokens, reply.completion_tokens)
        assert lengths == (len(request.prompt), request.max_tokens), f"{target.url}: {lengths}"
    return got


def as_run(got: Sequence[RequestResult]) -> Run:
    return Run(summarize(got, Load()).seconds, [reply.text for reply in got])


def batched_generate(
    requests: Sequence[SampleRequest], at_once: int, limit: float, name: str = SMOLLM
) -> Run | None:
    """transformers' `generate`. It sees all requests ahead, and batches like with like."""
    import torch

    model, outputs = _transformers_model(name), {}
    order = sorted(range(len(requests)), key=lambda index: requests[index].max_tokens)
    start = time.perf_counter()
    for first in range(0, len(order), at_once):
        batch = {index: requests[index] for index in order[first : first + at_once]}
        width = max(len(request.prompt) for request in batch.values())
        ids = torch.tensor([[-1] * (width - len(r.prompt)) + r.prompt for r in batch.values()])
        rows = model.generate(
            ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            max_new_tokens=max(request.max_tokens for request in batch.values()),
            max_time=max(start + limit - time.perf_counter(), 0),
        )
        if time.perf_counter() > start + limit:
            return None
        for (index, request), row in zip(batch.items(), rows.tolist(), strict=True):
            outputs[index] = row[width : width + request.max_tokens]
    return _decoded(time.perf_counter() - start, requests, outputs, name)


def continuous_batching(
    requests: Sequence[SampleRequest], at_once: int, limit: float
) -> Run | None:
    from transformers import ContinuousBatchingConfig

    longest = max(len(request.prompt) + request.max_tokens for request in requests)
    config = ContinuousBatchingConfig(
        num_blocks=2 * at_once * (longest // 256 + 1),
        max_requests_per_batch=at_once,
        # On a CPU each token of a batch attends over the keys of all its requests, under a mask.
        # So small batches are best, and prompts that do not share theirs with decoding requests.
        max_batch_tokens=256,
        scheduler_type="prefill_first",
    )
    model, outputs = _transformers_model(SMOLLM), {}
    with model.continuous_batching_context_manager(continuous_batching_config=config) as manager:
        start = time.perf_counter()
        for index, request in enumerate(requests):
            manager.add_request(request.prompt, str(index), request.max_tokens, eos_token_id=-1)
        while len(outputs) < len(requests) and time.perf_counter() < start + limit:
            assert manager.is_running(), "transformers' continuous batching has stopped"
            if result := manager.get_result(timeout=1):
                assert result.error is None, result.error
                outputs[int(result.request_id)] = result.generated_tokens
        seconds = time.perf_counter() - start
        if len(outputs) < len(requests):
            manager.stop(hard_stop=True)
            return None
    return _decoded(seconds, requests, outputs, SMOLLM)


def _transformers_model(name: str) -> Any:
    import torch
    from transformers import GenerationConfig, logging

    torch.set_num_threads(CORES)
    logging.disable_progress_bar()
    getLogger("ContinuousBatchingLogger").setLevel("ERROR")
    model = reference(name)
    # Greedy, and with no token that ends the text.
    model.generation_config = GenerationConfig(do_sample=False, pad_token_id=0)
    return model


def _decoded(
    seconds: float, requests: Sequence[SampleRequest], outputs: dict[int, list[int]], name: str
) -> Run:
    rows = [outputs[index] for index in range(len(requests))]
    assert [len(row) for row in rows] == [request.max_tokens for request in requests]
    return Run(seconds, tokenizer(name).decode_batch(rows))
