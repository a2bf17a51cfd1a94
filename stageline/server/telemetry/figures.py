"""A pipeline's figures as JSON, and those of several replicas as one."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from coordinator.coordinator import Coordinator
from coordinator.results import Status
from stageline.server.telemetry.timeline import Timeline

Figures = dict[str, Any]

_SUMMED = (
    "running", "waiting", "kv_tokens", "generated_tokens", "drafted_tokens", "accepted_tokens",
    "handoffs", "preemptions", "recoveries",
)  # fmt: skip
_NODES = ("spares", "drained")
BY_TIER = ("hit_tokens", "stored_bytes")


class Reading(NamedTuple):
    whole: Figures
    replicas: Mapping[str, Figures] | None = None  # by id, in a fleet


class PipelineFigures:
    def __init__(self, llm: Coordinator, status: Callable[[], Status] | None = None) -> None:
        self._status, self._timeline = status or (lambda: llm.status()), Timeline()
        llm.watch_steps(self._timeline.add)

    def read(self, num_steps: int) -> Figures:
        status = self._status()
        plain = ("error", "exact", "context", "sampling", *_SUMMED, *_NODES, *BY_TIER)
        return {
            "ready": status.is_ready,
            "below_plan": status.is_below_plan,
            **{name: getattr(status, name) for name in plain},
            "used_kv_tokens": status.kv_tokens - status.free_kv_tokens,
            "events": [*map(asdict, status.events)],
            "pipelines": self._timeline.describe(status, num_steps),
        }


def merged(replicas: Mapping[str, Figures]) -> Figures:
    """A fleet is ready while any replica is."""
    each = [*replicas.values()]
    whole: Figures = {
        "ready": any(own["ready"] for own in each),
        "below_plan": any(own["below_plan"] for own in each),
        "error": None,
        "exact": all(own["exact"] for own in each),
        "context": min((own["context"] for own in each), default=0),
        "sampling": each[0]["sampling"] if each else {},
        **{name: sum(own[name] for own in each) for name in (*_SUMMED, "used_kv_tokens")},
        **{name: sorted({node for own in each for node in own[name]}) for name in _NODES},
        **{name: Counter[str]() for name in BY_TIER},
        "events": [],
        "pipelines": [],
    }
    for replica, own in replicas.items():
        for name in BY_TIER:
            whole[name].update(own[name])
        for event in own["events"]:
            whole["events"].append(event | {"message": f"Replica {replica}: {event['message']}"})
        whole["pipelines"] += [pipeline | {"replica": replica} for pipeline in own["pipelines"]]
    return whole
