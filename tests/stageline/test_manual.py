"""The manual's commands, taken from its pages, on new hosts. Only the model is another."""

import json
import re
import shutil
import subprocess
import sys
import textwrap
import urllib.request

import pytest

from tests.support.checks import CHECKOUT, wait_until
from tests.support.hosts import joined_hosts, need_namespaces

MODELS = re.compile(r"Qwen/Qwen3-8B|HuggingFaceTB/[\w-]+")


@pytest.fixture
def hosts(tmp_path_factory):
    need_namespaces()
    with joined_hosts(tmp_path_factory.mktemp("manual"), 2) as hosts:
        for host in hosts:
            del host.environment["RAY_AUTH_MODE"], host.environment["RAY_AUTH_TOKEN"]
        yield hosts


def read_page(name, model):
    return MODELS.sub(str(model), (CHECKOUT / name).read_text())


def fenced(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.MULTILINE | re.DOTALL)


def type_in(host, commands):
    """Ray's daemons would hold a pipe open."""
    return host.sh(f"set -e; trap 'cat log >&3' EXIT; exec 3>&1; (\n{commands}\n) >log 2>&1 3>&-")


def completion_from(host, serve):
    def ask(route, body=None):
        request = urllib.request.Request(
            f"http://127.0.0.1:8000/{route}", body, {"Content-Type": "application/json"}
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
            return ask("v1/completions", b'{"prompt": "ok", "max_tokens": 1}')
        finally:
            host.end()


def test_from_two_bare_machines(hosts, model):
    first, second = hosts
    section = read_page("docs/cluster.md", model).split("\n## ")[1].replace("FIRST", first.address)
    blocks = map(textwrap.dedent, re.findall(r"(?:^    .*\n)+", section, re.MULTILINE))
    install, start, join, use = blocks
    assert "pip install" in install  # these hosts have no way to a registry
    type_in(first, start)
    shutil.copytree(first.home / ".ray", second.home / ".ray")
    type_in(second, join)
    exports = "".join(re.findall(r"^export .*\n", join, re.MULTILINE))
    doctor, serve = use.splitlines()
    report = type_in(second, exports + doctor)
    assert first.address in report and second.address in report and "Context" in report
    assert completion_from(second, exports + serve)["usage"]["completion_tokens"] == 1


def test_the_readme_and_the_python_examples(hosts, model):
    host, readme = hosts[0], read_page("README.md", model)
    lines = "".join(fenced(readme, "sh")).splitlines()
    run, serve = (line for line in lines if line.startswith("stageline "))
    assert "decode:" in type_in(host, run)
    examples = fenced(readme + read_page("docs/usage.md", model), "python")
    assert len(examples) == 2
    (host.home / "examples.py").write_text("\n".join(examples))
    type_in(host, f"{sys.executable} examples.py")
    assert completion_from(host, serve)["usage"]["completion_tokens"] == 1
