"""stageline status"""

import json
import time
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer

from stageline.cli.options import ApiKey
from stageline.cli.remote import DEFAULT_URL, Remote
from stageline.server.keys import read_api_key
from stageline.terminal import describe_numa_nodes, show
from stages.errors import describe_bytes


def status(
    url: Annotated[str, typer.Argument(help="The server.")] = DEFAULT_URL,
    api_key: ApiKey = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Show a running server's figures. Exits 1 unless it can generate."""
    server = Remote(url, read_api_key(api_key))
    data = server.get("/status")
    try:
        overview = json.loads(data)
        lines = list(_describe(overview))
    except (ValueError, LookupError, TypeError):
        raise server.not_ours() from None
    show((json.dumps(overview) if as_json else "\n".join(lines)) + "\n")
    if not overview["ready"]:
        raise typer.Exit(1)


def _describe(o: dict[str, Any]) -> Iterator[str]:
    state = "ready" if o["ready"] else f"stopped: {o['error']}" if o["error"] else "recovering"
    yield f"{o['model']}: {state}{', below its plan' * bool(o.get('below_plan'))}"
    rows = {
        "replicas": len(o["replicas"]) if "replicas" in o else "",
        "time to first token": _ms(o["first_token_s"]),
        "time per token": _ms(o["token_s"]),
        "queue": f"{o['running']} running, {o['waiting']} waiting, room for {o['capacity']}",
        "KV in use": _share(o["used_kv_tokens"], o["kv_tokens"], "tokens"),
        "cache hits": _share(o["cached_tokens"], o["prompt_tokens"], "prompt tokens"),
        "hit tokens by tier": _by_tier(o.get("hit_tokens"), "{:,}".format),
        "KV stored": _by_tier(o.get("stored_bytes"), describe_bytes),
        "generated": f"{o['generated_tokens']:,} tokens",
        "drafts accepted": _share(o["accepted_tokens"], o["drafted_tokens"], "tokens"),
        "hand-offs": o["handoffs"],
        "recoveries": o["recoveries"],
        "preemptions": o["preemptions"],
        "spare nodes": ", ".join(o.get("spares", ())) or "none",
        "drained nodes": ", ".join(o.get("drained", ())),
    }
    yield from (f"  {name:<21}{value}" for name, value in rows.items() if value != "")
    for pipeline in o["pipelines"]:
        whose = f" of replica {pipeline['replica']}" if "replica" in pipeline else ""
        yield f"{pipeline['name']} pipeline{whose}:"
        for s in pipeline["stages"]:
            binding = f" on {describe_numa_nodes(s['numa_nodes'])}" if s.get("numa_nodes") else ""
            on_disk = f", {describe_bytes(s['disk_bytes'])} on disk" if s.get("disk_bytes") else ""
            yield (
                f"  stage {s['index']}: layers {s['first_layer']}-{s['last_layer']} "
                f"on {s['node']}, {s['device']}{binding}{on_disk}, pid {s['pid']}, "
                f"{s['busy_share']:.0%} busy, {_ms(s['step_s'])} a Step"
                f"{' (slowest)' * s['is_slowest']}"
            )
    for event in o["events"][-5:]:
        yield f"{time.strftime('%F %T', time.localtime(event['time']))} {event['message']}"


def _ms(seconds: float | None) -> str:
    return "-" if seconds is None else f"{1000 * seconds:,.1f} ms"


def _by_tier(figures: dict[str, int] | None, describe: Callable[[int], str]) -> str:
    """Empty for a key that may not see them, and from an older server."""
    return ", ".join(f"{tier} {describe(value)}" for tier, value in dict(figures or {}).items())


def _share(part: int, whole: int, unit: str) -> str:
    return f"{part / max(1, whole):.0%} ({part:,} of {whole:,} {unit})"
