"""What a stage wrote to stderr before it died. Ray keeps that in a file on the stage's node."""

import contextlib
import os
import re

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster.pipeline import Node

_TAIL_BYTES = 1 << 16
_WAIT_S = 5


def crash_log(node: Node, log: str) -> str:
    """The last error in that file on that node: one line, or nothing."""
    with contextlib.suppress(OSError, ray.exceptions.RayError):
        if node.id == ray.get_runtime_context().get_node_id():
            return _last_error(log)
        there = NodeAffinitySchedulingStrategy(node.id, soft=False)
        task = ray.remote(_last_error).options(num_cpus=0, max_retries=0, scheduling_strategy=there)
        return ray.get(task.remote(log), timeout=_WAIT_S)
    return ""


def _last_error(log: str) -> str:
    if not os.path.isfile(log):
        return ""
    with open(log, "rb") as file:
        file.seek(max(0, os.path.getsize(log) - _TAIL_BYTES))
        lines = file.read().decode(errors="replace").splitlines()
    noise = (
        r"\s|$|:\w+:|Extension modules|Stack \(|(Current t|T)hread 0x|\[|PC: "  # Ray's, and stacks
    )
    return next((line[:300] for line in reversed(lines) if not re.match(noise, line)), "")
