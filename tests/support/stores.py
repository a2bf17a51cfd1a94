"""The real KV stores of a World's nodes, with stand-ins for their threads, links and disks."""

import contextlib
import errno
from collections import defaultdict, deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from random import Random
from types import SimpleNamespace
from unittest.mock import patch

from stages.store import fetching, node_store, stage_store
from stages.store.holders import holder_of
from stages.store.node_store import NodeStore
from stages.store.query import Answer
from tests.support.pretend import PretendModel

_CLOCK = SimpleNamespace(now_s=0)  # only a store that times out moves it
_NEVER_DROPPED = ("loader", "reader")


@dataclass
class Weather:
    """What the stores of one history are like. It outlasts a restart."""

    rng: Random
    is_in_place: bool = False  # as a CPU's pools are
    is_late: bool = False  # a search or a load may take many Steps
    fault_rate: float = 0.0
    shares_disk: bool = True
    disks: dict = field(default_factory=lambda: defaultdict(dict))  # the files, by node id

    @classmethod
    def of(cls, rng):
        is_in_place, is_late, shares_disk = (rng.random() < 0.6 for _ in range(3))
        return cls(rng, is_in_place, is_late, rng.choice([0, 0, 0.02, 0.2]), shares_disk)

    @property
    def is_calm(self):
        return not self.fault_rate


@contextlib.contextmanager
def without_real_time():
    """Work may be late only within this."""
    time = SimpleNamespace(monotonic=lambda: _CLOCK.now_s, time_ns=int)
    with (
        patch.multiple(stage_store, time=time, wait=_wait),
        patch.multiple(node_store, time=time, wait=_wait),
        patch.multiple(fetching, time=time),
    ):
        yield


class _Waited(tuple):
    done = property(lambda self: self[0])


def _wait(futures, timeout_s, when=None):
    for future in futures:
        while not future.done() and future.thread.is_quick():
            future.thread.run_one()
    if not (done := {future for future in futures if future.done()}) and timeout_s >= 1:
        _CLOCK.now_s += round(timeout_s)
    return _Waited((done, None))


class _Thread:
    """In place of a `Background`."""

    def __init__(self, stores, name):
        self._stores, self._name, self._tasks = stores, name, deque()

    @property
    def num_waiting(self):
        return len(self._tasks)

    def is_quick(self):
        return self._stores.weather.rng.random() < 0.6

    def submit(self, task):
        stores, future = self._stores, Future()
        if self._name not in _NEVER_DROPPED and stores.is_unlucky(0.5, "work dropped"):
            return future
        future.thread, weather = self, stores.weather
        self._tasks.append((task, future))
        is_late = weather.is_late and (self._name == "loader" or not weather.is_calm)
        if is_late or self.num_waiting > 1:
            stores.busy.append(self)
        else:
            self.run_one()
        return future

    def run_one(self):
        if self._tasks:
            task, future = self._tasks.popleft()
            try:
                if self._name == "loader" and self._stores.is_unlucky(0.2, "fetch failed"):
                    raise OSError(errno.ENOMEM, "No memory")
                future.set_result(task())
            except OSError as error:
                future.set_exception(error)

    def close(self):
        pass


class _Disk:
    """`files` has each file's pages by its key, and then by its range of states."""

    held_bytes, recount_due_s = 0, float("inf")

    def __init__(self, stores, files):
        self._stores, self._files = stores, files

    def ask(self, query):
        answer, is_unlucky = Answer.empty(query), self._stores.is_unlucky
        if is_unlucky(0.2, "disk failed"):
            raise OSError(errno.EIO, "I/O error")
        for index, key in enumerate(query.keys):
            files = self._files.get((query.model, query.pool, key), {})
            if files and is_unlucky(0.3, "file lost"):  # a damaged one is removed as it is read
                files.popitem()
            pages = {state: page for file in files.values() for state, page in file.items()}
            for row, state in enumerate(query.states):
                answer.found[row, index] = state in pages
                if query.wants_pages and state in pages:
                    answer.pages[row][index] = pages[state]
        return answer

    def path_of(self, model, pool, states, key):
        return (model, pool, key), (states[0], states[-1])

    def touch(self, path, at_ns):
        return path[1] in self._files.get(path[0], ())

    def write(self, path, pages, sums):
        if self._stores.is_unlucky(0.5, "disk full"):
            raise OSError(errno.ENOSPC, "No space")
        self._files.setdefault(path[0], {})[path[1]] = {s: own.copy() for s, own in pages.items()}

    def trim(self):
        pass


class _Link:
    def __init__(self, stores, node_id):
        self._stores, self._node_id, self._store = stores, node_id, stores.by_node[node_id]

    def ask(self, query):
        if self._is_up():
            return self._store.ask(query)
        _CLOCK.now_s += 3 * (not self._stores.weather.is_calm)
        return Answer.empty(query)

    def note(self, *arguments):
        if self._is_up():
            self._store.note(*arguments)

    def put(self, *arguments):
        if self._is_up():
            self._store.put(*arguments)

    def _is_up(self):
        stores, node_id = self._stores, self._node_id
        is_there = stores.by_node.get(node_id) is self._store and node_id not in stores.world.gone
        return is_there and not stores.is_unlucky(0.5, "store timed out")


class Stores:
    """It does what the keepers do. `losses` says of each lost store whether it had been copied."""

    def __init__(self, world):
        self.world, self.weather = world, Weather(world.rng)
        self.by_node, self.busy, self.losses = {}, [], []
        self._pools, self._ring = {}, []  # by shelf: its model, its holder and its last user

    def start(self, name):
        return _Thread(self, name)

    def is_unlucky(self, weight, name):
        rate = self.weather.fault_rate
        if is_unlucky := rate and self.weather.rng.random() < weight * rate:
            self.world.mishaps[name] += 1
        return is_unlucky

    def pool_for(self, stage, config):
        """Its model and holder. A pool in place is inherited, if one just like it was left."""
        weather, store = self.weather, self.by_node.get(stage.placement.node.id)
        model = PretendModel.of_stage(config, weather.is_in_place)
        copy_bytes = config.copy_bytes
        if self.is_unlucky(2, "small shelf"):
            copy_bytes = weather.rng.choice([0, 4000])
        parts = (config.checkpoint.spec.states, model.shard, config.capacity, copy_bytes)
        holder = holder_of("pretend", *parts)
        for shelf in store.shelves if store and weather.is_in_place else ():
            *left, user = self._pools[shelf]
            if shelf.layout == holder.shelf.layout and (user is stage or user.is_dead):
                model, holder = left
                self.world.mishaps["inherited"] += 1
                break
        self._pools[holder.shelf] = model, holder, stage
        return model, holder

    def open(self, settings, model):
        self._settings, self._model, world = settings, model, self.world
        ring = [*dict.fromkeys(stage.placement.node.id for stage in world.stages)]
        for node_id in [*self.by_node]:
            if node_id in world.gone or (node_id in world.silent_until and node_id not in ring):
                del self.by_node[node_id]
                was_copied = settings.num_copies > 1 and len(self._ring) > 1
                self.losses.append(was_copied and node_id in self._ring)
        self._ring = ring
        self._join()

    def retire(self):
        layouts = {node_id: [] for node_id in self._ring}
        for stage in self.world.stages:
            layouts[stage.placement.node.id].append(stage.store.holder.shelf.layout)
        for before, node_id in zip([self._ring[-1], *self._ring], self._ring):
            self.by_node[node_id].keep_only(layouts[node_id], layouts[before])
        if self.by_node.keys() != layouts.keys():
            self.by_node = {node_id: self.by_node[node_id] for node_id in self._ring}
            self._join()

    def work(self):
        """A moment passes."""
        rng = self.weather.rng
        while self.busy and rng.random() < 0.6:
            self.busy.pop(rng.randrange(len(self.busy))).run_one()
        if self.is_unlucky(0.01, "keeper died"):
            del self.by_node[rng.choice([*self.by_node])]
            self._join()
        if self.is_unlucky(0.1, "page damaged"):
            store = rng.choice([*self.by_node.values()])
            live = [s.store.holder.shelf for s in self.world.stages if self.weather.is_in_place]
            shelves = [own for own in (*store.shelves, *store._copies.values()) if own not in live]
            for shelf in shelves:
                self._damage([*shelf.pages.values(), *shelf._seals])

    def wreck(self, stage):
        """A stage that fails may have written anywhere in its pool."""
        if not hasattr(stage, "model"):
            return
        if not self.weather.is_in_place:  # which is no fault of the store's
            for pool in stage.model.pools:
                pool[:] = 0
        elif self.is_unlucky(10, "pool damaged"):
            self._damage([pages for pool in stage.model.pools for pages in pool])

    def _damage(self, arrays):
        rng = self.weather.rng
        if len(array := rng.choice(arrays)):
            array[rng.randrange(min(len(array), 8))] ^= 1

    def _join(self):
        settings, weather, ring = self._settings, self.weather, self._ring
        for node_id in ring:
            if node_id not in self.by_node:
                files = weather.disks[None if weather.shares_disk else node_id]
                self.by_node[node_id] = NodeStore(
                    settings.folder and _Disk(self, files), self.start
                )
        links = {node_id: _Link(self, node_id) for node_id in self.by_node}
        is_copied = settings.num_copies > 1 and len(ring) > 1
        for node_id, following in zip(ring, [*ring[1:], ring[0]]):
            self.by_node[node_id].next_store = links[following] if is_copied else None
        for stage in self.world.stages:
            own = links[node_id := stage.placement.node.id]
            self.by_node[node_id].hold(stage.store.holder.shelf)
            others = [link for link in links.values() if link is not own]
            stage.store.join([own, *others], self._model, bool(settings.folder or is_copied))
