"""The admin routes. Each checks what it is given, and then asks the supervisor for the change."""

import asyncio
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, ValidationError

from ....protos.engine_state_pb2 import EngineState, LoraAdapter
from ....protos.errors import StartError, TransientStartError
from ....worker.files.serialization import deserialize_files, serialize_files
from ...admin import changes
from ...admin.allowed_paths import AllowedPaths
from ...admin.checkpoints import read_checkpoint
from ...config.engine import EngineConfig, read_lora
from ...frontend.errors import ApiError, unavailable
from ..deployments import DeploymentRouter
from ..http.bodies import BodyReader
from ..http.responses import json_response
from ..schema.fields import RequestBody
from ..schema.validation import validate
from . import protocol
from .server_info import vllm_config

_PAUSE_MODES = {"abort": EngineState.ABORT, "wait": EngineState.WAIT, "keep": EngineState.KEEP}


def add_admin_routes(app: FastAPI, router: DeploymentRouter, bodies: BodyReader) -> None:
    admin = _AdminRoutes(router, bodies)
    app.post(protocol.LOAD_LORA_ROUTE, summary="Load an adapter")(admin.load_lora_adapter)
    app.post(protocol.UNLOAD_LORA_ROUTE, summary="Unload an adapter")(admin.unload_lora_adapter)
    app.post(protocol.UPDATE_WEIGHTS_ROUTE, summary="Replace the weights")(admin.update_weights)
    app.get("/weight_info", summary="The version of the weights")(admin.weight_info)
    app.post("/pause", summary="Pause generation: ?mode=abort, wait or keep")(admin.pause)
    app.post("/resume", summary="End a pause")(admin.resume)
    app.get("/is_paused", summary="Whether generation is paused")(admin.is_paused)
    app.post("/reset_prefix_cache", summary="Forget cached prefixes")(admin.reset_prefix_cache)
    app.get("/server_info", summary="The settings, in vLLM's form")(admin.server_info)
    app.post("/start_profile", summary="Start a device profile")(admin.start_profile)
    app.post("/stop_profile", summary="Stop the profile, and write it")(admin.stop_profile)


class _AdminRoutes:
    def __init__(self, router: DeploymentRouter, bodies: BodyReader) -> None:
        self._router, self._bodies = router, bodies
        self._settings = router.current.frontend.engine_config.settings
        self._allowed = AllowedPaths(self._settings.allowed_weights_path)

    @property
    def _config(self) -> EngineConfig:
        return self._router.primary.frontend.engine_config

    @property
    def _control(self) -> changes.EngineControl:
        control = self._router.primary.control
        assert control is not None
        return control

    async def load_lora_adapter(self, request: Request) -> Response:
        body = await self._body(request, protocol.LoadLoraRequest)
        settings = self._config.settings
        if not settings.enable_lora:
            raise ApiError("This server takes no adapters. Start it with --enable-lora.")

        def read() -> LoraAdapter:
            location = self._allowed.resolve(body.lora_path)
            adapter = read_lora(settings, self._config.spec, body.lora_name, location)
            deserialize_files(adapter.files).check_latest()
            return adapter

        await self._apply(changes.LoadLora(await _check(read, "lora_path"), body.load_inplace))
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    async def unload_lora_adapter(self, request: Request) -> Response:
        body = await self._body(request, protocol.UnloadLoraRequest)
        await self._apply(changes.UnloadLora(body.lora_name))
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")

    async def update_weights(self, request: Request) -> Response:
        """SGLang's clients read `success` and `message`, also of a refusal."""
        try:
            body = await self._body(request, protocol.UpdateWeightsRequest)
            files = await _check(
                lambda: read_checkpoint(self._config, self._allowed, body.model_path), "model_path"
            )
            change = changes.UpdateWeights(serialize_files(files), body.weight_version)
            version = (await self._apply(change)).weight_version
        except ApiError as error:
            refusal = {"success": False, "message": error.message, **error.body()}
            return json_response(refusal, error.status)
        message = f"Every replica has the weights of the version {version}."
        return json_response({"success": True, "message": message, "weight_version": version})

    async def weight_info(self) -> Response:
        state = await self._control.engine_state()
        return json_response({"weight_version": state.weights.version})

    async def pause(self, request: Request) -> Response:
        query = _query(request, protocol.PauseQuery)
        mode = "wait" if query.wait_for_inflight_requests else query.mode
        await self._apply(changes.Pause(_PAUSE_MODES[mode]))
        if query.clear_cache:
            await self._apply(changes.ResetPrefixCache())
        return json_response({"status": "paused"})

    async def resume(self) -> Response:
        """Also during a rolling update, or the old deployment's requests could not finish."""
        for deployment in self._router.deployments:
            if deployment.control is not None:
                await deployment.control.apply(uuid.uuid4().hex, changes.Resume())
        return json_response({"status": "resumed"})

    async def is_paused(self) -> Response:
        state = await self._control.engine_state()
        return json_response({"is_paused": state.pause != EngineState.RUNNING})

    async def reset_prefix_cache(self) -> Response:
        await self._apply(changes.ResetPrefixCache())
        return json_response({"success": True})

    async def server_info(self, request: Request) -> Response:
        config = vllm_config(self._config)
        is_json = _query(request, protocol.ServerInfoQuery).config_format == "json"
        return json_response({"vllm_config": config if is_json else str(config)})

    async def start_profile(self) -> Response:
        with _as_api_error():
            await self._control.start_profile(self._settings.profile_dir)
        return json_response({"status": "started"})

    async def stop_profile(self) -> Response:
        with _as_api_error():
            profiles = await self._control.stop_profile()
        return json_response({"status": "stopped", "profiles": profiles})

    async def _body[Schema: RequestBody](self, request: Request, schema: type[Schema]) -> Schema:
        async with self._bodies.read(request) as raw:
            return await asyncio.to_thread(validate, schema, raw)

    async def _apply(self, change: changes.Change) -> changes.Outcome:
        if self._router.is_rolling:
            raise unavailable("A rolling update is under way. Try again when it has ended.")
        outcome = await self._control.apply(uuid.uuid4().hex, change)
        if outcome.error is not None:
            raise ApiError(outcome.error)
        return outcome


async def _check[Result](read: Callable[[], Result], param: str) -> Result:
    with _as_api_error(param):
        return await asyncio.to_thread(read)


@contextmanager
def _as_api_error(param: str | None = None) -> Iterator[None]:
    try:
        yield
    except TransientStartError as error:
        raise unavailable(str(error)) from None
    except StartError as error:
        raise ApiError(str(error), param) from None


def _query[Schema: BaseModel](request: Request, schema: type[Schema]) -> Schema:
    try:
        return schema.model_validate(dict(request.query_params))
    except ValidationError as error:
        first = error.errors()[0]
        param = str(first["loc"][0])
        raise ApiError(f"{param}: {first['msg']} (got {first['input']!r:.60}).", param) from None
