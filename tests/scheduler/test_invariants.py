"""`Scheduler.check_invariants` notices a corruption in each part of the state."""

import pytest

from podserve.scheduler.policy.quarantine import Suspect
from podserve.scheduler.requests.sequence import URGENT
from podserve.scheduler.requests.waiting import _Backlog
from tests.support.simulation import Simulation
from tests.support.standin_model import make_shapes
from tests.support.traffic import with_images


@pytest.fixture
def scheduler():
    """With cached pages and tiles, a request that partly runs and partly waits, and a step out."""
    simulation = Simulation(make_shapes(seqs=2, cached_tiles=4))
    simulation.submit(**with_images(simulation, [1] * 9, (b"red", 2)))
    simulation.finish()
    client = simulation.submit([2] * 20, max_tokens=50, n=5, sampling={"stop_tokens": [999]})
    simulation.run_until(lambda: len(client.tokens) > 8)
    simulation.scheduler.check_invariants()
    return simulation.scheduler


def first_running(replica):
    return next(iter(replica.slots.running.values()))


def add_one(owner, field):
    setattr(owner, field, getattr(owner, field) + 1)


REPLICA_CORRUPTIONS = [
    ("a page is lost", lambda r: r.kv_cache.main_pool._free.pop()),
    (
        "held twice",
        lambda r: r.kv_cache.main_pool._free.append(first_running(r).block_tables.full.pages[-1]),
    ),
    ("available pages", lambda r: add_one(r.kv_cache.main_pool, "num_available")),
    ("reference count", lambda r: add_one(first_running(r).block_tables.full.node, "ref_count")),
    ("reference count", lambda r: add_one(next(iter(r.kv_cache.main_pool.evictable)), "ref_count")),
    ("entries are evictable", lambda r: r.kv_cache.main_pool.evictable.clear()),
    ("differs from its prefix", lambda r: first_running(r).block_tables.full.pages.reverse()),
    ("wrong length", lambda r: r.kv_cache._radix.grow([first_running(r).block_tables.full.pages])),
    ("a slot is lost or held twice", lambda r: r.slots.free.append(0)),
    ("stop tokens", lambda r: r.slots.stop_tokens.clear()),
    ("decode batch has the wrong slots", lambda r: first_running(r).batch.remove(0)),
    ("is stuck", lambda r: first_running(r).leave_batch()),
    ("misdelivered", lambda r: r.inflight.discard(0)),
    ("token log", lambda r: r.token_log.detach(0)),
    ("a tile is lost", lambda r: r.encoder_cache._free.pop()),
    ("count of pixels", lambda r: r.encoder_cache.on_pixels_freed(1)),
]

SCHEDULER_CORRUPTIONS = [
    ("queue's size", lambda s: add_one(s._queue, "size")),
    ("in no heap", lambda s: s._queue._heaps[0].clear()),
    ("backlog outlived", lambda s: s._queue._backlogs.setdefault(object(), _Backlog())),
    ("index of running groups", lambda s: s._queue._by_num_running.clear()),
    ("running sequences", lambda s: s._queue.remove_running(first_running(s.replicas[0]).sequence)),
    ("a sequence is lost", lambda s: s._queue.remove(s._queue.peek())),
    ("two places", lambda s: s._quarantine.suspects.append(Suspect(s._queue.peek(), b"", None, 0))),
    ("wrong replica is reserved", lambda s: s._router.set_max_tier(s.replicas[0], URGENT)),
    ("crash count of 0", lambda s: s._quarantine._history.crashes.setdefault(b"", [])),
]


@pytest.mark.parametrize(("message", "corrupt"), REPLICA_CORRUPTIONS)
def test_a_corrupted_replica_is_caught(scheduler, message, corrupt):
    corrupt(scheduler.replicas[0])
    with pytest.raises(AssertionError, match=message):
        scheduler.check_invariants()


@pytest.mark.parametrize(("message", "corrupt"), SCHEDULER_CORRUPTIONS)
def test_a_corrupted_queue_or_quarantine_is_caught(scheduler, message, corrupt):
    corrupt(scheduler)
    with pytest.raises(AssertionError, match=message):
        scheduler.check_invariants()


def test_the_simulation_notices_a_leaked_page_while_sequences_run():
    simulation = Simulation(make_shapes())
    client = simulation.submit([1] * 20, max_tokens=100)
    simulation.scheduler.replicas[0].kv_cache.main_pool._free.pop()
    with pytest.raises(AssertionError, match="a page is lost"):
        simulation.run_until(lambda: client.finish)
