"""Fields of OpenAI's and vLLM's APIs that the schemas of requests leave out."""

from collections.abc import Mapping
from typing import Any

from ...frontend.errors import ApiError
from ...frontend.misspellings import EMPTY

# By field: the values that ask for nothing, and what is said of any other.
Refused = Mapping[str, tuple[tuple[Any, ...], str]]

# Labels for the caller's own use, and hints that change no answer. Any value is accepted.
NO_EFFECT = frozenset(
    {
        "metadata",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "return_mm_kwargs",
        "safety_identifier",
        "service_tier",
        "session_id",
        "store",
        "stream_interval",
        "user",
    }
)

NOT_STORED = "nothing is stored between requests, so send the whole conversation"
_USE_STRUCTURED = "use structured_outputs or response_format"
_USE_SAMPLES = "use n to get several samples"
_ONE_REPLICA = "prefill and decode run on the same replica"
_UNWRAP = "put its fields at the top level of the body"

# The values that ask for nothing (as null and empty ones do), and the nearest thing that works.
_UNSUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "allowed_token_ids": ((), "use logit_bias or structured_outputs"),
    "audio": ((), "replies are text"),
    "bad_words": ((), "use logit_bias"),
    "best_of": ((1,), _USE_SAMPLES),
    "chat_template": ((), "start the server with --chat-template"),
    "early_stopping": ((False,), _USE_SAMPLES),
    "ec_transfer_params": ((), _ONE_REPLICA),
    "extra_body": ((), _UNWRAP),
    "function_call": (("none",), "use tool_choice"),
    "functions": ((), "use tools"),
    "generation_config": ((), _UNWRAP),
    "guided_choice": ((), _USE_STRUCTURED),
    "guided_decoding_backend": (("auto", "guidance"), _USE_STRUCTURED),
    "guided_grammar": ((), _USE_STRUCTURED),
    "guided_json": ((), _USE_STRUCTURED),
    "guided_regex": ((), _USE_STRUCTURED),
    "guided_whitespace_pattern": ((), _USE_STRUCTURED),
    "include_reasoning": ((True,), "leave it out, and skip the reply's reasoning field"),
    "instructions": ((), "send a message with the role system"),
    "kv_transfer_params": ((), _ONE_REPLICA),
    "length_penalty": ((1,), _USE_SAMPLES),
    "logits_processors": ((), "use logit_bias or structured_outputs"),
    "logprob_token_ids": ((), "use logprobs"),
    "media_io_kwargs": ((), "leave it out"),
    "mm_processor_kwargs": ((), "start the server with --mm-processor-kwargs"),
    "modalities": ((["text"],), "replies are text"),
    "moderation": ((), "moderate the text in the client"),
    "options": ((), _UNWRAP),
    "parameters": ((), _UNWRAP),
    "prompt_embeds": ((), "send text or token ids"),
    "repetition_detection": ((), "use repetition_penalty and max_tokens"),
    "request_id": ((), "send an x-request-id header"),
    "return_prompt_text": ((False,), "use return_token_ids and /detokenize"),
    "return_token_offsets": ((False,), "use echo and logprobs, which give text_offset"),
    "routed_experts_prompt_start": ((0,), "leave it out"),
    "sampling_params": ((), _UNWRAP),
    "structural_tag": ((), _USE_STRUCTURED),
    "suffix": ((), "write the model's fill-in-the-middle tokens into the prompt"),
    "system": ((), "send a message with the role system"),
    "thinking_token_budget": ((), "use max_tokens"),
    "use_beam_search": ((False,), _USE_SAMPLES),
    "verbosity": (("medium",), "ask for it in a system message"),
    "vllm_xargs": ((), "leave it out"),
    "watermarking": ((False,), "leave it out"),
    "web_search_options": ((), "use tools"),
}
# Honoured on one route, and so known on the others, with the values that ask for nothing.
_OTHER_ROUTES: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (False, True),
    "chat_template_kwargs": (),
    "continue_final_message": (False,),
    "documents": (),
    "messages": (),
    "parallel_tool_calls": (False, True),
    "prompt": (),
    "reasoning_effort": ("none",),
    "tool_choice": ("none",),
    "tools": (),
    "top_logprobs": (0,),
}
# Of chats and completions alone.
_CHOICE_FIELDS: dict[str, tuple[Any, ...]] = {
    "add_special_tokens": (),
    "echo": (False,),
    "logprobs": (False,),
    "n": (1,),
    "prompt_logprobs": (),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "return_weight_versions": (False,),
    "truncate_prompt_tokens": (),
}
_NOT_HERE = "is not a field of this route"
REFUSED: Refused = {
    **{
        name: (neutral, f"is not supported: {way}") for name, (neutral, way) in _UNSUPPORTED.items()
    },
    **{name: (neutral, _NOT_HERE) for name, neutral in _OTHER_ROUTES.items()},
}


def refused_beside_chat(**ways_out: str) -> Refused:
    """For another protocol. `ways_out` has its own fields, and a chat's that it has a name for."""
    return {
        **REFUSED,
        **{name: (neutral, _NOT_HERE) for name, neutral in _CHOICE_FIELDS.items()},
        "add_generation_prompt": ((True,), _NOT_HERE),
        "parallel_tool_calls": ((True,), _NOT_HERE),
        **{name: ((False,), f"is not supported: {way}") for name, way in ways_out.items()},
    }


def refuse_unsupported(fields: Mapping[str, Any], refused: Refused) -> None:
    """`fields` are those of a body that its schema lacks."""
    for name, value in fields.items():
        if name in refused and value not in EMPTY and value not in refused[name][0]:
            raise ApiError(f"{name} {refused[name][1]}.", name, code="unsupported")
