"""The parts of vLLM's resolved configuration that trainers read. Nothing secret belongs here."""

from typing import Any

from ...config.engine import EngineConfig


def vllm_config(engine_config: EngineConfig) -> dict[str, Any]:
    settings, shapes = engine_config.settings, engine_config.shapes
    parallel = engine_config.parallel_config
    lora = {name: getattr(shapes, name) for name in ("max_loras", "max_cpu_loras", "max_lora_rank")}
    return {
        "model_config": {
            "model": settings.shown_model,
            "served_model_name": engine_config.served_names[0],
            "dtype": f"torch.{parallel.dtype}",
            "quantization": settings.quantization,
            "max_model_len": shapes.max_model_len,
            "max_logprobs": shapes.max_logprobs,
            "logprobs_mode": settings.logprobs_mode,
        },
        "cache_config": {
            "block_size": shapes.page_size,
            "cache_dtype": settings.kv_cache_dtype,
            "enable_prefix_caching": settings.enable_prefix_caching,
        },
        "parallel_config": {
            "tensor_parallel_size": parallel.shards,
            "pipeline_parallel_size": parallel.num_stages,
            # Trainers take more than 1 to mean that an adapter reaches only one of the replicas.
            "data_parallel_size": 1,
            "replicas": settings.max_replicas or settings.replicas,
        },
        "scheduler_config": {
            "max_num_seqs": shapes.max_num_seqs,
            "max_num_batched_tokens": shapes.max_num_batched_tokens,
        },
        "lora_config": lora if settings.enable_lora else None,
    }
