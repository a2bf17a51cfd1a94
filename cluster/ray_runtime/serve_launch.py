"""Runs a fleet's replicas on Ray Serve for a front in this process, which needs no proxy."""

import contextlib
import logging
import math
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

from ray import serve
from ray.exceptions import ActorDiedError

from cluster.ray_runtime.private_api import free_resources
from cluster.ray_runtime.serve_app import ReplicaPlan, bind_replicas
from cluster.ray_runtime.serve_roster import REPLICA, ServeRoster, ask_each
from cluster.ray_runtime.session import ray_session
from stages.errors import StagelineError, first_line

logger = logging.getLogger("stageline")
_POLL_S = 0.25
# Or a frozen replica would keep its cores and GPUs from its successor for as long as a drain.
_CONTROLLER = {"runtime_env": {"env_vars": {"RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1"}}}
# In Serve's message, once a replica has waited 30 s for a node, or for its process to start.
_UNPLACED = "to be scheduled"
_KINDS = {"num_cpus": "CPU", "num_gpus": "GPU"}


class Launch:
    """One application. Several fronts on a cluster may each have a Launch of the same."""

    def __init__(self, name: str, is_shared: bool, environment: Mapping[str, str]) -> None:
        self.is_shared = is_shared
        self._name, self._environment = name, environment
        self._is_in_use = self._was_there = False

    def deploy(self, plan: ReplicaPlan, recipe: str, wait_s: float) -> ServeRoster:
        """Returns when all replicas run. Any that run with another recipe get a rolling update."""
        quiet = {"log_level": "WARNING"}
        serve.start(proxy_location="Disabled", logging_config=quiet, controller_options=_CONTROLLER)
        if (status := self._status()) is None and not wait_s and (lack := _lack_of_room(plan)):
            raise StagelineError(lack)
        self._is_in_use, self._was_there = True, status is not None
        if status is None or not self._runs(recipe, wait_s):
            app = bind_replicas(plan, recipe, self._environment)
            patience_s = wait_s if _lack_of_room(plan) else math.inf
            target = serve.RunTarget(app, self._name, route_prefix=None)
            serve.run_many([target], wait_for_applications_running=False)
            self._wait_until_deployed(patience_s)
            self._check()
        return ServeRoster(self._handle(), check=self._check)

    def end(self) -> None:
        """Serve itself is left if it has anything else to do, or a proxy that is not ours."""
        if not self._is_in_use or (self.is_shared and self._has_other_fronts()):
            return
        try:
            serve.delete(self._name)
        except ActorDiedError:  # Serve has been shut down
            return
        except TimeoutError:
            logger.warning("A replica is slow to end, and is left to Ray.")
            return
        if self.is_shared and not ((left := serve.status()).applications or left.proxies):
            serve.shutdown()

    def _has_other_fronts(self) -> bool:
        """If no replica says so, they may be slow, or a front may be waiting for the first."""
        if (status := self._status()) is None:
            return False
        if counts := ask_each(self._handle(), "count_fronts"):
            return any(counts)
        return status.status == "RUNNING" or (self._was_there and status.status != "DEPLOY_FAILED")

    def _runs(self, recipe: str, wait_s: float) -> bool:
        with contextlib.suppress(StagelineError):
            self._wait_until_deployed(wait_s)
            self._check()
            return {*ask_each(self._handle(), "recipe")} == {recipe}
        return False

    def _wait_until_deployed(self, wait_s: float) -> None:
        until_s = None
        while (status := self._status()) and status.status in ("NOT_STARTED", "DEPLOYING"):
            if _UNPLACED not in (message := _message(status)):
                until_s = None
            elif time.monotonic() >= (until_s := until_s or time.monotonic() + wait_s):
                raise StagelineError(
                    f"Ray has no room for a replica. Lower --replicas or --threads, add nodes, or "
                    f"raise --wait-s. {first_line(ValueError(message))}"
                )
            time.sleep(_POLL_S)

    def _check(self) -> None:
        status = self._status()
        if status is None or status.status == "DELETING":
            raise StagelineError(f"Ray Serve's application {self._name} has been deleted.")
        if status.status == "DEPLOY_FAILED":
            message = _message(status) or status.message
            causes = re.findall(r"^[\w.]+Error: (.*)", message, re.MULTILINE) or [message]
            raise StagelineError(f"A replica cannot start. {causes[-1].strip()}")

    def _status(self) -> Any:
        """None if there is no such application, or Serve has been shut down."""
        with contextlib.suppress(ActorDiedError):
            return serve.status().applications.get(self._name)
        return None

    def _handle(self) -> Any:
        return serve.get_deployment_handle(REPLICA, self._name)


@contextlib.contextmanager
def launching(name: str, address: str | None, num_workers: int) -> Iterator[Launch]:
    """Connected to Ray. At the end the replicas go, unless another front uses them."""
    with ray_session(address, num_workers) as session:
        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
        is_shared = session is None or session.address is not None
        launch = Launch(name, is_shared, session.actor_environment if session else {})
        try:
            yield launch
        finally:
            launch.end()


def _lack_of_room(plan: ReplicaPlan) -> str | None:
    """Why the replicas do not fit in what is free now. Each takes its share of one node."""
    if not (needs := {_KINDS[option]: own for option, own in plan.resources.items() if own}):
        return None
    num_fitting = sum(
        min((free.get(kind, 0) + 1e-6) // own for kind, own in needs.items())
        for free in free_resources().values()
    )
    if num_fitting >= plan.num_replicas:
        return None
    each = " and ".join(f"{own:g} {kind}{'s' * (own != 1)}" for kind, own in needs.items())
    return (
        f"Each replica needs {each} on one node, so Ray has room for {num_fitting:g} of "
        f"{plan.num_replicas}. Lower --replicas, --stages or --threads, or set --wait-s to wait "
        "for nodes."
    )


def _message(status: Any) -> str:
    return " ".join(own.message for own in status.deployments.values())
