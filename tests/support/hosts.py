"""Separate hosts on one machine. Each has its own network, processes, /tmp/ray and HOME.

They are joined by a bridge in one more namespace, so the machine's own network is untouched and
nothing can leave. Ending a host's first process ends all that runs on it.
"""

import contextlib
import ctypes
import json
import os
import shutil
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import stages
from tests.support.checks import wait_until

ROOT = Path(__file__).parents[2]
RAY_TOKEN = "0123456789abcdef" * 4
# `ray start` would otherwise probe cloud metadata addresses, unless HOME has this file.
BOOTSTRAP_FILE = "ray_bootstrap_config.yaml"


def need_namespaces(*programs):
    for program in ("ip", "unshare", "nsenter", *programs):
        if not shutil.which(program):
            pytest.skip(f"needs {program}")
    trial = [
        "unshare",
        "--net",
        "--pid",
        "--fork",
        "--mount-proc",
        "ip",
        "link",
        "add",
        "bridge0",
        "type",
        "bridge",
    ]
    if subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("cannot make network namespaces; that needs root")


class Host:
    """`folder / "disk"` shows different content on each host."""

    def __init__(self, folder, name, address):
        self.address, self.home, self.disk = address, folder / name / "home", folder / name / "disk"
        self.name, self._folder, self._cable, self._open_ports = name, folder, None, None
        for path in (
            self.home,
            self.disk,
            folder / name / "ray",
            folder / "disk",
            Path("/tmp/ray"),
        ):
            path.mkdir(parents=True, exist_ok=True)
        (self.home / BOOTSTRAP_FILE).write_text("{}\n")
        self.environment = {
            "HOME": str(self.home),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin",
            "PYTHONPATH": str(ROOT),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": RAY_TOKEN,
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        self.boot()

    def boot(self):
        """Also after `end`, with the files and the address that it had."""
        folder, name, address = self._folder, self.name, self.address
        # The first process reaps orphans, and ends when this one closes its pipe or dies.
        init = "import signal, sys; signal.signal(signal.SIGCHLD, signal.SIG_IGN); "
        init += "print(flush=True); sys.stdin.read()"
        spaces = ["unshare", "--uts", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._first = subprocess.Popen([*spaces, sys.executable, "-c", init], **pipes)
        self._first.stdout.readline()
        (self.pid,) = (child.pid for child in psutil.Process(self._first.pid).children())
        self.sh(
            f"mount --bind {self.disk} {folder}/disk && mount --bind {folder / name}/ray /tmp/ray"
        )
        (self.home / "hosts").write_text(f"127.0.0.1 localhost\n{address or '127.0.0.2'} {name}\n")
        self.sh(f"ip link set lo up && hostname {name} && mount --bind hosts /etc/hosts")
        if self._cable:
            self.connect(*self._cable)
        if self._open_ports:
            self.open_only(self._open_ports)

    def open_only(self, ports):
        """A firewall, also after a reboot. It needs nftables."""
        self._open_ports = ports
        rules = f"iif lo accept; ct state established,related accept; tcp dport {ports} accept;"
        chain = f"chain entry {{ type filter hook input priority 0; policy drop; {rules} }};"
        self.sh(f"nft 'table inet firewall {{ {chain} }}'")

    def connect(self, switch, number):
        self._cable, port = (switch, number), f"port{number}"
        switch.run("ip", "link", "delete", port)  # the last boot's may linger
        own = f"eth0 address 02:00:00:00:00:{number:02x} netns {self.pid}"
        ends = f"{port} netns {switch.pid} type veth peer name {own}"
        subprocess.run(["ip", "link", "add", *ends.split()], check=True)
        switch.sh(f"ip link set {port} master bridge0 up")
        self.sh(f"ip addr add {self.address}/24 dev eth0 && ip link set eth0 up")

    def plug(self, is_in):
        switch, number = self._cable
        switch.sh(f"ip link set port{number} {'master bridge0' if is_in else 'nomaster'}")

    def command(self, *words):
        return [
            "nsenter",
            "-t",
            str(self.pid),
            "-u",
            "-n",
            "-m",
            "-p",
            f"--wd={self.home}",
            *map(str, words),
        ]

    def run(self, *words, timeout_s=200, **environment):
        options = {
            "capture_output": True,
            "text": True,
            "stdin": subprocess.DEVNULL,
            "timeout": timeout_s,
        }
        return subprocess.run(self.command(*words), env=self.environment | environment, **options)

    def sh(self, line, **environment):
        result = self.run("sh", "-c", line, **environment)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def python(self, source, **environment):
        """Run a script, and return the JSON on its last line."""
        result = self.run(sys.executable, "-c", textwrap.dedent(source), **environment)
        assert result.returncode == 0, result.stdout + result.stderr
        return json.loads(result.stdout.splitlines()[-1])

    def start_ray(self, *flags):
        small = "--object-store-memory 100000000 --disable-usage-stats"
        log = self.home / "ray-start.log"
        line = f"ray start --node-ip-address {self.address} {small} {' '.join(flags)} >{log} 2>&1"
        assert self.run("sh", "-c", line).returncode == 0, log.read_text()

    @contextlib.contextmanager
    def with_other_code(self, file):
        """As on another commit of the same version: one file of `stages` differs on this host."""
        installed, copy = Path(stages.__file__).parent / file, self.home / "other_code"
        copy.write_text(installed.read_text() + "\n")
        self.sh(f"mount --bind {copy} {installed}")
        try:
            yield
        finally:
            self.sh(f"umount {installed}")

    def inside(self, function):
        """Call a function on this host's network. A socket that it makes stays there."""

        def enter():
            with open(f"/proc/{self.pid}/ns/net") as space:
                assert ctypes.CDLL(None).setns(space.fileno(), 0) == 0
            return function()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(enter).result()

    def end(self):
        if self._first.returncode is None:
            self._first.communicate(timeout=60)
        wait_until(lambda: not psutil.pid_exists(self.pid))


@contextlib.contextmanager
def joined_hosts(folder, count):
    with contextlib.ExitStack() as cleanup:

        def make(name, address):
            host = Host(folder, name, address)
            cleanup.callback(host.end)
            return host

        switch = make("switch", None)
        switch.sh("ip link add bridge0 type bridge && ip link set bridge0 up")
        hosts = [make(f"host{i}", f"10.77.0.{i + 1}") for i in range(count)]
        for i, host in enumerate(hosts):
            host.connect(switch, i)
        yield hosts


def start_cluster(hosts, head_flags, worker_flags="--num-cpus 1"):
    hosts[0].start_ray("--head --port 6379", head_flags)
    with ThreadPoolExecutor() as pool:
        list(
            pool.map(
                lambda h: h.start_ray(f"--address {hosts[0].address}:6379", worker_flags), hosts[1:]
            )
        )
