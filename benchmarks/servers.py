"""Servers in processes of their own, started as a user would start them."""

import contextlib
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

_DEPLOY_S = 300


@contextlib.contextmanager
def run_server(model: str, *flags: str) -> Iterator[tuple[int, int]]:
    """Yields its port and its process id, once it is ready."""
    quiet = "--log-level=warning"  # nobody reads the pipe once it is ready
    command, printed = [sys.executable, "-m", "stageline", "serve", model, *flags, quiet], ""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr is not None
            while not (ready := re.search(r"ready at http://\S+:(\d+)", printed)):
                printed += (line := process.stderr.readline())
                assert line, printed
            yield int(ready[1]), process.pid
        finally:
            process.terminate()


class ServeCluster:
    """A private Ray, to which `serve run` sends configs of `stageline.build_app`."""

    def __init__(self, environment: dict[str, str]) -> None:
        self._environment = environment
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port: int = free.getsockname()[1]

    def deploy(self, args: dict[str, Any], num_replicas: int) -> None:
        """Returns when Serve has carried out the change."""
        from ray import serve
        from ray.serve.scripts import cli

        app = {
            "import_path": "stageline:build_app",
            "args": args,
            "runtime_env": {"env_vars": self._environment},
            "deployments": [{"name": "Replica", "num_replicas": num_replicas}],
        }
        config = {"http_options": {"host": "127.0.0.1", "port": self.port}, "applications": [app]}
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "serve.yaml")).write_text(yaml.safe_dump(config))
            with contextlib.redirect_stdout(None):  # only this process can join its Ray
                cli.main(["run", str(path), "--non-blocking"], standalone_mode=False)
        until_s = time.monotonic() + _DEPLOY_S
        while True:
            time.sleep(1)
            status = serve.status().applications["default"]
            assert status.status != "DEPLOY_FAILED" and time.monotonic() < until_s, status
            states = (own.replica_states for own in status.deployments.values())
            if status.status == "RUNNING" and all([*own] == ["RUNNING"] for own in states):
                return


@contextlib.contextmanager
def serve_cluster() -> Iterator[ServeCluster]:
    from cluster.ray_runtime.session import ray_session

    with ray_session(None, 2) as session:
        yield ServeCluster(session.actor_environment if session else {})
