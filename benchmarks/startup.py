"""Seconds from the command to its first token, with the model already downloaded."""

import statistics
import subprocess
import sys
import time

import typer


def first_token_s(model: str, stages: int) -> float:
    command = [sys.executable, "-m", "stageline", "run", model, "Name three rivers."]
    command += ["--max-tokens", "2", "--stages", str(stages)]
    began_s = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout is not None
        process.stdout.read(1)
        elapsed_s = time.perf_counter() - began_s
        process.stdout.read()
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed")
    return elapsed_s


def main(model: str, rounds: int = 5) -> None:
    times = [(first_token_s(model, 1), first_token_s(model, 2)) for _ in range(rounds)]
    for name, seconds in zip(("inline", "2 Ray stages"), zip(*times)):
        print(
            f"{name}: {statistics.median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"
        )


if __name__ == "__main__":
    typer.run(main)
