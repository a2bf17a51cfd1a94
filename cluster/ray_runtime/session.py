"""This process's connection to Ray, which all of its pipelines share.

A session that the caller started is left alone. Otherwise the first pipeline starts or joins
one, and the last to close ends it.
"""

import contextlib
import logging
import os
import secrets
import shutil
import signal
import site
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from types import FrameType

import psutil
import ray

from cluster.folders import PARENT, private_folder
from cluster.ray_runtime import private_api
from cluster.ray_runtime.connect import connect_to
from cluster.ray_runtime.machine.node_process import kill_and_wait
from stages.errors import StagelineError, first_line

# Of the longest socket that Ray makes in our folder.
_SOCKET_BYTES = len("/r/session_YYYY-MM-DD_hh-mm-ss_micros_process/sockets/plasma_store")
_EXIT_S = 10  # for a killed process to be gone, on a busy machine
# Nobody reads a private Ray's metrics or logs, and it never grows. Its helpers for those would
# only take the stages' cores. Ray ignores a variable that it does not know.
_QUIET = {
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "3600000",
}
_UNUSED_SCRIPTS = {"log_monitor.py", "monitor.py", "dashboard.py"}

_lock = threading.Lock()
_session: "Session | None" = None


class Session:
    """Ray is started, kept and ended by one thread of its own.

    On Linux, Ray's processes die with the thread that started them. A thread also keeps an
    interrupt from landing halfway through `ray.init`, and keeps Ray off the signal handlers.
    """

    def __init__(self, address: str | None, num_workers: int) -> None:
        self.address = address
        self.num_users = 0
        # A local Ray runs under another HOME, and its actors get the real one back.
        self.actor_environment = {"HOME": str(Path.home())} if address is None else {}
        self._started: Future[None] = Future()
        self._ending = threading.Event()
        self._ended = threading.Event()
        threading.Thread(target=self._keep, args=(num_workers,), daemon=True).start()

    def wait_until_started(self) -> None:
        wait([self._started])
        error = self._started.exception()
        if isinstance(error, StagelineError):
            raise error
        if error is not None:
            raise StagelineError(
                f"Cannot start a local Ray: {first_line(error)}. Try runtime='inline'."
            )

    def end(self) -> None:
        self._ending.set()
        self._ended.wait()

    def _keep(self, num_workers: int) -> None:
        folder, reaper = None, None
        # Ray would print the news of a lost node on stdout, in the middle of the model's text.
        private_api.set_prints_news(False)
        try:
            if self.address is None:
                folder = private_folder(_SOCKET_BYTES)
                _start_local_ray(folder, num_workers)
                _end_unused_helpers(folder)
                reaper = _start_reaper(folder)
                self.actor_environment[PARENT] = folder
            else:
                connect_to(self.address)
            self._started.set_result(None)
            self._ending.wait()
        except BaseException as error:
            self._started.set_exception(error)
        finally:
            try:
                if folder is not None:
                    _end_local_ray(folder)
                elif self.address is not None:
                    ray.shutdown()
                if reaper is not None:
                    reaper.kill()
                    reaper.communicate()
            finally:
                private_api.set_prints_news(True)
                self._ended.set()


@contextlib.contextmanager
def ray_session(address: str | None, num_workers: int) -> Iterator[Session | None]:
    """Be connected to Ray. Yields None where the session is the caller's."""
    global _session
    with _lock:
        if _session is None and not ray.is_initialized():
            _exit_cleanly_on_sigterm()
            _session = Session(address, num_workers)
        session = _session
        if session is not None:
            if address not in (None, session.address):
                raise StagelineError(
                    f"This process uses the Ray at {session.address or 'localhost'!r}, so it "
                    f"cannot use address={address!r}. Close the other Coordinators first."
                )
            session.num_users += 1
    if session is None:
        yield None
        return
    try:
        session.wait_until_started()
        yield session
    finally:
        with _lock:
            session.num_users -= 1
            if session.num_users == 0:
                _session = None
                session.end()


def _start_local_ray(folder: str, num_workers: int) -> None:
    """Start a Ray that listens on loopback only and contacts nothing."""
    # Without this file in its HOME, Ray's head asks cloud metadata addresses where it runs.
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}\n")
    environment = _QUIET | {
        "HOME": folder,
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    own_token = Path.home() / ".ray" / "auth_token"
    if own_token.is_file():
        environment["RAY_AUTH_TOKEN_PATH"] = os.environ.get("RAY_AUTH_TOKEN_PATH", str(own_token))
    elif "RAY_AUTH_TOKEN_PATH" not in os.environ:
        # It stays set, because Ray remembers the first token that a process uses.
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    if "RAY_AUTH_MODE" not in os.environ:  # only newer Rays ask for the token by default
        os.environ["RAY_AUTH_MODE"] = "token"
        private_api.reread_environment()
    saved = {name: os.environ.get(name) for name in environment}
    os.environ.update(environment)
    try:
        private_api.init_on_loopback(
            f"{folder}/r",  # Ray opens this one to all users, so it is not the outermost
            num_cpus=max(num_workers, os.cpu_count() or 1),
            include_dashboard=False,
            object_store_memory=80 << 20,  # close to the minimum: no tensor goes through Ray
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
    finally:
        for name, value in saved.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _ray_processes(folder: str) -> list[psutil.Process]:
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if any(f"{folder}/" in word for word in child.cmdline()):
                found += [child, *child.children(recursive=True)]
    return found


def _end_unused_helpers(folder: str) -> None:
    """`ray.init` has no way to leave them out."""
    for process in _ray_processes(folder):
        with contextlib.suppress(psutil.Error):
            if any(Path(word).name in _UNUSED_SCRIPTS for word in process.cmdline()[1:3]):
                process.kill()
                process.wait(_EXIT_S)


def _start_reaper(folder: str) -> subprocess.Popen:
    command = [sys.executable, str(Path(__file__).with_name("process_reaper.py")), folder]
    for process in _ray_processes(folder):
        with contextlib.suppress(psutil.Error):
            command.append(f"{process.pid}:{process.create_time()}")
    quiet = subprocess.DEVNULL
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    )


def _end_local_ray(folder: str) -> None:
    """`ray.shutdown` returns while agents and workers still run, so end those by their ids."""
    ours = _ray_processes(folder)
    try:
        ray.shutdown()
    finally:
        kill_and_wait(ours)
        psutil.wait_procs(ours, timeout=0)  # reaps those that are our own children
        shutil.rmtree(folder, ignore_errors=True)


def _exit_cleanly_on_sigterm() -> None:
    """By default SIGTERM skips all clean-up. A handler that the program set is kept."""

    def exit_now(number: int, frame: FrameType | None) -> None:
        sys.exit(128 + number)

    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, exit_now)
