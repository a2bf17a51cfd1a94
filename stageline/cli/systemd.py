"""--systemd: a unit that runs the command line that was typed. No secret goes into it."""

import getpass
import os
import re
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from stageline.terminal import note, show
from stages.errors import StagelineError

_FLAG = "--systemd"
Systemd = Annotated[
    bool, typer.Option(_FLAG, help="Print a systemd unit for this command line, and run nothing.")
]

_SECRETS_FILE = "/etc/stageline.env"
_NODE_UNITS = "stageline-head.service stageline-join.service"
_STOP_S = 30
# Named one by one, since any other variable may hold a secret.
_CARRIED = (
    *("HOME", "PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "TMPDIR", "RAY_TMPDIR", "XDG_CACHE_HOME"),
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE"),
    *("STAGELINE_CACHE", "STAGELINE_CACHE_SIZE", "STAGELINE_SOCKETS", "RAY_ADDRESS"),
)


def show_node_unit(command: str) -> None:
    _show_unit(command, (), _STOP_S, needs_secrets=False)


def show_server_unit(is_local: bool, has_key_flag: bool, wants_no_key: bool, drain_s: int) -> None:
    """A server that should have a key does not start without the file that holds it."""
    remedy = f"Put STAGELINE_API_KEY=... in {_SECRETS_FILE}, readable only by root"
    if has_key_flag:
        raise StagelineError(
            f"Every user can read a unit, so --api-key cannot go into one. {remedy}, and set that "
            "variable here in place of the flag."
        )
    needs_key = not wants_no_key and ("STAGELINE_API_KEY" in os.environ or not is_local)
    if needs_key:
        note(f"The unit holds no key. {remedy}, before you start it.")
    # It stops before this machine's node does, and restarts with it.
    order = (f"After={_NODE_UNITS}", f"PartOf={_NODE_UNITS}")
    _show_unit("serve", order, drain_s + _STOP_S, needs_key)


def _show_unit(command: str, order: Sequence[str], stop_s: int, needs_secrets: bool) -> None:
    program, *words = sys.argv
    if words.count(_FLAG) != 1:
        raise StagelineError(f"{_FLAG} is on the command line more than once. Give it once.")
    words.remove(_FLAG)
    if os.path.basename(program) == "__main__.py":
        program, words = sys.executable, ["-m", "stageline", *words]
    arguments = (_quote(word.replace("$", "$$")) for word in words)
    variables = (f"{name}={os.environ[name]}" for name in _CARRIED if name in os.environ)
    lines = [
        f"# /etc/systemd/system/stageline-{command}.service",
        "[Unit]",
        f"Description=Stageline {command}",
        "Wants=network-online.target",
        "After=network-online.target",
        *order,
        "StartLimitIntervalSec=0",
        "",
        "[Service]",
        f"User={getpass.getuser()}",
        f"WorkingDirectory={_working_directory()}",
        *(f"Environment={_quote(variable)}" for variable in variables),
        f"EnvironmentFile={'' if needs_secrets else '-'}{_SECRETS_FILE}",
        f"ExecStart={_quote(os.path.abspath(program))} {' '.join(arguments)}",
        "Restart=always",
        "RestartSec=5",
        "SuccessExitStatus=143",
        "KillMode=mixed",  # the command ends its own processes, in order
        f"TimeoutStopSec={stop_s}",
        "OOMPolicy=continue",  # a stage that is killed for memory is replaced
        "LimitNOFILE=65536",
        "",
        "[Install]",
        "WantedBy=multi-user.target",
    ]
    show("".join(f"{line}\n" for line in lines))


def _quote(word: str) -> str:
    """As systemd.syntax(7) has it, which is not as a shell does."""
    word = word.replace("%", "%%")
    if re.fullmatch(r"[\w@%+=:,./-]+", word, re.ASCII):
        return word
    plain = set(range(0x20, 0x7F)) - set(b'"\\')
    return '"' + "".join(chr(b) if b in plain else f"\\x{b:02x}" for b in os.fsencode(word)) + '"'


def _working_directory() -> str:
    """This setting knows no quotes. A last slash protects a space or a backslash before it."""
    if not (folder := os.getcwd()).isprintable():
        raise StagelineError(
            f"A unit cannot name the folder {folder!r}. Run this from one with a plainer name."
        )
    return os.path.join(folder, "").replace("%", "%%")
