"""Stages land on the cards that they were planned for. Ray is real, and the cards are not."""

import os
import sys
from pathlib import Path

IN_EACH_WORKER = """
import sys
if any(word.endswith("default_worker.py") for word in sys.orig_argv[:2]):
    from tests.support.cards import pretend_in_worker
    pretend_in_worker({log!r})
"""


def test_ray_hides_no_gpu_from_an_actor_that_holds_none(shared_ray):
    """Before 2.56 it did, and RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO=1 brings that back."""

    @shared_ray.remote(num_cpus=0, num_gpus=0)
    class Scout:
        def visible(self):
            import os

            return os.environ.get("CUDA_VISIBLE_DEVICES")

    scout = Scout.remote()
    assert shared_ray.get(scout.visible.remote()) == os.environ.get("CUDA_VISIBLE_DEVICES")


def test_stages_get_their_cards_even_where_ray_is_set_to_hide_them(launch, model, tmp_path):
    log = tmp_path / "contexts"
    log.touch()
    (tmp_path / "sitecustomize.py").write_text(IN_EACH_WORKER.format(log=str(log)))
    process = launch(
        *("env", "-u", "CUDA_VISIBLE_DEVICES", "-u", "CUDA_DEVICE_ORDER"),
        f"PYTHONPATH={tmp_path}:{Path(__file__).parents[3]}",
        'RAY_OVERRIDE_RESOURCES={"GPU": 4}',
        "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO=1",
        *(sys.executable, "-m", "tests.cluster.ray_runtime.on_cards", model, log),
    )
    _, errors = process.communicate()
    assert process.returncode == 0, errors.decode()
