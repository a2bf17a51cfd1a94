"""Each stage's peak memory above an empty stage, with its KV filled. Linux only."""

import re
from pathlib import Path

import typer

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
        llm.score(random_prompts(llm, [kv_tokens // 2], seed=0)[0])
        prompts = random_prompts(llm, [kv_tokens // 32 - 4] * 32, seed=1)
        llm.generate_batch(prompts, Sampling(max_tokens=8, top_p=0.9, ignore_eos=True))
        print("| stage | weights | KV | peak above empty | (peak - KV) / weights | whole process |")
        print("|---|---|---|---|---|---|")
        for stage, baseline in zip(llm.status().stages, empty.resident):
            peak = read_bytes(stage.pid, "VmHWM")
            ratio = (peak - baseline - stage.kv_bytes) / stage.weight_bytes
            print(
                f"| {stage.index} | {stage.weight_bytes / MIB:.0f} MiB "
                f"| {stage.kv_bytes / MIB:.0f} MiB "
                f"| {(peak - baseline) / MIB:.0f} MiB | {ratio:.2f}x | {peak / MIB:.0f} MiB |"
            )


if __name__ == "__main__":
    typer.run(main)
