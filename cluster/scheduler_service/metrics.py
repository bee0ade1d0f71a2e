"""The body of GET /metrics: the whole cluster's figures, read off the scheduler when asked."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from ...protos.scheduler_pb2 import Finish
from ...scheduler.requests.metrics import SUCCESSES
from ...scheduler.scheduler import Scheduler
from ...scheduler.stats import Histogram
from .replica_info import ScalingInfo

# Present from the start, so that a rate over them is 0 and not absent. Workers may add others.
_GRAPHS = ("model", "sample", "logprobs")

Labelled = list[tuple[dict[str, str], Any]]


@dataclass(frozen=True)
class MetricSpec[Source]:
    name: str
    # gauge, counter or histogram.
    kind: str
    help: str
    # One value, or several with their labels.
    read: Callable[[Source], float | Histogram | Labelled]


def _kv_usage(scheduler: Scheduler) -> float:
    usages = [replica.kv_cache.usage for replica in scheduler.replicas.values() if replica.usable]
    return sum(usages) / len(usages) if usages else 0.0


def _cache_config(scheduler: Scheduler) -> Labelled:
    shapes = scheduler.config.shapes
    replicas = max(_ready_replicas(scheduler), 1)
    pages = (shapes.num_pages - 1) * replicas
    return [({"block_size": str(shapes.page_size), "num_gpu_blocks": str(pages)}, 1)]


def _lora_requests(scheduler: Scheduler) -> Labelled:
    """Routers take the series with the highest value, which is the time, as the current one."""
    max_loras = scheduler.config.shapes.max_loras
    if not max_loras:
        return []
    running, waiting = set[str](), set[str]()
    for sequence in scheduler.ingresses.open_sequences():
        if sequence.lora:
            (waiting if sequence.slot is None else running).add(sequence.lora.name)
    labels = {
        "max_lora": str(max_loras),
        "running_lora_adapters": ",".join(sorted(running)),
        "waiting_lora_adapters": ",".join(sorted(waiting)),
    }
    return [(labels, time.time())]


def _ready_replicas(scheduler: Scheduler) -> int:
    return sum(replica.usable for replica in scheduler.replicas.values())


def _finishes(label: str, successful: bool) -> Callable[[Scheduler], Labelled]:
    return lambda scheduler: [
        ({label: name.lower()}, scheduler.stats.finishes[reason])
        for name, reason in Finish.Reason.items()
        if (reason in SUCCESSES) == successful
    ]


def _batch_finishes(scheduler: Scheduler) -> Labelled:
    finishes = scheduler.stats.background_finishes
    return [({"reason": name.lower()}, finishes[reason]) for name, reason in Finish.Reason.items()]


def _graph_runs(scheduler: Scheduler) -> Labelled:
    runs = dict.fromkeys(_GRAPHS, 0) | scheduler.stats.graph_runs
    return [({"graph": graph}, count) for graph, count in runs.items()]


def _programs(scheduler: Scheduler) -> Labelled:
    return [
        ({"source": "compiled"}, scheduler.stats.programs_compiled),
        ({"source": "loaded"}, scheduler.stats.programs_loaded),
    ]


def _http_replies(scheduler: Scheduler) -> Labelled:
    return [
        ({"route": route, "status": str(status)}, count)
        for (route, status), count in sorted(scheduler.stats.http_replies.items())
    ]


def _total(field: str) -> Callable[[Scheduler], Any]:
    return lambda scheduler: getattr(scheduler.stats, field)


def _by_replica(field: str) -> Callable[[Scheduler], Labelled]:
    return lambda scheduler: [
        ({"replica": str(id)}, getattr(stats, field))
        for id, stats in scheduler.stats.replicas.items()
    ]


def _running_by_replica(scheduler: Scheduler) -> Labelled:
    return [({"replica": str(id)}, r.num_running) for id, r in scheduler.replicas.items()]


def _kv_usage_by_replica(scheduler: Scheduler) -> Labelled:
    return [
        ({"replica": str(id)}, replica.kv_cache.usage) for id, replica in scheduler.replicas.items()
    ]


# fmt: off
_SCHEDULER_METRICS = tuple(MetricSpec[Scheduler](*row) for row in (
    ("vllm:num_requests_waiting", "gauge", "Live sequences that no replica has yet.",
     lambda scheduler: scheduler.num_waiting),
    ("vllm:num_requests_running", "gauge", "Live sequences that hold a slot.",
     lambda scheduler: scheduler.num_running),
    ("vllm:kv_cache_usage_perc", "gauge", "The share of KV pages that sequences hold, 0 to 1.",
     _kv_usage),
    ("vllm:gpu_cache_usage_perc", "gauge", "The older name of kv_cache_usage_perc.", _kv_usage),
    ("vllm:cache_config_info", "gauge", "The page size, and the pages of all ready replicas.",
     _cache_config),
    ("vllm:lora_requests_info", "gauge", "The adapters of running and of waiting sequences.",
     _lora_requests),
    ("vllm:prompt_tokens_total", "counter", "Prompt tokens, cached ones included.",
     _total("prompt_tokens")),
    ("vllm:generation_tokens_total", "counter", "Tokens generated.", _total("generation_tokens")),
    ("vllm:spec_decode_num_drafts_total", "counter", "Drafts that were verified.",
     _total("drafts")),
    ("vllm:spec_decode_num_draft_tokens_total", "counter", "The tokens of those drafts.",
     _total("draft_tokens")),
    ("vllm:spec_decode_num_accepted_tokens_total", "counter", "Draft tokens that were accepted.",
     _total("accepted_tokens")),
    ("vllm:num_preemptions_total", "counter", "Sequences sent back to the queue for lack of room.",
     _total("preemptions")),
    ("vllm:prefix_cache_queries_total", "counter", "Prompt tokens looked up in the prefix cache.",
     _total("prefix_queries")),
    ("vllm:prefix_cache_hits_total", "counter", "Prompt tokens found in the prefix cache.",
     _total("prefix_hits")),
    ("vllm:request_success_total", "counter", "Sequences that ended well.",
     _finishes("finished_reason", successful=True)),
    ("vllm:time_to_first_token_seconds", "histogram", "From arrival to the first token.",
     _total("first_token")),
    ("vllm:inter_token_latency_seconds", "histogram", "Between two tokens of a sequence.",
     _total("inter_token")),
    ("vllm:e2e_request_latency_seconds", "histogram", "From arrival to a good end.",
     _total("end_to_end")),
    ("vllm:request_queue_time_seconds", "histogram", "In the queue, until first admitted.",
     _total("queue_time")),
    ("vllm:request_prompt_tokens", "histogram", "Prompt lengths of sequences that ended well.",
     _total("prompt_length")),
    ("vllm:request_generation_tokens", "histogram", "Output lengths of sequences that ended well.",
     _total("output_length")),
    ("podserve:http_requests_total", "counter", "HTTP replies of all ingress replicas.",
     _http_replies),
    ("podserve:request_failure_total", "counter", "Sequences that were refused or cut short.",
     _finishes("reason", successful=False)),
    ("podserve:compilations_after_warmup_total", "counter", "Compiles after warm-up.",
     _total("compilations")),
    ("podserve:programs_total", "counter", "Programs compiled or loaded, summed over workers.",
     _programs),
    ("podserve:graph_runs_total", "counter", "Runs of each graph, summed over workers.",
     _graph_runs),
    ("podserve:replicas_ready", "gauge", "Replicas that take requests.", _ready_replicas),
    ("podserve:healthy", "gauge", "1 if a replica is ready, or the server is on standby.",
     lambda scheduler: int(scheduler.availability.healthy)),
    ("podserve:batch_requests_waiting", "gauge", "Sequences of attached batches that wait.",
     lambda scheduler: scheduler.num_background_waiting),
    ("podserve:batch_requests_running", "gauge", "Sequences of attached batches that hold a slot.",
     lambda scheduler: scheduler.num_background_running),
    ("podserve:batch_requests_total", "counter", "Sequences of attached batches that ended.",
     _batch_finishes),
    ("podserve:failovers_total", "counter", "Replicas that failed or were drained.",
     _total("failovers")),
    ("podserve:resumed_requests_total", "counter", "Sequences that lost a replica or a scheduler.",
     _total("resumed_requests")),
    ("podserve:suspect_requests", "gauge", "Sequences that wait to be retried one at a time.",
     lambda scheduler: scheduler.num_suspects),
    ("podserve:poison_requests_total", "counter", "Requests found to crash workers.",
     _total("denylisted_requests")),
    ("podserve:encoded_tiles_total", "counter", "Image tiles sent through the encoder.",
     _total("encoded_tiles")),
    ("podserve:image_cache_hits_total", "counter", "Images whose embeddings were reused.",
     _total("reused_images")),
    ("podserve:replica_requests_running", "gauge", "Sequences that hold a slot of a replica.",
     _running_by_replica),
    ("podserve:replica_kv_cache_usage", "gauge", "The share of a replica's pages held, 0 to 1.",
     _kv_usage_by_replica),
    ("podserve:steps_total", "counter", "Steps that ran tokens.", _by_replica("steps")),
    ("podserve:step_tokens_total", "counter", "Tokens of steps, padding included.",
     _by_replica("bucket_tokens")),
    ("podserve:padding_tokens_total", "counter", "Tokens of steps that were padding.",
     _by_replica("padding_tokens")),
    ("podserve:padding_ratio", "gauge", "The share of padding in all steps so far, 0 to 1.",
     _by_replica("padding_ratio")),
    ("podserve:device_busy_seconds_total", "counter", "Time in which the devices had work.",
     _by_replica("busy_seconds")),
    ("podserve:device_wait_seconds_total", "counter",
     "Time in which requests ran but the devices waited for the host.",
     _by_replica("starved_seconds")),
))
_SCALING_METRICS = tuple(MetricSpec[ScalingInfo](*row) for row in (
    ("podserve:autoscaling_target_replicas", "gauge", "The replicas that the load calls for.",
     lambda scaling: scaling.target),
    ("podserve:autoscaling_max_replicas", "gauge", "The value of --max-replicas.",
     lambda scaling: scaling.max_replicas),
    ("podserve:autoscaling_load", "gauge", "Live traffic in replicas, smoothed.",
     lambda scaling: scaling.load),
))
# fmt: on
METRICS = (*_SCHEDULER_METRICS, *_SCALING_METRICS)


class _SchedulerCollector(Collector):
    def __init__(self, scheduler: Scheduler, scaling: ScalingInfo | None, model: str) -> None:
        self._scheduler, self._scaling = scheduler, scaling
        self._labels = {"model_name": model}

    def collect(self) -> Iterator[Metric]:
        yield from self._read(_SCHEDULER_METRICS, self._scheduler)
        if self._scaling is not None:
            yield from self._read(_SCALING_METRICS, self._scaling)

    def _read[Source](
        self, specs: tuple[MetricSpec[Source], ...], source: Source
    ) -> Iterator[Metric]:
        for spec in specs:
            name = spec.name
            family = Metric(name.removesuffix("_total"), spec.help, spec.kind)
            value = spec.read(source)
            if isinstance(value, Histogram):
                self._add_histogram(family, value)
            else:
                for labels, number in value if isinstance(value, list) else [({}, value)]:
                    family.add_sample(name, self._labels | labels, number)
            yield family

    def _add_histogram(self, family: Metric, histogram: Histogram) -> None:
        bounds = [*map(str, histogram.bounds), "+Inf"]
        for bound, count in zip(bounds, accumulate(histogram.counts), strict=True):
            family.add_sample(f"{family.name}_bucket", self._labels | {"le": bound}, count)
        family.add_sample(f"{family.name}_count", self._labels, sum(histogram.counts))
        family.add_sample(f"{family.name}_sum", self._labels, histogram.sum)


def render_metrics(scheduler: Scheduler, scaling: ScalingInfo | None, model: str) -> str:
    registry = CollectorRegistry()
    registry.register(_SchedulerCollector(scheduler, scaling, model))
    return generate_latest(registry).decode()
