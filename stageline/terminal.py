"""Writing to a terminal. Text from a prompt, a model or a file must not control it."""

import re
import sys
from collections.abc import Sequence

from coordinator.results import StageStatus, Status
from stages.errors import describe_bytes

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def escape_controls(text: str) -> str:
    """Keep tabs and newlines, and spell out the other control characters."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def one_line(text: str) -> str:
    """For a name in a list, on a terminal or not. Whatever does not print is spelt out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def show(text: str) -> None:
    """Write to stdout at once. A pipe gets the text as it is."""
    sys.stdout.write(escape_controls(text) if sys.stdout.isatty() else text)
    sys.stdout.flush()


def note(line: str) -> None:
    print(escape_controls(line), file=sys.stderr, flush=True)


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "".join(f"{line}\n" for line in lines)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def describe_numa_nodes(indices: Sequence[int]) -> str:
    return f"NUMA node{'s' * (len(indices) > 1)} {', '.join(map(str, indices))}"


def describe_split(status: Status) -> list[str]:
    lines = [
        f"{status.model}: {plural(len(status.stages), 'stage')} ({status.runtime}), "
        f"context {status.context:,}, {'exact' if status.exact else 'not exact'}"
    ]
    if status.sampling:
        values = ", ".join(f"{name} {value:g}" for name, value in status.sampling.items())
        lines.append(f"  the model's own sampling, for requests that set none: {values}")
    others = (("prefill stage", status.prefill_stages), ("draft stage", status.draft_stages))
    for title, stages in (*others, ("stage", status.stages)):
        lines += (_describe_stage(title, stage) for stage in stages)
    return lines


def _describe_stage(title: str, stage: StageStatus) -> str:
    is_apart = stage.experts_device == "cpu" and stage.device != "cpu"
    binding = f" on {describe_numa_nodes(stage.numa_nodes)}" if stage.numa_nodes else ""
    on_disk = f" and {describe_bytes(stage.disk_bytes)} on disk" if stage.disk_bytes else ""
    return (
        f"  {title} {stage.index}: layers {stage.layers[0]}-{stage.layers[-1]} on {stage.node}, "
        f"{stage.device}{' with its experts on the CPU' * is_apart}, "
        f"{plural(stage.threads, 'thread')}{binding}, {stage.kernels} kernels, "
        f"{describe_bytes(stage.weight_bytes)} of weights{on_disk}, pid {stage.pid}"
    )
