"""stageline drain and stageline restore"""

import json
from typing import Annotated

import typer

from stageline.cli.options import ApiKey
from stageline.cli.remote import DEFAULT_URL, Remote
from stageline.server.keys import read_api_key
from stageline.terminal import note, show

Node = Annotated[str, typer.Argument(help="The node's address, as `stageline status` shows it.")]
Url = Annotated[str, typer.Option(help="The server.")]


def drain(node: Node, url: Url = DEFAULT_URL, api_key: ApiKey = None) -> None:
    """Move a running server's layers off a node, and keep them off until `restore`."""
    _move(Remote(url, read_api_key(api_key)), "/drain", node)


def restore(node: Node, url: Url = DEFAULT_URL, api_key: ApiKey = None) -> None:
    """Offer a running server a node that was drained or lost, or has just joined."""
    _move(Remote(url, read_api_key(api_key)), "/restore", node)


def _move(server: Remote, path: str, node: str) -> None:
    server.get("/status")  # this has a time limit, which a move cannot have
    try:
        answer = json.loads(server.post(path, {"node": node}))
        state = "drained" if answer["drained"] else "restored"
        lines = [f"{node} is {state}.{'' if answer['moved'] else ' No layers moved.'}"]
        lines += [
            f"  {'prefill ' * (s['pipeline'] == 'prefill')}stage {s['index']}: "
            f"layers {s['first_layer']}-{s['last_layer']} on {s['node']}"
            for s in answer["stages"]
        ]
    except (ValueError, LookupError, TypeError):
        raise server.not_ours() from None
    except KeyboardInterrupt:
        note("The server goes on with it. `stageline status` shows where the layers are.")
        raise
    show("\n".join(lines) + "\n")
