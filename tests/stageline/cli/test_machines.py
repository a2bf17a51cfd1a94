"""What `head` and `join` refuse, and the units of --systemd. test_manual.py runs a cluster.

The commands run in this process, on the network of a host that is joined to nothing.
"""

import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from stageline import StagelineError
from stageline.cli.app import app
from tests.support.hosts import Host, need_namespaces

PROGRAM = str(Path(sys.executable).with_name("stageline"))
SECRET = "5ec2e7" * 8


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    need_namespaces()
    host = Host(tmp_path_factory.mktemp("machines"), "alone", None)
    yield host
    host.end()


@pytest.fixture
def token_file(tmp_path):
    return tmp_path / ".ray" / "auth_token"


@pytest.fixture
def stageline(host, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH", "STAGELINE_API_KEY"):
        monkeypatch.delenv(name, raising=False)

    def run(*words, program=PROGRAM, **environment):
        monkeypatch.setattr(sys, "argv", [program, *words])
        options = {"env": environment, "catch_exceptions": False}
        result = host.inside(lambda: CliRunner().invoke(app, words, **options))
        assert result.exit_code == 0, result.output
        return result.stdout

    return run


def verified(unit, folder):
    """What systemd makes of the unit. It warns of a line that it ignores, and exits with 0."""
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd-analyze, from Debian's systemd package")
    (path := folder / Path(unit.splitlines()[0]).name).write_text(unit)
    command, options = ["systemd-analyze", "verify", path], {"capture_output": True, "text": True}
    result = subprocess.run(command, **options)
    assert result.returncode == 0 and path.name not in result.stderr, result.stderr
    return subprocess.run(command, env={"SYSTEMD_LOG_LEVEL": "debug"}, **options).stdout


@pytest.mark.parametrize("line", ["head --num-cpus 0", "join first", "serve model --address auto"])
def test_a_unit_runs_the_command_line_and_holds_no_secret(stageline, tmp_path, line):
    secrets = dict.fromkeys(("RAY_AUTH_TOKEN", "STAGELINE_API_KEY", "HF_TOKEN"), SECRET)
    unit = stageline(*line.split(), "--systemd", STAGELINE_CACHE="/big disk", **secrets)
    assert SECRET not in unit
    understood = verified(unit, tmp_path)
    assert f"Command Line: {PROGRAM} {line}\n" in understood
    assert "Environment: STAGELINE_CACHE=/big disk\n" in understood


def test_users_text_reaches_the_command_as_it_was_typed(stageline, tmp_path, monkeypatch):
    (folder := tmp_path / "100%h a\\").mkdir()
    monkeypatch.chdir(folder)
    unit = stageline("serve", ";", "--systemd", "--name", 'é "%h" \\ $X\nUser=x', "--trace", "")
    understood = verified(unit, tmp_path)
    assert f"WorkingDirectory: {folder}\n" in understood
    # systemd shows it as for a shell, and makes one dollar of two only as it starts the command.
    assert r'serve ";" --name "é \"%h\" \\ \$\$X\nUser=x" --trace ""' in understood


def test_a_unit_of_python_dash_m_runs_the_same_python(stageline):
    unit = stageline("serve", "model", "--systemd", program="/src/stageline/__main__.py")
    assert f"ExecStart={sys.executable} -m stageline serve model\n" in unit


@pytest.mark.parametrize(
    ("flags", "environment", "is_needed"),
    [
        ("", {}, False),
        ("", {"STAGELINE_API_KEY": SECRET}, True),
        ("--host 0.0.0.0", {}, True),
        ("--host 0.0.0.0 --no-api-key", {}, False),
    ],
)
def test_a_server_that_needs_a_key_needs_its_file(stageline, flags, environment, is_needed):
    unit = stageline("serve", "model", "--systemd", *flags.split(), **environment)
    assert ("EnvironmentFile=/etc/stageline.env" in unit) == is_needed


def test_the_token_is_made_once_kept_private_and_never_replaced(stageline, token_file):
    unit = stageline("head", "--systemd")
    token = token_file.read_text()
    assert len(token) == 64 and token not in unit
    token_file.chmod(0o644)
    stageline("head", "--systemd")
    assert token_file.stat().st_mode & 0o777 == 0o600
    with pytest.raises(StagelineError, match="holds another token") as refusal:
        stageline("join", "first", RAY_AUTH_TOKEN=SECRET)
    assert token_file.read_text() == token and SECRET not in str(refusal.value)


@pytest.mark.parametrize(
    ("line", "environment", "fragment"),
    [
        ("join first --systemd", {"RAY_AUTH_TOKEN": "TOKEN"}, "has the word TOKEN"),
        ("head --port 6400 --systemd", {}, "other ports"),
        ("head --node-ip-address nonsense --systemd", {}, "not an IP address"),
        ("join first", {}, "Set RAY_AUTH_TOKEN"),
        ("join first", {"RAY_AUTH_TOKEN": " "}, "RAY_AUTH_TOKEN is empty"),
        ("join first", {"RAY_AUTH_TOKEN_PATH": "/no/such"}, "Cannot read the token in /no/such"),
        ("join ray://first:6379", {}, "'ray://first:6379' is not HOST or HOST:PORT"),
        ("join first:99999", {}, "'first:99999' is not HOST"),
        ("join a..b", {}, "'a..b' is not HOST"),
        ("head --port 6380", {}, "--port 6380 is one of the node's other ports"),
        ("head --node-ip-address 10.77.0.9", {}, "'10.77.0.9' is not an IP address of this"),
        (f"serve model --systemd --api-key {SECRET}", {}, "--api-key cannot go into one"),
        ("serve model --systemd --systemd", {}, "more than once"),
    ],
)
def test_bad_input_is_refused_with_a_remedy(stageline, token_file, line, environment, fragment):
    with pytest.raises(StagelineError, match=fragment):
        stageline(*line.split(), **environment)
    assert not token_file.exists()


@pytest.mark.parametrize(("line", "port"), [("head", 6379), ("join first", 6380)])
def test_a_port_that_is_taken_is_named(stageline, host, line, port):
    with (
        host.inside(lambda: socket.create_server(("", port))),
        pytest.raises(StagelineError, match=f"port {port}: Address already in use"),
    ):
        stageline(*line.split(), RAY_AUTH_TOKEN=SECRET)


def test_the_dashboard_names_the_extra_that_it_needs(stageline, monkeypatch):
    monkeypatch.setitem(sys.modules, "aiohttp_cors", None)
    with pytest.raises(StagelineError, match="needs the `jobs` extra"):
        stageline("head", "--dashboard")
