"""Fetching a server's status, by HTTP or through Ray, and showing it as tables."""

import asyncio
import http.client
import json
import urllib.error
import urllib.request
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import urlsplit

from rich.console import Console
from rich.table import Table

from ...protos.errors import StartError
from ..config.settings import API_KEY_VARIABLE
from ..runtime.network import is_loopback

_TIMEOUT_SECONDS = 30
_MAX_FAILOVERS = 10


def status_by_http(url: str, api_key: str | None) -> dict[str, Any]:
    """Takes the server's address in the forms that clients are given it. Raises StartError."""
    base = (url if "://" in url else f"http://{url}").strip().rstrip("/")
    base = base.removesuffix("/status").removesuffix("/v1")
    try:
        parts = urlsplit(base)
        if parts.scheme not in ("http", "https"):
            raise ValueError("it is not an HTTP address")
        request = urllib.request.Request(f"{base}/status")
        if api_key:
            request.add_unredirected_header("Authorization", f"Bearer {api_key.strip()}")
        proxies = urllib.request.ProxyHandler({} if is_loopback(parts.hostname or "") else None)
        with urllib.request.build_opener(proxies).open(request, timeout=_TIMEOUT_SECONDS) as reply:
            found = _json_object(reply.read())
    except urllib.error.HTTPError as error:
        raise _http_error(base, error) from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", error)
        raise StartError(
            f"No server answers at {base}: {getattr(cause, 'strerror', None) or cause}. Name one "
            "with --url, or its Ray cluster with --ray-address."
        ) from None
    if not {"scheduler", "replicas"} <= found.keys():
        raise StartError(f"The server at {base} is not a podserve. Name one with --url.")
    return found


def status_by_ray(ray_address: str | None) -> dict[str, Any]:
    from ..runtime.launcher.engine import attach_engine

    with attach_engine(ray_address) as engine:
        return asyncio.run(engine.status(_TIMEOUT_SECONDS))


def print_status(status: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 160
    _print_deployment(console, status)
    for other in status.get("other_deployments", ()):
        console.print()
        _print_deployment(console, other)


def _print_deployment(console: Console, status: dict[str, Any]) -> None:
    replicas = status["replicas"]
    processes = " ".join(
        f"{name.title()}: pid {process['pid']} on node {process['node'][:8]}."
        for name in ("scheduler", "supervisor")
        if (process := status.get(name))
    )
    state = "on standby" if status.get("standby") else "not serving"
    state = "serving" if status["serving"] else state
    console.print(
        f"{status['model']}: {state}, {status['running']} running, {status['waiting']} waiting. "
        f"{processes}",
        soft_wrap=True,
    )
    if rollout := status.get("rollout"):
        console.print(f"Deployment {status['deployment']}: {rollout['detail']}", soft_wrap=True)
    if scaling := status.get("autoscaling"):
        console.print(
            "Autoscaling from {min_replicas} to {max_replicas} replicas: the load is {load:.2f}, "
            "and the target {target}.".format(**scaling)
        )
    if any((batch := status.get("batch", {})).values()):
        console.print("Attached batches: {running} running, {waiting} waiting.".format(**batch))
    console.print()
    columns = ("Replica", "State", "Epoch", "Running", "KV used", "Node", "Address", "Pid")
    console.print(_table(columns, map(_replica_row, replicas)))
    for replica in replicas:
        if replica["detail"]:
            console.print(f"Replica {replica['id']}: {replica['detail']}", soft_wrap=True)
    failovers = sorted(status["failovers"], key=lambda each: each["seconds_ago"])
    if not failovers:
        console.print("\nNo failovers.")
        return
    console.print()
    columns = ("Failover", "Replica", "Epoch", "Requests moved", "Cause")
    console.print(_table(columns, map(_failover_row, failovers[:_MAX_FAILOVERS])))


def _replica_row(replica: dict[str, Any]) -> Sequence[object]:
    workers = replica["workers"]
    return (
        replica["id"],
        replica["state"],
        replica["epoch"],
        f"{replica['running']}/{replica['slots']}",
        f"{replica['kv_usage']:.0%}",
        "\n".join(worker["node"][:8] for worker in workers),
        "\n".join(worker["address"] for worker in workers),
        "\n".join(str(worker["pid"]) for worker in workers),
    )


def _failover_row(failover: dict[str, Any]) -> Sequence[object]:
    seconds = failover["seconds_ago"]
    unit, size = ("h", 3600) if seconds >= 7200 else ("min", 60) if seconds >= 120 else ("s", 1)
    details = (failover[key] for key in ("replica", "epoch", "requests", "reason"))
    return (f"{seconds / size:.0f} {unit} ago", *details)


def _table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    return table


def _json_object(body: bytes) -> dict[str, Any]:
    try:
        value = json.loads(body)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _http_error(base: str, error: urllib.error.HTTPError) -> StartError:
    if error.code == 401:
        return StartError(f"{base} wants its key. Give it with --api-key or {API_KEY_VARIABLE}.")
    body = _json_object(error.read()).get("error")
    message = body.get("message") if isinstance(body, dict) else None
    return StartError(
        f"{base}/status answered {error.code}: {message or 'it is starting, or is no podserve.'}"
    )
