"""The real scheduler among stand-in workers, ingresses and a supervisor, in simulated time."""

from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import count, groupby
from random import Random

from podserve.protos.engine_state_pb2 import EngineState, Weights
from podserve.protos.sampling_pb2 import Sampling
from podserve.protos.scheduler_pb2 import Cancel, Finish, FromIngress, Request, ToIngress
from podserve.protos.shapes_pb2 import Shapes
from podserve.scheduler.config import SchedulerConfig
from podserve.scheduler.scheduler import Scheduler
from tests.support.simulated_hosts import SimulatedHosts
from tests.support.standin_model import BROKEN_FILES, BROKEN_GRAMMAR, expected_answer

TICK = 0.02
_TICKS_A_HEARTBEAT = 10


@dataclass(eq=False)
class Client:
    """One sequence as its ingress sees it."""

    request: Request
    ingress: int
    tokens: list[int] = field(default_factory=list)
    ranks: list[int] = field(default_factory=list)
    prompt_ranks: list[int] = field(default_factory=list)
    # The id of the weights that gave each token, and of those that gave each prompt logprob.
    weights: list[int] = field(default_factory=list)
    prompt_weights: list[int] = field(default_factory=list)
    finish: Finish | None = None
    finished_at: float = 0.0
    cancelled: bool = False
    # The id of the first sequence of its API request.
    group: int = 0

    def resumption(self, weights: int) -> Request:
        is_complete = len(self.prompt_ranks) + 1 == len(self.request.prompt)
        start = 1 + len(self.prompt_ranks) * (is_complete or set(self.prompt_weights) == {weights})
        request = Request(output=self.tokens, prompt_logprobs_start=start, resumed=True)
        request.MergeFrom(self.request)
        return request


class Simulation:
    """With a `pace` below 1, messages and steps take random times."""

    def __init__(
        self, shapes: Shapes, replicas=1, ingresses=1, seed=0, pace=1.0, rebuild=1.0, **config
    ) -> None:
        self.config = SchedulerConfig(shapes, **{"step_timeout": 2.0, **config})
        self.random, self.pace, self.rebuild_seconds = Random(seed), pace, rebuild
        self.now = 0.0
        self.clients: list[Client] = []
        self.open: dict[int, Client] = {}
        self.hosts: dict[int, SimulatedHosts] = {}
        # (replica, step) as they were sent, and (replica, reason) as they failed.
        self.steps: list = []
        self.failures: list[tuple[int, str]] = []
        self.transfers: list = []
        self.events: Counter[str] = Counter()
        self.state = EngineState(weights=Weights())
        # By ingress: the id of the weights that it was last told of.
        self._weights: dict[int, int] = {}
        self.is_poison = lambda slot: False
        self.delivers_pixels = True
        self._undelivered: list = []
        # When each replica that starts will be up.
        self.rebuilds: dict[int, float] = {}
        self._late: list = []
        self._ids, self._epochs, self._ticks = count(1), count(1), count()
        self._num_ingresses = ingresses
        self.restart_scheduler()
        for replica in range(replicas):
            self.build(replica)
        self.run_until(lambda: all(r.usable for r in self.scheduler.replicas.values()))

    def submit(self, prompt, max_tokens=8, ingress=0, n=1, sampling=None, **fields) -> Client:
        """Returns the first of its `n` choices."""
        requests = []
        for choice in range(n):
            request = Request(
                id=next(self._ids),
                prompt=prompt,
                max_tokens=max_tokens,
                sampling=Sampling(choice=choice, **(sampling or {})),
                **fields,
            )
            requests.append(request)
            self.clients.append(Client(request, ingress, group=requests[0].id))
            self.open[request.id] = self.clients[-1]
        self._send(ingress, requests)
        return self.clients[-n]

    def cancel(self, client: Client) -> None:
        client.cancelled = True
        message = FromIngress(cancels=[Cancel(id=client.request.id)])
        self.scheduler.on_ingress_message(self.ingresses[client.ingress], message, self.now)

    def kill_ingress(self, index: int) -> None:
        self.scheduler.close_ingress(self.ingresses[index], self.now)
        self.ingresses[index] = self.scheduler.open_ingress()
        for client in [client for client in self.open.values() if client.ingress == index]:
            client.cancelled = True
            self._finish(Finish(id=client.request.id, reason=Finish.CANCELLED))

    def change_state(self, **fields) -> None:
        """A field that is None is dropped."""
        known = {field.name: value for field, value in self.state.ListFields()}
        self.state = EngineState(**known | fields | {"revision": self.state.revision + 1})
        self.scheduler.set_state(self.state, self.now)

    def is_applied(self) -> bool:
        return self.scheduler.is_applied(self.state.revision)

    def begin_update(self, files=b"") -> None:
        """The simulation ends it as the supervisor would, once the scheduler knows the outcome."""
        self.change_state(next_weights=Weights(id=self.state.revision + 1, files=files))

    def build(self, id: int) -> None:
        self.hosts[id] = SimulatedHosts(self.config, next(self._epochs))
        self._connect(id)

    def kill(self, id: int) -> None:
        self.scheduler.fail_replica(self.scheduler.replicas[id], "killed", self.now)
        self._schedule()

    def remove(self, id: int) -> None:
        """Ends the workers of a replica that has left, which is all that the scheduler sees."""
        self.kill(id)
        del self.rebuilds[id]
        self.events["left"] += 1

    def restart_scheduler(self) -> None:
        config = replace(self.config, first_ticket=1 + self.random.getrandbits(62))
        self.scheduler = Scheduler(config)
        self.ingresses = [self.scheduler.open_ingress() for _ in range(self._num_ingresses)]
        self.scheduler.set_state(self.state, self.now)
        self._late.clear()
        weights = self.state.weights.id
        for id in self.hosts:
            self._connect(id)
        for client in [client for client in self.open.values() if client.cancelled]:
            self._finish(Finish(id=client.request.id, reason=Finish.CANCELLED))
        for (ingress, _), clients in groupby(self.open.values(), lambda c: (c.ingress, c.group)):
            self._send(ingress, [client.resumption(weights) for client in clients])

    def advance(self) -> None:
        self.now += TICK
        beat = next(self._ticks) % _TICKS_A_HEARTBEAT == 0
        self._schedule()
        for id, hosts in list(self.hosts.items()):
            hosts.advance(self.random, self.pace, self.is_poison)
            if beat:
                hosts.beat()
            if hosts.crashed:
                self.kill(id)
            elif not hosts.cut_off:
                self._forward_messages(self.scheduler.replicas[id], hosts)
        self._end_update()
        self._deliver_pixels()
        self._deliver_late_results()
        if beat:
            self.scheduler.tick(self.now)
            self.scheduler.check_invariants()
        self._schedule()
        for id in [id for id, due in self.rebuilds.items() if due <= self.now]:
            del self.rebuilds[id]
            self.build(id)

    def run_for(self, seconds: float) -> None:
        for _ in range(round(seconds / TICK)):
            self.advance()

    def run_until(self, condition, seconds=600.0) -> None:
        deadline = self.now + seconds
        while not condition():
            assert self.now < deadline, f"stuck with {len(self.open)} open sequences"
            self.advance()

    def finish(self, *excused: Client) -> None:
        """Runs to the end. All but the excused must have their exact answer, and nothing leaks."""
        self.run_until(lambda: not self.open)
        replicas = self.scheduler.replicas.values()
        self.run_until(lambda: not self._undelivered or not self.delivers_pixels)
        self.run_for(10 * TICK)
        self.run_until(lambda: not any(r.inflight.steps or not r.ready_at for r in replicas))
        for client in self.clients:
            if client not in excused:
                self._check_answer(client)
        # With no sequence and no step left, the invariants leave no room for a leak.
        self.scheduler.check_invariants()
        assert self.scheduler.num_waiting == self.scheduler.num_running == 0
        for replica in replicas:
            assert replica.kv_cache.usage == 0
            assert not replica.encoder_cache.has_work()
            assert not any(worker.model.slots for worker in self.hosts[replica.id].workers)

    def _end_update(self) -> None:
        if self.scheduler.update_error():
            self.events["failed updates"] += 1
            self.change_state(next_weights=None)
        elif self.state.HasField("next_weights") and self.is_applied():
            self.events["updates"] += 1
            self.change_state(weights=self.state.next_weights, next_weights=None)

    def _check_answer(self, client: Client) -> None:
        tile_tokens, prompt_weights = self.config.shapes.tokens_per_tile, client.prompt_weights[:1]
        answer = expected_answer(client.request, tile_tokens, client.weights, *prompt_weights)
        got = (client.tokens, client.ranks, client.prompt_ranks)
        wanted = (answer.tokens, answer.ranks, answer.prompt_ranks)
        reason = client.finish.reason
        if (client.cancelled and reason == Finish.CANCELLED) or reason == Finish.ABORTED:
            assert all(part == whole[: len(part)] for part, whole in zip(got, wanted, strict=True))
        elif client.request.lora.files == BROKEN_FILES and reason == Finish.REJECTED:
            assert got == ([], [], [])
        elif client.request.sampling.grammar == BROKEN_GRAMMAR and client.request.max_tokens:
            assert (client.finish.reason, client.tokens) == (Finish.REJECTED, [])
        else:
            assert client.finish.reason == (Finish.STOP if answer.stopped else Finish.LENGTH)
            assert got == wanted

    def _send(self, ingress: int, choices: list[Request]) -> None:
        """One prompt's choices, in parts of two, with what they share in the first alone."""
        first = choices[0]
        shared = Sampling(grammar=first.sampling.grammar, logit_bias=first.sampling.logit_bias)
        for start in range(0, len(choices), 2):
            message = FromIngress()
            part = message.submissions.add(
                id=first.id,
                requests=choices[start : start + 2],
                has_more=start + 2 < len(choices),
                shared=None if start else shared,
            )
            for request in part.requests:
                request.sampling.ClearField("grammar")
                request.sampling.ClearField("logit_bias")
                if request.id != first.id:
                    request.repeats_prompt = True
                    del request.prompt[:], request.images[:]
            self.scheduler.on_ingress_message(self.ingresses[ingress], message, self.now)

    def _connect(self, id: int) -> None:
        hosts = self.hosts[id]
        addresses = [f"{id}/{hosts.epoch}/{rank}" for rank in range(len(hosts.workers))]
        self.scheduler.add_replica(id, hosts.epoch, addresses)
        hosts.greet()

    def _forward_messages(self, replica, hosts: SimulatedHosts) -> None:
        for rank, worker in enumerate(hosts.workers):
            while worker.outbox and self.random.random() < self.pace:
                self.scheduler.on_worker_message(replica, rank, worker.outbox.popleft(), self.now)

    def _schedule(self) -> None:
        output = self.scheduler.schedule(self.now)
        for replica, rank, message in output.steps:
            workers = self.hosts[replica.id].workers
            # What this scheduler still awaits says nothing about the steps of the one before.
            returned = replica.inflight.steps[0].number - 1 if rank is None else message.step.number
            for worker in workers if rank is None else [workers[rank]]:
                worker.wire.append((message.step, returned))
            self.events["missed steps"] += rank is not None
            self.steps.append((replica.id, message.step))
        for ingress, message in output.replies.items():
            assert ingress in self.ingresses and message.ByteSize()
            self._read(ingress, message)
        for replica, reason in output.failures:
            self.failures.append((replica.id, reason))
            self._late.append((replica, self.hosts.pop(replica.id)))
            self.rebuilds[replica.id] = self.now + self.rebuild_seconds

    def _read(self, ingress: int, message: ToIngress) -> None:
        if message.HasField("state"):
            self._weights[ingress] = message.state.weights.id
            confirmation = FromIngress(state_revision=message.state.revision)
            self.scheduler.on_ingress_message(ingress, confirmation, self.now)
        weights = self._weights[ingress]
        for chunk in message.prompt_logprobs:
            client = self.open[chunk.id]
            if weights not in client.prompt_weights:
                del client.prompt_ranks[:], client.prompt_weights[:]
            assert chunk.first_position == len(client.prompt_ranks) + 1
            client.prompt_ranks += [logprobs.rank for logprobs in chunk.logprobs]
            client.prompt_weights += [weights] * len(chunk.logprobs)
        for id, token in zip(message.ids, message.tokens, strict=True):
            self.open[id].tokens.append(token)
            self.open[id].weights.append(weights)
        for row, logprobs in zip(message.logprob_rows, message.logprobs, strict=True):
            self.open[message.ids[row]].ranks.append(logprobs.rank)
        for finish in message.finishes:
            self._finish(finish)
        for transfer in message.pixel_transfers:
            self.transfers.append(transfer)
            self._undelivered += [(transfer, address) for address in transfer.addresses]

    def _finish(self, finish: Finish) -> None:
        client = self.open.pop(finish.id)
        client.finish, client.finished_at = finish, self.now

    def _deliver_pixels(self) -> None:
        if not self.delivers_pixels:
            return
        pending, self._undelivered = self._undelivered, []
        for transfer, address in pending:
            id, epoch, rank = map(int, address.split("/"))
            # An ingress forgets the pixels with the sequence, but a call may be under way.
            if self.random.random() >= self.pace / 2:
                self._undelivered.append((transfer, address))
            elif transfer.id in self.open or self.random.random() < 0.3:
                hosts = self.hosts.get(id)
                if hosts is not None and hosts.epoch == epoch:
                    hosts.put_pixels(rank, transfer.ticket, transfer.digest)

    def _deliver_late_results(self) -> None:
        """Workers that were given up wake, and answer the steps that they had."""
        if self._late and self.random.random() < 0.05:
            replica, hosts = self._late.pop()
            hosts.hung = hosts.compiling = False
            hosts.advance(self.random, 1.0, self.is_poison)
            for worker in hosts.workers:
                self.events["late results"] += sum(m.HasField("result") for m in worker.outbox)
            self._forward_messages(replica, hosts)
