import functools
import os
import signal

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # before torch: test processes share cores

import hypothesis
import pytest
import transformers

from tests.support import tiny
from tests.support.variants import VARIANTS

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

os.environ.pop("RAY_ADDRESS", None)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts out ignoring it
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """In a parallel run, one process takes every test that starts or uses a Ray."""
    for item in items:
        uses_ray = {"shared_ray", "hosts", "launched", "launch"} & set(item.fixturenames)
        item.add_marker(pytest.mark.xdist_group("ray" if uses_ray else item.path.stem))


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
