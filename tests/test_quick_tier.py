"""`scripts/test --quick` takes some tests from every folder."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.quick


def test_every_folder_has_quick_tests():
    files = [*Path(__file__).parent.rglob("test_*.py")]
    with_quick = {file.parent for file in files if "pytest.mark.quick" in file.read_text()}
    assert {file.parent for file in files} == with_quick
