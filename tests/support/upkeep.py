"""A deployment on simulated machines, whose moves are made at once. It computes no token."""

import random

from cluster.pipeline import Node
from coordinator.deployment.deployment import Deployment
from coordinator.deployment.events import Events
from coordinator.deployment.exactness import Exactness
from coordinator.deployment.repair import repair
from coordinator.planning.planner import make_plan
from coordinator.progress import Progress
from stageline import Settings
from tests.support.world import World


def node(index, boot=0, free_bytes=1 << 30):
    key = f"id{index}" + "'" * boot
    return Node(key, f"node{index}", 1, free_bytes, hostname=f"Host{index}")


class Runner:
    """One role's two stages, on the first two of its nodes."""

    is_serving = True

    def __init__(self, checkpoint, role, indices=(0, 1, 2), **settings):
        self.world = world = World(random.Random(0), 0)
        world.joining_rate, world.nodes = 0, [*map(node, indices)]
        settings, events = Settings(**{"stages": 2} | settings, chunk=8, max_running=4), Events()
        plan = make_plan(checkpoint, settings, world.nodes[:2], "ray", shares_gpus=False)
        world.place([slot.placement for slot in plan.slots], [None] * len(plan.slots))
        parts = (plan, world, None, events, Exactness(events), role)
        self.deployment = Deployment(world, checkpoint, settings, *parts, clock=lambda: world.now_s)
        self.deployment.load(Progress())
        self.error, self.epoch = None, 0

    def renew(self):
        self.epoch += 1
        repair(self.deployment, self.world.sleep)

    def addresses(self):
        return [stage.placement.node.address for stage in self.world.stages]

    def split(self):
        return [(own.node, own.layers) for own in self.deployment.stages]

    def state(self):
        deployment = self.deployment
        return [*self.world.stages], deployment.plan, {*deployment.drained}, self.epoch
