"""The configuration of one worker."""

from dataclasses import dataclass, replace
from typing import Literal

from ..protos.cache_groups import draft_shapes
from ..protos.shapes_pb2 import Shapes
from .backend.compilation.cache import CompileCacheConfig
from .backend.tpu.target import TpuTarget
from .files.model_files import ModelFiles
from .models.spec import ModelSpec
from .models.stages import stage_layers
from .weights.formats import OnlineQuantization, WeightFormat


@dataclass(frozen=True)
class WorkerConfig:
    spec: ModelSpec
    shapes: Shapes
    files: ModelFiles
    # Grammars need the vocabulary, and the tokens that may end a text.
    tokenizer_files: ModelFiles
    eos_tokens: tuple[int, ...]
    # The version of the weights that `files` is.
    weights_id: int = 0
    # Those of `spec.draft`.
    draft_files: ModelFiles | None = None
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = "raw_logprobs"

    device: Literal["cpu", "tpu"] = "cpu"
    # None unless the device is a TPU.
    tpu: TpuTarget | None = None
    dtype: Literal["float32", "bfloat16"] = "float32"
    # What the matrices are quantized to while they load.
    quantization: OnlineQuantization | None = None
    # The devices that share one stage's weights, on all of its hosts together.
    tensor_parallel_size: int = 1
    expert_parallel: bool = False
    hosts_per_stage: int = 1
    # This worker's place in the pipeline.
    stage: int = 0
    num_stages: int = 1

    enforce_eager: bool = False
    check_recompilation: bool = False
    # None if programs are neither saved nor loaded.
    compile_cache: CompileCacheConfig | None = None

    @property
    def draft(self) -> "WorkerConfig | None":
        """As if the draft model were the one that is served."""
        if self.spec.draft is None:
            return None
        # A plan has no files, and reads no weights.
        files = self.draft_files or self.files
        return replace(self, spec=self.spec.draft, shapes=draft_shapes(self.shapes), files=files)

    @property
    def layers(self) -> range:
        return stage_layers(self.spec.decoder.num_layers, self.num_stages, self.stage)

    @property
    def weight_format(self) -> WeightFormat:
        return WeightFormat(
            self.dtype,
            self.quantization,
            self.tensor_parallel_size,
            self.device,
            self.expert_parallel,
        )

    @property
    def is_first_stage(self) -> bool:
        return self.stage == 0

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.num_stages - 1
