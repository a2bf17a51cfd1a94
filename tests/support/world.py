"""Machines that exist only here, and on which anything may go wrong."""

from collections import Counter, deque
from functools import partial
from types import SimpleNamespace

from cluster.pipeline import BrokenError, CutError, Health, Host, Node
from stages.stage import Stage
from stages.step import Step, Timing
from stages.store.stage_store import StageStore
from tests.support.pretend import VOCAB
from tests.support.stores import Stores

POISON = VOCAB  # never sampled


class _Timer:
    """Timings size the chunks and the drafts, so the seed must fix them too."""

    def __init__(self, world):
        self._world = world

    def start(self):
        pass

    synchronize = start

    def stop(self):
        return self._world.now_s

    def read(self, now_s):
        return Timing(now_s - 0.0002 - 0.002 * self._world.rng.random(), now_s)


class PretendStage(Stage):
    is_broken = False

    def __init__(self, placement, stores):
        self.placement, self.config, self.is_dead = placement, None, False
        self.timer, self._stores, self.must_fail = _Timer(stores.world), stores, False
        self._kernels = SimpleNamespace(pause_for=lambda check: None)

    def reload(self, config, on_progress=None):
        if config != self.config:
            self.config, self.index = config, config.index
            self.model, holder = self._stores.pool_for(self, config)
            self.store = StageStore(holder, self._stores.start)

    def _pass_on(self, trial):
        return trial

    def compute(self, step):
        if self.must_fail:
            self.must_fail = False
            self._stores.wreck(self)
            raise RuntimeError("by chance")
        assert sum(len(span.token_ids) for span in step.spans) <= self.config.max_rows
        samples = self.model.compute(step.spans, step.picks)
        if self.config.layers.stop < self.config.checkpoint.spec.num_layers:
            return step
        return Step(step.epoch, step.sequence, samples=samples, timings=step.timings)


class PretendStandby:
    def __init__(self, world, stages):
        self.world, self.stages = world, stages

    def commit(self):
        self.world.stages = [*self.world.stages, *self.stages]
        self.close()

    def close(self):
        self.world.standbys.discard(self)


class World:
    """A Site and its Pipeline. Each `receive` moves one Step one hop, or breaks something."""

    runtime, is_shared, can_break = "ray", True, True
    has_prefill_side = False

    def __init__(self, rng, num_nodes, beside=None):
        """`beside` is another pipeline's world, whose time this one shares."""
        self.rng, self.fault_rate = rng, 0.0
        self._time = beside._time if beside else SimpleNamespace(now_s=0.0)
        self._parcels = []  # KV on its way to another world
        self.nodes = [self._new_node(i) for i in range(num_nodes)]
        self.silent_until, self.gone, self.stages, self.stale = {}, set(), [], []
        self.mishaps, self.deaths, self.joining_rate = Counter(), [], 0.2
        self.standbys, self.stores = set(), Stores(self)
        self.on_send, self.is_ripe, self._is_fetching = lambda step: None, False, False

    @property
    def now_s(self):
        return self._time.now_s

    @now_s.setter
    def now_s(self, value):
        self._time.now_s = value

    @property
    def hosts(self):
        return [Host(id(stage), "cpu", "cpu", True) for stage in self.stages]

    @property
    def num_parallel(self):
        return len(self.stages)

    def sleep(self, seconds):
        self.now_s += max(seconds, 0.5)

    def spares(self, is_wanted):
        if self.rng.random() < self.joining_rate:
            self.nodes.append(self._new_node(len(self.nodes)))
        well = (node for node in self.nodes if self._health(node) == Health.WELL)
        return [node for node in well if is_wanted(node) and not node.problem]

    def roster(self, is_doubted=None):
        nodes = [node for node in self.nodes if self._health(node) != Health.NODE_GONE]
        doubted = [*filter(is_doubted, nodes)] if is_doubted else []
        return [n for n in nodes if n not in doubted or self._health(n) == Health.WELL]

    def examine(self, on_wait):
        health = [self._health(stage.placement.node) for stage in self.stages]
        lost = [h == Health.WELL and stage.is_dead for stage, h in zip(self.stages, health)]
        return [Health.STAGE_LOST if is_lost else h for is_lost, h in zip(lost, health)]

    def prepare(self, placements, configs, make_stage, on_wait):
        on_wait()
        pairs = zip(placements, configs)
        new = [(PretendStage(p, self.stores), c) for p, c in pairs if self._index(p) is None]
        for stage, config in new:
            stage.reload(config)
        self.standbys.add(standby := PretendStandby(self, [stage for stage, _ in new]))
        return standby

    def place(self, placements, origins):
        origins = [self._index(p) if i is None else i for p, i in zip(placements, origins)]
        kept = [None if i is None or self.stages[i].is_dead else self.stages[i] for i in origins]
        self.stages = [
            stage or PretendStage(own, self.stores) for own, stage in zip(placements, kept)
        ]
        self._maybe_fail_again()
        if self._is_unlucky(5, "cut"):
            raise CutError("No way through", [placements[0].node])
        return True

    def load(self, configs, make_stage, progress):
        for stage, config in zip(self.stages, configs):
            self._maybe_fail_again()
            stage.reload(config)

    def open_staging(self, max_blocks):
        return [stage.store.open_staging(max_blocks) for stage in self.stages]

    def open_stores(self, settings, model):
        self.stores.open(settings, model)

    def retire_stores(self):
        self.stores.retire()

    def begin_epoch(self, epoch):
        self.queues = [deque() for _ in range(len(self.stages) + 1)]
        self._recalls, self._num_heard = [], Counter()
        for stage in self.stages:
            stage.is_recalled = partial(self._is_recalled, stage)
            stage.begin_epoch(epoch)
            stage.store.dial = lambda routes: [self._link_to(route.address) for route in routes]

    def send(self, step):
        self.epoch = step.epoch
        if step.recalls:
            self._recalls.append(step.recalls)
            return
        self.on_send(step)
        self._is_fetching |= bool(step.store_ops and step.store_ops.progress)
        self.queues[0].append(step)

    def receive(self, timeout_s):
        rng = self.rng
        while True:
            self.now_s += 0.002
            self._maybe_fail()
            self._deliver_kv()
            self.stores.work()
            if self.stale and self.stale[0].epoch < self.epoch and self._is_unlucky(3, "stale"):
                return rng.choice([step for step in self.stale if step.epoch < self.epoch])
            if not (busy := [i for i, queue in enumerate(self.queues) if queue]):
                self.now_s += timeout_s
                return None
            hop = rng.choice(busy)
            queue = self.queues[hop]
            if self._is_unlucky(1, "swap"):
                queue.rotate()
            step = queue[0] if self._is_unlucky(1, "double") else queue.popleft()
            if self._is_unlucky(1, "drop"):
                continue
            if hop == len(self.stages):
                self.stale = [*self.stale[-3:], step]
                self._is_fetching &= not step.store_ops
                if step.fault and not step.fault.is_gap:
                    self.deaths += ["chance"] * 2  # an error counts twice
                return step
            if any(POISON in span.token_ids for span in step.spans):
                self.stages[hop].is_dead = True
                self.deaths.append("poison")
                raise BrokenError("A stage died of poison")
            is_request = step.spans and step.sequence  # and not a trial
            if is_request and self._is_unlucky(4 if self.is_ripe else 0.5, "error"):
                self.stages[hop].must_fail = True
            step = self.stages[hop].process(step)
            self.stages[hop].must_fail = False
            assert not step.fault or step.fault.is_gap or "by chance" in step.fault.message, step
            self.queues[hop + 1].append(step)

    def guard(self, is_closing, on_hang):
        pass

    def top_up(self):
        pass

    def wake(self):
        pass

    def close(self):
        pass

    def has_lost_owner(self):
        return False

    def crash_log(self):
        return ""

    def _link_to(self, staging):
        return SimpleNamespace(put=lambda *parcel: self._parcels.append((staging, parcel)))

    def _is_recalled(self, stage, step):
        """Each stage hears of the recalls in order, and perhaps too late."""
        count = self._num_heard[stage] = self.rng.randint(
            self._num_heard[stage], len(self._recalls)
        )
        is_heard = any(step.sequence in own for own in self._recalls[:count])
        self.mishaps.update(["recall"] * is_heard)
        return is_heard

    def _deliver_kv(self):
        """Late, in any order, and sometimes never."""
        while self._parcels and self.rng.random() < 0.9:
            staging, parcel = self._parcels.pop(self.rng.randrange(len(self._parcels)))
            if not self._is_unlucky(2, "kv lost"):
                staging.put(*parcel)

    def _index(self, placement):
        return next((i for i, s in enumerate(self.stages) if s.placement is placement), None)

    def _new_node(self, index):
        return Node(f"id{index}", f"node{index}", 1, self.rng.choice([207 << 20, 1 << 30]))

    def _health(self, node):
        if node.id in self.gone:
            return Health.NODE_GONE
        return Health.NODE_SILENT if self.silent_until.get(node.id, 0) > self.now_s else Health.WELL

    def _is_unlucky(self, weight, name):
        if is_unlucky := self.rng.random() < weight * self.fault_rate:
            self.mishaps[name] += 1
        return is_unlucky

    def _maybe_fail_again(self):
        for _ in range(5):
            self._maybe_fail()

    def _maybe_fail(self):
        """Failures aim at searches and loads, and at moments that a watcher calls ripe."""
        weight = 12 if self._is_fetching or self.is_ripe else 1
        if self.rng.random() >= weight * self.fault_rate:
            return
        stage = self.rng.choice(self.stages)
        (name,) = self.rng.choices(("death", "silence", "node lost"), (1, 0.2, 0.6))
        self.mishaps[name] += 1
        self._is_fetching = self.is_ripe = False
        if name == "death":
            stage.is_dead = True
            self.stores.wreck(stage)
            self.deaths.append("chance")
            raise BrokenError("A stage died")
        if name == "silence":
            self.silent_until[stage.placement.node.id] = self.now_s + self.rng.uniform(1, 40)
            raise BrokenError("A stage is silent", is_crash=False)
        self.gone.add(stage.placement.node.id)
        raise BrokenError("A node is gone", is_crash=False)
