"""The cuda sampler's steering, and its agreement with the other samplers at the edge."""

import pytest

from tests.cuda.on_device.operations import FAST, REFERENCE, normal
from tests.support.steerings import assert_same_samples, steered_picks
from tests.test_kernels import assert_a_uniform_of_zero_passes_over_vanishing_weights, sample


@pytest.mark.parametrize("size", [301, 5000])
def test_steering(size):
    logits, picks = (normal(size) * 3).round(1), steered_picks(size, seed=size)
    assert_same_samples(*(sample(kernels, logits, picks) for kernels in (FAST, REFERENCE)))


def test_a_uniform_of_zero_passes_over_vanishing_weights():
    assert_a_uniform_of_zero_passes_over_vanishing_weights(FAST)
