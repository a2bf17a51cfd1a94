"""ik_llama.cpp, through its `llama-batched-bench`, which was built for this processor elsewhere."""

import contextlib
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

TOKEN_ID = 0  # the only token that the program ever feeds
_WARM_UP_TOKENS = 256
# Flash attention, fused MoE and the reuse of graphs are on by default. Where it does not repack
# its matrices, it joins those that share an input.
_VARIANTS = (("-mqkv", "-muge"), ("-rtr",))
# What it allocates then lies on huge pages, as Stageline's weights do. Its own `-thp` needs pages
# that root has set aside.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


class IkPeer:
    def __init__(self, program: Path, gguf: str, threads: int) -> None:
        self._command = [str(program.resolve()), "-m", os.path.abspath(gguf), "-t", str(threads)]

    def time_streams(
        self, streams: int, prompt_tokens: int, new_tokens: int
    ) -> tuple[float, float]:
        """Prefill and decode in tokens per second, each the better with and without repacking.

        Each run is a new process. One stream has a pass to warm up first; many warm up on their
        prompts, so only their decode is worth comparing.
        """
        warm_up = f"{min(prompt_tokens, _WARM_UP_TOKENS)}," if streams == 1 else ""
        sizes = {
            "-c": max(256, streams * (prompt_tokens + new_tokens)),
            "-npp": f"{warm_up}{prompt_tokens}",
            "-ntg": new_tokens,
            "-npl": streams,
        }
        options = [str(word) for option in sizes.items() for word in option]
        runs = [
            read_rates(self._run(*options, *variant), streams, prompt_tokens)
            for variant in _VARIANTS
        ]
        prefill, decode = map(max, zip(*runs))
        return prefill, decode

    def time_over_rpc(self, workers: int, prompt_tokens: int, new_tokens: int) -> float:
        """One stream's decode, with all layers on so many `rpc-server`s of one core each."""
        server = Path(self._command[0]).with_name("rpc-server")
        with contextlib.ExitStack() as cleanup:
            cores = sorted(os.sched_getaffinity(0))[:workers]
            addresses = [cleanup.enter_context(_rpc_worker(server, core)) for core in cores]
            sizes = (
                "-c",
                "512",
                "-npp",
                f"8,{prompt_tokens}",
                "-ntg",
                str(new_tokens),
                "-npl",
                "1",
            )
            # With RPC it aborts as it frees its memory, after the table is whole.
            output = self._run(*sizes, "-ngl", "999", "--rpc", ",".join(addresses), may_fail=True)
        return read_rates(output, 1, prompt_tokens)[1]

    def _run(self, *options: str, may_fail: bool = False) -> str:
        with tempfile.TemporaryDirectory() as folder:  # it leaves a log where it runs
            done = subprocess.run(
                [*self._command, *options],
                cwd=folder,
                env=os.environ | _HUGE_PAGES,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
        if done.returncode and not may_fail:
            raise RuntimeError(
                f"{self._command[0]} ended with status {done.returncode}:\n{done.stdout[-2000:]}"
            )
        return done.stdout


@contextlib.contextmanager
def _rpc_worker(server: Path, core: int) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    command = ["taskset", "-c", str(core), str(server), "-t", "1", "-H", host, "-p", str(port)]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        command, env=os.environ | _HUGE_PAGES, stdout=quiet, stderr=quiet
    ) as worker:
        try:
            time.sleep(1)  # it listens within that
            yield f"{host}:{port}"
        finally:
            worker.kill()


def read_rates(output: str, streams: int, prompt_tokens: int) -> tuple[float, float]:
    """Prefill and decode from the last row of the program's table, which must be of this work."""
    lines = [line for line in output.splitlines() if line.startswith("|")]
    rows = [[cell.strip() for cell in line.split("|")] for line in lines]
    last = dict(zip(rows[0], rows[-1])) if rows else {}
    if (last.get("B"), last.get("PP")) != (str(streams), str(prompt_tokens)):
        raise RuntimeError(
            f"No figures came for {streams} prompts of {prompt_tokens} tokens. Give the path of "
            f"ik_llama.cpp's llama-batched-bench. The program said:\n{output[-2000:]}"
        )
    return float(last["S_PP t/s"]), float(last["S_TG t/s"])
