"""What a batch job says before it starts."""

from pathlib import Path

import pytest

from stageline.batch.report import temporary_warning

pytestmark = pytest.mark.quick


def test_an_output_that_will_be_deleted_gets_a_warning():
    assert "Ray deletes" in temporary_warning(Path("/data/runtime_resources/job/out.jsonl"))
    assert "temporary folder" in temporary_warning(Path("/tmp/out.jsonl"))
    assert temporary_warning(Path("/data/out.jsonl")) is None
