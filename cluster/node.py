"""What a process can find out about its own node."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from cluster.pipeline import Node, Placement
from stages.checkpoints.checkpoint import Checkpoint
from stages.checkpoints.storage.shared_file import SharedFile
from stages.errors import StagelineError
from stages.kernels.choice import check_device, choose_kernels, open_kernels
from stages.kernels.cpu.library import processor_kind
from stages.kernels.interface import Kernels
from stages.machine import count_cores, count_gpus, free_memory
from stages.speed import Speed, measure_speed


def inspect_node(node: Node, files: Sequence[SharedFile], asks_hub: bool) -> Node:
    """Fill in a node that so far holds Ray's counts. `gpus` has the right length, or is empty."""
    gpus: tuple[int, ...] = ()
    gpu_name = ""
    try:
        if node.gpus:
            check_device("cuda")
            import torch

            free = [free_memory(f"cuda:{i}") for i in range(count_gpus())]
            if len(free) > len(node.gpus):  # Ray does not say which are free; take the emptiest
                free = sorted(free)[-len(node.gpus) :]
            gpus, gpu_name = tuple(free), torch.cuda.get_device_name()
        for file in files:
            file.own_copy()
        route = files[0].route() if files and asks_hub else ""
    except StagelineError as error:
        return replace(node, problem=str(error))
    cores, free_bytes = min(node.cores, count_cores()), free_memory("cpu")
    return replace(
        node,
        cores=cores,
        free_bytes=free_bytes,
        gpus=gpus,
        gpu_name=gpu_name,
        processor=processor_kind(),
        route=route,
    )


def open_placement(placement: Placement) -> Kernels:
    name = choose_kernels(placement.kernels, placement.device, placement.exact)
    return open_kernels(name, placement.device, placement.threads, placement.exact)


def time_placement(placement: Placement, checkpoint: Checkpoint) -> Speed:
    with captured_warnings():  # the stage itself will give them
        kernels = open_placement(placement)
    name = (
        f"{placement.node.address} {placement.device} {placement.threads} {placement.node.gpu_name}"
    )
    return measure_speed(checkpoint, kernels, name)


def stderr_path() -> str:
    """Where this process's crash log would be."""
    with suppress(OSError):
        return os.readlink("/proc/self/fd/2")
    return ""


@contextmanager
def captured_warnings() -> Iterator[list[str]]:
    """Hold back our own log lines, so that the coordinator can show each of them once."""
    lines: list[str] = []

    def capture(record: logging.LogRecord) -> bool:
        lines.append(record.getMessage())
        return False

    logger = logging.getLogger("stageline")
    logger.addFilter(capture)
    try:
        yield lines
    finally:
        logger.removeFilter(capture)
