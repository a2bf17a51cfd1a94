"""Finds the nodes that the user names, by address or by host name, and waits for them."""

import logging
import socket
import time
from collections.abc import Sequence

from cluster.pipeline import Node, Site
from coordinator.settings import Settings
from stages.errors import StagelineError

logger = logging.getLogger("stageline")

_POLL_S = 1.0


def address_of(name: str, nodes: Sequence[Node]) -> str | None:
    """What a machine calls itself comes before the resolver, which may give a loopback address."""
    addresses = {node.address for node in nodes}
    if name in addresses:
        return name
    found = {node.address for node in nodes if node.hostname.lower() == name.lower() != ""}
    if len(found) != 1:
        found = addresses.intersection(_resolve(name)) or found
    if len(found) > 1:
        raise StagelineError(
            f"{name!r} names the nodes {' and '.join(sorted(found))}. Give an address instead."
        )
    return found.pop() if found else None


def with_addresses(site: Site, settings: Settings) -> Settings:
    """With Ray's address in place of each name. The machines get `wait_s` to join."""
    names = dict.fromkeys((*settings.nodes, *settings.prefill_nodes))
    if not names or site.runtime != "ray":
        return settings
    deadline_s, awaited = time.monotonic() + settings.wait_s * site.is_shared, ""
    while True:
        nodes = site.roster(is_doubted=lambda node: True)
        found = {name: address_of(name, nodes) for name in names}
        is_late = time.monotonic() >= deadline_s
        there = {node.address for node in nodes if is_late or not node.is_draining}
        if not (missing := ", ".join(name for name in names if found[name] not in there)):
            lists = {key: getattr(settings, key) for key in ("nodes", "prefill_nodes")}
            return settings.replace(**{k: [found[n] for n in v] for k, v in lists.items() if v})
        if is_late:
            waited = f" after wait_s={settings.wait_s:g}" * bool(awaited)
            remedy = "start the others first" if awaited else "set wait_s to wait for it"
            raise StagelineError(
                f"Ray has no node at {missing}{waited}. Its nodes are "
                f"{', '.join(node.address for node in nodes)}; name some of those, or {remedy}."
            )
        if missing != awaited:
            awaited, left_s = missing, deadline_s - time.monotonic()
            logger.warning("Waiting up to %.0f s for %s to join.", left_s, missing)
        time.sleep(_POLL_S)


def _resolve(name: str) -> set[str]:
    try:
        return {str(entry[4][0]) for entry in socket.getaddrinfo(name, None)}
    except (OSError, ValueError):
        return set()
