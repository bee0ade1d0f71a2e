"""The policy alone: on scripted loads, and on a simulated day."""

import pytest

from benchmarks import autoscaling
from podserve.scheduler.policy.autoscaler import Autoscaler, AutoscalerConfig, Load

DELAY = 600
IDLE = Load(0, 0, True)


class Reports:
    def __init__(self, target, fewest=1, most=100):
        self.autoscaler = Autoscaler(AutoscalerConfig(fewest, most, DELAY), target)
        self.ready, self.now = target, 0

    def send(self, seconds, load):
        """One report a second. Returns the last target."""
        for _ in range(seconds):
            self.now += 1
            target = self.autoscaler.update(load, self.ready, self.now)
        return target


def busy(running, waiting=0.0):
    return Load(running, waiting, False)


def test_it_adds_a_replica_before_the_others_are_full_but_not_for_a_spike():
    reports = Reports(4)
    assert reports.send(300, busy(3)) == 4
    assert reports.send(3, busy(4, 1)) == 4
    assert reports.send(300, busy(3.7)) == 5


def test_it_scales_down_to_the_largest_need_of_the_delay():
    reports = Reports(8)
    assert reports.send(DELAY // 2, busy(1)) == 8
    assert reports.send(DELAY // 2 - 5, busy(3)) == 8
    assert reports.send(DELAY - 10, busy(1)) == 4
    assert reports.send(120, busy(1)) == 2


@pytest.mark.parametrize("target", [4, 5])
def test_a_load_between_the_thresholds_changes_nothing(target):
    assert Reports(target).send(3 * DELAY, busy(3.4)) == target


def test_a_backlog_that_grows_while_replicas_start_does_not_overshoot():
    """Traffic for 3 replicas meets 2."""
    reports, backlog, targets = Reports(2), 0.0, []
    for second in range(1200):
        if second == 300:
            reports.ready = targets[-1]
        backlog = max(backlog + (3 - reports.ready) / 20, 0)
        targets.append(reports.send(1, busy(reports.ready if backlog else 3, backlog)))
    assert (max(targets), targets[-1], backlog) == (5, 4, 0)


def test_a_backlog_that_the_new_replicas_do_not_clear_gets_more():
    reports = Reports(2, most=8)
    reports.ready = reports.send(300, busy(2, 20))
    assert (reports.ready, reports.send(300, busy(5, 20))) == (5, 8)


def test_an_outage_with_waiting_requests_is_no_reason_to_scale_down():
    assert Reports(6).send(3 * DELAY, busy(0, 0.5)) == 6


def test_time_without_a_known_load_does_not_count_towards_the_delay():
    reports = Reports(3)
    reports.send(DELAY - 20, IDLE)
    assert reports.send(2 * DELAY, None) == 3
    assert reports.send(1, IDLE) == 3
    reports.now += 2 * DELAY
    assert reports.send(1, IDLE) == 3
    assert reports.send(20, IDLE) == 1


def test_any_request_keeps_one_replica_and_starts_one_at_once():
    reports = Reports(1, fewest=0)
    for _ in range(3):
        reports.send(1, busy(0))
        assert reports.send(DELAY - 1, IDLE) == 1
    assert reports.send(5, IDLE) == 0
    assert reports.send(1, busy(0, 0.01)) == 1


def test_a_day_takes_at_most_60_percent_of_a_fixed_fleet_with_short_waits_and_no_flap():
    requests = autoscaling.arrivals("wave", "chat", 16, seed=1)
    hours = [sum(requests[start : start + 3600]) for start in range(0, len(requests), 3600)]
    assert max(hours) / min(hours) == pytest.approx(10, rel=0.1)
    fixed = autoscaling.smallest_fixed_fleet(requests, "chat", seed=1)
    result = autoscaling.run_autoscaled(requests, "chat", seed=1)
    assert result.slice_seconds <= 0.6 * fixed * len(requests)
    assert result.share_on_time >= 0.99
    assert result.flaps == 0
