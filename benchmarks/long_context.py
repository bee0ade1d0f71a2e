"""A decode step's time after ten windows of context, against after one, for each kind of layer.

Each model has two layers of one kind, with heads of a real size and a small MLP, so that attention
or the recurrence is most of a step. Full attention shows that the script can see a growth.
"""

import argparse
import time
from itertools import pairwise
from statistics import median

from benchmarks.reporting import report
from podserve.protos.worker_pb2 import Step
from tests.support.engine import Engine, Job, random_ids
from tests.support.models import tiny_model

_WINDOW, _STEPS = 1024, 500
_ATTENTION = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 128}
_DELTA_NET = {"linear_num_key_heads": 8, "linear_num_value_heads": 16, "num_hidden_layers": 2}
_DELTA_NET |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
# By name: the family, its config, and the largest ratio that counts as flat.
_LAYERS = {
    "windowed": ("mistral", _ATTENTION | {"sliding_window": _WINDOW}, 1.15),
    "recurrent": ("qwen3_5_text", _DELTA_NET | {"layer_types": ["linear_attention"] * 2}, 1.15),
    "full": ("mistral", _ATTENTION | {"sliding_window": None}, None),
}


class _TakingTurns(Engine):
    """Once all prompts have run, each step decodes one sequence. So drift hits all alike."""

    def _fill(self, step: Step, live: list[Job], chunk: None) -> list[tuple[Job, int]]:
        prefilling = [job for job in live if not job.output]
        return super()._fill(step, prefilling or [min(live, key=lambda j: len(j.output))], chunk)


def step_microseconds(engine: Engine) -> list[float]:
    """The median decode step after one window, and after ten."""
    starts = []
    jobs = (Job(random_ids(windows * _WINDOW), _STEPS) for windows in (1, 10))
    engine.generate(*jobs, before_step=lambda step, _: starts.append((time.perf_counter(), step)))
    steps = [(end - start, step.decode_slots) for (start, step), (end, _) in pairwise(starts)]
    return [1e6 * median(took for took, slots in steps if slot in slots) for slot in (0, 1)]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    limit = 10 * _WINDOW + _STEPS
    for name, (family, config, at_most) in _LAYERS.items():
        model = tiny_model(family, max_position_embeddings=limit, **config)
        engine = _TakingTurns(model, max_model_len=limit, max_num_batched_tokens=256)
        short, long = step_microseconds(engine)
        report(
            f"{name} layers", long / short, f"{long:.0f} against {short:.0f} µs", at_most=at_most
        )


if __name__ == "__main__":
    main()
