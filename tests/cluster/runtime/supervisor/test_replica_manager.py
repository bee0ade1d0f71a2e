"""When replicas are added, removed and rebuilt, with stand-ins for Ray and the clock."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest
import pytest_asyncio

from podserve.cluster.config.parallel import make_parallel_config
from podserve.cluster.config.parsing import parse_settings
from podserve.cluster.runtime.actors.worker import LoadProgress
from podserve.cluster.runtime.placement.node_info import NodeInfo
from podserve.cluster.runtime.supervisor import replica, replica_manager, restart_policy
from podserve.cluster.runtime.supervisor.worker_group import WorkerGroup, WorkerGroupError
from podserve.cluster.scheduler_service.replica_info import LoadReport
from podserve.scheduler.policy.autoscaler import Load

NODES = {"node": NodeInfo("node", {}, {"CPU": 4}, {"CPU": 4})}
WARM = None
IDLE, FULL = Load(0, 0, True), Load(2, 5, False)


class Deployment:
    def __init__(self):
        self.now = 1.0
        self.engine = mock.Mock()
        # For each epoch, what happens to its workers next: WARM, or a WorkerGroupError.
        self.events: dict[int, asyncio.Queue] = {}

    async def start(self, **flags):
        settings = parse_settings({"device": "cpu", **flags})
        engine_config = SimpleNamespace(
            settings=settings, parallel_config=make_parallel_config(settings)
        )
        self.manager = replica_manager.ReplicaManager(
            SimpleNamespace(name="d", secret="s", engine_config=engine_config), self.engine, list
        )
        self.manager.recover()
        await self.reconcile()

    async def reconcile(self, after=0.0):
        self.now += after
        for _ in range(3):
            self.manager.reconcile(NODES)
            await asyncio.sleep(0)

    async def emit(self, id, event):
        self.events[self.manager.replica_infos[id].epoch].put_nowait(event)
        await self.reconcile()

    async def report(self, seconds, load, left=()):
        for _ in range(seconds):
            self.manager.on_load_report(LoadReport(load, left))
            await self.reconcile(after=1)

    def states(self):
        return ["leaving" if info.leaving else info.state for info in self.manager.replica_infos]


@pytest_asyncio.fixture
async def deployment(monkeypatch):
    deployment = Deployment()

    class ScriptedWorkerGroup(WorkerGroup):
        async def start(self, reservation, weights):
            deployment.events[self._epoch] = asyncio.Queue()

        async def warm_up(self, on_progress):
            on_progress(LoadProgress("Compiling", 2, 9))
            if error := await deployment.events[self._epoch].get():
                raise error
            return ()

        async def wait_for_death(self):
            raise await deployment.events[self._epoch].get()

        def adopt(self):
            deployment.events[self._epoch] = asyncio.Queue()

        def stop(self):
            pass

    monkeypatch.setattr(replica, "WorkerGroup", ScriptedWorkerGroup)
    for module in (restart_policy, replica_manager):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: deployment.now))
    saved = {}
    store = SimpleNamespace(get=saved.get, put=saved.__setitem__)
    monkeypatch.setattr(replica_manager, "KV_STORE", store)
    monkeypatch.setattr(replica_manager, "remove_resources", lambda *_: None)
    reservation = replica_manager.Reservation
    monkeypatch.setattr(
        reservation, "create", lambda name, *_: reservation(name, ("node",), 0, None)
    )
    monkeypatch.setattr(reservation, "release", lambda _: None)
    yield deployment
    deployment.manager.stop()


@pytest.mark.asyncio
async def test_all_replicas_are_rebuilt_once_any_has_served(deployment):
    await deployment.start(replicas=2)
    await deployment.emit(0, WorkerGroupError("The folder is missing.", refused=True))
    assert deployment.manager.error == "The folder is missing."
    await deployment.emit(1, WARM)
    await deployment.emit(1, WorkerGroupError("worker 0 died"))
    await deployment.reconcile(after=1)
    assert (deployment.manager.error, deployment.states()) == (None, ["starting", "starting"])


@pytest.mark.asyncio
async def test_a_refused_rebuild_stays_in_the_status_and_stops_no_other(deployment):
    await deployment.start(replicas=2)
    for id in (0, 1):
        await deployment.emit(id, WARM)
    await deployment.emit(0, WorkerGroupError("worker 0 died"))
    await deployment.reconcile(after=1)
    await deployment.emit(0, WorkerGroupError("The weights have changed.", refused=True))
    assert deployment.manager.replica_infos[0].detail == "The weights have changed."
    await deployment.emit(1, WorkerGroupError("worker 0 died"))
    await deployment.reconcile(after=2)
    assert [info.progress for info in deployment.manager.replica_infos] == [
        "Compiling 2/9. Its last start failed: The weights have changed.",
        "Compiling 2/9",
    ]
    info = deployment.manager.replica_infos[1]
    assert (info.progress_share, info.nodes) == (2 / 9, ("node",))


@pytest.mark.asyncio
async def test_a_transient_failure_is_retried_with_back_off_until_the_startup_timeout(deployment):
    await deployment.start(startup_timeout=200)
    error = WorkerGroupError("The store answered 503.", transient=True)
    for delay in (1, 2, 4, 8, 16, 32, 60, 60):
        await deployment.emit(0, error)
        await deployment.reconcile(after=delay - 0.5)
        assert (deployment.manager.error, deployment.states()) == (None, ["failed"])
        await deployment.reconcile(after=0.5)
        assert deployment.states() == ["starting"]
    await deployment.emit(0, error)
    assert deployment.manager.error.endswith("--startup-timeout 200 s: The store answered 503.")


async def scale_up(deployment, warm):
    await deployment.start(min_replicas=0, max_replicas=3, scale_down_delay=10)
    await deployment.emit(0, WARM)
    await deployment.report(40, FULL)
    assert deployment.states() == ["ready", "starting", "starting"]
    for id in warm:
        await deployment.emit(id, WARM)


@pytest.mark.asyncio
async def test_a_ready_replica_is_removed_only_once_the_scheduler_says_that_it_has_left(deployment):
    await scale_up(deployment, warm=[2])
    await deployment.report(15, IDLE)
    assert deployment.states() == ["leaving", "leaving"]
    first, last = deployment.manager.replica_infos
    await deployment.report(1, IDLE, ((first.id, first.epoch + 9), (last.id, last.epoch)))
    assert deployment.manager.replica_infos == [first]
    await deployment.report(1, Load(0, 0.01, False))
    assert deployment.states() == ["ready"]
    await deployment.report(1, IDLE, ((first.id, first.epoch),))
    assert [info.epoch for info in deployment.manager.replica_infos] == [first.epoch]


@pytest.mark.asyncio
async def test_one_that_leaves_takes_the_place_of_one_that_fails(deployment):
    await scale_up(deployment, warm=[1, 2])
    await deployment.report(200, Load(0.1, 0, False))
    assert deployment.states() == ["ready", "leaving", "leaving"]
    await deployment.emit(0, WorkerGroupError("worker 0 died"))
    assert deployment.states() == ["ready", "leaving"]


@pytest.mark.asyncio
async def test_a_restarted_supervisor_keeps_its_replicas_for_a_whole_delay(deployment):
    await scale_up(deployment, warm=[1, 2])
    await deployment.report(8, IDLE)
    before = deployment.manager
    await deployment.start(min_replicas=0, max_replicas=3, scale_down_delay=10)
    before.stop()
    await deployment.report(10, IDLE)
    assert deployment.states() == ["ready"] * 3
    await deployment.report(2, IDLE)
    assert deployment.states() == ["leaving"] * 3


@pytest.mark.asyncio
async def test_a_limit_outlasts_a_restart_and_spares_the_last_replica_while_it_is_used(deployment):
    await deployment.start(replicas=2)
    for id in (0, 1):
        await deployment.emit(id, WARM)
    deployment.manager.set_limit(0, keeps_last=True)
    await deployment.reconcile()
    before = deployment.manager
    await deployment.start(replicas=2)
    before.stop()
    assert deployment.states() == ["ready", "leaving"]
    deployment.manager.set_limit(0, keeps_last=False)
    await deployment.reconcile()
    assert deployment.states() == ["leaving", "leaving"]
    deployment.manager.set_limit(None, keeps_last=False)
    await deployment.reconcile()
    assert deployment.states() == ["ready", "ready"]


@pytest.mark.asyncio
async def test_a_deployment_that_cannot_start_holds_no_nodes(deployment):
    await deployment.start()
    await deployment.emit(0, WorkerGroupError("The folder is missing.", refused=True))
    assert deployment.manager.replica_infos[0].nodes == ()


@pytest.mark.asyncio
async def test_a_new_deployment_scales_from_the_count_of_the_one_that_it_replaces(deployment):
    await deployment.start(max_replicas=3, scale_down_delay=10)
    deployment.manager.keep_replicas(5)
    await deployment.emit(0, WARM)
    await deployment.report(9, IDLE)
    assert deployment.states() == ["ready", "starting", "starting"]
    await deployment.report(3, IDLE)
    assert deployment.states() == ["ready"]
