"""A Ray, local or a cluster: what its nodes have, and starting a pipeline on them."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster.actor import START_S, Callee, Local, Remote, gather
from cluster.handshake import start_workers
from cluster.pipeline import LinkSpeed, Node, Seat
from cluster.placement import Reservation, list_nodes, wait_for_devices
from cluster.ray_pipeline import RayPipeline
from cluster.ray_session import ray_session
from cluster.ring import Network, time_link
from cluster.worker import Worker
from stages.checkpoints.checkpoint import Checkpoint
from stages.checkpoints.shared_file import SharedFile
from stages.errors import StagelineError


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
        kernels: str,
    ) -> None:
        self._files, self._network, self._uses_gpus, self._kernels = (
            files,
            network,
            uses_gpus,
            kernels,
        )
        self._scouts: dict[str, Callee] = {}
        self._checks: dict[str, tuple[str, str | None]] = {}  # each scout's versions and problem
        with contextlib.ExitStack() as cleanup:
            session = cleanup.enter_context(ray_session(address, num_stages))
            self.is_shared = session is None or session.address is not None
            self._environment = session.actor_environment if session else {}
            here = ray.get_runtime_context().get_node_id()
            self._here = next(node for node in list_nodes() if node.id == here)
            self._coordinator = Local(
                f"The coordinator on {self._here.address}", self._here, Worker()
            )
            cleanup.callback(self._dismiss_scouts)
            self._cleanup = cleanup.pop_all()

    def survey(self, only: Sequence[str] = (), is_thorough: bool = False) -> list[Node]:
        nodes = list_nodes()
        if unknown := set(only).difference(node.address for node in nodes):
            raise StagelineError(
                f"Ray has no node at {', '.join(sorted(unknown))}. Its nodes are "
                f"{', '.join(node.address for node in nodes)}; name some of those."
            )
        nodes = [node for node in nodes if node.address in only or not only]
        if not self._uses_gpus:
            nodes = [replace(node, gpus=(), total_gpus=0) for node in nodes]
        wanted = [node for node in nodes if node.cores or node.gpus or only or is_thorough]
        self._send_scouts(wanted, is_thorough)
        fit = [node for node in wanted if self._checks[node.id][1] is None]
        scouts = [self._scouts[node.id] for node in fit]
        calls = [s.call("inspect_node", n, self._files, is_thorough) for s, n in zip(scouts, fit)]
        found = {node.id: node for node in gather(scouts, calls, START_S)}
        if is_thorough or len(fit) > 1:
            found = self._with_links(found)
        for node in wanted:
            versions, problem = self._checks[node.id]
            node = found.get(node.id, node)
            found[node.id] = replace(node, versions=versions, problem=node.problem or problem)
        return [found.get(node.id, node) for node in nodes]

    def measure(self, nodes: Sequence[Node], device: str, checkpoint: Checkpoint) -> list[Node]:
        able = [n for n in nodes if (n.cores if device == "cpu" else n.gpus) and not n.problem]
        scouts = [self._scouts[node.id] for node in able]
        seats = [Seat(node, device, max(1, node.cores), self._kernels) for node in able]
        calls = [scout.call("time_seat", seat, checkpoint) for scout, seat in zip(scouts, seats)]
        speeds = {node.id: {device: speed} for node, speed in zip(able, gather(scouts, calls))}
        return [replace(node, speeds={**node.speeds, **speeds.get(node.id, {})}) for node in nodes]

    def wait_for(self, count: int, device: str, timeout_s: float) -> None:
        if self.is_shared:
            wait_for_devices(count, device, timeout_s)

    def open(self, seats: Sequence[Seat]) -> RayPipeline | None:
        with contextlib.ExitStack() as cleanup:
            reservation = Reservation()
            cleanup.callback(reservation.release)
            if not reservation.reserve(seats, self.is_shared):
                return None
            self._dismiss_scouts()
            places = (self._here, self._network, self._files, self._environment)
            pipeline = RayPipeline(seats, reservation, *places)
            cleanup.pop_all()
            return pipeline

    def close(self) -> None:
        self._cleanup.close()

    def _send_scouts(self, nodes: Sequence[Node], is_thorough: bool) -> None:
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
            strategy = NodeAffinitySchedulingStrategy(node.id, soft=False)
            sent.append(Remote.launch(f"Node {node.address}", node, strategy))
            self._scouts[node.id] = sent[-1]
        for scout, check in zip(sent, start_workers(sent, self._environment, START_S)):
            self._checks[scout.node.id] = check

    def _with_links(self, nodes: dict[str, Node]) -> dict[str, Node]:
        """Time each link of a ring through the nodes. A node gets the better of its two."""
        ring = [self._coordinator, *(self._scouts[i] for i in nodes if i != self._here.id)]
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
