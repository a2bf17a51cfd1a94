"""The planner's split against an even one and against all others, with one node half as fast.

It starts two Ray nodes on this machine, each on a core of its own. The second shares its core
with a process that only spins. Linux only.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import typer

from benchmarks.tables import print_row
from stageline import Coordinator
from stageline.cli.timers import time_one_stream, time_streams

NODES = ("127.0.0.2", "127.0.0.3")
HEAD = f"{NODES[0]}:6399"


@contextlib.contextmanager
def two_nodes() -> Iterator[None]:
    with tempfile.TemporaryDirectory(prefix="sl-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # or Ray probes for a cloud
        os.environ |= {"RAY_AUTH_TOKEN": os.urandom(32).hex(), "STAGELINE_CACHE": home}
        os.environ |= {"RAY_USAGE_STATS_ENABLED": "0"}
        ray = [str(Path(sys.executable).with_name("ray")), "start", "--block", "--num-cpus=1"]
        head = ["--head", "--port=6399", "--include-dashboard=false", f"--temp-dir={home}"]
        commands = [
            (0, [*ray, *head, f"--node-ip-address={NODES[0]}"]),
            (1, [*ray, f"--address={HEAD}", f"--node-ip-address={NODES[1]}"]),
            (1, [sys.executable, "-c", "import os\nos.nice(15)\nwhile True: pass"]),  # as workers
        ]
        started = []
        try:
            for core, command in commands:
                pinned, quiet = ["taskset", "-c", str(core), *command], subprocess.DEVNULL
                started.append(
                    psutil.Popen(
                        pinned, env=os.environ | {"HOME": home}, stdout=quiet, stderr=quiet
                    )
                )
                time.sleep(8 if "start" in command else 0)
            yield
        finally:
            for process in [p for own in started for p in (*own.children(recursive=True), own)]:
                with contextlib.suppress(psutil.Error):
                    process.kill()


def rates(llm: Coordinator) -> tuple[float, float]:
    return time_one_stream(llm, 768, 1)[0], time_streams(llm, 32, 12)


def main(model: str, rounds: int = 1, first_counts: str = "") -> None:
    """Each split is timed between two runs of the planned one, and reported as a ratio to it.

    --first-counts lists the first stage's layer counts to try. The default is all of them.
    """
    with (
        two_nodes(),
        Coordinator(model, address=HEAD, prefix_cache=False, speculate="off") as planned,
    ):
        stages = planned.status().stages
        nodes, total = [stage.node for stage in stages], stages[-1].layers.stop
        print("planned:", ", ".join(f"{len(s.layers)} layers on {s.node}" for s in stages))
        print_row("layers", "prefill", "decode of 32 streams", is_heading=True)
        before = rates(planned)
        for first in map(int, first_counts.split(",")) if first_counts else range(1, total):
            options: dict[str, Any] = {
                "nodes": nodes,
                "layers": [first, total - first],
                "threads": 1,
            }
            with Coordinator(
                model, address=HEAD, prefix_cache=False, speculate="off", **options
            ) as llm:
                ratios = []
                for _ in range(rounds):
                    own, after = rates(llm), rates(planned)
                    ratios.append([2 * x / (a + b) for x, a, b in zip(own, before, after)])
                    before = after
            prefill, decode = map(statistics.median, zip(*ratios))
            print_row(f"{first},{total - first}", f"{prefill:.2f}x", f"{decode:.2f}x")


if __name__ == "__main__":
    typer.run(main)
