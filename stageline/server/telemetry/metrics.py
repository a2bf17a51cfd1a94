"""The server's figures: as JSON for the page and `stageline status`, and for Prometheus."""

import statistics
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from coordinator.coordinator import Coordinator
from coordinator.results import Completion
from stageline.server.access import Client
from stageline.server.telemetry.timeline import BUSY_WINDOW_S, Timeline

_BUCKETS_S = [base * 10.0**power for power in range(-3, 3) for base in (1, 2.5, 5)]
_FROM_STATUS = (
    "error", "exact", "context", "running", "waiting", "kv_tokens", "generated_tokens",
    "drafted_tokens", "accepted_tokens", "handoffs", "preemptions", "recoveries", "sampling",
    "spares", "drained",
)  # fmt: skip
_FINISH_REASONS = ("stop", "length", "cancelled", "error")
_BY_CLIENT = ("prompt_tokens", "cached_tokens")
_GAUGES = {
    "ready": "1 while the pipeline can generate.",
    "below_plan": "1 while it has fewer stages or GPUs than were planned, or less KV.",
    "running": "Replies that are being generated.",
    "waiting": "Replies in the queue.",
    "capacity": "Replies that may run or wait before requests get a 429.",
    "kv_tokens": "The size of the KV cache.",
    "used_kv_tokens": "KV that running replies hold.",
}
_NODE_COUNTS = {
    "spares": ("spare_nodes", "Idle nodes that could take layers."),
    "drained": ("drained_nodes", "Nodes that are kept free of layers until they are restored."),
}
_COUNTERS = {
    "prompt_tokens": "Prompt tokens of finished replies.",
    "cached_tokens": "Those of them that came from the prefix cache or the KV store.",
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


class Metrics:
    """The event loop adds to it, and any thread may read."""

    def __init__(self, llm: Coordinator, model: str, capacity: int) -> None:
        self._llm, self._model, self._capacity = llm, model, capacity
        self._timeline = Timeline()
        llm.watch_steps(self._timeline.add)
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

    def overview(self, client: Client, num_steps: int = 0) -> dict[str, Any]:
        """The two times are medians of the latest replies.

        Steps, events and tiers give the lengths of prompts, so they are for a client that sees all.
        """
        status, sees_all = self._llm.status(), client.is_first
        counts = [own for key, own in self._counts.copy().items() if sees_all or key == client]
        return {
            "model": self._model,
            "ready": status.is_ready,
            "below_plan": status.is_below_plan,
            **{name: getattr(status, name) for name in _FROM_STATUS},
            "capacity": self._capacity,
            "used_kv_tokens": status.kv_tokens - status.free_kv_tokens,
            **{name: sum(own[name] for own in counts) for name in _BY_CLIENT},
            **{k: statistics.median(v.copy()) if v else None for k, v in self._latest.items()},
            **{name: getattr(status, name) if sees_all else {} for name in _BY_TIER},
            "events": [asdict(event) for event in status.events if sees_all],
            "pipelines": self._timeline.describe(status, num_steps if sees_all else 0),
        }

    def exposition(self, client: Client) -> bytes:
        collectors = (_Figures(self.overview(client)), self._registry)
        return generate_latest(_WithModel(self._model, collectors))


class _WithModel(Collector):
    def __init__(self, model: str, collectors: Iterable[Collector]) -> None:
        self._label, self._collectors = {"model": model}, collectors

    def collect(self) -> Iterator[Metric]:
        for collector in self._collectors:
            for family in collector.collect():
                family.samples = [s._replace(labels=s.labels | self._label) for s in family.samples]
                yield family


class _Figures(Collector):
    def __init__(self, overview: dict[str, Any]) -> None:
        self._overview = overview

    def collect(self) -> Iterator[Metric]:
        overview = self._overview
        for name, meaning in _GAUGES.items():
            yield GaugeMetricFamily(f"stageline_{name}", meaning, value=overview[name])
        for key, (name, meaning) in _NODE_COUNTS.items():
            yield GaugeMetricFamily(f"stageline_{name}", meaning, value=len(overview[key]))
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"stageline_{name}", meaning, value=overview[name])
        for name, (kind, meaning) in _BY_TIER.items():
            by_tier = kind(f"stageline_{name}", meaning, labels=("tier",))
            for tier, value in overview[name].items():
                by_tier.add_metric((tier,), value)
            yield by_tier
        labels = ("pipeline", "stage", "node")
        for key, (name, meaning) in _STAGE_FIGURES.items():
            family = GaugeMetricFamily(f"stageline_stage_{name}", meaning, labels=labels)
            for pipeline in overview["pipelines"]:
                for stage in pipeline["stages"]:
                    place = (pipeline["name"], str(stage["index"]), stage["node"])
                    family.add_metric(place, stage[key] or 0)
            yield family
