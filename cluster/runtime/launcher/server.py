"""`podserve serve`: start everything, print its address, and end it all on a signal."""

import json
import shlex
from contextlib import ExitStack
from typing import TYPE_CHECKING

from ....protos.errors import StartError
from ....protos.urls import join_address
from ...config.engine import EngineConfig
from ...config.settings import API_KEY_VARIABLE, Settings
from ..authentication import require_key
from ..network import claim_port
from .display import StartupDisplay
from .interrupts import interrupt_on_signals, interruptible
from .ray_session import RaySession, hide_command_line
from .startup import configure_and_connect

if TYPE_CHECKING:
    from .deployment import DeploymentLauncher

APPLICATION = "podserve"


def run_server(settings: Settings, detach: bool) -> None:
    """Returns when the server has stopped or, with `detach`, is warm. Raises StartError."""
    require_key(settings)
    private = RaySession(settings.ray_address).is_private
    if private and detach:
        raise StartError(
            "--detach leaves the server on a Ray cluster, and none is named. Run it with "
            "`ray job submit`, or give --ray-address."
        )
    interrupt_on_signals()
    try:
        with interruptible(), ExitStack() as stack:
            if private:
                settings = _claim_port(settings, stack)
            elif settings.api_key or settings.admin_key:
                hide_command_line("podserve serve")
            display = stack.enter_context(StartupDisplay())
            display.show_stage(f"{'Starting' if private else 'Joining'} Ray and reading the model")
            # Serve's controller, its proxy and the ingress replicas are processes too.
            extra = 2 + (settings.ingress_replicas or 1)
            engine_config = stack.enter_context(
                configure_and_connect(settings, display.print_summary, extra)
            )
            settings = (
                engine_config.settings if private else _claim_cluster(engine_config.settings, stack)
            )
            _serve(engine_config, settings, private, detach, display)
    except KeyboardInterrupt:
        if detach:
            raise StartError("The start was interrupted, and nothing is left running.") from None


def _serve(
    engine_config: EngineConfig,
    settings: Settings,
    private: bool,
    detach: bool,
    display: StartupDisplay,
) -> None:
    """`settings` has the port that was chosen."""
    from .. import serve_control
    from .deployment import DeploymentLauncher

    with DeploymentLauncher(engine_config, APPLICATION, display) as launcher:
        try:
            _start(launcher, settings, private, display)
            if detach:
                launcher.detach()
                display.print("It goes on running. `podserve stop` ends it.")
            else:
                _wait_for_signal(launcher, display)
                serve_control.drain_application(APPLICATION)
        finally:
            # A private Ray is about to end as a whole.
            if not private and not launcher.is_detached:
                serve_control.remove_application(APPLICATION, drain=False)


def _start(
    launcher: "DeploymentLauncher", settings: Settings, private: bool, display: StartupDisplay
) -> None:
    from .. import serve_control
    from ..ingress.deployment import bind_ingress

    display.show_stage("Starting Ray Serve and the workers")
    engine_config = launcher.context.engine_config
    # The actors of a private Ray inherit this process's environment.
    runtime_env = {} if private else serve_control.serve_runtime_env()
    application = bind_ingress(engine_config, launcher.context.name, runtime_env)
    serve_control.deploy_application(
        application, APPLICATION, settings.host, settings.port, runtime_env
    )
    status = launcher.wait_until_warm(
        lambda status: (
            status.has_served and serve_control.is_running(APPLICATION) and status.has_ingress
        )
    )
    display.finish()
    for info in status.replicas:
        if info.detail:
            display.print(f"Replica {info.id} is not up yet: {info.detail}.")
    print(_ready_message(engine_config, settings, display.seconds), flush=True)


def _wait_for_signal(launcher: "DeploymentLauncher", display: StartupDisplay) -> None:
    try:
        with interruptible():
            launcher.wait_until_stopped()
        display.print("The server was stopped from elsewhere.")
    except KeyboardInterrupt:
        display.print("Stopping once open requests have finished. Ctrl-C again stops at once.")


def _ready_message(engine_config: EngineConfig, settings: Settings, seconds: float) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    url = f"http://{join_address(host, settings.port)}"
    name = engine_config.served_names[0]
    route, body = _example_request(engine_config)
    key = f' -H "Authorization: Bearer ${API_KEY_VARIABLE}"' if settings.api_keys else ""
    return (
        f"Ready after {seconds:.0f} s. Serving {name} at {url}\n\n"
        f"  curl {url}{route} -H 'Content-Type: application/json'{key} \\\n"
        f"    -d {shlex.quote(json.dumps({'model': name, **body}))}\n\n"
        f"Open {url}/ in a browser to watch it run.\n"
    )


def _example_request(engine_config: EngineConfig) -> tuple[str, dict[str, object]]:
    question, pooling = "Why is the sky blue?", engine_config.spec.pooling
    if pooling is None:
        messages = [{"role": "user", "content": question}]
        return "/v1/chat/completions", {"messages": messages, "max_tokens": 64}
    if pooling.task == "embed":
        return "/v1/embeddings", {"input": question}
    return "/v1/rerank", {"query": question, "documents": ["Air scatters light.", "Cats purr."]}


def _claim_cluster(settings: Settings, stack: ExitStack) -> Settings:
    import ray

    from .. import serve_control
    from ..actors.registry import remove_deployment, served_deployments
    from ..placement.nodes import read_nodes

    listening = serve_control.check_available(settings.host, settings.port)
    # What a deleted application left would go by itself soon, but may hold the name or the nodes.
    for deployment, application in served_deployments().items():
        if application == APPLICATION:
            remove_deployment(deployment)
    on_head = read_nodes()[ray.get_runtime_context().get_node_id()].is_head
    if listening or (settings.port and not on_head):
        return settings
    return _claim_port(settings, stack)


def _claim_port(settings: Settings, stack: ExitStack) -> Settings:
    port = stack.enter_context(claim_port(settings.host, settings.port))
    return settings.model_copy(update={"port": port})
