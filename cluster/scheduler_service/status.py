"""The body of GET /status."""

import os
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

from ...protos.engine_state_pb2 import EngineState
from ...scheduler.scheduler import Scheduler
from .replica_info import READY, Failure, ReplicaInfo, ScalingInfo, SupervisorInfo


def build_status(
    scheduler: Scheduler,
    replica_infos: Iterable[ReplicaInfo],
    failures: Mapping[int, Failure],
    supervisor: SupervisorInfo | None,
    scaling: ScalingInfo | None,
    model: str,
    node: str,
    now: float,
) -> dict[str, Any]:
    state = scheduler.state
    return {
        "model": model,
        "serving": scheduler.serving,
        "standby": scheduler.availability.standby,
        "autoscaling": scaling and asdict(scaling),
        "paused": EngineState.Pause.Name(state.pause).lower() if state.pause else None,
        "weight_version": state.weights.version,
        "loras": [lora.name for lora in state.loras],
        "scheduler": {"pid": os.getpid(), "node": node},
        "supervisor": supervisor and {"pid": supervisor.pid, "node": supervisor.node},
        "deployment": supervisor and supervisor.deployment,
        "rollout": supervisor and supervisor.rollout and asdict(supervisor.rollout),
        "running": scheduler.num_running,
        "waiting": scheduler.num_waiting,
        "suspects": scheduler.num_suspects,
        "batch": {
            "running": scheduler.num_background_running,
            "waiting": scheduler.num_background_waiting,
        },
        "replicas": [
            _replica_status(scheduler, info, failures.get(info.id)) for info in replica_infos
        ],
        "failovers": [
            {
                "time": round(time.time() - (now - failover.time), 3),
                "seconds_ago": round(now - failover.time, 3),
                "replica": failover.replica,
                "epoch": failover.epoch,
                "reason": failover.reason,
                "requests": failover.requests,
            }
            for failover in scheduler.stats.recent_failovers
        ],
    }


def _replica_status(
    scheduler: Scheduler, info: ReplicaInfo, failure: Failure | None
) -> dict[str, Any]:
    replica = scheduler.replicas.get(info.id)
    state, detail = info.state, info.detail or info.progress
    if info.leaving:
        state = "leaving"
    elif state == READY:
        if failure is not None and failure.epoch == info.epoch:
            state, detail = "failed", failure.reason
        elif replica is None or replica.ready_at is None:
            state = "connecting"
        elif replica.has_stale_caches:
            state = "updating"
        elif replica.draining:
            state = "draining"
    capacity = scheduler.config.shapes.num_pages - 1
    used = capacity - replica.kv_cache.main_pool.num_available if replica else 0
    return {
        "id": info.id,
        "epoch": info.epoch,
        "state": state,
        "detail": detail,
        "progress": info.progress_share if info.progress else None,
        "slice": info.slice_name,
        "nodes": info.nodes,
        "running": replica.num_running if replica else 0,
        "slots": scheduler.config.shapes.max_num_seqs,
        "kv_usage": replica.kv_cache.usage if replica else 0.0,
        "kv_pages_used": used,
        "kv_pages": capacity,
        "workers": [
            {
                "pid": worker.pid,
                "node": worker.node,
                "address": worker.address,
                "weight_bytes": worker.weight_bytes,
            }
            for worker in info.workers
        ],
    }
