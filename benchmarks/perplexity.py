"""What narrower weights, activations and KV cost in perplexity on SmolLM2, by podserve's worker.

The text is the language reference that comes with Python for help().
"""

import argparse
import math
import platform
from pydoc_data.topics import topics
from statistics import fmean, stdev

from transformers import AutoTokenizer

from podserve.cluster.config.settings import flag_name
from tests.support.engine import Engine, Job
from tests.support.models import SMOLLM

_WINDOW = 512
_SETTINGS = [("quantization", each) for each in ("int8", "fp8", "w8a8")]
_SETTINGS += [("kv_cache_dtype", each) for each in ("bfloat16", "fp8")]


def windows(count: int) -> list[list[int]]:
    """The start of each of the longest topics."""
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    texts = sorted(set(topics.values()), key=len, reverse=True)[:count]
    return [tokenizer.encode(text[: 16 * _WINDOW])[:_WINDOW] for text in texts]


def losses(prompts: list[list[int]], **settings: str) -> list[float]:
    """For each prompt, the mean negative logprob of its tokens."""
    sizes = {"max_model_len": _WINDOW + 1, "max_num_batched_tokens": 128, "max_num_seqs": 64}
    engine = Engine(SMOLLM, num_gpu_blocks_override=64, **sizes, **settings)
    jobs = (engine.generate(Job(prompt, 1, {"prompt_logprobs": 0}))[0] for prompt in prompts)
    return [-fmean(entry.logprob for entry in job.prompt_logprobs.values()) for job in jobs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="2 windows of text in place of 16")
    prompts = windows(2 if parser.parse_args().quick else 16)
    plain = losses(prompts)
    print(f"{sum(map(len, prompts))} tokens of Python {platform.python_version()}'s reference")
    print(f"plain: {math.exp(fmean(plain)):.3f}")
    for name, value in _SETTINGS:
        quantized = losses(prompts, **{name: value})
        changes = [after - before for before, after in zip(plain, quantized, strict=True)]
        error = stdev(changes) / math.sqrt(len(changes))
        print(
            f"{flag_name(name)} {value}: {math.exp(fmean(quantized)):.3f}, a change of "
            f"{math.expm1(fmean(changes)):+.2%} with a standard error of {error:.2%}"
        )


if __name__ == "__main__":
    main()
