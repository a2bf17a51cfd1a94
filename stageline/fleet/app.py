"""A fleet as a Ray Serve application, with its fronts behind Serve's proxy."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

from pydantic import Field

from coordinator.setting_types import Addresses
from coordinator.settings import Settings
from coordinator.validated import Validated
from stageline.fleet.hosting import Keys, Log, start_front, start_replica
from stageline.fleet.launch import need_serve
from stageline.fleet.recipe import portable, share_out, this_machine
from stageline.server.access import Access, read_host, read_origin
from stageline.server.keys import KEY_VARIABLE
from stageline.server.service import Options
from stages.errors import StagelineError

_OF_PROXY = "Serve's proxy listens, so set {} under http_options in the Serve config."
_REFUSED = {
    "api_key": f"Serve shows and logs its arguments. Set {KEY_VARIABLE}, or use api_key_file.",
    "host": _OF_PROXY.format("host"),
    "port": _OF_PROXY.format("port"),
    "tls_cert": _OF_PROXY.format("ssl_certfile"),
    "tls_key": _OF_PROXY.format("ssl_keyfile"),
    "address": "The replicas run on Serve's own cluster. Give it to `serve run --address`.",
    "trace": "A trace is of one pipeline. Use `stageline serve --trace`, with no replicas.",
}


class _Arguments(Validated):
    model: str
    config: str | None = None
    replicas: int = Field(default=1, ge=1)
    fronts: int = Field(default=2, ge=1)
    name: str | None = None
    api_key_file: str | None = None
    no_api_key: bool = False
    cors_origin: Addresses = ()
    allow_host: Addresses = ()
    max_queue: int = Field(default=256, ge=0)
    drain_s: int = Field(default=600, ge=0)
    log_requests: bool = False
    log_format: Literal["text", "json"] = "text"
    log_level: Literal["debug", "info", "warning", "error"] = "info"


def build_app(args: Mapping[str, Any]) -> Any:
    """An application for `serve run`, `serve deploy` or a RayService.

    The arguments are `model`, `replicas`, `fronts`, `api_key_file`, the flags of `stageline serve`
    with underscores, and the settings.
    """
    for name in _REFUSED.keys() & args.keys():
        raise StagelineError(f"{name} cannot be an argument of build_app. {_REFUSED[name]}")
    given = {name: value for name, value in args.items() if name in Settings.model_fields}
    own = _Arguments(**{name: value for name, value in args.items() if name not in given})
    settings = Settings.from_yaml(own.config, **given) if own.config else Settings(**given)
    if own.api_key_file and own.no_api_key:
        raise StagelineError("api_key_file and no_api_key contradict each other. Leave one out.")
    origins, hosts = (*map(read_origin, own.cors_origin),), (*map(read_host, own.allow_host),)
    access = Access((), origins, hosts)
    options = Options(own.name or own.model, access, own.max_queue, own.log_requests)
    key_file = own.api_key_file and os.path.abspath(os.path.expanduser(own.api_key_file))
    keys = Keys(key_file, own.no_api_key, KEY_VARIABLE in os.environ)
    log = Log(own.log_level, own.log_format == "json")

    need_serve()
    from cluster.ray_runtime.serve_app import ReplicaPlan, bind_fronts, bind_replicas, node_sizes

    model, settings = portable(own.model, settings)
    settings, resources = share_out(settings, own.replicas, node_sizes() or this_machine())
    start = partial(start_replica, model, settings, log)
    replicas = bind_replicas(ReplicaPlan(start, own.replicas, resources, own.drain_s))
    front = partial(start_front, options, keys, settings, log)
    return bind_fronts(front, own.fronts, own.drain_s, replicas)
