"""A decode step's time after ten windows of context, against after one, for each kind of layer.

Each model has two layers of one kind, with heads of a real size and a small MLP, so that attention
or the recurrence is most of a step. Full attention shows that the script can see a growth.
"""

import argparse
import time
from itertools import pairwise
from statistics import median

from benchmarks.reporting import report, spread
from tests.support.engine import Engine, Job, random_ids
from tests.support.models import tiny_model

_WINDOW, _STEPS = 1024, 200
_ATTENTION = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 128}
_DELTA_NET = {"linear_num_key_heads": 8, "linear_num_value_heads": 16, "num_hidden_layers": 2}
_DELTA_NET |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
# By name: the family, its config, and the largest ratio that counts as flat.
_LAYERS = {
    "windowed": ("mistral", _ATTENTION | {"sliding_window": _WINDOW}, 1.15),
    "recurrent": ("qwen3_5_text", _DELTA_NET | {"layer_types": ["linear_attention"] * 2}, 1.15),
    "full": ("mistral", _ATTENTION | {"sliding_window": None}, None),
}


def step_microseconds(engine: Engine, context: int) -> float:
    """The median over the decode steps that follow a prompt of `context` tokens."""
    starts = []
    job = Job(random_ids(context), _STEPS)
    engine.generate(job, before_step=lambda *_: starts.append(time.perf_counter()))
    return 1e6 * median(b - a for a, b in pairwise(starts[1 - _STEPS :]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds, limit = parser.parse_args().rounds, 10 * _WINDOW + _STEPS
    for name, (family, config, at_most) in _LAYERS.items():
        model = tiny_model(family, max_position_embeddings=limit, **config)
        engine = Engine(model, max_model_len=limit, max_num_batched_tokens=256)
        step_microseconds(engine, _WINDOW)
        turns = [
            [step_microseconds(engine, windows * _WINDOW) for windows in (1, 10)]
            for _ in range(rounds)
        ]
        short, long = zip(*turns, strict=True)
        detail = f"{spread(long)} against {spread(short)} µs"
        report(f"{name} layers", median(long) / median(short), detail, at_most=at_most)


if __name__ == "__main__":
    main()
