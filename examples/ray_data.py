"""A step of a Ray Data pipeline that asks the podserve which serves on the same cluster.

ray job submit -- podserve serve MODEL --detach
ray job submit --working-dir examples -- python ray_data.py
"""

from typing import Any, Literal

import ray
from pydantic import BaseModel

from podserve.cluster.llm import LLM

REVIEWS = [
    {"id": "001", "review": "The battery died within a week."},
    {"id": "002", "review": "Light, quiet, and it was set up in minutes."},
    {"id": "003", "review": None},
]


class Verdict(BaseModel):
    sentiment: Literal["positive", "negative"]


class Classify:
    def __init__(self) -> None:
        self.llm = LLM.attach()

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        system = {"role": "system", "content": "Give the sentiment as JSON."}
        chats = [text and [system, {"role": "user", "content": text}] for text in batch["review"]]
        replies = self.llm.chat(chats, response_format=Verdict, temperature=0)
        return batch | {
            "sentiment": [None if reply.error else reply.parsed.sentiment for reply in replies],
            "error": [reply.error for reply in replies],
        }


if __name__ == "__main__":
    reviews = ray.data.from_items(REVIEWS, override_num_blocks=1)
    # The actor only waits for the server, so it needs no CPU of its own.
    actors = ray.data.ActorPoolStrategy(size=1)
    for row in reviews.map_batches(Classify, batch_size=256, compute=actors, num_cpus=0).take_all():
        print(f"{row['id']}: {row['error'] or row['sentiment']}")
