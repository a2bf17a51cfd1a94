import collections
import functools
import gc
import os
import signal

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # before torch: test processes share cores

import hypothesis
import pytest
import torch
import transformers

from stages.numa import find_numa_nodes
from tests.support import tiny
from tests.support.variants import VARIANTS

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RAY_FIXTURES = {"shared_ray", "hosts", "launched", "launch"}

gc.set_threshold(50_000)
os.environ.pop("RAY_ADDRESS", None)
for _numa_node in find_numa_nodes()[:1]:  # so that the default is one stage, here and in children
    os.sched_setaffinity(0, _numa_node.cpus)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts out ignoring it
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run the quick tier: see CONTRIBUTING.md")
    parser.addoption("--all", action="store_true", help="also run the tests marked long")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """In a parallel run, one process takes every test that starts or uses a Ray."""
    for item in items:
        group = "ray" if RAY_FIXTURES & set(item.fixturenames) else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=start_order)
    chosen = {i for i in items if config.getoption("--all") or not i.get_closest_marker("long")}
    if config.getoption("--quick"):
        chosen &= quick_tier(items)
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all of torch and transformers


def start_order(item):
    """Long groups go first, so that neither process is left to run one alone at the end.

    The GPU check's dry run is long too, but it takes both cores, which would starve Ray's actors.
    """
    if RAY_FIXTURES & set(item.fixturenames):
        return 0
    return 1 if item.path.stem == "test_builds" else 2


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


def quick_tier(items):
    """Of each quick test, its first, middle and last case."""
    cases_of = collections.defaultdict(list)
    for item in items:
        is_heavy = {*RAY_FIXTURES, "real_model"} & set(item.fixturenames)
        if item.get_closest_marker("quick") and not (is_heavy or item.get_closest_marker("slow")):
            cases_of[item.path, item.originalname].append(item)
    return {cases[at] for cases in cases_of.values() for at in (0, len(cases) // 2, -1)}


@pytest.fixture(scope="session", autouse=True)
def no_ray_when_quick(pytestconfig):
    def refuse(*_, **__):
        pytest.fail("The quick tier starts no Ray. Give this test the shared_ray fixture.")

    with pytest.MonkeyPatch.context() as patch:
        if pytestconfig.getoption("--quick"):
            patch.setattr("ray.init", refuse)
        yield


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["STAGELINE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def variant_folder(tmp_path_factory):
    """Each variant is made once."""

    @functools.cache
    def make(name):
        variant = VARIANTS[name]
        return tiny.make_model(
            tmp_path_factory.mktemp(name), variant.model_type, **variant.settings
        )

    return make


@pytest.fixture(scope="session")
def headed(variant_folder, tmp_path_factory):
    """A variant with a multi-token head. Each is made once."""
    from tests.support.mtp import Headed

    return functools.cache(lambda n: Headed(n, variant_folder(n), tmp_path_factory.mktemp(n)))


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A tiny Llama with a tokenizer and a chat template."""
    return tiny.add_tokenizer(tiny.make_model(tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="session")
def real_model():
    from stageline import StagelineError
    from stages.checkpoints.formats import open_model

    try:
        open_model(REAL_MODEL)
    except StagelineError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"needs {REAL_MODEL}: {error}")
    return REAL_MODEL


@pytest.fixture(scope="session")
def shared_ray():
    """One Ray for all tests. To a Coordinator it is a session that the caller started."""
    import ray

    from cluster.ray_runtime.session import Session

    session = Session(address=None, num_workers=2)
    try:
        session.wait_until_started()
        yield ray
    finally:
        session.end()
