"""The requests that the serving benchmarks send, as token ids so that all engines get the same."""

from dataclasses import dataclass
from functools import cache

from tokenizers import Tokenizer

from podserve.cluster.bench.workload import SampleRequest, Workload
from podserve.worker.files.model_files import ModelFiles
from tests.support.models import SMOLLM


@dataclass(frozen=True)
class Traffic:
    input_len: tuple[int, int]
    output_len: tuple[int, int]
    at_once: int
    count: int
    # Whose tokens the prompts are.
    model: str = SMOLLM

    def requests(self) -> list[SampleRequest]:
        """The same lengths each time, and new words."""
        texts = Workload(self.input_len, self.output_len).requests(self.count)
        return [
            SampleRequest(tokenizer(self.model).encode(r.prompt).ids, r.max_tokens) for r in texts
        ]


LONG_PROMPTS = Traffic((1640, 1640), (128, 128), at_once=16, count=16)
CHAT = Traffic((32, 512), (16, 256), at_once=32, count=64)
ONE_STREAM = Traffic((32, 32), (128, 128), at_once=1, count=1)
# Nearly every token is sampled, which is where logprobs cost the most.
DECODING = Traffic((8, 8), (32, 32), at_once=32, count=32)
MID_CONTEXT = Traffic((240, 240), (32, 32), at_once=4, count=4)
SMOKE = Traffic((16, 40), (4, 12), at_once=3, count=5)


@cache
def tokenizer(model: str = SMOLLM) -> Tokenizer:
    return Tokenizer.from_file(ModelFiles.locate(model).url("tokenizer.json"))
