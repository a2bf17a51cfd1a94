"""A pipeline's keepers, one on each node. Once it has started, it can do without any of them."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

import ray

from cluster.calls import gather
from cluster.keeper import Belongings
from cluster.pipeline import CLOSED, Health, Node
from cluster.ray_runtime.actor import START_S
from cluster.ray_runtime.nodes import node_health
from cluster.ray_runtime.remote_keeper import RemoteKeeper
from cluster.ray_runtime.worker_group import WorkerGroup
from cluster.transport.ring import Network
from stages.errors import StagelineError
from stages.store.background import Background
from stages.store.node_store import MOST_FLUSH_S, StoreSettings, Usage
from stages.store.shelf import Layout

logger = logging.getLogger("stageline")

_MOST_REVIVALS = 5  # in one epoch
_SPARE_PORTS = 16  # with fewer in link_ports, the rings may need them all
_USAGE_WAIT_S = _NAP_S = 0.05

Calls = Mapping[RemoteKeeper, Future]


class Keepers:
    """The pipeline's thread launches and joins them in each repair. Between repairs, a thread of
    their own replaces any that dies, and gives way as soon as the next repair begins.

    One whose stages have left stays until `retire`, so that their pages can still be had.
    """

    def __init__(self, workers: WorkerGroup, network: Network, timeout_s: float) -> None:
        self._workers, self._network, self._timeout_s = workers, network, timeout_s
        self._by_node: dict[str, RemoteKeeper] = {}  # replaced whole, so any thread may read it
        self._mender, self._lock = Background("keepers"), threading.Lock()
        self._on_wait: Callable[[], None] = lambda: None  # of the lock's holder
        self._settings, self._model, self._num_revivals = StoreSettings(), "", 0
        self._is_joined = self._is_closed = False
        self._kept: dict[str, tuple[list[Layout], list[Layout]]] = {}  # own and copied, by node

    def launch(self, nodes: Sequence[Node], silent: Collection[str]) -> None:
        """A repair begins, which will have stages on these nodes. It does not wait for them."""
        self._is_joined = False
        with self._turn(self._workers.on_wait):
            for node_id in self._by_node.keys() - {node.id for node in nodes}:
                if node_id in silent or not self._by_node[node_id].near:
                    self._dismiss(self._by_node[node_id])
            self._launch(nodes)

    def launch_ahead(self, nodes: Sequence[Node]) -> list[RemoteKeeper]:
        """For any thread: one for each node that has none, which is the caller's to end."""
        lacking = {node.id: node for node in nodes if node.id not in self._by_node}.values()
        workers = self._workers
        return [RemoteKeeper.launch(node, workers.environment, workers.model) for node in lacking]

    def take_over(self, keepers: Sequence[RemoteKeeper]) -> None:
        """Those that were launched ahead, as a repair begins."""
        self._is_joined = False
        with self._lock:
            for keeper in keepers:
                if keeper.node.id in self._by_node or self._is_closed:
                    keeper.remote.kill()
                else:
                    self._by_node = self._by_node | {keeper.node.id: keeper}

    def left_on(self, node: Node) -> Belongings:
        keeper = self._by_node.get(node.id)
        return keeper.held if keeper else Belongings()

    def make_room(self, needed_bytes: Mapping[str, int]) -> None:
        """By node id."""
        with self._turn(self._workers.on_wait):
            own = [keeper for keeper in self._opened() if keeper.node.id in needed_bytes]
            self._ask({k: k.remote.call("make_room", needed_bytes[k.node.id]) for k in own})

    def join(self, settings: StoreSettings, model: str) -> None:
        """Link the loaded stages to the stores, and have the keepers hold their memory."""
        with self._turn(self._workers.on_wait):
            self._settings, self._model, self._num_revivals = settings, model, 0
            self._join(is_start=not self._kept)
            self._is_joined = True

    def retire(self) -> None:
        """Let go of what only a recovery could need."""
        self._mender.submit(self._retire)

    def usage(self) -> Usage:
        """For any thread. A keeper that is slow to answer counts as it last did."""
        keepers = self._opened()
        if ray.is_initialized() and not self._is_closed:
            wait([*filter(None, (keeper.refresh_usage() for keeper in keepers))], _USAGE_WAIT_S)
        return Usage(*map(sum, zip(*(keeper.usage for keeper in keepers))))

    def flush(self) -> None:
        """Wait for what has yet to reach a disk."""
        if self._settings.folder and self._is_joined and ray.is_initialized():
            with contextlib.suppress(Exception):  # a handle from a session that has ended
                wait([stage.call("flush_store", 1) for stage in self._workers.stages], 2)
                wait([keeper.remote.call("flush") for keeper in self._opened()], MOST_FLUSH_S)

    def close(self) -> None:
        self._is_closed = True
        with self._lock:  # its holder gives up at its next wait, and must not outlive Ray
            for keeper in self._by_node.values():
                self._dismiss(keeper)
        self._mender.close()

    # Between repairs, on their own thread.

    def _retire(self) -> None:
        with self._turn(self._check_joined):
            self._check_joined()
            in_use = {stage.node.id for stage in self._workers.stages}
            left = [keeper for keeper in self._opened() if keeper.node.id not in in_use]
            own = [keeper for keeper in self._opened() if keeper not in left]
            self._ask({k: k.remote.call("keep_only", *self._kept[k.node.id]) for k in own})
            for keeper in left:
                self._dismiss(keeper)
            if left:
                self._link()

    def _revive(self, keeper: RemoteKeeper) -> None:
        """Unless its node has gone too, which is for a repair to find."""
        with self._turn(self._check_joined):
            if self._by_node.get(keeper.node.id) is not keeper:
                return
            self._dismiss(keeper)
            self._check_joined()
            self._num_revivals += 1
            is_well = node_health(keeper.node) == Health.WELL
            if is_well and self._num_revivals <= _MOST_REVIVALS:
                self._join(is_start=False)
                logger.warning("%s died, and was started again.", keeper.remote.name)
            else:
                self._link()

    def _on_death(self, keeper: RemoteKeeper, outcome: Future) -> None:
        if not self._is_closed:
            self._mender.submit(partial(self._revive, keeper))

    # With the lock.

    def _launch(self, nodes: Sequence[Node]) -> None:
        self._by_node = self._by_node | {k.node.id: k for k in self.launch_ahead(nodes)}

    def _join(self, is_start: bool) -> None:
        """What the settings ask for is an error to lack at the start, and later only a miss."""
        settings, ports = self._settings, self._network.ports
        is_needed = bool(settings.folder) or settings.num_copies > 1
        self._launch([stage.node for stage in self._workers.stages])
        starts = {k: k.started for k in self._by_node.values() if not k.near}
        started = self._ask(starts, is_start and is_needed, START_S)
        calls = {keeper: keeper.remote.call("open", settings, is_start) for keeper in started}
        for keeper, endpoint in self._ask(calls, is_start and is_needed).items():
            keeper.near = endpoint
            keeper.remote.call("wait").add_done_callback(partial(self._on_death, keeper))
        if len(self._by_node) > 1 and (is_needed or not ports or len(ports) >= _SPARE_PORTS):
            calls = {k: k.listen_far(self._network) for k in self._opened() if not k.far}
            is_required = is_start and settings.num_copies > 1
            for keeper, endpoint in self._answers(calls, is_required, self._timeout_s).items():
                keeper.far = endpoint
        self._link()

    def _link(self) -> None:
        keepers, keys = self._by_node, self._network.kv_sender_keys
        stages = self._workers.stages
        ring = [*dict.fromkeys(stage.node.id for stage in stages)]
        is_copied = self._settings.num_copies > 1 and len(ring) > 1
        calls = []
        for stage in stages:
            own = keepers.get(stage.node.id)
            others = [other.far for other in keepers.values() if other is not own and other.far]
            takes_notes = bool(own and (self._settings.folder or is_copied))
            endpoints = [own.near, *others] if own else others
            calls.append(stage.call("join_stores", endpoints, keys, self._model, takes_notes))
        weights: dict[str, list] = {node: [] for node in ring}
        shelves: dict[str, list] = {node: [] for node in ring}
        for stage, found in zip(stages, gather(stages, calls, 2 * self._timeout_s, self._watch)):
            weights[stage.node.id] += found.weights
            shelves[stage.node.id] += found.shelves
        layouts = {node: [layout for layout, _ in shelves[node]] for node in ring}
        holds = {}
        for before, node, after in zip([ring[-1], *ring], ring, [*ring[1:], ring[0]]):
            self._kept[node] = (layouts[node], layouts[before])
            following = keepers[after].far if is_copied and after in keepers else None
            if keeper := keepers.get(node):
                belongings = Belongings(weights[node], shelves[node])
                holds[keeper] = keeper.remote.call("hold", belongings, following, keys)
        for keeper, held in self._ask(holds).items():
            keeper.held = held

    def _ask(
        self, calls: Calls, is_required: bool = False, timeout_s: float | None = None
    ) -> dict[RemoteKeeper, Any]:
        """Those that give no answer are dismissed."""
        answers = self._answers(calls, is_required, timeout_s or self._timeout_s)
        for keeper in calls.keys() - answers.keys():
            self._dismiss(keeper)
        return answers

    def _answers(
        self, calls: Calls, is_required: bool, timeout_s: float
    ) -> dict[RemoteKeeper, Any]:
        deadline_s, answers = time.monotonic() + timeout_s, {}
        while wait(calls.values(), _NAP_S).not_done and time.monotonic() < deadline_s:
            self._watch()
        for keeper, call in calls.items():
            if not call.done():
                error = StagelineError(f"{keeper.remote.name} did not answer in {timeout_s:g} s.")
            elif (cause := call.exception()) is None:
                answers[keeper] = call.result()
                continue
            else:
                error = StagelineError(str(keeper.remote.explain(cause)))
            if is_required:
                raise error
            logger.warning("%s Some KV may have to be computed again.", error)
        return answers

    def _dismiss(self, keeper: RemoteKeeper) -> None:
        self._by_node = {node: own for node, own in self._by_node.items() if own is not keeper}
        keeper.remote.kill()

    def _opened(self) -> list[RemoteKeeper]:
        return [keeper for keeper in self._by_node.values() if keeper.near]

    @contextlib.contextmanager
    def _turn(self, on_wait: Callable[[], None]) -> Iterator[None]:
        with self._lock:
            self._check_open()
            self._on_wait = on_wait
            yield

    def _watch(self) -> None:
        self._check_open()
        self._on_wait()

    def _check_joined(self) -> None:
        if not (self._is_joined and ray.is_initialized()):
            raise StagelineError("A repair has begun, or Ray has ended.")

    def _check_open(self) -> None:
        if self._is_closed:
            raise StagelineError(CLOSED)
