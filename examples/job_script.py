"""A job of your own on podserve's Python API.

    python examples/job_script.py [MODEL]
    ray job submit --working-dir examples -- python job_script.py [MODEL]

With `--attach` in place of MODEL it uses the podserve that already serves on the Ray cluster.
"""

import sys

from podserve.cluster.llm import LLM

REVIEWS = [
    "The battery died within a week.",
    "Light, quiet, and it was set up in minutes.",
]


def main(arguments: list[str]) -> None:
    with LLM.attach() if arguments == ["--attach"] else LLM.start(*arguments) as llm:
        for reply in llm.generate(["The capital of France is"], max_tokens=8, temperature=0):
            print(f"completion: {reply.text!r}")

        question = "Is this review positive or negative?"
        chats = [[{"role": "user", "content": f"{question} {review}"}] for review in REVIEWS]
        verdicts = {"choice": ["positive", "negative"]}
        replies = llm.chat(chats, structured_outputs=verdicts, temperature=0)
        for review, reply in zip(REVIEWS, replies, strict=True):
            print(f"{reply.error or reply.text}: {review}")


if __name__ == "__main__":
    main(sys.argv[1:])
