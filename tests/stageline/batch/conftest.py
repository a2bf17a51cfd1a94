import pytest

from stageline import Coordinator


@pytest.fixture(scope="module")
def llm(model):
    with Coordinator(model, max_running=4) as llm:
        yield llm


@pytest.fixture
def paths(tmp_path):
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"
