"""A plan and the pipeline that carries it out."""

import hashlib
import logging
import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from cluster.pipeline import Health, Host, LoadProgress, Node, Pipeline, Site, StageFactory, Standby
from coordinator.deployment.events import Events
from coordinator.deployment.exactness import ARITHMETIC_VERSION, Exactness, Way
from coordinator.deployment.role import MAIN, Role
from coordinator.planning.planner import Plan, size_kv, with_free_memory
from coordinator.planning.replanning import replan
from coordinator.planning.returning import return_to
from coordinator.progress import Progress
from coordinator.results import StageStatus
from coordinator.settings import Settings
from stages.checkpoints.checkpoint import Checkpoint
from stages.errors import StagelineError
from stages.stage import StageConfig
from stages.step import Capacity, blocks_for
from stages.store.messages import Route
from stages.store.node_store import StoreSettings
from stages.store.stage_store import model_folder

logger = logging.getLogger("stageline")


def store_settings(settings: Settings) -> StoreSettings:
    """A stage has another working folder, and on another node perhaps another home."""
    folder = settings.kv_store
    folder = folder if folder is None or folder.startswith("~") else os.path.abspath(folder)
    return StoreSettings(folder, int(settings.kv_store_size), settings.kv_copies)


class Move(NamedTuple):
    """It is made only if the old plan is still the one in use."""

    old: Plan
    new: Plan
    standby: Standby | None = None  # its new stages, once it is prepared
    is_new_home: bool = False  # this is what the pipeline returns to from now on

    def discard(self) -> None:
        if self.standby:
            self.standby.close()


@dataclass(eq=False)
class Deployment:
    site: Site
    checkpoint: Checkpoint
    settings: Settings
    plan: Plan
    pipeline: Pipeline
    make_stage: StageFactory
    events: Events
    exactness: Exactness
    role: Role = MAIN
    is_padded: bool = False  # every Step has exactly one chunk of rows
    clock: Callable[[], float] = time.monotonic
    check_weights: Callable[[], None] = lambda: None  # raises if their files have changed
    fingerprint: Callable[[], str] = lambda: ""
    model_name: str = ""

    stages: tuple[StageStatus, ...] = field(default=(), init=False)
    routes: tuple[Route, ...] = field(default=(), init=False)  # to its staging areas
    drained: set[str] = field(default_factory=set, init=False)  # addresses
    offered: set[str] = field(default_factory=set, init=False)  # addresses beyond `nodes`
    move: Move | None = field(default=None, init=False)  # for the next repair
    awaits_node: bool = field(default=False, init=False)  # its layers fit on none that are left
    home: Plan = field(init=False)  # the plan that it returns to
    _stores_exactly: bool = field(default=False, init=False)  # its disk tier is an exact run's

    def __post_init__(self) -> None:
        if self.is_padded:
            self.plan = replace(self.plan, max_rows=self.plan.chunk)
        self.home = self.plan
        self._describe()

    @property
    def is_below_plan(self) -> bool:
        """A spare that is like the lost node, and has taken its place whole, leaves it at plan."""
        plan, home = self.plan, self.home

        def count_cards(own: Plan) -> int:
            return sum(slot.kind == "cuda" for slot in own.slots)

        has_fewer = len(plan.split) < len(home.split) or count_cards(plan) < count_cards(home)
        return has_fewer or plan.kv_tokens < home.kv_tokens or self.lacks_nodes

    @property
    def lacks_nodes(self) -> bool:
        """Whether stages share a node because `wait_s` ended before each had its own."""
        settings = self.settings
        is_awaited = settings.wait_s and self.site.is_shared and not settings.nodes
        count = len(self.home.addresses)
        return bool(is_awaited) and not self.home.has_gpus and count < (settings.num_stages or 1)

    def uses(self, node: Node) -> bool:
        return any(slot.placement.node.id == node.id for slot in self.plan.slots)

    def may_take(self, node: Node) -> bool:
        """Whether it may go there, and the node has a free device of its kind."""
        has_device = node.gpus if self.home.has_gpus else node.cores
        return self._allows(node) and node.address not in self.drained and bool(has_device)

    def is_idle(self, node: Node) -> bool:
        return self.home.has_gpus or not node.is_busy

    def wants(self, node: Node) -> bool:
        """Whether a move onto it might bring the pipeline nearer to its plan."""
        if self.uses(node) or not self.may_take(node):
            return False
        nodes = (slot.placement.node for slot in self.home.slots)
        if planned := next((own for own in nodes if own.address == node.address), None):
            return planned.is_busy or self.is_idle(node)
        return self.is_below_plan and self.is_idle(node)

    def _allows(self, node: Node) -> bool:
        return not self.settings.nodes or node.address in {*self.settings.nodes, *self.offered}

    @property
    def staging_blocks(self) -> int:
        return blocks_for(self.settings.staging_tokens or self.plan.longest_sequence)

    @property
    def pools(self) -> Capacity:
        """What requests may use. A slot is large, so padding's is one of those in the plan."""
        capacity = self.plan.capacity
        return capacity._replace(num_slots=max(0, capacity.num_slots - self.is_padded))

    def begin_epoch(self, epoch: int) -> None:
        """On stages that are loaded and linked."""
        self._open_staging()
        self._open_stores()
        self.pipeline.begin_epoch(epoch)

    def keep_store_exact(self) -> None:
        """The other side may have turned inexact. Its KV must not be stored as exact."""
        if self._stores_exactly and not self.exactness.is_kept:
            self._open_stores()

    def _open_stores(self) -> None:
        self._stores_exactly = bool(self.settings.kv_store) and self.exactness.is_kept
        model = self._store_model()
        folders = {model_folder(model, host.kernels) for host in self.pipeline.hosts}
        labels = tuple((folder, self.model_name) for folder in folders)
        self.pipeline.open_stores(store_settings(self.settings)._replace(labels=labels), model)

    def _store_model(self) -> str:
        """Only a disk is shared with other runs. Those that are not exact share with each other."""
        if not self.settings.kv_store:
            return ""
        arithmetic = f"v{ARITHMETIC_VERSION} {self.exactness.computed_by}"
        # The first way is by the bytes that were loaded. A download may no longer be the Hub's.
        weights, spec = self.fingerprint().split()[0], self.checkpoint.spec
        # A fingerprint rounds the spec's numbers.
        whole = f"{weights} {spec!r} {self.checkpoint.kv_type.name} {arithmetic}"
        return hashlib.sha256(whole.encode()).hexdigest()

    def _open_staging(self) -> None:
        if self.settings.prefill_stages:
            states = self.checkpoint.spec.states
            stops = (
                sum(own.layer < layers.stop for own in states) for _, layers in self.plan.split
            )
            self.routes = tuple(map(Route, stops, self.pipeline.open_staging(self.staging_blocks)))

    def load(self, progress: LoadProgress) -> None:
        """On GPUs, KV gets what is really free after the weights and a worst-case Step."""
        plan = self.plan
        if not plan.has_gpus:
            self._load(plan.capacity, progress)
            return
        self._load(Capacity(*(min(1, count) for count in plan.capacity)), progress)
        free_bytes = self.pipeline.rehearse(plan.longest_sequence)
        context = self.checkpoint.spec.context
        self.plan = size_kv(with_free_memory(plan, free_bytes), self.settings, context)
        for line in set(self.plan.notes).difference(plan.notes):
            logger.warning("%s", line)
        self.pipeline.resize(self._with_scratch(self.plan.capacity))
        self.home = self.plan
        self._describe()

    def examine(self, on_wait: Callable[[], None]) -> list[Health]:
        """A stage that is not well counts as lost until the next reload."""
        health = self.pipeline.examine(on_wait)
        lost = {index for index, own in enumerate(health) if own is not Health.WELL}
        self.stages = tuple(replace(s, is_lost=s.is_lost or s.index in lost) for s in self.stages)
        return health

    def spares(
        self,
        avoided: Collection[str],
        is_usable: Callable[[Node], bool] = lambda node: True,
        promised_bytes: Mapping[str, int] | None = None,
    ) -> list[Node]:
        """A survey of where it could start stages, but for these addresses.

        `promised_bytes` is the memory, by node id, that looks free and soon will not be.
        """

        def is_wanted(node: Node) -> bool:
            is_free = node.address not in avoided and (self.plan.has_gpus or not self.uses(node))
            has_device = bool(node.cores or node.gpus)
            return self._allows(node) and is_free and has_device and is_usable(node)

        promised = promised_bytes or {}
        return [
            replace(node, free_bytes=max(0, node.free_bytes - promised.get(node.id, 0)))
            for node in self.site.spares(is_wanted)
        ]

    def replan(self, plan: Plan, lost: Collection[int], spares: Sequence[Node]) -> Plan:
        """Without the lost stages' places: as it was planned if it can be, or else as it fits."""
        if planned := return_to(self.home, plan, lost, spares):
            return planned
        if not lost:
            plan = replace(plan, num_blocks=max(plan.num_blocks, self.home.num_blocks))
        # The decode side can do without a head's KV that it is sent, but not the reverse.
        may_drop_mtp = bool(lost) and self.role is MAIN and self.settings.speculate != "mtp"
        return replan(plan, lost, spares, len(self.home.split), self.settings, may_drop_mtp)

    def prepare(self, move: Move, on_wait: Callable[[], None]) -> Move:
        """Start and load its new stages. Any thread may call it while the pipeline serves."""
        plan = move.new
        placements = [slot.placement for slot in plan.slots]
        try:
            standby = self.pipeline.prepare(
                placements, self._configs(plan, plan.capacity), self.make_stage, on_wait
            )
        except StagelineError as error:
            raise StagelineError(f"{str(error).rstrip('.')}. No layer has moved.") from None
        return move._replace(standby=standby)

    def adopt(self, plan: Plan) -> None:
        """Have a stage in each of its placements, on fresh links. `reload` must follow."""
        old = {id(slot): index for index, slot in enumerate(self.plan.slots)}
        if plan is not self.plan:
            places = [f"{r[0]}-{r[-1]} on {slot.placement.node.address}" for slot, r in plan.split]
            dropped = " There is no room for the multi-token head any more."
            self.events.add(
                "move",
                f"{self.role.stage_title}s move: layers {', '.join(places)}, with KV for "
                f"{plan.kv_tokens:,} tokens.{dropped * (self.plan.has_mtp > plan.has_mtp)}",
            )
        self.plan, self.checkpoint = plan, plan.as_held(self.checkpoint)
        origins = [old.get(id(slot)) for slot in plan.slots]
        if not self.pipeline.place([slot.placement for slot in plan.slots], origins):
            raise StagelineError("Another job took a spare device first")

    def reload(self) -> None:
        """Each stage reads the layers that it lacks."""
        self._load(self.plan.capacity, Progress())
        self._describe()

    def _load(self, capacity: Capacity, progress: LoadProgress) -> None:
        self.pipeline.load(self._configs(self.plan, capacity), self.make_stage, progress)

    def _configs(self, plan: Plan, capacity: Capacity) -> list[StageConfig]:
        sizes = (self._with_scratch(capacity), plan.chunk, plan.max_rows)
        limits = [*map(plan.copy_limit, range(len(plan.split)))]
        ranges = enumerate(layers for _, layers in plan.split)
        checkpoint = plan.as_held(self.checkpoint)
        return [StageConfig(i, checkpoint, layers, *sizes, limits[i]) for i, layers in ranges]

    def _with_scratch(self, capacity: Capacity) -> Capacity:
        """Padding writes to a block that is in no pool."""
        *counts, num_slots = capacity
        num_blocks, num_window = (count + (self.is_padded and count > 0) for count in counts)
        return Capacity(num_blocks, num_window, num_slots)

    def _describe(self) -> None:
        plan, hosts = self.plan, self.pipeline.hosts
        types = frozenset(t.type.name for t in self.checkpoint.without_mtp().tensors.values())
        ways = [Way(h.kernels, s.device_name, h.is_exact, types) for s, h in zip(plan.slots, hosts)]
        self.exactness.note(ways, is_start=not self.stages)
        self.stages = tuple(self._stage_status(index, host) for index, host in enumerate(hosts))

    def _stage_status(self, index: int, host: Host) -> StageStatus:
        (slot, layers), plan = self.plan.split[index], self.plan
        weights, kv, working = map(sum, zip(plan.memory(index), plan.host_memory(index)))
        is_on_card = slot.kind == "cuda" or host.kernels == "cuda"  # as the interpreter counts
        experts = "cuda" if is_on_card and not slot.placement.has_host_experts else "cpu"
        return StageStatus(
            *(index, slot.placement.node.address, host.pid, layers, host.device, host.kernels),
            *(slot.placement.threads, weights, kv, working),
            experts_device=experts if self.checkpoint.spec.has_experts else None,
            numa_nodes=host.binding.numa_nodes if host.binding else (),
            disk_bytes=plan.disk_bytes(index),
        )
