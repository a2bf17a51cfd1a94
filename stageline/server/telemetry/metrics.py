"""The server's figures: as JSON for the page and `stageline status`, and for Prometheus."""

import statistics
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from coordinator.results import Completion
from stageline.server.access import Client
from stageline.server.backend import Backend
from stageline.server.telemetry.figures import BY_TIER, Figures
from stageline.server.telemetry.timeline import BUSY_WINDOW_S

_BUCKETS_S = [base * 10.0**power for power in range(-3, 3) for base in (1, 2.5, 5)]
_FINISH_REASONS = ("stop", "length", "cancelled", "error")
_BY_CLIENT = {
    "prompt_tokens": "Prompt tokens of finished replies.",
    "cached_tokens": "Those of them that came from the prefix cache or the KV store.",
}
_SERVER_GAUGES = {
    "ready": "1 while the server can generate.",
    "capacity": "Replies that may run or wait before requests get a 429.",
}
_FLEET_GAUGES = {"replicas": "Replicas that answer."}
_GAUGES = {
    "below_plan": "1 while it has fewer stages or GPUs than were planned, or less KV.",
    "running": "Replies that are being generated.",
    "waiting": "Replies in the queue.",
    "kv_tokens": "The size of the KV cache.",
    "used_kv_tokens": "KV that running replies hold.",
}
_NODE_COUNTS = {
    "spares": ("spare_nodes", "Idle nodes that could take layers."),
    "drained": ("drained_nodes", "Nodes that are kept free of layers until they are restored."),
}
_COUNTERS = {
    "generated_tokens": "Tokens sampled.",
    "drafted_tokens": "Tokens that speculation guessed.",
    "accepted_tokens": "Those of them that were right.",
    "handoffs": "Prompts that the prefill side read and handed over.",
    "preemptions": "Replies that gave up their KV, to be computed again.",
    "recoveries": "Times that the pipeline was rebuilt after a failure.",
}
_BY_TIER = {
    "hit_tokens": (CounterMetricFamily, "Tokens that were not computed again, by where they were."),
    "stored_bytes": (GaugeMetricFamily, "What the KV store holds on all nodes, besides the pools."),
}
_STAGE_FIGURES = {
    "busy_share": ("busy_share", f"The share of the last {BUSY_WINDOW_S:.0f} s spent computing."),
    "step_s": ("step_seconds", "The mean time of its latest Steps."),
    "hop_s": ("hop_seconds", "The mean time that a Step takes to reach it."),
}


class Tally(NamedTuple):
    """What one front has counted, as far as a client may see it."""

    counts: dict[str, int]
    latest: dict[str, list[float]]
    families: list[Metric]


class Fronts(NamedTuple):
    """Where several share an address, any one of them reports for all."""

    own_id: str
    tallies: Callable[[Client], Mapping[str, Tally]]  # by id


class Metrics:
    """The event loop adds to it, and any thread may read."""

    def __init__(self, backend: Backend, model: str, max_queue: int, fronts: Fronts | None) -> None:
        self.model, self._backend, self._max_queue, self._fronts = model, backend, max_queue, fronts
        self._counts: dict[Client, dict[str, int]] = {}
        self._latest: dict[str, deque[float]] = {
            name: deque(maxlen=100) for name in ("first_token_s", "token_s")
        }
        self._registry = CollectorRegistry()
        common: dict[str, Any] = {"namespace": "stageline", "registry": self._registry}
        self._requests = Counter("requests", "HTTP responses.", ("route", "status"), **common)
        self._finished = Counter("finished_replies", "Ended replies.", ("reason",), **common)
        for reason in _FINISH_REASONS:  # or a rate would miss the first of each
            self._finished.labels(reason)
        common["buckets"] = _BUCKETS_S
        self._duration = Histogram(
            "request_duration_seconds", "From a generating request's arrival to its end.", **common
        )
        self._queue = Histogram(
            "queue_time_seconds", "How long a reply waited before it first ran.", **common
        )
        self._first_token = Histogram(
            "time_to_first_token_seconds", "From a request's arrival to its first token.", **common
        )
        self._token = Histogram(
            "time_per_token_seconds", "A reply's mean time between tokens.", **common
        )

    def saw_response(self, route: str, status: int) -> None:
        self._requests.labels(route, status).inc()

    def saw_request(
        self, duration_s: float, queues_s: Iterable[float], finish_reasons: Iterable[str]
    ) -> None:
        self._duration.observe(duration_s)
        for queue_s in queues_s:
            self._queue.observe(queue_s)
        for reason in finish_reasons:
            self._finished.labels(reason).inc()

    def saw_first_token(self, wait_s: float) -> None:
        self._first_token.observe(wait_s)
        self._latest["first_token_s"].append(wait_s)

    def saw_completion(self, done: Completion, client: Client) -> None:
        counts = self._counts.setdefault(client, dict.fromkeys(_BY_CLIENT, 0))
        for name in _BY_CLIENT:
            counts[name] += getattr(done, name)
        if len(done.token_ids) > 1:
            token_s = done.decode_s / (len(done.token_ids) - 1)
            self._token.observe(token_s)
            self._latest["token_s"].append(token_s)

    def tally(self, client: Client) -> Tally:
        """Only the first key sees the prompt counts of the others."""
        each = [own for key, own in self._counts.copy().items() if client.is_first or key == client]
        counts = {name: sum(own[name] for own in each) for name in _BY_CLIENT}
        families = [*self._registry.collect()]
        for name, meaning in _BY_CLIENT.items():
            families.append(CounterMetricFamily(f"stageline_{name}", meaning, value=counts[name]))
        if self._fronts:
            families = [*_labelled(families, front=self._fronts.own_id)]
        return Tally(counts, {name: [*own.copy()] for name, own in self._latest.items()}, families)

    def overview(self, client: Client, num_steps: int = 0) -> Figures:
        """The two times are medians of the latest replies."""
        whole = self._backend.figures(num_steps if client.is_first else 0).whole
        tallies = self._tallies(client)
        latest = {name: [s for own in tallies for s in own.latest[name]] for name in self._latest}
        return {
            "model": self.model,
            **_shown_to(client, whole),
            "capacity": self._capacity,
            **{name: sum(own.counts[name] for own in tallies) for name in _BY_CLIENT},
            **{name: statistics.median(own) if own else None for name, own in latest.items()},
        }

    def exposition(self, client: Client) -> bytes:
        """Each replica and front has series of its own, since a sum would fall when one ends."""
        whole, replicas = self._backend.figures(0)
        families = [*_gauges(_SERVER_GAUGES, whole | {"capacity": self._capacity})]
        if replicas is None:
            families += _of_pipeline(_shown_to(client, whole))
        else:
            families += _gauges(_FLEET_GAUGES, {"replicas": len(replicas)})
            for replica, own in replicas.items():
                families += _labelled(_of_pipeline(_shown_to(client, own)), replica=replica)
        families += (family for own in self._tallies(client) for family in own.families)
        return generate_latest(_Joined(_labelled(families, model=self.model)))

    @property
    def _capacity(self) -> int:
        return self._backend.max_running + self._max_queue

    def _tallies(self, client: Client) -> list[Tally]:
        others = self._fronts.tallies(client) if self._fronts else {}
        own_id = self._fronts and self._fronts.own_id
        return [self.tally(client), *(own for key, own in others.items() if key != own_id)]


def _shown_to(client: Client, figures: Figures) -> Figures:
    """Steps, events and tiers give the lengths of prompts, so they are for the first key."""
    return figures if client.is_first else figures | {"events": []} | {name: {} for name in BY_TIER}


class _Joined(Collector):
    """One family for each name."""

    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        joined: dict[str, Metric] = {}
        for family in self._families:
            if (first := joined.setdefault(family.name, family)) is not family:
                first.samples += family.samples
        return joined.values()


def _labelled(families: Iterable[Metric], **labels: str) -> Iterator[Metric]:
    for family in families:
        family.samples = [own._replace(labels=own.labels | labels) for own in family.samples]
        yield family


def _gauges(meanings: dict[str, str], figures: Figures) -> Iterator[Metric]:
    for name, meaning in meanings.items():
        yield GaugeMetricFamily(f"stageline_{name}", meaning, value=figures[name])


def _of_pipeline(figures: Figures) -> Iterator[Metric]:
    yield from _gauges(_GAUGES, figures)
    for key, (name, meaning) in _NODE_COUNTS.items():
        yield GaugeMetricFamily(f"stageline_{name}", meaning, value=len(figures[key]))
    for name, meaning in _COUNTERS.items():
        yield CounterMetricFamily(f"stageline_{name}", meaning, value=figures[name])
    for name, (kind, meaning) in _BY_TIER.items():
        by_tier = kind(f"stageline_{name}", meaning, labels=("tier",))
        for tier, value in figures[name].items():
            by_tier.add_metric((tier,), value)
        yield by_tier
    labels = ("pipeline", "stage", "node")
    for key, (name, meaning) in _STAGE_FIGURES.items():
        family = GaugeMetricFamily(f"stageline_stage_{name}", meaning, labels=labels)
        for pipeline in figures["pipelines"]:
            for stage in pipeline["stages"]:
                place = (pipeline["name"], str(stage["index"]), stage["node"])
                family.add_metric(place, stage[key] or 0)
        yield family
