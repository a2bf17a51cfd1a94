"""The cuda sampler's steering against the reference."""

import pytest

from tests.cuda.on_device.operations import FAST, REFERENCE, normal
from tests.support.steerings import assert_same_samples, steered_picks
from tests.test_kernels import sample


@pytest.mark.parametrize("size", [301, 5000])
def test_steering(size):
    logits, picks = (normal(size) * 3).round(1), steered_picks(size, seed=size)
    assert_same_samples(*(sample(kernels, logits, picks) for kernels in (FAST, REFERENCE)))
