"""Stages that load beside a pipeline. Whole drains are in test_cluster_failures.py."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil

from cluster.pipeline import CLOSED, Placement, Timeouts
from cluster.ray_runtime.site import RaySite
from cluster.transport.ring import Network
from stages.checkpoints.formats import open_model
from stages.stage import StageConfig
from stages.step import Capacity
from tests.support.checks import refused, wait_until


def test_closing_a_pipeline_ends_a_standby_that_is_still_loading(shared_ray, model, tmp_path):
    def held_groups():
        groups = shared_ray.util.placement_group_table()
        return {key for key, group in groups.items() if group["state"] != "REMOVED"}

    def load_for_ever(*args):
        (tmp_path / str(os.getpid())).touch()
        time.sleep(1000)

    before, site = held_groups(), RaySite(None, 1, [], Network(), uses_gpus=False)
    placement = Placement(site.survey()[0], "cpu", 1)
    config = StageConfig(0, open_model(str(model)).checkpoint, range(7), Capacity(4), 8, 8)
    pipeline = site.open([placement], Timeouts(60, 60), "Stage")
    with ThreadPoolExecutor(1) as pool:
        try:
            preparing = pool.submit(
                pipeline.prepare, [replace(placement)], [config], load_for_ever, lambda: None
            )
            wait_until(lambda: preparing.done() or any(tmp_path.iterdir()), 120)
        finally:
            pipeline.close()
            site.close()
        with refused(CLOSED):
            preparing.result()
    (pid,) = (int(path.name) for path in tmp_path.iterdir())
    wait_until(lambda: not psutil.pid_exists(pid) and held_groups() <= before)
