"""The manual's service on hosts that reboot. A shell loop for each unit stands in for systemd."""

import contextlib
import json
import re
import shlex
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException

from tests.support.hosts import BOOTSTRAP_FILE
from tests.support.manual import blocks_under, read_page

KEY = "operators-key"
NUM_CLIENTS = 4
_ENABLE = "sudo systemctl enable --now "
_KEYS = ("ExecStart", "RestartSec")


def bare(host):
    """With nothing that Ray needs, so that the commands must see to it."""
    (host.home / BOOTSTRAP_FILE).unlink()
    for name in [name for name in host.environment if name.startswith("RAY_")]:
        del host.environment[name]
    return host


class Service:
    """Its head and its server start at once, on `first`. `flags` go after the server's."""

    def __init__(self, first, model, nodes, flags=""):
        self.first, self.server, self.num_replies, self._loops = first, first, 0, []
        page = read_page("docs/cluster.md", model).replace("FIRST,SECOND", nodes)
        on_first, self._join = blocks_under("As a service", page.replace("FIRST", first.address))
        (first.home / "stageline.env").write_text(f"STAGELINE_API_KEY={KEY}\n")
        self._type(first, on_first.replace("--systemd \\", f"{flags} --systemd \\"))

    def add(self, host, token=None):
        token = token or (self.first.home / ".ray" / "auth_token").read_text()
        self._type(host, self._join.replace("=TOKEN", f"={token}"))

    def move_server(self, host):
        """From the next boot of both."""
        for name in ("stageline-serve.service", "stageline.env"):
            text = (self.server.home / name).read_text()
            (host.home / name).write_text(text.replace(str(self.server.home), str(host.home)))
            (self.server.home / name).unlink()
        (host.home / "stageline-serve.log").touch()
        self.server = host

    def cut_power(self, host):
        """No connection is closed, so the others hear nothing of it."""
        host.plug(False)
        host.end()

    def shut_down(self, host):
        """As systemd does it: SIGTERM to each unit's own process, the server's first."""
        for unit in _units(host)[::-1]:
            loop = unit.with_suffix(".pid").read_text().strip()
            pid = host.sh(f"ps -o pid= --ppid {loop}").strip()
            host.sh(f"kill -9 {loop}; kill {pid}; while kill -0 {pid}; do sleep 0.1; done")
        self.cut_power(host)

    def boot(self, host):
        host.boot()
        self._start_units(host)

    def log(self, host=None, unit="serve"):
        return ((host or self.server).home / f"stageline-{unit}.log").read_text()

    def command(self, line, key=KEY):
        return self.server.run("sh", "-c", line, **({"STAGELINE_API_KEY": key} if key else {}))

    def call(self, route, body=None, timeout_s=300):
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(f"http://127.0.0.1:8000/{route}", data, headers)
        reply = self.server.inside(lambda: urllib.request.urlopen(request, timeout=timeout_s))
        with reply:
            return json.load(reply)

    def reply(self, seed):
        sampling = {"max_tokens": 24, "seed": seed, "logprobs": 0, "ignore_eos": True}
        prompt = list(range(5 + seed, 45 + 20 * seed))
        return self.call("v1/completions", {"prompt": prompt, **sampling})["choices"]

    def wait_until(self, condition, timeout_s=200):
        """Until the server answers with such a status."""
        deadline_s = time.monotonic() + timeout_s
        while time.monotonic() < deadline_s:
            with contextlib.suppress(OSError, HTTPException):
                if condition(status := self.call("status", timeout_s=5)):
                    return status
            time.sleep(0.3)
        raise AssertionError(f"The server never got there:\n{self.log()[-4000:]}")

    def wait_for_line(self, text, host=None, unit="serve", timeout_s=120):
        deadline_s = time.monotonic() + timeout_s
        while text not in (log := self.log(host, unit)):
            assert time.monotonic() < deadline_s, log[-4000:]
            time.sleep(0.3)

    def wait_for_split(self, expected=None):
        def is_whole(status):
            is_expected = expected in (None, split_of(status))
            return status["ready"] and not status["below_plan"] and is_expected

        return split_of(self.wait_until(is_whole))

    @contextlib.contextmanager
    def under_load(self):
        """Every request must succeed, with the bits that it had before."""
        expected, is_over = [*map(self.reply, range(NUM_CLIENTS))], []

        def keep_asking(seed):
            count = 0
            while not is_over or not count:
                assert self.reply(seed) == expected[seed]
                count += 1
                time.sleep(0.1)  # the machines share their cores
            return count

        with ThreadPoolExecutor(NUM_CLIENTS) as pool:
            counts = pool.map(keep_asking, range(NUM_CLIENTS))
            try:
                yield
            finally:
                is_over.append(True)
            self.num_replies += sum(counts)

    def _type(self, host, block):
        """Units go to the host's HOME, and there is no sudo."""
        *lines, enable = block.splitlines()
        assert enable.startswith(_ENABLE)
        host.sh("\n".join(["set -e", *lines]).replace("sudo tee /etc/systemd/system/", "tee "))
        assert {*enable.removeprefix(_ENABLE).split()} == {unit.stem for unit in _units(host)}
        self._start_units(host)

    def _start_units(self, host):
        for unit in _units(host):
            text, log = unit.read_text(), unit.with_suffix(".log")
            command, pause_s = (re.search(f"{key}=(.*)", text)[1] for key in _KEYS)
            variables = re.findall("^Environment=(.*)", text, re.MULTILINE)
            secrets = host.home / "stageline.env"
            variables += secrets.read_text().split() if secrets.exists() else []
            environment = dict(shlex.split(line)[0].split("=", 1) for line in variables)
            log.touch()
            loop = f"while :; do {command}; echo exited with $?; sleep {pause_s}; done >>{log} 2>&1"
            words = host.command("sh", "-c", f"echo $$ >{unit.with_suffix('.pid')}; {loop}")
            self._loops.append(subprocess.Popen(words, env=environment, stdin=subprocess.DEVNULL))


def split_of(status):
    (main,) = status["pipelines"]
    return [(stage["node"], stage["first_layer"], stage["last_layer"]) for stage in main["stages"]]


def _units(host):
    return sorted(host.home.glob("*.service"))
