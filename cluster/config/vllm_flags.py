"""The flags of `vllm serve` that are no settings here, and the values with which each one passes.

A flag passes if it asks for what is already so, or only tunes vLLM's insides. With a value that
would change answers, capacity or security, it is refused.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class VllmFlag:
    kind: Literal["switch", "value", "list", "object"]
    # The values that pass, or for an object the keys. None: all.
    passing: tuple[str, ...] | None

    def passes(self, value: Any) -> bool:
        if self.passing is None:
            return True
        if self.kind == "object":
            with suppress(ValueError, RecursionError):
                value = json.loads(value) if isinstance(value, str) else value
            return isinstance(value, dict) and set(value) <= set(self.passing)
        return str(value).lower().removesuffix(".0") in self.passing


def _only(*values: str) -> VllmFlag:
    return VllmFlag("value", values)


_SWITCH = VllmFlag("switch", None)
_VALUE = VllmFlag("value", None)
_LIST = VllmFlag("list", None)
_OBJECT = VllmFlag("object", None)
_OFF = VllmFlag("switch", ("false",))
_REFUSED = _only()

# What podserve does in their place, and the flags that this is about.
REASONS: dict[str, dict[str, VllmFlag]] = {
    "It never runs code from a model's repository, and the supported models need none.": {
        "trust_remote_code": _SWITCH,
        "code_revision": _VALUE,
    },
    "It reads safetensors, from disk or by byte ranges from a URL such as gs://.": {
        "load_format": _only("auto", "hf", "safetensors", "fastsafetensors", "runai_streamer"),
        "model_loader_extra_config": _OBJECT,
        "safetensors_load_strategy": _VALUE,
        "max_parallel_loading_workers": _VALUE,
    },
    "With --enable-expert-parallel a host always reads only its own experts.": {
        "enable_ep_weight_filter": _SWITCH,
    },
    "The tokenizer is always transformers' fast one. --tokenizer names another source for it.": {
        "tokenizer_mode": _only("auto", "hf"),
        "skip_tokenizer_init": _OFF,
    },
    "The tokenizer is pinned with the model. For another, give --tokenizer a folder.": {
        "tokenizer_revision": _REFUSED,
    },
    "It reads the model's config.json. Change that with --hf-overrides.": {
        "config_format": _only("auto", "hf"),
        "hf_config_path": _REFUSED,
        "rope_scaling": _REFUSED,
        "rope_theta": _REFUSED,
    },
    "Set HF_TOKEN in the environment, which keeps the token out of the process list.": {
        "hf_token": _REFUSED,
    },
    "Use --runner and --convert.": {"task": _only("auto")},
    "An adapter has the type of --dtype, and is sharded as the weights that it changes are.": {
        "lora_dtype": _only("auto"),
        "fully_sharded_loras": _SWITCH,
    },
    "Use --speculative-config.": {
        "speculative_model": _REFUSED,
        "num_speculative_tokens": _REFUSED,
    },
    "Weights and KV stay on the device. For room, use --quantization int8 or a larger --tpu.": {
        "swap_space": _VALUE,
        "preemption_mode": _VALUE,
        "cpu_offload_gb": _only("0"),
        "kv_transfer_config": _REFUSED,
    },
    "Size the KV pool with --gpu-memory-utilization or --num-gpu-blocks-override.": {
        "kv_cache_memory_bytes": _REFUSED,
    },
    "A sliding window is always attended through, and holds only its own pages.": {
        "disable_sliding_window": _OFF,
        "disable_hybrid_kv_cache_manager": _SWITCH,
    },
    "Recurrent states are in float32, with snapshots unless prefix caching is off.": {
        "mamba_cache_mode": _VALUE,
        "mamba_cache_dtype": _only("auto", "float32"),
        "mamba_ssm_cache_dtype": _only("auto", "float32"),
    },
    "The scales of an FP8 KV cache are never calculated from requests.": {
        "calculate_kv_scales": _OFF,
    },
    "Workers are always Ray actors. --ray-address names the cluster, and --tpu the slices.": {
        "distributed_executor_backend": _only("ray", "mp", "uni"),
        "data_parallel_backend": _VALUE,
        "node_rank": _only("0"),
        "headless": _OFF,
        "data_parallel_size_local": _REFUSED,
    },
    "Use --ingress-replicas.": {"api_server_count": _only("1")},
    "Kernels and collectives follow from the device.": {
        "attention_backend": _VALUE,
        "moe_backend": _VALUE,
        "all2all_backend": _VALUE,
        "disable_custom_all_reduce": _SWITCH,
    },
    "Every shape is compiled by XLA at start. --token-padding-gap chooses the shapes.": {
        "compilation_config": _OBJECT,
        "cuda_graph_sizes": _LIST,
        "max_seq_len_to_capture": _VALUE,
    },
    "On a TPU it may quantize or shard the model. Use --quantization and the parallel sizes.": {
        "additional_config": _REFUSED,
    },
    "Any step may hold prompts, and the next is queued while one runs; see --async-scheduling.": {
        "num_scheduler_steps": _VALUE,
        "prefill_schedule_interval": _VALUE,
    },
    "Requests run by their `priority`, and in order of arrival when that is equal.": {
        "scheduling_policy": _only("priority"),
    },
    "Structured output always uses llguidance, and needs no flag.": {
        "guided_decoding_backend": _VALUE,
        "structured_outputs_config": VllmFlag("object", ("backend",)),
    },
    "--reasoning-parser is enough.": {"enable_reasoning": _SWITCH},
    "Whether a template wants a string or a list of parts is detected.": {
        "chat_template_content_format": _only("auto"),
    },
    "Images are never read from the server's disk. Send a data: URL.": {
        "allowed_local_media_path": _REFUSED,
    },
    "An image may always be cut between steps, which changes no answer.": {
        "disable_chunked_mm_input": _SWITCH,
    },
    "It has no access log. It logs one line, with no prompt, for each request that reaches the "
    "model or is refused. --disable-log-requests turns that off.": {
        "disable_access_log_for_endpoints": _VALUE,
        "disable_uvicorn_access_log": _SWITCH,
        "uvicorn_log_level": _VALUE,
        "disable_log_stats": _SWITCH,
        "max_log_len": _VALUE,
    },
    "Cached tokens are always in the usage, and x-request-id in the headers.": {
        "enable_prompt_tokens_details": _SWITCH,
        "enable_request_id_headers": _SWITCH,
    },
    "It serves plain HTTP on a port. Put a proxy or a load balancer in front of it.": dict.fromkeys(
        ("ssl_keyfile", "ssl_certfile", "ssl_ca_certs", "root_path", "middleware", "uds"), _REFUSED
    ),
}

VLLM_FLAGS = {name: flag for flags in REASONS.values() for name, flag in flags.items()}
REASON_OF = {name: reason for reason, flags in REASONS.items() for name in flags}
