"""The list of checks, by the names of their graphs."""

from ...backend.device import Device
from ...config import WorkerConfig
from . import attention, collectives, experts, gated_delta_rule
from .base import RunGraph

CHECKS = {
    "check_collectives": collectives.CHECK,
    "check_attention": attention.CHECK,
    "check_delta_rule": gated_delta_rule.CHECK,
    "check_experts": experts.CHECK,
}


def check_table(config: WorkerConfig) -> list[tuple[str, int]]:
    """The graphs of `check_device`. A kernel has one for each kind of layer, by its number."""
    return [(name, n) for name, check in CHECKS.items() for n in range(check.count(config))]


def check_device(config: WorkerConfig, device: Device, run: RunGraph) -> None:
    """Raises StartError."""
    for name, number in check_table(config):
        CHECKS[name].run(config, number, device, run)
