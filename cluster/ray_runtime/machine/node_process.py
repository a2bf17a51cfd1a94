"""One `ray start --block`, from its start to the end of all that it started."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import psutil

from cluster.ray_runtime.machine.auth_token import PATH_VARIABLE, VARIABLE
from stages.errors import StagelineError

_STARTED = "will now block"  # in what `ray start --block` prints
_START_S = 120
_STOP_S = 10
_VITAL = ("raylet", "gcs_server")
_PR_SET_PDEATHSIG = 1


class NodeProcess:
    def __init__(self, process: subprocess.Popen, output: IO[bytes]) -> None:
        self._process, self._output = process, output
        self._vital: list[psutil.Process] = []

    def wait_until_started(self) -> bool:
        """False if Ray ended, or took too long."""
        deadline_s = time.monotonic() + _START_S
        while _STARTED not in self.output():
            if self._process.poll() is not None or time.monotonic() > deadline_s:
                return False
            time.sleep(0.1)
        for process in self._family():
            with contextlib.suppress(psutil.Error):
                if process.name() in _VITAL:
                    self._vital.append(process)
        return True

    def is_running(self) -> bool:
        """`ray start --block` itself goes on for ever after a raylet's orderly exit."""
        return self._process.poll() is None and all(map(_is_alive, self._vital))

    def output(self) -> str:
        handle = self._output.fileno()
        return os.pread(handle, os.fstat(handle).st_size, 0).decode(errors="replace")

    def last_words(self) -> str:
        lines = [line.strip() for line in self.output().splitlines() if line.strip()]
        return "".join(f"\n  {line[:400]}" for line in lines[-8:])

    def end(self, is_graceful: bool) -> None:
        """A graceful end tells the head, which then need not wait to call the node dead."""
        ours = self._family()
        try:
            if is_graceful:
                self._process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(_STOP_S)
        finally:
            kill_and_wait(ours + self._family())
            self._process.wait()

    def _family(self) -> list[psutil.Process]:
        """Its session, where orphans stay too, and whatever those have started."""
        found = set()
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):
                is_ours = os.getsid(pid) == self._process.pid
                if is_ours and (process := psutil.Process(pid)) not in found:
                    found |= {process, *process.children(recursive=True)}
        return [*found]


@contextlib.contextmanager
def ray_node(
    flags: Mapping[str, object], token: str, variables: Mapping[str, object]
) -> Iterator[NodeProcess]:
    """Flags that are None are left to Ray, and those that are True take no value."""
    _prevent_metadata_probes()
    command = [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", "--block"]
    command += [f"--{k}" if v is True else f"--{k}={v}" for k, v in flags.items() if v is not None]
    environment = {k: v for k, v in os.environ.items() if k not in (PATH_VARIABLE, "RAY_ADDRESS")}
    environment |= {name: str(value) for name, value in variables.items()}
    environment |= {VARIABLE: token, "RAY_AUTH_MODE": "token", "RAY_USAGE_STATS_ENABLED": "0"}
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            preexec_fn=_ending_with_parent(),
        )
        node = NodeProcess(process, output)
        try:
            yield node
        except (KeyboardInterrupt, SystemExit):
            node.end(is_graceful=True)
            raise
        finally:
            node.end(is_graceful=False)


def kill_and_wait(processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    deadline_s = time.monotonic() + _STOP_S
    while any(map(_is_alive, processes)) and time.monotonic() < deadline_s:
        time.sleep(0.01)


def _is_alive(process: psutil.Process) -> bool:
    """In a container, an orphan may stay a zombie for good."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _ending_with_parent() -> Callable[[], object] | None:
    """So that Ray does not outlive a command that is killed outright."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))


def _prevent_metadata_probes() -> None:
    """Without this file, Ray asks cloud metadata addresses where it runs."""
    path = Path.home() / "ray_bootstrap_config.yaml"
    try:
        if not path.exists():
            path.write_text("{}\n")
    except OSError as error:
        raise StagelineError(
            f"Cannot write {path}, which keeps Ray from querying cloud metadata addresses: "
            f"{error.strerror}. Set HOME to a folder of your own."
        ) from None
