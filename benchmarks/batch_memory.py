"""A batch job's peak memory for two numbers of rows with --keep, each in a process. Linux only."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import typer

from benchmarks.tables import print_row

CONFIG = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 256,
}
# How each input is written, and the output that goes with it.
CASES = {
    "JSON Lines": ("in.jsonl", "out.jsonl", None),
    "Parquet, row groups of 1,000": ("in.parquet", "out.parquet", 1000),
    "Parquet, one row group": ("in.parquet", "out.parquet", None),
}
KEPT = ["note", "price", "at"]


def write_input(path: Path, num_rows: int, group_rows: int | None) -> None:
    """Each note is 1,000 characters that do not compress."""
    rows = [
        {"id": f"row-{i}", "prompt": list(i.to_bytes(4, "big")), "note": secrets.token_hex(500)}
        | {"price": i / 100, "at": i}
        for i in range(num_rows)
    ]
    if path.suffix == ".jsonl":
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        return
    table = pa.Table.from_pylist(rows)
    table = table.drop_columns("at").append_column("at", table["at"].cast(pa.timestamp("ms")))
    pq.write_table(table, path, row_group_size=group_rows or num_rows)


def check_output(source: Path, out: Path, num_rows: int) -> None:
    if out.suffix == ".jsonl":
        with out.open() as file:
            assert sum("text" in json.loads(line) for line in file) == num_rows
    else:
        assert pq.read_table(out, columns=["text"])["text"].null_count == 0
        assert pq.read_table(out, columns=KEPT) == pq.read_table(source, columns=KEPT)


def peak_mib(case: str, num_rows: int) -> float:
    """A child's peak begins at its parent's size, so the tables are held by another process."""
    in_name, out_name, group_rows = CASES[case]
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1) as helper:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        source, out = Path(folder, in_name), Path(folder, out_name)
        helper.submit(write_input, source, num_rows, group_rows).result()
        command = [sys.executable, "-m", "stageline", "batch", folder, str(source), str(out)]
        flags = ["--random-weights", "float32", "--max-tokens", "4", "--keep", ",".join(KEPT)]
        _, status, usage = os.wait4(subprocess.Popen([*command, *flags]).pid, 0)
        assert status == 0
        helper.submit(check_output, source, out, num_rows).result()
    return usage.ru_maxrss / 1024


def main(few: int = 10_000, many: int = 100_000, only: str = "") -> None:
    """The target is a ratio of at most 1.1. ONLY is a part of an input's name."""
    peaks = {case: (peak_mib(case, few), peak_mib(case, many)) for case in CASES if only in case}
    print_row("input", f"{few:,} rows", f"{many:,} rows", "ratio", is_heading=True)
    for case, (small, large) in peaks.items():
        print_row(case, f"{small:.1f} MiB", f"{large:.1f} MiB", f"{large / small:.3f}x")


if __name__ == "__main__":
    typer.run(main)
