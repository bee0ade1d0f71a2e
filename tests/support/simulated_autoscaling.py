"""The supervisor's part in autoscaling, for a simulation."""

from itertools import count

from podserve.scheduler.policy.autoscaler import Autoscaler, AutoscalerConfig
from tests.support.simulation import TICK, Simulation

_TICKS_A_REPORT = 5
# The policy thinks in minutes and a simulation lasts seconds, so the policy's clock runs faster.
SPEED_UP = 25


class SimulatedAutoscaling:
    def __init__(self, simulation: Simulation, fewest: int, most: int, delay: float) -> None:
        """`delay` is in the simulation's seconds."""
        self.simulation = simulation
        config = AutoscalerConfig(fewest, most, delay * SPEED_UP)
        self.autoscaler = Autoscaler(config, len(simulation.hosts))
        self.targets = [self.autoscaler.target]
        self._ticks = count()
        # A new scheduler reports no load in its first seconds.
        simulation.scheduler.measure_load(simulation.now - 60)

    def advance(self) -> None:
        simulation = self.simulation
        if next(self._ticks) % _TICKS_A_REPORT == 0:
            load = simulation.scheduler.measure_load(simulation.now)
            ready = sum(replica.usable for replica in simulation.scheduler.replicas.values())
            target = self.autoscaler.update(load, ready, simulation.now * SPEED_UP)
            self.targets += [target] * (target != self.targets[-1])
        self.scale_to(self.autoscaler.target)
        simulation.advance()

    def run_for(self, seconds: float, each_tick=lambda: None) -> None:
        for _ in range(round(seconds / TICK)):
            each_tick()
            self.advance()

    def scale_to(self, target: int) -> None:
        simulation = self.simulation
        scheduler, hosts, rebuilds = simulation.scheduler, simulation.hosts, simulation.rebuilds
        scheduler.availability.set_scaled_to_zero(target == 0, simulation.now)
        while len(hosts) + len(rebuilds) < target:
            id = next(id for id in count() if id not in hosts and id not in rebuilds)
            rebuilds[id] = simulation.now + simulation.rebuild_seconds
        for place, id in enumerate([*sorted(hosts), *sorted(rebuilds)]):
            if replica := scheduler.replicas.get(id):
                simulation.events["taken back"] += replica.leaving and place < target
                scheduler.set_leaving(replica, place >= target, simulation.now)
                if replica.has_left:
                    simulation.remove(id)
            elif place >= target:
                del rebuilds[id]
                scheduler.report_removed(id)
