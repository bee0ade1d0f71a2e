"""The admin routes, and the bodies and queries that they take."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from ...config.lora_modules import LoraName
from ..schema.fields import RequestBody

LOAD_LORA_ROUTE = "/v1/load_lora_adapter"
UNLOAD_LORA_ROUTE = "/v1/unload_lora_adapter"
UPDATE_WEIGHTS_ROUTE = "/update_weights_from_disk"
ADMIN_ROUTES = (
    *(LOAD_LORA_ROUTE, UNLOAD_LORA_ROUTE, UPDATE_WEIGHTS_ROUTE, "/weight_info"),
    *("/pause", "/resume", "/is_paused", "/reset_prefix_cache", "/server_info"),
    *("/start_profile", "/stop_profile"),
)

_Location = Annotated[str, Field(min_length=1, max_length=4096)]


def _step_as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


class LoadLoraRequest(RequestBody):
    lora_name: LoraName
    lora_path: _Location
    load_inplace: bool = False


class UnloadLoraRequest(RequestBody):
    lora_name: str


class UpdateWeightsRequest(RequestBody):
    # SGLang's hints, which change no answer. The cache of old weights is never used.
    other_fields = frozenset(
        {"flush_cache", "torch_empty_cache", "recapture_cuda_graph", "token_step", "is_async"}
    )
    refused = {
        "abort_all_requests": ((False,), "is not supported: call /pause?mode=abort first"),
        "keep_pause": ((False,), "is not supported: call /pause first, which outlasts an update"),
        "load_format": (("auto", "safetensors"), "is not supported: only safetensors are read"),
    }

    model_path: _Location
    weight_version: (
        Annotated[str, Field(min_length=1, max_length=256), BeforeValidator(_step_as_text)] | None
    ) = None


class PauseQuery(BaseModel):
    mode: Literal["abort", "wait", "keep"] = "abort"
    # vLLM's older way to ask for the mode wait.
    wait_for_inflight_requests: bool = False
    clear_cache: bool = True


class ServerInfoQuery(BaseModel):
    config_format: Literal["text", "json"] = "text"


ADMIN_BODIES = {
    LOAD_LORA_ROUTE: LoadLoraRequest,
    UNLOAD_LORA_ROUTE: UnloadLoraRequest,
    UPDATE_WEIGHTS_ROUTE: UpdateWeightsRequest,
}
