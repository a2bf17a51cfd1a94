import pytest

from stageline import Coordinator
from tests.support import fleets, tiny
from tests.support.serving import serving


@pytest.fixture(scope="package")
def llms(model):
    """Two pipelines of one model, which differ in all that should change no bit."""
    shared = {"device": "cpu", "runtime": "inline", "threads": 1, "kv_tokens": 1 << 15}
    with (
        Coordinator(model, speculate="off", **shared) as first,
        Coordinator(model, stages=2, chunk=24, **shared) as second,
    ):
        yield first, second


@pytest.fixture(scope="package")
def other_model(tmp_path_factory):
    """Other weights, and another chat template."""
    folder = tiny.make_model(tmp_path_factory.mktemp("other"), num_hidden_layers=2)
    return tiny.add_tokenizer(folder, template="Now: " + tiny.TEMPLATE)


@pytest.fixture(scope="package")
def single(model):
    """The server with no replicas, which a fleet must equal."""
    with Coordinator(model, device="cpu", threads=1) as llm, serving(llm) as server:
        yield server


@pytest.fixture
def stable(monkeypatch):
    monkeypatch.setattr("stageline.fleet.fleet._FIND_EVERY_S", 0.02)
    monkeypatch.setattr("stageline.fleet.fleet._REVIEW_EVERY_S", 0.02)
    monkeypatch.setattr("stageline.fleet.replica._STATE_EVERY_S", 0.05)
    with fleets.stable() as own:
        yield own
