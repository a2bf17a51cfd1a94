"""A fleet whose front is this process, for `stageline serve --replicas`."""

import contextlib
import re
import time
from collections.abc import Iterator
from functools import partial

from coordinator.deployment.sites import ray_address
from coordinator.deployment.wanted import read_model
from coordinator.settings import Settings
from stageline.fleet.fleet import Fleet
from stageline.fleet.hosting import Log, start_replica
from stageline.fleet.recipe import portable, share_out, this_machine
from stageline.server.telemetry.log import start_logger
from stageline.terminal import plural
from stages.errors import StagelineError, first_line

_JOIN_S = 60


def need_serve() -> None:
    try:
        import cluster.ray_runtime.serve_app  # noqa: F401
    except ImportError as error:
        raise StagelineError(
            "Replicas need the `serve` extra. In Stageline's checkout, on every machine, run "
            f"`pip install '.[serve]'`. ({first_line(error).partition('. ')[0]})"
        ) from None


@contextlib.contextmanager
def open_fleet(
    model: str, settings: Settings, count: int, name: str, drain_s: int, log: Log
) -> Iterator[Fleet]:
    """On a cluster, the fronts that give the model one name share its replicas."""
    need_serve()
    from cluster.ray_runtime.serve_app import ReplicaPlan, node_sizes
    from cluster.ray_runtime.serve_launch import launching

    address = ray_address(settings)
    model, settings = portable(model, settings)
    read_model(model, settings)  # what headers can refuse is refused before Ray starts
    recipe = repr((model, settings, count, drain_s))
    app_name = "stageline-" + re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII).strip("-")
    with launching(app_name, address, count) as launch:
        nodes = (launch.is_shared and node_sizes()) or this_machine()
        settings, resources = share_out(settings, count, nodes)
        start_logger.info("starting %s on Ray Serve, as %s", plural(count, "replica"), app_name)
        plan = ReplicaPlan(partial(start_replica, model, settings, log), count, resources, drain_s)
        fleet = Fleet(launch.deploy(plan, recipe, settings.wait_s), settings)
        fleet.start()
        try:
            _wait_for_links(fleet, count)
            yield fleet
        finally:
            fleet.close()


def _wait_for_links(fleet: Fleet, count: int) -> None:
    until_s = time.monotonic() + _JOIN_S
    while fleet.num_replicas < count and not fleet.failure and time.monotonic() < until_s:
        time.sleep(0.05)
    if not fleet.num_replicas:
        raise StagelineError(
            fleet.failure
            or "The replicas run, but none can be reached. Set link_ports to ports that are open "
            "between the nodes."
        )
