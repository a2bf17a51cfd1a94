"""Under load a Step lies between two polls, so each poll that a load needs delays its request."""

from types import SimpleNamespace

import numpy as np
import pytest

from stages.store import fetching
from stages.store.background import Background
from stages.store.messages import Job, Progress, StoreOps
from stages.store.node_store import NodeStore
from stages.store.shelf import Shelf
from stages.store.stage_store import StageStore
from tests.support.shelves import LAYOUT, MODEL, SIZES, fill, key_of, page_of

pytestmark = pytest.mark.quick


class Immediate(Background):
    """Its work is done by the time that the stage looks."""

    def submit(self, task):
        (future := super().submit(task)).result()
        return future


@pytest.mark.parametrize(
    ("batch_pages", "job_pages", "ended_by_poll"),
    [(16, 2, [16]), (2, 2, [4, 8, 12, 16]), (1, 2, [0, 4, 4, 8, 8, 12, 12, 16])],
)
def test_loads_end_with_their_last_batch_and_small_ones_go_together(
    monkeypatch, batch_pages, job_pages, ended_by_poll
):
    monkeypatch.setattr(fetching, "_BATCH_BYTES", batch_pages * sum(SIZES.values()))
    node, shelf, written = NodeStore(None), Shelf(LAYOUT), {}
    node.hold(shelf)
    fill(shelf, range(32))

    def write(state, pages, rows):
        written.update({(page, state): row for page, row in zip(pages, rows)})

    stage = StageStore(SimpleNamespace(shelf=Shelf(LAYOUT), write=write), Immediate)
    stage.join([node], MODEL, takes_notes=False)
    jobs, empty = [], [[]] * (len(shelf.columns) - 1)
    for number, pages in enumerate(np.arange(32).reshape(-1, job_pages).tolist()):
        keys, hints = [[*map(key_of, pages)], *empty], [[None] * job_pages, *empty]
        jobs.append(Job(number, keys, hints, [pages, *empty], limit_s=60))
    wanted, counts = [Progress(job.number) for job in jobs], []
    for poll in range(len(ended_by_poll)):
        progress = stage.run(StoreOps(jobs=() if poll else jobs, progress=wanted)).progress
        counts.append(sum(own.is_done and all(own.found[0]) for own in progress))
    stage.close()
    assert counts == ended_by_poll
    assert len(written) == 32 * len(SIZES)
    assert all((row == page_of(*place)).all() for place, row in written.items())
