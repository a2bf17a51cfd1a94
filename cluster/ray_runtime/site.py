"""A Ray, local or a cluster: what its nodes have, and starting a pipeline on them."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster.calls import Callee, Local, gather
from cluster.node import placements_to_time
from cluster.pipeline import CLOSED, Health, LinkSpeed, NoClusterError, Node, Placement, Timeouts
from cluster.ray_runtime.actor import START_S, Remote
from cluster.ray_runtime.card_holds import free_cards, wait_for_surveys
from cluster.ray_runtime.handshake import start_workers
from cluster.ray_runtime.nodes import health_of, list_nodes
from cluster.ray_runtime.pipeline import RayPipeline
from cluster.ray_runtime.reservation import wait_for_devices
from cluster.ray_runtime.session import ray_session
from cluster.ray_runtime.worker_group import WorkerGroup
from cluster.transport.ring import Network, time_link
from cluster.worker import Worker
from stages.checkpoints.checkpoint import Checkpoint
from stages.checkpoints.storage.shared_file import SharedFile
from stages.errors import StagelineError

logger = logging.getLogger("stageline")

_SPARE_S = 20
_SILENT = "Ray lists it, but its node manager's port does not answer."


class RaySite:
    """Until a pipeline opens, it keeps a scout on each node: an actor that holds no device."""

    runtime = "ray"

    def __init__(
        self,
        address: str | None,
        num_stages: int,
        files: Sequence[SharedFile],
        network: Network,
        uses_gpus: bool,
        is_guest: bool = False,
        model: str = "",
    ) -> None:
        self._files, self._network, self._model = files, network, model
        self._uses_gpus, self._is_guest = uses_gpus, is_guest
        self._lock, self._is_closed = threading.Lock(), False
        self._scouts: dict[str, Callee] = {}
        self._checks: dict[str, tuple[str, str | None]] = {}  # each scout's versions and problem
        self._waited_in_vain: set[tuple[int, str]] = set()  # a start may plan more than once
        self._problems: dict[str, str | None] = {}  # what each node's last survey found
        with contextlib.ExitStack() as cleanup:
            session = cleanup.enter_context(ray_session(address, num_stages))
            self.is_shared = session is None or session.address is not None
            self._environment = session.actor_environment if session else {}
            here = ray.get_runtime_context().get_node_id()
            if not (own := [node for node in list_nodes() if node.id == here]):
                raise NoClusterError("Ray still takes this machine for its former self. Try again.")
            self._here = own[0]
            self._coordinator = Local(
                f"The coordinator on {self._here.address}", self._here, Worker()
            )
            cleanup.callback(self._dismiss_scouts)
            self._cleanup = cleanup.pop_all()

    def survey(self, only: Sequence[str] = (), is_thorough: bool = False) -> list[Node]:
        nodes = list_nodes()
        if any(len(node.gpus) < node.total_gpus for node in map(self._count, nodes)):
            wait_for_surveys()
            nodes = list_nodes()
        nodes = [node for node in map(self._count, nodes) if node.address in only or not only]
        wanted = [node for node in nodes if node.cores or node.gpus or only or is_thorough]
        health = health_of(wanted)
        nodes = [node for node in nodes if health.get(node.id) is not Health.NODE_GONE]
        if gone := set(only).difference(node.address for node in nodes):
            raise StagelineError(f"Ray has just lost {', '.join(sorted(gone))}. Start again.")
        silent = {n.id: n.left_out(_SILENT) for n in wanted if health[n.id] is Health.NODE_SILENT}
        wanted = [node for node in wanted if health[node.id] is Health.WELL and not node.problem]
        found = self._inspect(wanted, is_thorough)
        self._problems |= {key: node.problem for key, node in found.items()}
        fit = {i: node for i, node in found.items() if self._checks[i][1] is None}
        if is_thorough or len(fit) > 1:
            found |= self._with_links(fit)
        return [(found | silent).get(node.id, node) for node in nodes]

    def spares(self, is_wanted: Callable[[Node], bool]) -> list[Node]:
        with self._open():
            nodes = [n for n in map(self._count, list_nodes()) if is_wanted(n) and not n.problem]
            health = health_of(nodes)
            found = self._try_to_inspect([n for n in nodes if health[n.id] is Health.WELL])
            for node in found:
                if node.problem and node.problem != self._problems.get(node.id):
                    logger.warning("Node %s is left out: %s", node.address, node.problem)
                self._problems[node.id] = node.problem
        return [node for node in found if not node.problem]

    def roster(self, is_doubted: Callable[[Node], bool] | None = None) -> list[Node]:
        with self._open():
            nodes = [*map(self._count, list_nodes())]
            health = health_of([*filter(is_doubted, nodes)] if is_doubted else [])
        return [
            replace(
                node,
                versions=self._checks.get(node.id, ("", None))[0],
                problem=node.problem or self._problems.get(node.id),
            )
            for node in nodes
            if health.get(node.id, Health.WELL) is Health.WELL
        ]

    def measure(
        self, nodes: Sequence[Node], device: str, checkpoint: Checkpoint, kernels: str
    ) -> list[Node]:
        placements = [
            placement
            for node in nodes
            if not node.problem
            for placement in placements_to_time(node, device, kernels)
        ]
        with contextlib.ExitStack() as cleanup:
            timers = [self._scouts[placement.node.id] for placement in placements]
            if device != "cpu":  # a context lasts as long as its process, so each card gets one
                remotes = [_launch_on(placement.node) for placement in placements]
                for remote in remotes:
                    cleanup.callback(remote.kill)
                start_workers(remotes, self._environment, START_S)
                timers = [*remotes]
            calls = [
                timer.call("time_placement", placement, checkpoint, device != "cpu")
                for timer, placement in zip(timers, placements)
            ]
            speeds = {node.id: {**node.speeds} for node in nodes}
            for placement, speed in zip(placements, gather(timers, calls)):
                speeds[placement.node.id][placement.speed_key] = speed
        return [replace(node, speeds=speeds[node.id]) for node in nodes]

    def wait_for(self, count: int, device: str, timeout_s: float) -> None:
        if self.is_shared and (count, device) not in self._waited_in_vain:
            logger.warning("Waiting up to %g s for the cluster to grow.", timeout_s)
            if not wait_for_devices(count, device, timeout_s):
                self._waited_in_vain.add((count, device))

    def open(
        self,
        placements: Sequence[Placement],
        timeouts: Timeouts,
        title: str,
        must_have_cores: bool = False,
    ) -> RayPipeline | None:
        self._dismiss_scouts()
        shared = (self.is_shared, self._files, self._environment, timeouts)
        workers = WorkerGroup(*shared, title, self._model, self._is_guest)
        workers.must_have_cores = must_have_cores
        pipeline = RayPipeline(workers, self._here, self._network, timeouts)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(pipeline.close)
            if not pipeline.place(placements, [None] * len(placements)):
                return None
            workers.must_have_cores = False  # no recovery waits for them
            cleanup.pop_all()
            return pipeline

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._cleanup.close()

    @contextlib.contextmanager
    def _open(self) -> Iterator[None]:
        """A call to a Ray that has ended would start another."""
        with self._lock:
            if self._is_closed or not ray.is_initialized():
                raise StagelineError(CLOSED)
            yield

    def _count(self, node: Node) -> Node:
        return node if self._uses_gpus else replace(node, gpus=(), total_gpus=0)

    def _try_to_inspect(self, nodes: Sequence[Node]) -> list[Node]:
        """One node's failure must not cost the others."""
        try:
            return [*self._inspect(nodes, False, _SPARE_S).values()]
        except StagelineError as error:
            if len(nodes) == 1:
                return [nodes[0].left_out(str(error))]
        finally:
            self._dismiss_scouts()
        return [found for node in nodes for found in self._try_to_inspect([node])]

    def _inspect(
        self, nodes: Sequence[Node], is_thorough: bool, timeout_s: float = START_S
    ) -> dict[str, Node]:
        found = {node.id: self._count(node) for node in nodes}
        self._send_scouts([*found.values()], is_thorough, timeout_s)
        fit = [node for node in found.values() if self._checks[node.id][1] is None]
        scouts = [self._scouts[node.id] for node in fit]
        calls = [s.call("inspect_node", n, self._files, is_thorough) for s, n in zip(scouts, fit)]
        for counted, node in zip(fit, gather(scouts, calls, timeout_s)):
            if 0 < len(counted.gpus) < node.total_gpus and not node.problem:
                node = replace(node, gpus=free_cards(node, len(counted.gpus)))
            found[node.id] = node
        for key, node in found.items():
            versions, problem = self._checks[key]
            found[key] = replace(node.left_out(problem) if problem else node, versions=versions)
        return found

    def _send_scouts(self, nodes: Sequence[Node], is_thorough: bool, timeout_s: float) -> None:
        """The coordinator looks at its own node itself only if no GPU or timing is involved.

        It may not be under the limits that the node's actors are.
        """
        sent = []
        for node in nodes:
            if node.id in self._scouts:
                continue
            if node.id == self._here.id and not (node.total_gpus or is_thorough or len(nodes) > 1):
                self._scouts[node.id], self._checks[node.id] = self._coordinator, ("", None)
                continue
            sent.append(_launch_on(node))
            self._scouts[node.id] = sent[-1]
        for scout, check in zip(sent, start_workers(sent, self._environment, timeout_s)):
            self._checks[scout.node.id] = check

    def _with_links(self, nodes: dict[str, Node]) -> dict[str, Node]:
        """Time each link of a ring through the nodes. A node gets the better of its two."""
        others = [self._scouts[i] for i in nodes if i != self._here.id]
        ring: list[Callee] = [self._coordinator, *others]
        links: dict[str, list[LinkSpeed]] = {i: [] for i in (*nodes, self._here.id)}
        for sender, receiver in zip(ring, [*ring[1:], ring[0]] if len(ring) > 2 else ring[1:]):
            try:
                speed = time_link(sender, receiver, self._network)
            except StagelineError as error:
                blamed = (sender if receiver is self._coordinator else receiver).node.id
                return nodes | {blamed: replace(nodes[blamed], problem=str(error))}
            links[sender.node.id].append(speed)
            links[receiver.node.id].append(speed)
        return {i: replace(node, link=min(links[i], default=None)) for i, node in nodes.items()}

    def _dismiss_scouts(self) -> None:
        while self._scouts:
            if isinstance(scout := self._scouts.popitem()[1], Remote):
                scout.kill()
        self._coordinator.target.leave()


def _launch_on(node: Node) -> Remote:
    strategy = NodeAffinitySchedulingStrategy(node.id, soft=False)
    return Remote.launch(f"Node {node.address}", node, strategy)
