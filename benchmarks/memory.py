"""Each stage's peak memory with its KV filled: above an empty stage, and against the plan.

Linux only.
"""

import os
import re
from pathlib import Path

import typer

from benchmarks.tables import print_row
from stageline import Coordinator, Progress, Sampling, Status
from stageline.cli.workload import random_prompts

MIB = 1 << 20


def read_bytes(pid: int, field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    assert found is not None
    return 1024 * int(found[1])


class EmptyStages(Progress):
    def placed(self, status: Status) -> None:
        self.resident = [read_bytes(stage.pid, "VmRSS") for stage in status.stages]


def main(model: str, stages: int = 2, kv_tokens: int = 1024) -> None:
    empty = EmptyStages()
    with Coordinator(
        model, stages=stages, runtime="ray", kv_tokens=kv_tokens, progress=empty
    ) as llm:
        llm.score(random_prompts(llm, [kv_tokens - 16], seed=0)[0])
        prompts = random_prompts(llm, [4] * 32, seed=1)
        llm.generate_batch(prompts, Sampling(max_tokens=8, top_p=0.9, ignore_eos=True))
        overhead = "(peak - empty - KV) / weights"
        print_row("stage", "weights", "KV", overhead, "peak", "planned / peak", is_heading=True)
        for stage, baseline in zip(llm.status().stages, empty.resident):
            peak = read_bytes(stage.pid, "VmHWM")
            ratio = (peak - baseline - stage.kv_bytes) / stage.weight_bytes
            planned = stage.weight_bytes + stage.kv_bytes + stage.working_bytes
            weights, kv, top = (
                f"{n / MIB:.0f} MiB" for n in (stage.weight_bytes, stage.kv_bytes, peak)
            )
            print_row(str(stage.index), weights, kv, f"{ratio:.2f}x", top, f"{planned / peak:.2f}x")
    print(f"The coordinator's peak: {read_bytes(os.getpid(), 'VmHWM') / MIB:.0f} MiB")


if __name__ == "__main__":
    typer.run(main)
