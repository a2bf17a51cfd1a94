"""A batch job's peak memory for two numbers of short rows, each in its own process. Linux only."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import typer

CONFIG = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 256,
}


def peak_mib(folder: Path, num_rows: int) -> float:
    source, out = folder / "in.jsonl", folder / f"out-{num_rows}.jsonl"
    with source.open("w") as file:
        for i in range(num_rows):
            print(json.dumps({"id": f"row-{i}", "prompt": list(i.to_bytes(4, "big"))}), file=file)
    command = [sys.executable, "-m", "stageline", "batch", str(folder), str(source), str(out)]
    job = subprocess.Popen([*command, "--random-weights", "float32", "--max-tokens", "4"])
    _, status, usage = os.wait4(job.pid, 0)
    with out.open() as file:
        assert status == 0 and sum("text" in json.loads(line) for line in file) == num_rows
    return usage.ru_maxrss / 1024


def main(few: int = 10_000, many: int = 100_000) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        peaks = {count: peak_mib(Path(folder), count) for count in (few, many)}
    print("| rows | peak memory | ratio |\n|---|---|---|")
    for count, peak in peaks.items():
        print(f"| {count:,} | {peak:.1f} MiB | {peak / peaks[few]:.3f}x |")


if __name__ == "__main__":
    typer.run(main)
