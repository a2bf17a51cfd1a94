"""The Ray that Stageline starts by itself: what it touches, and what it leaves behind."""

import contextlib
import ipaddress
import os
import shutil
import signal
import stat
import sys
import textwrap

import psutil
import pytest

from tests.support import tiny
from tests.support.checks import STAGELINE, members, wait_until


@pytest.fixture(scope="module")
def endless(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("endless") / "m"
    return tiny.copy_with(model, folder, max_position_embeddings=1 << 17)


def python(source):
    return sys.executable, "-u", "-c", textwrap.dedent(source)


def test_a_local_run_is_closed_to_others_and_ctrl_c_leaves_nothing(launch, endless, tmp_path):
    process = launch(*STAGELINE, "run", endless, "ok", "--stages", 2, "--ignore-eos")
    assert process.stdout.read(1)
    sockets, homes, paths = [], set(), []
    for member in members(process):
        with contextlib.suppress(psutil.NoSuchProcess):  # Ray ends its idle workers
            sockets += member.net_connections()
            paths += [s.laddr for s in member.net_connections("unix") if s.laddr.startswith("/")]
            if member.name() == "raylet":
                paths += [file.path for file in member.open_files() if "/logs/" in file.path]
                assert member.environ()["RAY_AUTH_MODE"] == "token"
                homes.add(member.environ().get("HOME"))
    for host in {socket.laddr.ip for socket in sockets}:
        assert ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    assert len(sockets) > 3 and len(homes) == 1
    assert os.path.exists(f"{(private_home := homes.pop())}/ray_bootstrap_config.yaml")
    outermost = {f"/tmp/{path.split('/')[2]}" for path in paths}
    # The coordinator's inbox has a folder of its own, which goes as soon as the link is made.
    assert {folder for folder in outermost if os.path.exists(folder)} == {private_home}
    assert stat.S_IMODE(os.stat(private_home).st_mode) == 0o700
    os.killpg(process.pid, signal.SIGINT)
    assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert (process.returncode, members(process)) == (130, [])
    assert not os.path.exists(private_home) and not os.listdir(tmp_path / "home")


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_local_run_contacts_nothing_and_leaves_nothing(launch, model, tmp_path):
    trace = ("strace", "-f", "--seccomp-bpf", "-e", "trace=connect,bind", "-o", tmp_path / "trace")
    process = launch(*trace, *STAGELINE, "run", model, "ok", "--stages", 2, "--max-tokens", 500)
    assert b"decode:" in process.communicate(timeout=200)[1]
    calls = [line for line in (tmp_path / "trace").read_text().splitlines() if "AF_INET" in line]
    assert calls and not [c for c in calls if "127.0.0.1" not in c and '"::1"' not in c]
    assert members(process) == []


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_ray_starts_leaves_nothing(launch, model, number):
    process = launch(*STAGELINE, "run", model, "ok", "--stages", 2)
    wait_until(lambda: len(members(process)) > 2, timeout_s=60)
    process.send_signal(number)
    assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert (process.returncode, members(process)) == (128 + number, [])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_script_survives_an_interrupt_and_leaves_nothing_when_ended(launch, endless, number):
    """As in a notebook, the interrupt goes to the whole process group."""
    script = f"""
        import os, ray
        from concurrent.futures import ThreadPoolExecutor
        from stageline import Coordinator, Sampling
        home = os.environ["HOME"]
        start = lambda: Coordinator({str(endless)!r}, stages=2)
        with ThreadPoolExecutor() as pool:  # a thread that ends must not take Ray with it
            llm = pool.submit(start).result() if {number == signal.SIGKILL} else start()
        assert os.environ["HOME"] == home
        try:
            print("ready")
            llm.generate("ok", Sampling(ignore_eos=True))
        except KeyboardInterrupt:
            print(len(llm.generate("ok", Sampling(max_tokens=3, ignore_eos=True)).token_ids))
        llm.generate("ok", Sampling(ignore_eos=True))
    """
    process = launch(*python(script))
    assert process.stdout.readline() == b"ready\n"
    os.killpg(process.pid, signal.SIGINT)
    assert process.stdout.readline() == b"3\n"
    process.send_signal(number)
    process.wait(timeout=60)
    wait_until(lambda: not members(process), timeout_s=0 if number == signal.SIGTERM else 60)


@pytest.mark.long
def test_ray_can_be_started_again_and_a_file_in_an_actors_way_is_named(launch, model, tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "cluster.py").write_text("")
    script = f"""
        import os, ray
        from stageline import Coordinator, StagelineError
        with Coordinator({str(model)!r}, stages=2) as llm:
            print(len(llm.score([1, 2, 3])))
        print(ray.is_initialized())
        os.chdir("job")  # Ray puts the working folder on every worker's path
        try:
            Coordinator({str(model)!r}, stages=2)
        except StagelineError as error:
            print(error)
    """
    process = launch(*python(script))
    lines = process.communicate(timeout=120)[0].decode().splitlines()
    assert (
        lines[:2] == ["2", "False"]
        and f"Stage 0 on 127.0.0.1: {tmp_path}/job/cluster.py hides" in lines[2]
    )
    assert members(process) == []
