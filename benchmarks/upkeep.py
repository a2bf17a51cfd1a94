"""The manual's cluster, from its first request through reboots, drains and a new machine.

It needs root, for namespaces, and nftables. Each step asserts its outcome, and prints its time.
"""

import contextlib
import json
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.error import HTTPError

import typer

# They have no types.
hosts, manual, services = map(
    import_module, ("tests.support.hosts", "tests.support.manual", "tests.support.service")
)

_HEAD_START_S = 15  # between the boots of two machines
_READY = "ready at"  # in the server's log


def main(model: Path, only: str = "start,job,reboots,elsewhere,maintenance,outage") -> None:
    """`only` names the parts to run. Each has new machines."""
    parts = {part.__name__[1:]: part for part in (_start, _job, _reboots, _elsewhere)}
    parts |= {"maintenance": _maintenance, "outage": _outage}
    if unknown := {*only.split(",")} - {*parts}:
        raise typer.BadParameter(f"{', '.join(unknown)} is none of {', '.join(parts)}.")
    for name in only.split(","):
        with tempfile.TemporaryDirectory() as folder, hosts.joined_hosts(Path(folder), 3) as three:
            try:
                parts[name](model.absolute(), *map(services.bare, three))
            except Exception:
                for log in sorted(Path(folder).glob("*/home/*.log")):
                    lines = (line for line in log.read_text().splitlines() if "=200" not in line)
                    print(f"--- {log.relative_to(folder)}", *lines, sep="\n")
                raise


def _start(model: Path, first: Any, second: Any, third: Any) -> None:
    with _step("Two bare machines answer after three commands"):
        serve = _cluster(model, first, second)
        reply = manual.completion_from(first, serve, "The capital of France is", 8)
        assert reply["usage"]["completion_tokens"]
    print(f"  {reply['choices'][0]['text']!r}")


def _job(model: Path, first: Any, second: Any, third: Any) -> None:
    _raise_firewalls(first, second)
    with _step("`ray job submit`"):
        _cluster(model, first, second, "--dashboard")
        *_, submit = manual.blocks_under("Launchers and jobs", _page(model, first))
        (first.home / "examples").symlink_to(hosts.ROOT / "examples")
        (first.home / "in.jsonl").write_text('{"prompt": "Name one colour."}\n')
        manual.type_in(first, submit.replace("/data/", f"{first.home}/"))
        row = json.loads((first.home / "out.jsonl").read_text())
        assert row["text"]
    print(f"  {row['text']!r:.80}")


def _reboots(model: Path, first: Any, second: Any, third: Any) -> None:
    service, planned = _service(model, first, second)
    reboot = partial(_reboot, service, planned, service.reply(0))
    _reboot_second(service, second, planned)
    reboot("The head is shut down, and boots", [first], is_orderly=True)
    reboot("The head reboots", [first])
    reboot("Both reboot, the head first", [first, second])
    reboot("Both reboot, the head last", [second, first])


def _elsewhere(model: Path, first: Any, second: Any, third: Any) -> None:
    service, _ = _service(model, first, second)
    expected, title = service.reply(0), "Both reboot, and the server is now on the second"
    service.move_server(second)
    planned = _reboot(service, None, expected, title, [first, second])
    reboot = partial(_reboot, service, planned, expected)
    reboot("The second reboots", [second])
    reboot("The head reboots", [first])


def _maintenance(model: Path, first: Any, second: Any, third: Any) -> None:
    service, planned = _service(model, first, second)
    _raise_firewalls(third)
    with _under_load(service):
        _maintain(service, second, third, planned)


def _outage(model: Path, first: Any, second: Any, third: Any) -> None:
    """The layers may run only on the second machine."""
    service, _ = _service(model, first, second, second.name, "--recovery-wait-s 60")
    expected = service.reply(1)

    def is_refused() -> bool:
        try:
            service.call("v1/completions", {"prompt": [5], "max_tokens": 1}, timeout_s=5)
        except HTTPError as error:
            return error.code == 503
        return False

    with ThreadPoolExecutor(1) as pool:
        with _step("The only machine with layers loses power, until new requests get 503"):
            service.cut_power(second)
            held = pool.submit(service.reply, 1)
            service.wait_for_line("for a node to join")
            assert is_refused() and not held.done()
        with _step("It boots, and the request that waited gets its usual reply"):
            service.boot(second)
            assert held.result() == expected
    with _step("It stays off, until the server exits with an error"):
        service.cut_power(second)
        service.wait_for_line("exited with 1")
        assert "No node joined within recovery_wait_s=60" in service.log()
    with _step("It boots, and the server's unit brings it back"):
        service.boot(second)
        service.wait_for_split()
        assert service.reply(1) == expected
    with _step("It is lost for good, and a restore gives the waiting server a new machine"):
        _raise_firewalls(third)
        service.add(third)
        service.wait_for_line("Joined", third, "join")
        service.cut_power(second)
        service.wait_until(lambda status: "waiting" in [own["kind"] for own in status["events"]])
        done = service.command(f"stageline restore {third.name}")
        assert done.returncode == 0 and third.address in done.stdout, done.stderr
        assert service.reply(1) == expected


def _page(model: Path, first: Any) -> str:
    return manual.read_page("docs/cluster.md", model).replace("FIRST", first.address)


def _cluster(model: Path, first: Any, second: Any, head_flags: str = "") -> str:
    """Type the first two commands. Returns the third."""
    _, head, join, serve, _ = manual.blocks_under("From two bare machines", _page(model, first))
    manual.Foreground(first, f"{head.strip()} {head_flags}", "head").wait_for(join)
    token = (first.home / ".ray" / "auth_token").read_text()
    manual.Foreground(second, join.replace("=TOKEN", f"={token}"), "join").wait_for("Joined")
    return serve


def _raise_firewalls(*machines: Any) -> str:
    """As the manual has them. Returns the flag that the server then needs."""
    page = manual.read_page("docs/cluster.md", "")
    ((ports, flag),) = re.findall(r"Open TCP (\S+) between .* `(--link-ports \S+)`", page)
    for machine in machines:
        machine.open_only(ports)
    return flag


def _service(
    model: Path, first: Any, second: Any, nodes: str = "", flags: str = ""
) -> tuple[Any, Any]:
    """The service, and its split."""
    flags += f" {_raise_firewalls(first, second)}"
    with _step("The units start on two bare machines, behind firewalls"):
        service = services.Service(first, model, nodes or f"{first.address},{second.name}", flags)
        service.add(second)
        planned = service.wait_for_split()
    print(f"  {planned}")
    return service, planned


@contextlib.contextmanager
def _under_load(service: Any) -> Iterator[None]:
    with service.under_load():
        yield
    print(f"{service.num_replies:,} requests under load: none failed, and no bit changed.")


def _reboot_second(service: Any, second: Any, planned: Any) -> None:
    def lose_and_boot(how: str, end: Callable[[Any], None]) -> None:
        with _step(f"The second {how} under load, until its layers have moved"):
            end(second)
            service.wait_until(lambda status: status["below_plan"] and status["ready"])
        with _step("It boots, and they return"):
            service.boot(second)
            service.wait_for_split(planned)

    with _under_load(service):
        lose_and_boot("is shut down", service.shut_down)
        with _step("The second reboots at once, under load"):
            before = service.call("status")["recoveries"]
            service.cut_power(second)
            service.boot(second)
            service.wait_until(lambda status: status["recoveries"] > before)
            service.wait_for_split(planned)
        lose_and_boot("loses power", service.cut_power)


def _reboot(
    service: Any,
    planned: Any,
    expected: Any,
    title: str,
    machines: list[Any],
    is_orderly: bool = False,
) -> Any:
    """The server starts again. `planned` is None if that is its first start on its machine."""
    with _step(title):
        num_starts = service.log().count(_READY)
        for machine in machines:
            (service.shut_down if is_orderly else service.cut_power)(machine)
        for index, machine in enumerate(machines):
            time.sleep(_HEAD_START_S * index)
            service.boot(machine)
        service.wait_until(lambda _: service.log().count(_READY) > num_starts)
        split = service.wait_for_split()
        assert planned in (split, None), split
        assert service.reply(0) == expected
    print(f"  {split}")
    return split


def _maintain(service: Any, second: Any, third: Any, planned: Any) -> None:
    def nodes_after(line: str) -> list[str]:
        done = service.command(line)
        assert done.returncode == 0, done.stderr
        return sorted(row.split()[-1] for row in done.stdout.splitlines()[1:])

    first = service.first
    with _step("No drain without the key, and no joining without the token"):
        for key in (None, "wrong"):
            refused = service.command(f"stageline drain {second.address}", key)
            assert refused.returncode == 1 and "key" in refused.stderr
        refused = third.run("stageline", "join", first.address, RAY_AUTH_TOKEN="wrong")
        assert refused.returncode == 1 and "refused the token" in refused.stderr
        service.wait_for_split(planned)
    with _step("A drain"):
        assert nodes_after(f"stageline drain {second.address}") == [first.address]
        assert "below its plan" in service.command("stageline status").stdout
    with _step("A restore, by host name"):
        nodes_after(f"stageline restore {second.name}")
        service.wait_for_split(planned)
    with _step("A new machine joins, and a restore grows onto it"):
        service.add(third)
        service.wait_for_line("Joined", third, "join")
        nodes = nodes_after(f"stageline restore {third.address}")
        assert nodes == [first.address, second.address, third.address]
        grown = service.wait_for_split()
    with _step("Ray's drain notice moves the layers off it"):
        notice = "--reason DRAIN_NODE_REASON_PREEMPTION --reason-message spot"
        third.sh(f"ray drain-node --address {first.address}:6379 {notice}", RAY_AUTH_MODE="token")
        service.wait_until(lambda status: status["below_plan"])
    with _step("It boots again, and they return"):
        service.cut_power(third)
        service.boot(third)
        service.wait_for_split(grown)


@contextlib.contextmanager
def _step(title: str) -> Iterator[None]:
    began_s = time.monotonic()
    yield
    print(f"{title}: {time.monotonic() - began_s:.0f} s", flush=True)


if __name__ == "__main__":
    typer.run(main)
