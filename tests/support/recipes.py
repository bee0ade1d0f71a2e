"""The flags of Google's recipes for vLLM on TPUs (AI-Hypercomputer/tpu-recipes), as published."""

import shlex
from dataclasses import dataclass

_COMMON = "--kv-cache-dtype=fp8 --async-scheduling --download-dir=/data --host=0.0.0.0 --port=8000"
_CHAT = """--tensor-parallel-size=8 --attention-backend=CUSTOM --gpu-memory-utilization=0.90
    --block-size=256 --max-model-len=16384 --max-num-seqs=64 --max-num-batched-tokens=8192
    --enable-auto-tool-choice --reasoning-parser=qwen3
    --disable-access-log-for-endpoints=/health,/metrics,/v1/models --shutdown-timeout=45"""


@dataclass(frozen=True)
class Recipe:
    model: str
    tpu: str
    own_flags: str

    @property
    def flags(self) -> list[str]:
        """All but the model and --tokenizer, which repeats it."""
        return shlex.split(f"{_COMMON} {self.own_flags}")


RECIPES = {
    1: Recipe(
        "Qwen/Qwen3-32B", "v6e-8", f"--enable-prefix-caching {_CHAT} --tool-call-parser=hermes"
    ),
    2: Recipe(
        "Qwen/Qwen3-Coder-30B-A3B-Instruct-FP8",
        "tpu7x-8",
        """--no-enable-prefix-caching --tensor-parallel-size=8 --data-parallel-size=1
        --max-model-len=4096 --max-num-seqs=256 --max-num-batched-tokens=8192
        --gpu-memory-utilization=0.93 --enable-expert-parallel --attention-backend=CUSTOM""",
    ),
    3: Recipe(
        "Qwen/Qwen3-Coder-480B-A35B-Instruct-FP8",
        "tpu7x-8",
        """--no-enable-prefix-caching --tensor-parallel-size=8 --max-model-len=10240
        --max-num-seqs=512 --max-num-batched-tokens=8192 --quantization=fp8
        --gpu-memory-utilization=0.95 --enable-expert-parallel --attention-backend=CUSTOM""",
    ),
    4: Recipe(
        "google/gemma-4-26B-A4B-it",
        "v6e-8",
        """--no-enable-prefix-caching --tensor-parallel-size=8 --block-size=256
        --max-model-len=9216 --max-num-seqs=64 --max-num-batched-tokens=8192
        --limit-mm-per-prompt='{"image": 0, "video": 0, "audio": 0}' --language-model-only
        --hf-overrides='{"architectures": ["Gemma4ForCausalLM"]}'""",
    ),
    5: Recipe(
        "Qwen/Qwen3.5-35B-A3B",
        "v6e-8",
        f"--no-enable-prefix-caching {_CHAT} --tool-call-parser=qwen3_coder "
        """--enable-expert-parallel --enable-ep-weight-filter --trust-remote-code
        --language-model-only --limit-mm-per-prompt='{"image": 0, "video": 0}'
        --default-chat-template-kwargs='{"enable_thinking": false}'""",
    ),
    6: Recipe(
        "Qwen/Qwen3.5-35B-A3B-FP8",
        "tpu7x-8",
        """--no-enable-prefix-caching --tensor-parallel-size=4 --max-model-len=4096
        --max-num-seqs=512 --max-num-batched-tokens=8192 --quantization=fp8
        --enable-expert-parallel --attention-backend=FLASH_ATTN""",
    ),
    7: Recipe(
        "Qwen/Qwen3.5-397B-A17B-FP8",
        "tpu7x-8",
        """--no-enable-prefix-caching --tensor-parallel-size=8 --quantization=fp8
        --max-model-len=10240 --gpu-memory-utilization=0.92 --max-num-seqs=64
        --max-num-batched-tokens=16384 --enable-expert-parallel --prefill-schedule-interval=1
        --block-size=256 --language-model-only --attention-backend=CUSTOM""",
    ),
}
