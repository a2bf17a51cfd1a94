"""What each replica starts from, and its share of the machines."""

import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from coordinator.deployment.drafting import has_small_model
from coordinator.settings import Settings
from stages.checkpoints.storage.files import current_commit
from stages.errors import StagelineError
from stages.machine import count_cores, count_gpus

NodeSize = tuple[int, int]  # cores and GPUs
_PATHS = ("tokenizer", "chat_template")


class Share(NamedTuple):
    settings: Settings
    resources: dict[str, float]  # for the replica's own actor, if its stages are inline


def this_machine() -> list[NodeSize]:
    return [(count_cores(), count_gpus())]


def portable(model: str, settings: Settings) -> tuple[str, Settings]:
    """As any process on any node reads them, now or when it replaces a replica.

    So paths are absolute, and a Hub name is held to today's commit.
    """
    for device in (*settings.devices, *(settings.prefill_device or "").split(",")):
        if ":" in device:
            raise StagelineError(
                f"device={device} would put every replica on one card. Use device=cuda, and Ray "
                "gives each its own."
            )
    paths = (*_PATHS, "speculate") if has_small_model(settings) else _PATHS
    changes: dict[str, Any] = {name: _anchored(getattr(settings, name)) for name in paths}
    if settings.kv_store and not settings.kv_store.startswith("~"):
        changes["kv_store"] = os.path.abspath(settings.kv_store)
    model = _anchored(model)
    if not model.startswith(("/", "~")):
        changes["revision"] = current_commit(model, settings.revision)
    return model, settings.replace(**changes, address=None)


def share_out(settings: Settings, count: int, nodes: Sequence[NodeSize]) -> Share:
    """By itself, each of `count` pipelines would take all the cores or GPUs that it finds."""
    num_gpus = 0 if settings.kernels == "cpu" else sum(gpus for _, gpus in nodes)
    is_on_gpus = "cuda" in settings.devices or settings.kernels == "cuda"
    is_on_gpus |= "auto" in settings.devices and num_gpus > 0
    num_prefill = settings.prefill_stages or 0
    stages = settings.num_stages or max(1, is_on_gpus * (num_gpus // count - num_prefill))
    needs_ray = stages > 1 or settings.nodes or num_prefill
    is_inline = settings.runtime == "inline" or (settings.runtime == "auto" and not needs_ray)
    settings = settings.replace(stages=stages, runtime="inline" if is_inline else "ray")
    if is_on_gpus:
        return Share(settings, {"num_gpus": stages} if is_inline else {})
    cores = [own for own, _ in nodes if own] or [settings.threads or 1]
    per_node = math.ceil(count * (1 if is_inline else stages + num_prefill) / len(cores))
    threads = settings.threads or max(1, min(cores) // per_node)
    settings = settings.replace(threads=threads, device="cpu")
    if not is_inline:
        return Share(settings, {})
    # With more replicas than cores, a fraction lets all of them start.
    is_crowded = threads == 1 and per_node > min(cores)
    num_cpus = math.floor(100 * min(cores) / per_node) / 100 if is_crowded else threads
    return Share(settings, {"num_cpus": num_cpus})


def _anchored(path: Any) -> Any:
    """A folder may have a tag after it, as in `models:Q8_0`."""
    if path and os.path.exists(path):
        return os.path.abspath(path)
    place, colon, tag = (path or "").partition(":")
    return os.path.abspath(place) + colon + tag if tag and os.path.isdir(place) else path
