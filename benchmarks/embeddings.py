"""Embeddings of mixed lengths with SmolLM2-135M in float32, against sentence-transformers.

`podserve serve` is asked through HTTP and the openai package, and `encode` is called in this
process. They take turns, since a shared machine's speed drifts. Every round has new texts, so the
prefix cache saves nothing.
"""

import argparse
import math
import os
import random
import shlex
import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

from benchmarks.reporting import report, spread
from benchmarks.workloads import tokenizer
from podserve.cluster.bench.workload import Workload
from podserve.worker.files.model_files import ModelFiles
from tests.support.launcher import launch, with_defaults
from tests.support.models import SMOLLM
from tests.support.server import Server

# From a search query to a passage. Each doubling of the length is as likely as any other.
SHORTEST, LONGEST = 8, 256
# The default is 32. It sorts texts by length, and smaller batches then hold less padding.
BATCH_SIZES = (32, 8)
TOLERANCE = 1e-4


def mixed_texts(count: int) -> list[str]:
    """The same lengths each time, and new words."""
    draw = partial(random.Random(0).uniform, math.log(SHORTEST), math.log(LONGEST))
    lengths = [round(math.exp(draw())) for _ in range(count)]
    return [str(Workload((n, n), (1, 1)).requests(1)[0].prompt) for n in lengths]


def load_peer() -> SentenceTransformer:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    files = ModelFiles.locate(SMOLLM)
    files.url("model.safetensors")
    transformer = Transformer(
        str(files.small_files()),
        model_kwargs={"dtype": torch.float32},
        # Without this, each text would go through the chat template.
        modality_config={"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
        module_output_name="token_embeddings",
    )
    pooling = Pooling(transformer.get_embedding_dimension(), "lasttoken")
    return SentenceTransformer(modules=[transformer, pooling, Normalize()], device="cpu")


def embed(server: Server, texts: list[str]) -> np.ndarray:
    reply = server.client.embeddings.create(model=server.model, input=texts)
    return np.array([each.embedding for each in reply.data])


def timed(work: Callable[[list[str]], np.ndarray], texts: list[str]) -> tuple[np.ndarray, float]:
    """The embeddings, and tokens a second."""
    started = time.perf_counter()
    embeddings = work(texts)
    seconds = time.perf_counter() - started
    return embeddings, sum(len(each) for each in tokenizer().encode_batch(texts)) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=64, help="in each round")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--flags", default="", help='more flags for podserve, as --flags="-tp 2"')
    options = parser.parse_args()
    defaults = {"--runner": "pooling", "--convert": "embed", "--dtype": "float32"}
    flags = with_defaults(shlex.split(options.flags), defaults)

    peer = load_peer()
    with launch(SMOLLM, *flags) as server:
        engines = {"podserve": partial(embed, server)}
        for size in BATCH_SIZES:
            engines[f"encode(batch_size={size})"] = partial(peer.encode, batch_size=size)
        rates: dict[str, list[float]] = {name: [] for name in engines}
        difference = 0.0
        for work in engines.values():
            work(mixed_texts(2))
        for _ in range(options.rounds):
            texts, found = mixed_texts(options.texts), []
            for name, work in engines.items():
                embeddings, rate = timed(work, texts)
                print(f"{name}: {rate:.1f} tokens/s", flush=True)
                rates[name].append(rate)
                found.append(embeddings)
            difference = max(difference, float(np.abs(np.array(found[1:]) - found[0]).max()))

    ours = rates.pop("podserve")
    for name, theirs in rates.items():
        detail = f"{spread(ours)} against {spread(theirs)} tokens/s"
        report(f"against {name}", median(ours) / median(theirs), detail, at_least=1)
    print(f"The largest difference between their embeddings is {difference:.1e}.")
    if not difference <= TOLERANCE:
        sys.exit(f"That is more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
