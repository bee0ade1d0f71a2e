"""Flags of `vllm serve` that podserve refuses, each with the reason and the nearest thing."""

# A reason, and the flags that it is for.
REASONS: dict[str, tuple[str, ...]] = {
    "It never runs code from a model's repository, and the supported models need none.": (
        "trust_remote_code",
        "code_revision",
    ),
    "It reads safetensors, from disk or by byte ranges from a URL such as gs://.": (
        "load_format",
        "model_loader_extra_config",
    ),
    "The tokenizer is always transformers' fast one. --tokenizer names another source for it.": (
        "tokenizer_mode",
        "skip_tokenizer_init",
    ),
    "The tokenizer is pinned with the model. For another, give --tokenizer a folder.": (
        "tokenizer_revision",
    ),
    "Change config.json with --hf-overrides.": (
        "hf_config_path",
        "rope_scaling",
        "rope_theta",
    ),
    "Set HF_TOKEN in the environment, which keeps the token out of the process list.": (
        "hf_token",
    ),
    "Use --runner and --convert.": ("task",),
    "Adapters are not implemented. Merge the adapter into the weights, and serve those.": (
        "enable_lora",
        "lora_modules",
        "max_loras",
        "max_lora_rank",
    ),
    "Speculative decoding is not implemented. Leave it out: answers are the same.": (
        "speculative_config",
        "speculative_model",
        "num_speculative_tokens",
    ),
    "Weights and KV stay on the device. For room, use --quantization int8 or a larger --tpu.": (
        "swap_space",
        "cpu_offload_gb",
        "kv_transfer_config",
        "preemption_mode",
    ),
    "Size the KV pool with --gpu-memory-utilization or --num-gpu-blocks-override.": (
        "kv_cache_memory_bytes",
    ),
    "Workers are always Ray actors. --ray-address names the cluster, and --tpu the slices.": (
        "distributed_executor_backend",
        "data_parallel_backend",
        "data_parallel_size_local",
        "node_rank",
        "headless",
    ),
    "Use --ingress-replicas.": ("api_server_count",),
    "Every shape is compiled by XLA at start. --token-padding-gap chooses the shapes.": (
        "compilation_config",
        "cuda_graph_sizes",
        "max_seq_len_to_capture",
        "additional_config",
    ),
    "The next step is always queued while one runs; see --async-scheduling.": (
        "num_scheduler_steps",
    ),
    "Requests run by their `priority`, and in order of arrival when that is equal.": (
        "scheduling_policy",
    ),
    "Structured output always uses llguidance, and needs no flag.": (
        "guided_decoding_backend",
        "structured_outputs_config",
    ),
    "--reasoning-parser is enough.": ("enable_reasoning",),
    "Whether a template wants a string or a list of parts is detected.": (
        "chat_template_content_format",
    ),
    "Images are never read from the server's disk. Send a data: URL.": (
        "allowed_local_media_path",
    ),
    "An image may always be cut between steps, which changes no answer.": (
        "disable_chunked_mm_input",
    ),
    "It logs one line for each request, and no prompts. --disable-log-requests turns that off.": (
        "disable_log_stats",
        "uvicorn_log_level",
        "disable_uvicorn_access_log",
        "max_log_len",
    ),
    "Cached tokens are always in the usage, and x-request-id in the headers.": (
        "enable_prompt_tokens_details",
        "enable_request_id_headers",
    ),
    "It serves plain HTTP on a port. Put a proxy or a load balancer in front of it.": (
        "ssl_keyfile",
        "ssl_certfile",
        "ssl_ca_certs",
        "root_path",
        "middleware",
        "uds",
    ),
}

REFUSED = {flag: reason for reason, flags in REASONS.items() for flag in flags}
