"""The manual's service through reboots, drains and a new machine. It needs root, for namespaces.

Each step asserts its outcome, and prints how long it took.
"""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import typer

_HEAD_START_S = 15  # between the boots of two machines


def main(model: Path, only: str = "reboots,elsewhere,maintenance") -> None:
    """`only` names the parts to run."""
    hosts, support = (import_module(f"tests.support.{name}") for name in ("hosts", "service"))
    with tempfile.TemporaryDirectory() as folder, hosts.joined_hosts(Path(folder), 3) as machines:
        first, second, third = map(support.bare, machines)
        with _step("Two bare machines serve"):
            service = support.Service(first, model.absolute(), second.name)
            service.add(second)
            planned = service.wait_for_split()
            assert [node for node, *_ in planned] == [first.address, second.address]
        reboot = partial(_reboot, service, second, service.reply(0))
        try:
            if "reboots" in only:
                _reboot_second(service, second, planned)
                reboot("The head reboots", [first])
                reboot("Both reboot, the head first", [first, second])
                reboot("Both reboot, the head last", [second, first])
            if "elsewhere" in only:
                print("From here on, the server is on the second machine.")
                service.move_server(second)
                reboot("Both reboot", [first, second])
                reboot("The second reboots", [second])
                reboot("The head reboots", [first])
            if "maintenance" in only:
                with service.under_load():
                    _maintain(service, second, third, service.wait_for_split())
        except AssertionError:
            print(*(line for line in service.log().splitlines() if "=200" not in line), sep="\n")
            raise
        print(f"{service.num_replies:,} requests under load: none failed, and no bit changed.")


def _reboot_second(service: Any, second: Any, planned: Any) -> None:
    with service.under_load():
        with _step("The second reboots at once, under load"):
            before = service.call("status")["recoveries"]
            service.cut_power(second)
            service.boot(second)
            service.wait_until(lambda status: status["recoveries"] > before)
            service.wait_for_split(planned)
        with _step("The second loses power under load, until its layers have moved"):
            service.cut_power(second)
            service.wait_until(lambda status: status["below_plan"] and status["ready"])
        with _step("It boots, and they return"):
            service.boot(second)
            service.wait_for_split(planned)


def _reboot(service: Any, second: Any, expected: Any, title: str, machines: list[Any]) -> None:
    """The server starts again, and times the nodes again. On busy cores that can move a layer."""
    with _step(title):
        for machine in machines:
            service.cut_power(machine)
        for index, machine in enumerate(machines):
            time.sleep(_HEAD_START_S * index)
            service.boot(machine)
        service.wait_until(lambda status: status["ready"] and not status["generated_tokens"])
        split = service.wait_for_split()
        assert [node for node, *_ in split] == [service.first.address, second.address]
        assert service.reply(0) == expected
    print(f"  {split}")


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
