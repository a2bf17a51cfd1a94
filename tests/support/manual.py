"""The manual's commands, taken from its pages. Only the model is another."""

import json
import re
import subprocess
import textwrap
import urllib.request

from tests.support.checks import CHECKOUT, wait_until

MODELS = re.compile(r"Qwen/Qwen3-8B|HuggingFaceTB/[\w-]+")


def read_page(name, model):
    return MODELS.sub(str(model), (CHECKOUT / name).read_text())


def blocks_under(title, page):
    section = page.split(f"# {title}\n")[1].split("\n#")[0]
    return [*map(textwrap.dedent, re.findall(r"(?:^    .*\n)+", section, re.MULTILINE))]


def type_in(host, commands):
    """Ray's daemons would hold a pipe open."""
    return host.sh(f"set -e; trap 'cat log >&3' EXIT; exec 3>&1; (\n{commands}\n) >log 2>&1 3>&-")


def completion_from(host, serve, prompt="ok", max_tokens=1):
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0}

    def ask(route, data=None):
        request = urllib.request.Request(
            f"http://127.0.0.1:8000/{route}", data, {"Content-Type": "application/json"}
        )
        return json.load(host.inside(lambda: urllib.request.urlopen(request, timeout=60)))

    def is_up():
        assert process.poll() is None
        try:
            return ask("health") is not None
        except OSError:
            return False

    with subprocess.Popen(host.command("sh", "-c", serve), env=host.environment) as process:
        try:
            wait_until(is_up, timeout_s=200)
            return ask("v1/completions", json.dumps(body).encode())
        finally:
            host.end()


class Foreground:
    """A command that keeps running, with its output in a log. It ends with its host."""

    def __init__(self, host, line, name):
        self.host, self.log = host, host.home / f"{name}.log"
        script = f"echo $$ >{name}.pid; exec env {line.strip()} >{self.log} 2>&1"
        self.log.touch()
        self.process = subprocess.Popen(host.command("sh", "-c", script), env=host.environment)

    def wait_for(self, text, count=1):
        def has_said():
            assert self.process.poll() is None, self.log.read_text()
            return self.log.read_text().count(text) >= count

        wait_until(has_said, timeout_s=100)

    def stop(self):
        self.host.sh(f"kill $(cat {self.log.with_suffix('.pid')})")
        return self.process.wait(60)
