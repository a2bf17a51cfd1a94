"""The manual's commands, taken from its pages, on new hosts. Only the model is another."""

import re
import sys

import pytest

from tests.support.hosts import BOOTSTRAP_FILE, joined_hosts, need_namespaces
from tests.support.manual import Foreground, blocks_under, completion_from, read_page, type_in
from tests.support.service import Service, bare


@pytest.fixture
def hosts(tmp_path_factory):
    need_namespaces("ps", "ss")
    with joined_hosts(tmp_path_factory.mktemp("manual"), 2) as hosts:
        for host in hosts:
            del host.environment["RAY_AUTH_MODE"], host.environment["RAY_AUTH_TOKEN"]
        yield hosts


def fenced(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.MULTILINE | re.DOTALL)


def listening_ports(host):
    """Those that another machine could reach."""
    places = (line.split()[3].rsplit(":", 1) for line in host.sh("ss -Hltn").splitlines())
    return {int(port) for ip, port in places if "127.0.0.1" not in ip and ip != "[::1]"}


def test_from_two_bare_machines(hosts, model):
    first, second = map(bare, hosts)
    page = read_page("docs/cluster.md", model).replace("FIRST", first.address)
    install, start, join, serve, doctor = blocks_under("From two bare machines", page)
    assert "pip install" in install  # these hosts have no way to a registry
    head = Foreground(first, start, "head")
    head.wait_for(join)
    token = (first.home / ".ray" / "auth_token").read_text()

    stranger = second.run("sh", "-c", join.replace("=TOKEN", "=wrong"))
    assert stranger.returncode == 1 and "refused the token" in stranger.stderr, stranger.stderr
    member = Foreground(second, join.replace("=TOKEN", f"={token}"), "join")
    member.wait_for("Joined")

    bystander = Foreground(first, "sleep 600", "bystander")
    assert head.stop() == 143
    assert first.sh("ps -eo args | grep -c '[r]ay[/:.]' || true") == "0\n"
    assert bystander.process.poll() is None
    member.wait_for("Waiting for the head")
    head = Foreground(first, start, "head")
    head.wait_for(join)
    member.wait_for("Joined", count=2)

    report = type_in(second, doctor)
    assert first.address in report and second.address in report and "Context" in report
    for host, command in ((first, head), (second, member)):
        kept = host.home / ".ray" / "auth_token"
        assert kept.read_text() == token and kept.stat().st_mode & 0o777 == 0o600
        assert (host.home / BOOTSTRAP_FILE).exists()
        assert token not in command.log.read_text() + host.sh("ps -ewwo args")
        assert host.run("grep", "-rlD", "skip", token, "/tmp/ray").stdout == ""
        assert {6380} <= listening_ports(host) <= set(range(6379, 7000))
    assert completion_from(first, serve)["usage"]["completion_tokens"] == 1


@pytest.mark.long
def test_a_service_waits_for_its_machines_and_outlives_a_power_cut(hosts, model):
    """`python -m benchmarks.upkeep` goes through every order, and takes minutes."""
    first, second = map(bare, hosts)
    service = Service(first, model, f"{first.address},{second.name}", "--node-timeout-s 1")
    service.wait_for_line(f"for {second.name} to join")
    service.add(second)
    planned = service.wait_for_split()
    assert [node for node, *_ in planned] == [first.address, second.address]
    with service.under_load():
        service.cut_power(second)
        service.wait_until(lambda status: status["below_plan"] and status["ready"])
        service.boot(second)
        service.wait_for_split(planned)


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
