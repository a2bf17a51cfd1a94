"""stageline head and stageline join"""

import contextlib
import re
import sys
from typing import Annotated
from urllib.parse import urlsplit

import typer

from cluster.ray_runtime.machine.auth_token import (
    PLACEHOLDER,
    VARIABLE,
    find_token,
    keep_token,
    new_token,
    token_file,
)
from cluster.ray_runtime.machine.membership import Offer, check_head, run_head, run_member
from stageline.cli.systemd import Systemd, show_node_unit
from stageline.terminal import note, show
from stages.errors import StagelineError

_HEAD_PORT = 6379

NodeIp = Annotated[
    str | None, typer.Option(metavar="IP", help="This machine's address, if it has several.")
]
NumCpus = Annotated[
    int | None, typer.Option(min=0, help="CPUs to offer. 0 keeps CPU stages off. Default: all.")
]
NumGpus = Annotated[int | None, typer.Option(min=0, help="GPUs to offer. Default: all.")]


def head(
    *,
    port: Annotated[int, typer.Option(min=1, max=65535, help="Where others join.")] = _HEAD_PORT,
    node_ip_address: NodeIp = None,
    num_cpus: NumCpus = None,
    num_gpus: NumGpus = None,
    dashboard: Annotated[
        bool, typer.Option("--dashboard", help="Run Ray's dashboard, for `ray job submit`.")
    ] = False,
    systemd: Systemd = False,
) -> None:
    """Start a cluster on this machine, and print the line that joins the others to it."""
    (offer := Offer(node_ip_address, num_cpus, num_gpus)).check()
    check_head(port, dashboard)
    token = find_token() or new_token()
    if systemd:
        keep_token(token)
        return show_node_unit("head")

    def announce(address: str) -> None:
        note("The head is up. Serve here with `stageline serve MODEL --address auto`.")
        if sys.stdout.isatty():
            note("First, on each other machine:")
            show(f"{VARIABLE}={token} stageline join {address}\n")
        else:  # this may be a log
            note(f"First, on each other machine, with what {token_file()} holds as {PLACEHOLDER}:")
            show(f"{VARIABLE}={PLACEHOLDER} stageline join {address}\n")

    run_head(offer, port, dashboard, token, announce)


def join(
    address: Annotated[str, typer.Argument(help="The head, as HOST or HOST:PORT.")],
    *,
    node_ip_address: NodeIp = None,
    num_cpus: NumCpus = None,
    num_gpus: NumGpus = None,
    systemd: Systemd = False,
) -> None:
    """Keep this machine in a head's cluster. The first time, it needs $RAY_AUTH_TOKEN."""
    host, port = _read_address(address)
    (offer := Offer(node_ip_address, num_cpus, num_gpus)).check()
    if (token := find_token()) is None:
        raise StagelineError(
            f"Joining needs the cluster's token. Set {VARIABLE} to what ~/.ray/auth_token holds "
            "on the head, as in the line that `stageline head` prints."
        )
    if systemd:
        keep_token(token)
        return show_node_unit("join")
    run_member(offer, host, port, token)


def _read_address(address: str) -> tuple[str, int]:
    if re.fullmatch(r"([\w-]{1,63}(\.[\w-]{1,63})*\.?|\[[\w:.]+\])(:\d+)?", address, re.ASCII):
        with contextlib.suppress(ValueError):
            parts = urlsplit(f"//{address}")
            if parts.hostname not in (None, "auto") and parts.port != 0:
                return str(parts.hostname), parts.port or _HEAD_PORT
    raise StagelineError(
        f"The address {address!r:.40} is not HOST or HOST:PORT. Give the one that `stageline head` "
        "prints, such as 10.0.0.1:6379."
    )
