"""The one model of settings behind the flags, --config files, Serve's arguments and their page."""

import os
from typing import Annotated, Any, Literal, cast

from pydantic import BaseModel, ConfigDict, Field, SecretStr

from ...protos.urls import without_secrets
from ...worker.backend.compilation.cache import DEFAULT_MAX_BYTES
from . import values
from .lora_modules import LoraModules
from .speculation import SpeculativeConfig
from .values import Count, Json, Seconds, Text, Tokens, many, spelled

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
API_KEY_VARIABLE = "PODSERVE_API_KEY"
ADMIN_KEY_VARIABLE = "PODSERVE_ADMIN_KEY"
# The fields whose values are never shown, and the variables that stand in for them.
KEY_VARIABLES = {"api_key": API_KEY_VARIABLE, "admin_key": ADMIN_KEY_VARIABLE}
SCALING_FIELDS = ("min_replicas", "max_replicas", "scale_down_delay")

_MODEL, _CLUSTER, _ENGINE, _SERVER, _CHAT, _LORA, _ADMIN = (
    "Model",
    "Cluster",
    "Engine",
    "Server",
    "Chat and images",
    "LoRA",
    "Admin API",
)


def _flag(default: Any, group: str, description: str, shown: str = "", **limits: Any) -> Any:
    """`shown` says in words what a default of None comes to."""
    extra: dict[str, Any] = {"group": group, "default": shown}
    return Field(default, description=description, json_schema_extra=extra, **limits)


class Settings(BaseModel):
    """A field is its flag with underscores. None means: work it out from the model and device."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True
    )

    model: Text = _flag(
        DEFAULT_MODEL, _MODEL, "A hub name, a folder, or a URL such as gs://.", repr=False
    )
    revision: Text | None = _flag(
        None, _MODEL, "A branch, tag or commit on the hub. It is pinned at start.", "main"
    )
    tokenizer: Text | None = _flag(
        None, _MODEL, "Where the tokenizer and chat template come from.", "the model", repr=False
    )
    download_dir: Text | None = _flag(
        None, _MODEL, "Where files from the hub are cached.", "the hub's cache"
    )
    hf_overrides: Json = _flag(
        {}, _MODEL, 'Keys that replace those of config.json, such as {"rope_parameters": ...}.'
    )
    runner: Literal["auto", "generate", "pooling"] = _flag(
        "auto",
        _MODEL,
        "Whether to generate text, or to embed and score. auto: by the model.",
    )
    convert: Literal["auto", "none", "embed", "classify"] = _flag(
        "auto", _MODEL, "What a model that was made to generate text does under --runner pooling."
    )
    dtype: Annotated[Literal["auto", "bfloat16", "float32"], values.dtype] = _flag(
        "auto", _MODEL, "The type of weights and KV. auto: bfloat16 on a TPU, float32 on a CPU."
    )
    kv_cache_dtype: Annotated[Literal["auto", "bfloat16", "float32", "fp8"], values.kv_dtype] = (
        _flag("auto", _MODEL, "The KV cache's type: that of --dtype, fp8, or on a CPU bfloat16.")
    )
    quantization: Annotated[Literal["int8", "fp8", "w8a8", "mxfp4"] | None, values.quantization] = (
        _flag(
            None,
            _MODEL,
            "Quantize the weights per channel while loading them. w8a8 also rounds activations to "
            "int8. mxfp4 is for checkpoints in it.",
            "the checkpoint's own format",
        )
    )
    max_model_len: Annotated[Tokens | None, values.automatic] = _flag(
        None,
        _MODEL,
        "The most tokens of a prompt and its output together. 8k is 8,000 and 8K is 8,192.",
        "the model's, lowered to what the KV pool holds",
        ge=2,
    )
    generation_config: Literal["auto", "vllm"] = _flag(
        "auto", _MODEL, "Sampling defaults. auto: from generation_config.json. vllm: neutral ones."
    )
    override_generation_config: Annotated[Json, values.sampling_defaults] = _flag(
        {}, _MODEL, 'Sampling defaults that replace those, such as {"temperature": 0.5}.'
    )

    tpu: Text | None = _flag(
        None,
        _CLUSTER,
        "The type of slice, such as v6e-8 or tpu7x-8.",
        "this machine's chips, if it has any",
    )
    device: Literal["auto", "cpu", "tpu"] = _flag(
        "auto", _CLUSTER, "What workers compute on. With --tpu, cpu still places them on slices."
    )
    tensor_parallel_size: Count | None = _flag(
        None,
        _CLUSTER,
        "The devices, of a TPU or of CPUs, that share the weights and KV of each layer.",
        "all devices of --tpu, else 1",
        le=256,
    )
    enable_expert_parallel: bool = _flag(
        False, _CLUSTER, "Give each of those devices whole experts, and not a part of every expert."
    )
    pipeline_parallel_size: Count = _flag(
        1, _CLUSTER, "The stages that the layers are divided into, each with a worker of its own."
    )
    nnodes: Count | None = _flag(
        None,
        _CLUSTER,
        "The hosts of one replica. Its devices are spread evenly over them.",
        "what the parallel sizes come to",
        le=256,
    )
    replicas: Annotated[int | Literal["auto"], values.count_or_auto] = _flag(
        1, _CLUSTER, "Copies of the model. auto: one on every suitable slice, as slices join."
    )
    min_replicas: values.Whole | None = _flag(
        None,
        _CLUSTER,
        "The fewest replicas under autoscaling. With 0, requests wait until one has started.",
        "1",
        ge=0,
    )
    max_replicas: Count | None = _flag(
        None, _CLUSTER, "Turns autoscaling on, with at most so many replicas.", "no autoscaling"
    )
    scale_down_delay: Seconds = _flag(
        600.0, _CLUSTER, "Seconds for which a replica must not have been needed before it leaves."
    )
    ingress_replicas: Count | None = _flag(
        None,
        _CLUSTER,
        "Processes that serve HTTP and tokenize.",
        "1 on a CPU; on TPUs, one for each 512 sequences that can run, up to 16",
    )
    ray_address: Text | None = _flag(
        None, _CLUSTER, "The Ray cluster to join.", "RAY_ADDRESS, else a private local one"
    )
    step_timeout: Seconds = _flag(
        60.0, _CLUSTER, "Seconds after which a step counts as hung, and its replica is rebuilt."
    )
    startup_timeout: Seconds = _flag(
        3600.0, _CLUSTER, "Seconds that a placed replica may take to load and compile."
    )
    recovery_timeout: Seconds = _flag(
        900.0, _CLUSTER, "Seconds that open requests wait when no replica is left."
    )

    max_num_batched_tokens: Tokens | None = _flag(
        None, _ENGINE, "The most tokens in one step.", "2048 on a TPU, 256 on a CPU", le=1 << 17
    )
    max_num_seqs: Count | None = _flag(
        None,
        _ENGINE,
        "The most sequences that one replica runs at once.",
        "128 on a TPU, 32 on a CPU",
        le=4096,
    )
    token_padding_gap: values.Whole = _flag(
        0, _ENGINE, "Token buckets double up to this size, then grow by it. 0: always double.", ge=0
    )
    gpu_memory_utilization: values.Number = _flag(
        0.9,
        _ENGINE,
        "The share of a device's memory to use; KV gets what the rest leaves. On a CPU, a cap on "
        "the KV pool's share of the machine's memory.",
        gt=0,
        le=1,
    )
    block_size: Count | None = _flag(
        None, _ENGINE, "Tokens in a page of KV.", "by context on a TPU, 16 on a CPU", le=4096
    )
    num_gpu_blocks_override: Count | None = _flag(
        None,
        _ENGINE,
        "Pages of KV that a replica has for requests. More than fit in memory are refused.",
        "by memory",
        le=1 << 24,
    )
    enable_prefix_caching: bool = _flag(True, _ENGINE, "Reuse the KV of prompts that begin alike.")
    mamba_block_size: Count | None = _flag(
        None,
        _ENGINE,
        "Tokens between the snapshots of a recurrent layer's state, at which a prefix can hit.",
        "256",
        le=1 << 24,
    )
    enable_chunked_prefill: Annotated[bool, values.chunked_prefill] = _flag(
        True, _ENGINE, "Prompts are always chunked; turning it off is refused."
    )
    async_scheduling: bool = _flag(
        True, _ENGINE, "Keep the next step queued on the worker while one runs."
    )
    speculative_config: SpeculativeConfig = _flag(
        {},
        _ENGINE,
        'Speculative decoding, such as {"method": "ngram", "num_speculative_tokens": 15}, or '
        'with a draft model as "model". It changes no text.',
        repr=False,
    )
    max_logprobs: Annotated[values.Whole, values.max_logprobs] = _flag(
        20,
        _ENGINE,
        "The most top logprobs that a request may ask for at each token.",
        ge=0,
        le=1024,
    )
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = _flag(
        "raw_logprobs",
        _ENGINE,
        "Whether the logprobs of sampled tokens are the model's own, or those that they were drawn "
        "from, after penalties, temperature and filters.",
    )
    enforce_eager: bool = _flag(
        False, _ENGINE, "Skip warm-up, and load or compile each shape when it is first used."
    )
    check_recompilation: bool = _flag(False, _ENGINE, "Make a compile after warm-up an error.")
    compile_cache: Annotated[str | Literal[False] | None, values.location_or_off] = _flag(
        None,
        _ENGINE,
        "The folder, or URL such as gs://, that keeps compiled programs. Whoever may write to it "
        "can run code in the workers.",
        "~/.cache/podserve/programs on each worker's host",
        repr=False,
    )
    compile_cache_size: Annotated[int, values.byte_size] = _flag(
        DEFAULT_MAX_BYTES,
        _ENGINE,
        "The most that the compile cache holds, such as 500MB. Programs unused longest go first.",
        f"{DEFAULT_MAX_BYTES >> 30}GiB",
    )
    seed: values.Whole | None = _flag(
        None, _ENGINE, "Makes the seeds given to requests without one repeatable.", "random"
    )

    host: Text = _flag("127.0.0.1", _SERVER, "The address to listen on.")
    port: values.Whole = _flag(8000, _SERVER, "The port to listen on.", ge=0, le=65535)
    served_model_name: Annotated[list[Text], many] = _flag(
        [], _SERVER, "The names that requests may use. Replies carry the first.", "MODEL"
    )
    api_key: Annotated[list[SecretStr], values.api_keys] = _flag(
        [],
        _SERVER,
        "Keys that open all but /health, /metrics and the live page's files.",
        API_KEY_VARIABLE,
    )
    allow_unauthenticated: bool = _flag(
        False, _SERVER, "Listen beyond loopback with no key. Without it that is refused."
    )
    allowed_origins: Annotated[list[Text], values.json_list] = _flag(
        [], _SERVER, "The origins whose web pages may call the server (CORS), or *.", "none"
    )
    allowed_methods: Annotated[list[Text], values.json_list] = _flag(
        ["*"], _SERVER, "The methods that those pages may use.", "any"
    )
    allowed_headers: Annotated[list[Text], values.json_list] = _flag(
        ["*"], _SERVER, "The headers that those pages may send.", "any"
    )
    allow_credentials: bool = _flag(False, _SERVER, "Let those pages send cookies.")
    max_queued_requests: Count = _flag(
        4096, _SERVER, "Sequences that may wait for a replica. More are refused with a 429."
    )
    shutdown_timeout: values.Whole = _flag(
        300,
        _SERVER,
        "Seconds that open requests have to finish when the server stops or their replica leaves.",
        ge=0,
        le=86400,
    )
    disable_log_requests: bool = _flag(False, _SERVER, "Write no log line for each request.")
    otlp_traces_endpoint: Annotated[Text, values.collector_url] | None = _flag(
        None, _SERVER, "The OpenTelemetry collector that gets a span for each request.", "none"
    )

    chat_template: Text | None = _flag(
        None, _CHAT, "A Jinja template, or the file that holds one.", "the tokenizer's"
    )
    default_chat_template_kwargs: Json = _flag(
        {}, _CHAT, 'Template variables, such as {"enable_thinking": false}. Those of a request win.'
    )
    tool_call_parser: Annotated[
        Literal["hermes", "llama3_json", "qwen3_coder", "gemma4", "openai"] | None,
        spelled(qwen25="hermes", qwen="hermes", qwen3_xml="qwen3_coder"),
    ] = _flag(
        None, _CHAT, "The form in which the model writes tool calls. Gemma 4 and gpt-oss need none."
    )
    enable_auto_tool_choice: bool = _flag(
        False, _CHAT, "Let the model choose tools. --tool-call-parser is needed, and is enough."
    )
    reasoning_parser: Literal["qwen3", "gemma4", "openai_gptoss"] | None = _flag(
        None, _CHAT, "Move the model's thinking to a field of its own."
    )
    limit_mm_per_prompt: Annotated[dict[str, int], values.media_limits] = _flag(
        {}, _CHAT, 'The most images in a request, such as {"image": 2}.', "16"
    )
    language_model_only: bool = _flag(
        False, _CHAT, "Load no image encoder and refuse images, as a limit of 0 does."
    )
    mm_processor_kwargs: Json = _flag(
        {}, _CHAT, 'Arguments for the image processor, such as {"do_image_splitting": false}.'
    )
    allowed_media_domains: Annotated[list[Text], many] = _flag(
        [], _CHAT, "The only hosts that images are fetched from, private or not.", "any public host"
    )

    enable_lora: bool = _flag(False, _LORA, "Serve LoRA adapters beside the base model.")
    lora_modules: Annotated[LoraModules, values.json_list] = _flag(
        [], _LORA, 'Adapters to load at start, each NAME=PATH or {"name": NAME, "path": PATH}.'
    )
    max_loras: Count = _flag(1, _LORA, "The most adapters in one step of a replica.", le=1024)
    max_lora_rank: Count = _flag(16, _LORA, "The highest rank that an adapter may have.", le=1024)
    max_cpu_loras: Count | None = _flag(
        None, _LORA, "The adapters that a worker keeps in host memory.", "--max-loras", le=1 << 20
    )

    enable_admin_api: bool = _flag(
        False, _ADMIN, "Open the routes that load adapters, pause, update the weights and profile."
    )
    admin_key: Annotated[list[SecretStr], values.api_keys] = _flag(
        [], _ADMIN, "Keys that open those routes, and all others.", ADMIN_KEY_VARIABLE
    )
    allowed_weights_path: Annotated[list[Text], many] = _flag(
        [],
        _ADMIN,
        "The folders, URLs and hub names (hf://ORG) under which those routes may read.",
        "none",
        repr=False,
    )
    profile_dir: Text | None = _flag(
        None,
        _ADMIN,
        "The folder, or URL such as gs://, to which /stop_profile writes.",
        "~/.cache/podserve/profiles on each worker's host",
        repr=False,
    )

    @property
    def takes_images(self) -> bool:
        return not self.language_model_only and self.limit_mm_per_prompt.get("image") != 0

    @property
    def num_speculative_tokens(self) -> int:
        return cast("int", self.speculative_config.get("num_speculative_tokens", 0))

    @property
    def draft_model(self) -> str | None:
        return cast("str | None", self.speculative_config.get("model"))

    @property
    def autoscales(self) -> bool:
        return self.max_replicas is not None

    @property
    def replica_range(self) -> tuple[int, int]:
        """The fewest and the most that are asked for. --replicas auto asks for one."""
        if self.max_replicas is not None:
            return 1 if self.min_replicas is None else self.min_replicas, self.max_replicas
        return (1, 1) if self.replicas == "auto" else (self.replicas, self.replicas)

    @property
    def replicas_flag(self) -> str:
        """The one that sets the most replicas."""
        return "--max-replicas" if self.autoscales else "--replicas"

    def at_max_replicas(self) -> "Settings":
        """Without autoscaling, for a job: all of its work is there from the start."""
        if not self.autoscales:
            return self
        kept = {name: getattr(self, name) for name in self.model_fields_set - set(SCALING_FIELDS)}
        return Settings.model_construct(**kept, replicas=self.max_replicas)

    @property
    def shown_model(self) -> str:
        """MODEL without a URL's password and query. Nothing that is shown may use `model`."""
        return without_secrets(self.model)

    @property
    def served_names(self) -> list[str]:
        return self.served_model_name or [self.shown_model]

    @property
    def api_keys(self) -> list[str]:
        """The keys of --api-key, or else the one in this process's environment."""
        # Someone who only swaps vLLM's command for ours must not end up with an open server.
        return _keys(self.api_key, API_KEY_VARIABLE, "VLLM_API_KEY")

    @property
    def admin_keys(self) -> list[str]:
        """Like `api_keys`. There are none without --enable-admin-api."""
        return _keys(self.admin_key, ADMIN_KEY_VARIABLE) if self.enable_admin_api else []

    def given(self) -> dict[str, Any]:
        """What was set, as JSON values that `parse_settings` reads back. Keys are left out."""
        return self.model_dump(
            mode="json", exclude_unset=True, exclude_none=True, exclude=set(KEY_VARIABLES)
        )


def _keys(given: list[SecretStr], *variables: str) -> list[str]:
    if given:
        return [key.get_secret_value() for key in given]
    found = (os.environ.get(name, "").strip() for name in variables)
    return [key for key in found if key][:1]


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")
